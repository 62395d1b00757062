//! Turns a backend's answer into the event that its flight sees.

use std::time::Instant;

use super::{
    denial::{Agreements, is_denial},
    event::Event,
    structure::Datacenters,
};
use crate::{
    backend::Health,
    engine::{
        store::Store,
        upstream::{FlightRequest, Responder, Upstream, UpstreamProtocol, trimming},
        zone::WorkerZone,
    },
    wire::{Answer, rcode},
};

/// All that a backend's answer is judged against.
pub(in crate::engine) struct ReplyContext<'a> {
    pub request: &'a FlightRequest,
    pub zone: &'a mut WorkerZone,
    pub upstream: &'a Upstream,
    pub store: &'a Store,
    pub now: Instant,
}

#[derive(Default)]
pub(in crate::engine) struct Classifier {
    pub datacenters: Datacenters,
    agreements: Agreements,
}

impl Classifier {
    pub fn classify<'a>(
        &mut self,
        mut answer: Answer<'a>,
        source: Responder,
        context: ReplyContext<'_>,
    ) -> Event<'a> {
        let ReplyContext {
            request,
            upstream,
            now,
            ..
        } = context;
        let zone = &mut *context.zone;
        let question = &request.lookup.question;
        let over_udp = source.protocol == UpstreamProtocol::Udp;
        if over_udp && trimming::may_be_partial(answer, zone.rules().kind) {
            answer.shape.set_truncated();
            return Event::PartialAnswer(answer, source);
        }
        if zone.rules().is_consul() && trimming::at_tcp_limit(answer, question.qtype()) {
            answer.shape.set_truncated();
        }
        let has_records = answer.shape.answer_count() > 0;
        if answer.shape.rcode == rcode::NXDOMAIN
            && !has_records
            && self.datacenters.has_names_below(question.name(), zone)
        {
            answer.shape.rcode = rcode::NOERROR;
        }
        let health = source.origin.health;
        if answer.shape.has_data() || health.is_usable() {
            zone.responsiveness.note_answer(request.group, now);
        }
        if over_udp
            && zone.rules().is_consul()
            && health == Health::Good
            && trimming::is_at_small_buffer_limit(answer)
        {
            return Event::ProbablyWholeAnswer(answer, source);
        }
        if !is_denial(answer, request, zone) {
            self.agreements.note_existence(request);
            return Event::Answer(answer, source, upstream.better_than(health, request));
        }
        let evidence = self.agreements.weigh(answer, source, &context);
        Event::Denial(answer, source, evidence)
    }
}
