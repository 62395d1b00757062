//! The steps after a zone has denied a name or has failed: wildcard, fallback and repair.

use tracing::debug;

use super::{Indirection, Link, Routing};
use crate::{
    engine::{
        flight::Waiter,
        keys::ZoneKey,
        outbox::{Outcome, Presentation},
        query::{ClientQuery, Lookup},
    },
    policy::{ZoneKind, consul_name},
    wire::{self, Answer, Denial, Ttl, rcode},
};

impl Routing<'_> {
    /// Takes a backend's answer that has no records.
    pub(super) fn take_denial(
        &mut self,
        link: &Link<'_>,
        lookup: &Lookup,
        query: ClientQuery<'_>,
        answer: Answer<'_>,
        presentation: Presentation,
    ) {
        let shape = answer.shape;
        if shape.is_truncated() || !matches!(shape.rcode, rcode::NOERROR | rcode::NXDOMAIN) {
            return self.screen_and_reply(link, query, answer, presentation);
        }
        let given = Denial {
            name_exists: shape.rcode == rcode::NOERROR,
            ttl: presentation.ttl.of(shape.ttl),
            serial: answer.soa_serial(),
        };
        // A name can appear in any of the zones that were asked, so the shortest of their TTLs holds.
        let earlier = query.indirection.denial;
        let mut denial = earlier.map_or(given, |earlier| Denial {
            name_exists: earlier.name_exists || given.name_exists,
            ttl: earlier.ttl.min(given.ttl),
            ..given
        });
        if !given.name_exists || self.is_consuls_own_label(lookup) {
            let rules = self.rules;
            if earlier.is_none()
                && let Some(wildcard) = rules
                    .fixed
                    .answer_after_nxdomain(link.route, link.question.qtype())
            {
                return self.answer_fixed(link, wildcard, query);
            }
            if let Some(fallback) = self.fallback_of(lookup.zone, query) {
                return self.fall_back(link, lookup.zone, fallback, denial, query);
            }
        }
        denial.name_exists |= self
            .rules
            .fixed
            .is_known_to_exist(link.route, &self.rules.routes);
        if earlier.is_none() && denial == given {
            self.screen_and_reply(link, query, answer, presentation);
        } else {
            // A fallback's SOA is that of another domain, which a resolver would discard.
            self.deny(link, denial, query, presentation);
        }
    }

    pub(super) fn take_failure(
        &mut self,
        lookup: &Lookup,
        query: ClientQuery<'_>,
        outcome: Outcome,
    ) {
        // Passing on what this gateway has shed would hide Consul's names whenever it is busy.
        let is_backends_fault = matches!(
            outcome,
            Outcome::BackendError | Outcome::Outage | Outcome::Timeout
        );
        match self.fallback_of(lookup.zone, query) {
            Some(fallback) if is_backends_fault => {
                // The zone that has failed may have the name, so nobody may keep the fallback's denial.
                let denial = Denial {
                    name_exists: query
                        .indirection
                        .denial
                        .is_some_and(|earlier| earlier.name_exists),
                    ttl: 0,
                    serial: None,
                };
                self.with_link(lookup, query, |routing, link| {
                    routing.fall_back(link, lookup.zone, fallback, denial, query)
                });
            }
            _ => self.fail(Some(lookup.zone), query, outcome),
        }
    }

    /// Ends a query with a denial in the gateway's own words.
    pub(super) fn deny(
        &mut self,
        link: &Link<'_>,
        denial: Denial,
        query: ClientQuery<'_>,
        presentation: Presentation,
    ) {
        let apex = self.rules.fixed.apex(link.route, denial.name_exists);
        let presentation = Presentation {
            ttl: Ttl::Aged(0),
            ..presentation
        };
        let indirection = query.indirection.under(None);
        let mut buffer = std::mem::take(&mut self.state.buffer);
        match wire::compose_denial(&mut buffer, link.question, denial, apex) {
            Some(answer) => self.reply(link.zone, query.with(&indirection), answer, presentation),
            None => self.fail(link.zone, query, Outcome::BackendError),
        }
        self.state.buffer = buffer;
    }

    /// Consul says NXDOMAIN for its apex, `service` and the like, and the flight has made that NODATA. For the
    /// wildcard and the fallback it still counts as NXDOMAIN.
    fn is_consuls_own_label(&self, lookup: &Lookup) -> bool {
        let zone = self.zones[lookup.zone].rules();
        consul_name::domain(zone.name.wire()).is_some()
            && zone
                .consul_name(lookup.question.name())
                .is_some_and(|name| name.is_structural())
    }

    /// `None` if the zone has no fallback that this client may use.
    fn fallback_of(&self, zone: ZoneKey, query: ClientQuery<'_>) -> Option<ZoneKey> {
        let fallback = self
            .zones
            .named(self.zones[zone].rules().fallback.as_ref()?)?;
        if self.zones[fallback].rules().admits(query.client.peer.ip()) {
            Some(fallback)
        } else {
            None
        }
    }

    fn fall_back(
        &mut self,
        link: &Link<'_>,
        from: ZoneKey,
        to: ZoneKey,
        denial: Denial,
        query: ClientQuery<'_>,
    ) {
        // An alias is the gateway's own invention for Consul, but a resolver may know the client's name.
        let (name, alias) = match self.zones[to].rules().kind {
            ZoneKind::Consul => (link.route.zone_spelling(), link.route.alias.cloned()),
            ZoneKind::Dns => (link.route.name, None),
        };
        let lookup =
            self.zones
                .lookup_for(query, to, link.question.about(name), link.trail.clone());
        debug!(
            "{lookup}: asking the fallback zone {}",
            self.zones[to].rules().name
        );
        self.zones[from].counters.fallbacks += 1;
        let mut indirection = Indirection {
            denial: Some(denial),
            ..query.indirection.under(alias)
        };
        indirection
            .deadline
            .get_or_insert(self.zones[from].deadline_from(query.arrived));
        self.state
            .continued
            .push_back((lookup, Waiter::of(query, indirection)));
    }
}
