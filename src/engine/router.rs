//! A query's way from lookup to lookup: to its zone, through an alias, after a CNAME, and on to a fallback.
//!
//! Each lookup is an ordinary one, which shares flights and stored answers with every other query. What is particular
//! to one client, such as its spelling and the zones that it may use, is applied here, on the way in and out.

use std::{collections::VecDeque, sync::Arc};

use tracing::debug;

use super::{
    client::ClientQuery,
    flight::Waiter,
    indirection::{Cname, Indirection},
    keys::ZoneKey,
    lookup::Lookup,
    outbox::Outbox,
    outcome::Outcome,
    presentation::Presentation,
    zones::Zones,
};
use crate::{
    policy::{Alias, FixedName, FixedOrigin, FixedRecords, NameTooLong},
    wire::{self, Answer, Question, Trail, Ttl, rcode, rtype},
};

/// How many CNAMEs the gateway itself follows for one query. Real chains need one or two.
const MAX_CNAMES: usize = 8;

/// What a query is routed among, and where its reply goes.
pub(super) struct Scope<'a> {
    pub zones: &'a mut Zones,
    pub outbox: &'a mut Outbox,
}

/// Where an answer came from.
#[derive(Clone, Copy)]
struct Step<'a> {
    question: &'a Question,
    trail: &'a Trail,
    zone: Option<ZoneKey>,
    is_fixed: bool,
}

#[derive(Default)]
pub(super) struct Router {
    fixed: Arc<FixedRecords>,
    /// Rotates the fixed answers.
    fixed_uses: usize,
    buffer: Vec<u8>,
    /// Queries whose next lookup is due.
    continued: VecDeque<(Lookup, Waiter)>,
}

impl Router {
    pub fn set_fixed(&mut self, fixed: &FixedRecords) {
        if *self.fixed != *fixed {
            self.fixed = Arc::new(fixed.clone());
        }
    }

    pub fn next_continued(&mut self) -> Option<(Lookup, Waiter)> {
        self.continued.pop_front()
    }

    /// The lookup that answers a question, and the alias that it was asked under. `None` if the query needs none now.
    #[inline]
    pub fn route(
        &mut self,
        (mut question, trail): (Question, Trail),
        query: ClientQuery<'_>,
        scope: &mut Scope<'_>,
    ) -> Option<(Lookup, Option<Arc<Alias>>)> {
        let route = match scope.zones.routes().route(question.name(), &self.fixed) {
            Ok(route) => route,
            Err(NameTooLong) => return refuse(query, Outcome::NameTooLong, None, scope),
        };
        let (zone, is_fixed) = (
            route.zone.map(|position| scope.zones.key_at(position)),
            route.fixed.is_some(),
        );
        let alias = route.alias.map(|(alias, name)| {
            question = question.about(&name);
            alias.clone()
        });
        let guard = zone
            .map(|zone| scope.zones[zone].rules())
            .filter(|zone| !is_fixed || FixedRecords::are_guarded_by(&zone.name));
        if guard.is_some_and(|zone| !zone.admits(query.client.peer.ip())) {
            return refuse(query, Outcome::Denied, zone, scope);
        }
        if is_fixed {
            let indirection = Indirection {
                alias,
                ..query.indirection.clone()
            };
            let step = Step {
                question: &question,
                trail: &trail,
                zone,
                is_fixed,
            };
            self.answer_fixed(
                step,
                ClientQuery {
                    indirection: &indirection,
                    ..query
                },
                scope,
            );
            return None;
        }
        match zone {
            Some(zone) => Some((scope.zones.lookup_for(query, zone, question, trail), alias)),
            None => refuse(query, Outcome::NoZone, None, scope),
        }
    }

    fn answer_fixed(&mut self, step: Step<'_>, query: ClientQuery<'_>, scope: &mut Scope<'_>) {
        let (records, mut buffer) = (self.fixed.clone(), std::mem::take(&mut self.buffer));
        let name = records.get(step.question.name());
        let set = name.and_then(|name| name.set_for(step.question.qtype()));
        let (kind, data) = set.map_or(((0, 0), &[][..]), |set| {
            ((set.rtype().code(), set.ttl()), set.wire_data())
        });
        let is_override = matches!(
            name,
            Some(FixedName {
                origin: FixedOrigin::Override,
                ..
            })
        );
        let outcome = if is_override {
            Outcome::Override
        } else {
            Outcome::Fixed
        };
        let presentation = Presentation {
            rotation: self.fixed_uses,
            ..Presentation::plain(outcome, Ttl::Aged(0))
        };
        self.fixed_uses = self.fixed_uses.wrapping_add(usize::from(data.len() > 1));
        match wire::compose(&mut buffer, step.question, kind, data) {
            Some(answer) => self.follow_or_reply(step, query, (answer, presentation), scope),
            None => drop(refuse::<()>(query, Outcome::BackendError, step.zone, scope)),
        }
        self.buffer = buffer;
    }

    /// Takes a lookup's answer for one query, which ends unless another lookup must follow.
    #[inline]
    pub fn answer(
        &mut self,
        lookup: &Lookup,
        query: ClientQuery<'_>,
        (answer, presentation): (Answer<'_>, Presentation),
        scope: &mut Scope<'_>,
    ) {
        let is_denial = answer.shape.rcode == rcode::NXDOMAIN && answer.shape.answer_count() == 0;
        if !(is_denial && self.fall_back(lookup, query, scope)) {
            let step = Step {
                question: &lookup.question,
                trail: &lookup.trail,
                zone: Some(lookup.zone),
                is_fixed: false,
            };
            self.follow_or_reply(step, query, (answer, presentation), scope);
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
        // Passing on what this gateway has shed would hide Consul's names whenever it is busy.
        let is_backends = matches!(
            outcome,
            Outcome::BackendError | Outcome::Outage | Outcome::Timeout
        );
        if !(is_backends && self.fall_back(lookup, query, scope)) {
            refuse::<()>(query, outcome, Some(lookup.zone), scope);
        }
    }

    /// False if the zone has no fallback that this client may use.
    fn fall_back(
        &mut self,
        lookup: &Lookup,
        query: ClientQuery<'_>,
        Scope { zones, .. }: &mut Scope<'_>,
    ) -> bool {
        let fallback = zones[lookup.zone]
            .rules()
            .fallback
            .as_ref()
            .and_then(|name| zones.named(name));
        let Some(fallback) =
            fallback.filter(|&zone| zones[zone].rules().admits(query.client.peer.ip()))
        else {
            return false;
        };
        debug!(
            "{lookup}: asking the fallback zone {}",
            zones[fallback].rules().name
        );
        zones[lookup.zone].counters.fallbacks += 1;
        let deadline = query
            .indirection
            .deadline
            .or(Some(zones[lookup.zone].deadline_from(query.arrived)));
        let next = zones.lookup_for(
            query,
            fallback,
            lookup.question.clone(),
            lookup.trail.clone(),
        );
        self.continued.push_back((
            next,
            Waiter::of(
                query,
                Indirection {
                    deadline,
                    ..query.indirection.clone()
                },
            ),
        ));
        true
    }

    #[inline]
    fn follow_or_reply(
        &mut self,
        step: Step<'_>,
        query: ClientQuery<'_>,
        (answer, presentation): (Answer<'_>, Presentation),
        scope: &mut Scope<'_>,
    ) {
        match answer
            .shape
            .has_cname()
            .then(|| self.cname_target(step, query, answer, scope.zones))
            .flatten()
        {
            Some(target) => self.follow(step, query, (answer, presentation), target, scope),
            None => scope.outbox.answer(
                scope.zones.counts(query.counted_in(step.zone)),
                query,
                answer,
                presentation,
            ),
        }
    }

    /// The question that completes an answer, if the backend could not know it. A cloud forwarder will not follow a
    /// CNAME itself.
    fn cname_target(
        &self,
        step: Step<'_>,
        query: ClientQuery<'_>,
        answer: Answer<'_>,
        zones: &Zones,
    ) -> Option<Question> {
        let is_wanted = !matches!(step.question.qtype(), rtype::CNAME | rtype::ANY)
            && !answer.shape.is_truncated();
        let target = answer
            .dangling_target()
            .filter(|_| is_wanted && query.indirection.cnames.len() < MAX_CNAMES)?;
        let question = step.question.about(&target);
        let route = zones.routes().route(question.name(), &self.fixed).ok()?;
        let is_elsewhere = route
            .zone
            .is_some_and(|position| step.is_fixed || Some(zones.key_at(position)) != step.zone);
        (is_elsewhere || route.alias.is_some() || route.fixed.is_some()).then_some(question)
    }

    fn follow(
        &mut self,
        step: Step<'_>,
        query: ClientQuery<'_>,
        (answer, presentation): (Answer<'_>, Presentation),
        target: Question,
        scope: &mut Scope<'_>,
    ) {
        let mut indirection = query.indirection.clone();
        let alias = indirection.alias.take();
        indirection.cnames.push(Cname {
            answer: answer.to_owned(),
            presentation,
            alias,
            zone: step.zone,
        });
        if let Some(zone) = step.zone.filter(|_| !step.is_fixed) {
            scope.zones[zone].counters.cname_chases += 1;
            indirection
                .deadline
                .get_or_insert(scope.zones[zone].deadline_from(query.arrived));
        }
        let following = ClientQuery {
            indirection: &indirection,
            ..query
        };
        if let Some((lookup, alias)) = self.route((target, step.trail.clone()), following, scope) {
            debug!("{lookup}: the target of a CNAME");
            self.continued.push_back((
                lookup,
                Waiter::of(
                    query,
                    Indirection {
                        alias,
                        ..indirection
                    },
                ),
            ));
        }
    }
}

/// Ends a query whose lookup gave nothing. The CNAMEs that led there are still an answer.
fn refuse<T>(
    query: ClientQuery<'_>,
    outcome: Outcome,
    zone: Option<ZoneKey>,
    scope: &mut Scope<'_>,
) -> Option<T> {
    let counts = scope.zones.counts(query.counted_in(zone));
    let mut earlier = query.indirection.clone();
    match earlier.cnames.pop() {
        Some(Cname {
            answer,
            presentation,
            alias,
            ..
        }) => {
            let indirection = Indirection { alias, ..earlier };
            scope.outbox.answer(
                counts,
                ClientQuery {
                    indirection: &indirection,
                    ..query
                },
                answer.view(),
                presentation,
            );
        }
        None => scope.outbox.fail(counts, query, outcome),
    }
    None
}
