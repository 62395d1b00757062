//! Where Consul's answers say less than they seem to, and the corrections for that.

use crate::{
    policy::ZoneKind,
    wire::{Answer, MIN_UDP_SIZE, UNFRAGMENTED_UDP_SIZE, rtype},
};

/// The largest upstream datagram that a worker must be able to receive: about 280 SRV records. A longer one is passed
/// on cut short, with TC.
pub const MAX_UPSTREAM_DATAGRAM: usize = 16_000;
/// Consul's `udp_answer_limit`, which applies when it is offered no more than 512 bytes.
const SMALL_BUFFER_RECORDS: u16 = 3;
/// Consul drops every node's TXT records along with one SRV record. With four metadata keys a node, that left a third
/// of the buffer filled; this allows for about twelve.
const LEAST_FILL_WITHOUT_TXT: u16 = 8;
/// Consul's limits over TCP, which it does not mark with TC.
const MAX_TCP_RECORDS: u16 = 4096;
const MAX_TCP_SRV_RECORDS: u16 = 1024;
/// Within one instance's records of the largest message.
const NEARLY_FULL_MESSAGE: usize = 65_000;

/// Whether a question whose last answer had this size is asked over TCP first. A datagram of that size may need
/// fragments, which cloud firewalls and load balancers drop.
pub(in crate::engine) fn is_large(answer_size: usize) -> bool {
    answer_size > UNFRAGMENTED_UDP_SIZE.into()
}

/// Whether an answer over UDP must be fetched again over TCP to be sure of every record.
pub fn may_be_partial(answer: Answer<'_>, kind: ZoneKind) -> bool {
    answer.shape.is_truncated() || kind == ZoneKind::Consul && may_be_trimmed(answer)
}

/// Whether Consul may have dropped records from an answer over UDP, which it does without setting TC. Its OPT record
/// repeats the size that it was offered, so any other size shows a relay on the way, which may have offered less.
fn may_be_trimmed(answer: Answer<'_>) -> bool {
    let buffer = match answer.shape.udp_size {
        // Consul had as much room as TCP would give it.
        Some(size) if size == ZoneKind::Consul.udp_size() => return false,
        Some(..=MIN_UDP_SIZE) if answer.shape.answer_count() >= SMALL_BUFFER_RECORDS => {
            return true;
        }
        // A relay may advertise more than it offers.
        Some(size) => size.clamp(MIN_UDP_SIZE, UNFRAGMENTED_UDP_SIZE),
        // Trimming can take the OPT record too.
        None => UNFRAGMENTED_UDP_SIZE,
    };
    let least_fill = if answer.shape.has_additionals() {
        LEAST_FILL_WITHOUT_TXT
    } else {
        2
    };
    answer.shape.has_data() && answer.size() >= usize::from(buffer / least_fill)
}

/// Whether an answer over UDP is what Consul gives through a relay that drops EDNS. It is as likely to be whole.
pub(in crate::engine) fn is_at_small_buffer_limit(answer: Answer<'_>) -> bool {
    answer.shape.udp_size.is_none() && answer.shape.answer_count() == SMALL_BUFFER_RECORDS
}

/// Whether an answer that came over TCP is at one of Consul's limits there.
pub(in crate::engine) fn at_tcp_limit(answer: Answer<'_>, qtype: u16) -> bool {
    let most = if qtype == rtype::SRV {
        MAX_TCP_SRV_RECORDS
    } else {
        MAX_TCP_RECORDS
    };
    answer.shape.answer_count() >= most || answer.size() > NEARLY_FULL_MESSAGE
}
