//! The one order in which a name is resolved.
//!
//! A query's name is the first *link* of a chain, and the target of each CNAME is the next. Every link takes the same
//! steps, whoever made the CNAME and whether or not a backend has already followed it:
//!
//! 1. **Access.** A name in a zone that is closed to the client is refused, and a CNAME to one is given alone.
//! 2. **Override**, and then **fixed record**, by the rules of [`FixedRecords`].
//! 3. **Alias.** The name is put into its zone's spelling.
//! 4. **Zone.** This is an ordinary lookup, which shares flights and stored answers with every other query.
//! 5. If Consul denies the name, a **wildcard**. If the zone denies the name or fails, its **fallback**.
//! 6. **Repair.** NXDOMAIN becomes NODATA for a name that is known to exist.
//!
//! This file has the steps before the lookup, [`denial`] those after it, and [`chain`] the way from link to link.
//! [`screen`] holds the other records of an answer to the first two steps.

mod chain;
mod denial;
mod indirection;
mod screen;

use std::{collections::VecDeque, hash::BuildHasher, sync::Arc};

use foldhash::fast::FixedState;

pub(super) use self::indirection::Indirection;
use super::{
    flight::Waiter,
    keys::ZoneKey,
    outbox::{Outbox, Outcome, Presentation},
    query::{ClientQuery, Lookup},
    zone::Zones,
};
use crate::{
    policy::{
        Alias, FixedAnswer, FixedContent, FixedOrigin, FixedRecords, NameTooLong, Policy, Route,
        Routes,
    },
    wire::{self, Answer, Question, Trail, Ttl, rtype},
};

/// Fixed answers are rotated by one of this many counters. Two questions that are asked in turn seldom share one.
const ROTATION_COUNTERS: usize = 4096;

/// What a query is routed among, and where its reply goes.
pub(super) struct Scope<'a> {
    pub zones: &'a mut Zones,
    pub outbox: &'a mut Outbox,
}

#[derive(Default)]
pub(super) struct Router {
    rules: NameRules,
    state: RouterState,
}

/// What the policy says about names.
#[derive(Default)]
struct NameRules {
    routes: Routes,
    fixed: FixedRecords,
    /// Some name is fixed, or some zone is closed to some clients.
    can_hide_records: bool,
}

#[derive(Default)]
struct RouterState {
    /// Queries whose next lookup is due.
    continued: VecDeque<(Lookup, Waiter)>,
    /// Empty until a fixed answer is first rotated.
    rotations: Vec<usize>,
    /// For the gateway's own answers.
    buffer: Vec<u8>,
    rewriter: wire::Rewriter,
}

/// The router at work on one query.
struct Routing<'a> {
    rules: &'a NameRules,
    state: &'a mut RouterState,
    zones: &'a mut Zones,
    outbox: &'a mut Outbox,
}

/// The name of a query's chain that is being resolved.
struct Link<'a> {
    /// In the client's spelling.
    question: &'a Question,
    route: &'a Route<'a>,
    trail: &'a Trail,
    /// The zone that has answered for the name, or else the one that the name lies in.
    zone: Option<ZoneKey>,
}

impl Router {
    pub fn set_policy(&mut self, policy: &Policy) {
        let has_closed_zone = policy.zones.iter().any(|zone| zone.allow.is_some());
        self.rules = NameRules {
            routes: Routes::new(&policy.zones),
            fixed: policy.fixed.clone(),
            can_hide_records: has_closed_zone || !policy.fixed.is_empty(),
        };
    }

    pub fn next_continued(&mut self) -> Option<(Lookup, Waiter)> {
        self.state.continued.pop_front()
    }

    /// The lookup that answers a question, and the alias that it was asked under. `None` if the query needs none now.
    #[inline]
    pub fn route(
        &mut self,
        question: Question,
        trail: Trail,
        query: ClientQuery<'_>,
        scope: &mut Scope<'_>,
    ) -> Option<(Lookup, Option<Arc<Alias>>)> {
        self.within(scope).begin_link(question, trail, query)
    }

    /// Takes a lookup's answer for one query, which ends unless another lookup must follow.
    #[inline]
    pub fn answer(
        &mut self,
        lookup: &Lookup,
        query: ClientQuery<'_>,
        answer: Answer<'_>,
        presentation: Presentation,
        scope: &mut Scope<'_>,
    ) {
        let mut routing = self.within(scope);
        if routing.is_final(lookup, query, answer) {
            routing.reply(Some(lookup.zone), query, answer, presentation);
        } else {
            routing.take_answer(lookup, query, answer, presentation);
        }
    }

    /// Takes a lookup's failure for one query, when there is no last good answer.
    pub fn fail(
        &mut self,
        lookup: &Lookup,
        query: ClientQuery<'_>,
        outcome: Outcome,
        scope: &mut Scope<'_>,
    ) {
        self.within(scope).take_failure(lookup, query, outcome);
    }

    fn within<'a>(&'a mut self, scope: &'a mut Scope<'_>) -> Routing<'a> {
        Routing {
            rules: &self.rules,
            state: &mut self.state,
            zones: scope.zones,
            outbox: scope.outbox,
        }
    }
}

impl Routing<'_> {
    /// The steps before the lookup. `None` if they have ended the query or this link.
    #[inline]
    fn begin_link(
        &mut self,
        question: Question,
        trail: Trail,
        query: ClientQuery<'_>,
    ) -> Option<(Lookup, Option<Arc<Alias>>)> {
        let rules = self.rules;
        let route = match rules.routes.route(question.name()) {
            Ok(route) => route,
            Err(NameTooLong) => {
                self.fail(None, query, Outcome::NameTooLong);
                return None;
            }
        };
        let zone = self.zone_of(&route);
        let fixed = rules.fixed.answer(&route, question.qtype());
        if self.is_closed(&route, fixed.is_some(), query) {
            self.refuse(zone, query, Outcome::Denied);
            return None;
        }
        if let Some(fixed) = fixed {
            let link = Link {
                question: &question,
                route: &route,
                trail: &trail,
                zone,
            };
            self.answer_fixed(&link, fixed, query);
            return None;
        }
        let Some(zone) = zone else {
            self.refuse(None, query, Outcome::NoZone);
            return None;
        };
        let alias = route.alias.cloned();
        let question = match alias {
            Some(_) => question.about(route.zone_spelling()),
            None => {
                drop(route);
                question
            }
        };
        Some((self.zones.lookup_for(query, zone, question, trail), alias))
    }

    fn zone_of(&self, route: &Route<'_>) -> Option<ZoneKey> {
        route.zone.map(|zone| self.zones.key_at(zone.position))
    }

    fn is_closed(&self, route: &Route<'_>, is_fixed: bool, query: ClientQuery<'_>) -> bool {
        let Some(zone) = self.zone_of(route) else {
            return false;
        };
        let zone = self.zones[zone].rules();
        !zone.admits(query.client.peer.ip())
            && (!is_fixed || FixedRecords::are_guarded_by(&zone.name))
    }

    fn answer_fixed(&mut self, link: &Link<'_>, fixed: FixedAnswer<'_>, query: ClientQuery<'_>) {
        let outcome = match fixed.origin {
            FixedOrigin::Override => Outcome::Override,
            FixedOrigin::Record => Outcome::Fixed,
        };
        let mut presentation = Presentation::plain(outcome, Ttl::Aged(0));
        let (set, in_zone_spelling) = match fixed.content {
            FixedContent::Records {
                set,
                in_zone_spelling,
            } => (set, in_zone_spelling),
            FixedContent::Denial(denial) => return self.deny(link, denial, query, presentation),
        };
        if set.wire_data().len() > 1 {
            presentation.rotation = self.state.next_rotation(link.question);
        }
        let alias = if in_zone_spelling {
            link.route.alias
        } else {
            None
        };
        let question = match alias {
            Some(_) => link.question.about(link.route.zone_spelling()),
            None => link.question.clone(),
        };
        let indirection = query.indirection.under(alias.cloned());
        let query = query.with(&indirection);

        let mut buffer = std::mem::take(&mut self.state.buffer);
        match wire::compose(
            &mut buffer,
            &question,
            set.rtype().code(),
            set.ttl(),
            set.wire_data(),
        ) {
            Some(answer) if answer.shape.has_cname() => {
                self.take_fixed_cname(link, query, answer, presentation)
            }
            Some(answer) => self.reply(link.zone, query, answer, presentation),
            None => self.fail(link.zone, query, Outcome::BackendError),
        }
        self.state.buffer = buffer;
    }

    /// Whether no rule can change this answer, which holds for nearly all, and is found without reading a record.
    #[inline]
    fn is_final(&self, lookup: &Lookup, query: ClientQuery<'_>, answer: Answer<'_>) -> bool {
        let shape = &answer.shape;
        if shape.has_cname() {
            return false;
        }
        if shape.answer_count() > 0 {
            return !self.rules.can_hide_records
                || rtype::is_address(lookup.question.qtype())
                    && !shape.has_authorities()
                    && !shape.has_additionals();
        }
        !self.rules.can_hide_records
            && query.indirection.alias.is_none()
            && query.indirection.denial.is_none()
            && self.zones[lookup.zone].rules().fallback.is_none()
            && !self.rules.routes.has_zone_below(lookup.question.name())
    }

    fn take_answer(
        &mut self,
        lookup: &Lookup,
        query: ClientQuery<'_>,
        answer: Answer<'_>,
        presentation: Presentation,
    ) {
        self.with_link(lookup, query, |routing, link| {
            if answer.shape.has_cname() {
                routing.take_chain(link, query, answer, presentation);
            } else if answer.shape.answer_count() == 0 {
                routing.take_denial(link, lookup, query, answer, presentation);
            } else {
                routing.screen_and_reply(link, query, answer, presentation);
            }
        });
    }

    /// Calls `step` with the link that `lookup` was made for.
    fn with_link(
        &mut self,
        lookup: &Lookup,
        query: ClientQuery<'_>,
        step: impl FnOnce(&mut Self, &Link<'_>),
    ) {
        let rules = self.rules;
        let question = query.link_question();
        let Ok(route) = rules.routes.route(question.name()) else {
            // A reload has added the alias meanwhile.
            return self.fail(Some(lookup.zone), query, Outcome::NameTooLong);
        };
        let link = Link {
            question: &question,
            route: &route,
            trail: &lookup.trail,
            zone: Some(lookup.zone),
        };
        step(self, &link);
    }

    #[inline]
    fn reply(
        &mut self,
        zone: Option<ZoneKey>,
        query: ClientQuery<'_>,
        answer: Answer<'_>,
        presentation: Presentation,
    ) {
        let counts = self.zones.counts(query.counted_in(zone));
        self.outbox.answer(counts, query, answer, presentation);
    }

    /// Ends a query with an error, also after a CNAME: clients take a CNAME alone to mean "no such host".
    fn fail(&mut self, zone: Option<ZoneKey>, query: ClientQuery<'_>, outcome: Outcome) {
        self.outbox
            .fail(self.zones.counts(query.counted_in(zone)), query, outcome);
    }

    /// Ends a query at a name that the gateway does not resolve for this client. The CNAMEs that led there are still
    /// an answer, which the client can complete elsewhere.
    fn refuse(&mut self, zone: Option<ZoneKey>, query: ClientQuery<'_>, outcome: Outcome) {
        let mut earlier = query.indirection.clone();
        let Some(last) = earlier.cnames.pop() else {
            return self.fail(zone, query, outcome);
        };
        earlier.alias = last.alias;
        self.reply(
            last.zone,
            query.with(&earlier),
            last.answer.view(),
            last.presentation,
        );
    }
}

impl RouterState {
    fn next_rotation(&mut self, question: &Question) -> usize {
        self.rotations.resize(ROTATION_COUNTERS, 0);
        let hash = FixedState::default().hash_one(question.bytes());
        let counter = &mut self.rotations[hash as usize % ROTATION_COUNTERS];
        std::mem::replace(counter, counter.wrapping_add(1))
    }
}
