//! Writes the reply that one client gets.

use super::{
    Answer, ExtendedError, HEADER_LEN, Header, MIN_UDP_SIZE, Request,
    edns::{self, DNSSEC_OK, OPT_LEN},
    flag, rcode,
    rebuild::{self, Subset},
    record::Record,
    rotation::Rotation,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ttl {
    /// Counted down by this many seconds.
    Aged(u32),
    Fixed(u32),
}

impl Ttl {
    /// Counted down by the whole seconds of an answer's age.
    pub fn after(age: std::time::Duration) -> Self {
        Self::Aged(age.as_secs() as u32)
    }

    /// What a client is told of a TTL that the backend gave.
    pub fn of(self, given: u32) -> u32 {
        match self {
            Self::Aged(age) => given.saturating_sub(age),
            Self::Fixed(seconds) => seconds,
        }
    }
}

/// What a reply's OPT record says, if the query had one.
#[derive(Debug, Clone, Copy)]
pub struct Opt<'a> {
    pub udp_size: u16,
    /// The client's subnet influenced the answer.
    pub scoped: bool,
    pub extended_error: Option<ExtendedError>,
    /// Given to clients that ask for it.
    pub nsid: Option<&'a [u8]>,
}

/// How a shared answer is fitted to one client.
#[derive(Debug, Clone, Copy)]
pub struct Edits<'a> {
    /// The most bytes that the reply may take. At least 512.
    pub limit: usize,
    pub ttl: Ttl,
    /// By how many places the addresses or SRV records are rotated.
    pub rotation: usize,
    pub subset: Option<Subset>,
    pub opt: Opt<'a>,
}

/// What was written.
#[derive(Debug, Clone, Copy, Default)]
pub struct Summary {
    pub rcode: u16,
    pub answers: u16,
    pub truncated: bool,
}

/// Appends `answer` as the reply to `request`. `question` is the client's spelling of the answer's question.
pub fn write_answer(
    out: &mut Vec<u8>,
    request: &Request,
    question: &[u8],
    answer: Answer<'_>,
    edits: &Edits<'_>,
) -> Summary {
    let passed_on = answer
        .shape
        .extended_error
        .map(|code| ExtendedError { code, text: "" });
    let opt = Opt {
        extended_error: edits.opt.extended_error.or(passed_on),
        ..edits.opt
    };
    let opt = opt.fitted(request, edits.limit.saturating_sub(answer.size()));
    let room = edits.limit - opt.len(request);

    let subset = match edits.subset {
        Some(which) if answer.size() > room => rebuild::subset(answer, room, which),
        _ => None,
    };
    let answer = subset.as_ref().map_or(answer, |subset| subset.view());
    let Answer { bytes, shape } = answer;

    let start = out.len();
    let records = HEADER_LEN + question.len();
    let rotation = match edits.rotation {
        0 => None,
        places => answer.run().rotated(bytes, places, room),
    };
    match &rotation {
        Some(rotation) => rotation.write(out, bytes, room),
        None => out.extend_from_slice(&bytes[..bytes.len().min(room)]),
    }
    let reply = &mut out[start..];
    reply[HEADER_LEN..records].copy_from_slice(question);

    let (mut counts, mut end) = (shape.counts, reply.len());
    let moved_names = rotation.as_ref().filter(|rotation| rotation.moves_names);
    if bytes.len() > room
        || edits.ttl != Ttl::Aged(0)
        || shape.spelled_owner
        || moved_names.is_some()
    {
        (counts, end) = edit_records(reply, records, shape.counts, edits.ttl, moved_names);
    }

    let is_subset = edits.subset.is_some() && counts[0] > 0;
    let truncated = shape.is_truncated() || counts != shape.counts && !is_subset;
    // Consul leaves RA clear unless it has recursors, and nslookup then passes over the server.
    let mut flags = shape.flags & flag::AA | flag::RA;
    if request.flags & flag::AD != 0 || request.dnssec_ok {
        flags |= shape.flags & flag::AD;
    }
    if truncated {
        flags |= flag::TC;
    }
    reply[..HEADER_LEN].copy_from_slice(&header(request, flags, shape.rcode, 1, counts));
    out.truncate(start + end);
    opt.write(out, request, shape.rcode);
    Summary {
        rcode: shape.rcode,
        answers: counts[0],
        truncated,
    }
}

/// Appends a reply with no records. `question` may be empty.
pub fn write_error(
    out: &mut Vec<u8>,
    request: &Request,
    question: &[u8],
    rcode: u16,
    opt: Opt<'_>,
) -> Summary {
    // A refusal without RA sends nslookup on to its next server, which may serve the name.
    let flags = if rcode == rcode::SERVFAIL {
        flag::RA
    } else {
        0
    };
    out.extend_from_slice(&header(
        request,
        flags,
        rcode,
        u16::from(!question.is_empty()),
        [0; 3],
    ));
    out.extend_from_slice(question);
    let room = usize::from(MIN_UDP_SIZE).saturating_sub(HEADER_LEN + question.len());
    opt.fitted(request, room).write(out, request, rcode);
    Summary {
        rcode,
        ..Summary::default()
    }
}

/// Edits each record that lies wholly within `reply`. Returns how many those are, and where the last ends.
fn edit_records(
    reply: &mut [u8],
    first: usize,
    counts: [u16; 3],
    ttl: Ttl,
    rotation: Option<&Rotation>,
) -> ([u16; 3], usize) {
    let name = HEADER_LEN..first - 4;
    let (mut kept, mut at) = ([0; 3], first);
    for (section, count) in counts.into_iter().enumerate() {
        for _ in 0..count {
            let Some(record) = Record::at(reply, at) else {
                return (kept, at);
            };
            reply[record.ttl_offset()..][..4]
                .copy_from_slice(&ttl.of(record.lifetime()).to_be_bytes());
            if reply[at..record.owner_end()].eq_ignore_ascii_case(&reply[name.clone()]) {
                reply.copy_within(name.clone(), at);
            }
            if let Some(rotation) = rotation {
                rotation.repoint(reply, &record);
            }
            kept[section] += 1;
            at = record.end;
        }
    }
    (kept, at)
}

fn header(
    request: &Request,
    flags: u16,
    rcode: u16,
    questions: u16,
    mut counts: [u16; 3],
) -> [u8; HEADER_LEN] {
    counts[2] += u16::from(request.udp_size.is_some());
    let flags = flag::QR
        | request.flags & (flag::OPCODE | flag::RD | flag::CD)
        | flags
        | rcode & flag::RCODE;
    Header {
        id: request.id,
        flags,
        questions,
        counts,
    }
    .to_bytes()
}

impl Opt<'_> {
    /// With no options but those that the client's own call for.
    pub fn plain(udp_size: u16) -> Self {
        Self {
            udp_size,
            scoped: false,
            extended_error: None,
            nsid: None,
        }
    }

    /// Drops the options that only inform, so that no record has to make room for them (RFC 8914 section 3).
    fn fitted(mut self, request: &Request, room: usize) -> Self {
        if !request.wants_nsid || self.len(request) > room {
            self.nsid = None;
        }
        if self.extended_error.is_some() && self.len(request) > room {
            self.extended_error = None;
        }
        self
    }

    fn len(&self, request: &Request) -> usize {
        if request.udp_size.is_none() {
            return 0;
        }
        OPT_LEN
            + request.subnet.map_or(0, |subnet| subnet.option_len())
            + self.extended_error.map_or(0, |error| error.option_len())
            + self.nsid.map_or(0, |nsid| 4 + nsid.len())
    }

    fn write(&self, out: &mut Vec<u8>, request: &Request, rcode: u16) {
        if request.udp_size.is_none() {
            return;
        }
        let ttl = u32::from(rcode >> 4) << 24 | if request.dnssec_ok { DNSSEC_OK } else { 0 };
        edns::write_opt(out, self.udp_size, ttl, |out| {
            if let Some(subnet) = &request.subnet {
                subnet.write(out, self.scoped);
            }
            if let Some(error) = self.extended_error {
                error.write(out);
            }
            if let Some(nsid) = self.nsid {
                edns::write_option(out, edns::NSID, |out| out.extend_from_slice(nsid));
            }
        });
    }
}
