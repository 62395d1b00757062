//! Turns a backend's answer into the event that its flight sees.

use std::time::{Duration, Instant};

use super::{
    event::{Event, Evidence},
    structure::Datacenters,
};
use crate::{
    engine::{
        consul,
        recent::Recent,
        store::Store,
        trust::Trust,
        upstream::{Protocol, Request, Source, Upstream},
        zone::Zone,
    },
    wire::{Answer, rcode},
};

/// How long two backends' agreement on an NXDOMAIN spares the name a second opinion. Two default probe intervals.
const CONFIRMATION_MEMORY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(in crate::engine) struct Classifier {
    pub datacenters: Datacenters,
    /// When two backends last agreed that a name does not exist.
    confirmed_absent: Recent<Instant>,
}

impl Classifier {
    pub fn classify<'a>(
        &mut self,
        (mut answer, source): (Answer<'a>, Source),
        request: &Request,
        zone: &mut Zone,
        (upstream, store): (&Upstream, &Store),
        now: Instant,
    ) -> Event<'a> {
        let (question, name_hash) = (&request.lookup.question, request.lookup.name_hash);
        let may_be_partial =
            answer.shape.is_truncated() || zone.is_consul() && consul::may_be_trimmed(answer);
        let over_udp = source.protocol == Protocol::Udp;
        if over_udp && may_be_partial {
            answer.shape.set_truncated();
            return Event::PartialAnswer(answer, source);
        }
        if zone.is_consul() && consul::at_tcp_limit(answer, question.qtype()) {
            answer.shape.set_truncated();
        }
        let has_records = answer.shape.answer_count() > 0;
        if answer.shape.rcode == rcode::NXDOMAIN
            && !has_records
            && self.datacenters.has_names_below(question.name(), zone)
        {
            answer.shape.rcode = rcode::NOERROR;
        }
        let trust = source.origin.trust;
        if answer.shape.has_data() || trust.is_usable() {
            zone.note_answer(request.group, now);
        }
        if over_udp
            && zone.is_consul()
            && trust == Trust::Good
            && consul::is_at_small_buffer_limit(answer)
        {
            return Event::ProbablyWholeAnswer(answer, source);
        }
        if answer.shape.rcode != rcode::NXDOMAIN {
            self.confirmed_absent.remove(name_hash);
            return Event::Answer(answer, source, upstream.better_than(trust, request));
        }

        let newest_ended = store.ended_by(&request.lookup, zone, answer, now);
        let evidence = Evidence {
            ends_stored: newest_ended.is_some(),
            is_outdated: trust == Trust::Stale
                && newest_ended > upstream.leader_contact(source.backend),
            is_credible: upstream.is_credible(source.backend, now),
            credible_denials: upstream.credible_denials(&request.attempts, now),
            lately_confirmed: self
                .confirmed_absent
                .get(name_hash)
                .is_some_and(|at| now < at + CONFIRMATION_MEMORY),
        };
        if evidence.credible_denials >= 2 && trust.is_usable() {
            self.confirmed_absent.insert(name_hash, now);
        }
        Event::Nxdomain(answer, source, evidence)
    }
}
