//! The way from one link of a CNAME chain to the next. A cloud forwarder does not follow a CNAME, so the gateway does.
//!
//! A backend may have followed the chain already. Its answer is kept for as long as each link would be asked of the
//! same zone anyway, and is cut at the first link that would not.

use tracing::debug;

use super::{Indirection, Link, Routing, indirection::Cname};
use crate::{
    engine::{
        flight::Waiter,
        outbox::{Outcome, Presentation},
        query::ClientQuery,
    },
    policy::Route,
    wire::{
        Answer, Denial, MAX_CHAIN_LEN, NameBytes, Question, RecordEdit, RecordView, Section, Ttl,
        is_within, rtype,
    },
};

/// How many times the gateway itself follows a CNAME for one query. Real chains need one or two.
const MAX_FOLLOWED: usize = 8;

impl Routing<'_> {
    /// Takes a backend's answer that has a CNAME.
    pub(super) fn take_chain(
        &mut self,
        link: &Link<'_>,
        query: ClientQuery<'_>,
        answer: Answer<'_>,
        presentation: Presentation,
    ) {
        if self.rules.fixed.is_overridden(link.route) {
            // A resolver would keep this CNAME, and follow it past the override of another type.
            return self.deny(link, Denial::no_data(0), query, presentation);
        }
        let mut targets = answer.cname_targets().enumerate().peekable();
        while let Some((earlier, target)) = targets.next() {
            let Some(shown) = query.indirection.in_client_spelling(&target) else {
                return self.fail(link.zone, query, Outcome::NameTooLong);
            };
            let cnames = earlier + 1;
            if cnames == MAX_CHAIN_LEN {
                // Nothing past this point has been checked, and the chain is probably a loop.
                return self.cut(link, query, answer, presentation, cnames, None);
            }
            let is_dead_end = targets.peek().is_none() && !answer.has_data_for(&target);
            let stands = self.rules.routes.route(&shown).is_ok_and(|route| {
                self.is_left_to_backend(&route, &target, link, query)
                    && !(is_dead_end && self.has_later_step(&route, link))
            });
            if !stands {
                return self.cut(link, query, answer, presentation, cnames, Some(&shown));
            }
        }
        self.screen_and_reply(link, query, answer, presentation);
    }

    /// Takes an answer of the gateway's own that is one CNAME.
    pub(super) fn take_fixed_cname(
        &mut self,
        link: &Link<'_>,
        query: ClientQuery<'_>,
        answer: Answer<'_>,
        presentation: Presentation,
    ) {
        let target = answer.cname_targets().next();
        match target.and_then(|target| query.indirection.in_client_spelling(&target)) {
            Some(target) if is_followed(link, query) => {
                self.follow(link, query, answer, presentation, &target)
            }
            Some(_) => self.reply(link.zone, query, answer, presentation),
            None => self.fail(link.zone, query, Outcome::NameTooLong),
        }
    }

    /// Whether the steps before a lookup would leave a CNAME's target to the backend that has answered `link`, in the
    /// spelling that this backend gave. A target in no zone has no other source.
    fn is_left_to_backend(
        &self,
        route: &Route<'_>,
        spelled: &[u8],
        link: &Link<'_>,
        query: ClientQuery<'_>,
    ) -> bool {
        let fixed = &self.rules.fixed;
        (route.zone.is_none() || self.zone_of(route) == link.zone)
            && route.zone_spelling() == spelled
            && !self.is_closed(route, false, query)
            && !fixed.is_overridden(route)
            && fixed.answer(route, link.question.qtype()).is_none()
    }

    /// Whether a wildcard, a fallback or a repair could change its zone's denial of this name.
    fn has_later_step(&self, route: &Route<'_>, link: &Link<'_>) -> bool {
        let Some(zone) = self.zone_of(route) else {
            return false;
        };
        self.zones[zone].rules().fallback.is_some()
            || self
                .rules
                .fixed
                .is_known_to_exist(route, &self.rules.routes)
            || route.consul_name().is_some_and(|name| name.is_structural())
            || self
                .rules
                .fixed
                .answer_after_nxdomain(route, link.question.qtype())
                .is_some()
    }

    /// Keeps the first `cnames` links of a backend's answer, and goes on to `target` if there is one.
    fn cut(
        &mut self,
        link: &Link<'_>,
        query: ClientQuery<'_>,
        answer: Answer<'_>,
        presentation: Presentation,
        cnames: usize,
        target: Option<&[u8]>,
    ) {
        let mut owners = vec![
            Question::split(answer.question())
                .0
                .iter()
                .map(u8::to_ascii_lowercase)
                .collect(),
        ];
        owners.extend(answer.cname_targets().take(cnames - 1));
        let edit = |record| {
            if belongs_to(record, &owners) {
                RecordEdit::Keep
            } else {
                RecordEdit::Drop
            }
        };
        let edits: Vec<_> = answer.records().map(edit).collect();
        let Ok(mut kept) = self.state.rewriter.edit(answer, Ttl::Aged(0), &edits) else {
            return self.fail(link.zone, query, Outcome::BackendError);
        };
        kept.shape.end_at_cname();
        let kept = kept.to_owned();
        match (target, link.zone) {
            (Some(target), Some(zone)) if is_followed(link, query) => {
                self.zones[zone].counters.cname_chases += 1;
                let mut indirection = query.indirection.clone();
                indirection
                    .deadline
                    .get_or_insert(self.zones[zone].deadline_from(query.arrived));
                self.follow(
                    link,
                    query.with(&indirection),
                    kept.view(),
                    presentation,
                    target,
                );
            }
            _ => self.reply(link.zone, query, kept.view(), presentation),
        }
    }

    /// Begins the link for `target`, which is in the client's spelling and is where `answer` ends.
    fn follow(
        &mut self,
        link: &Link<'_>,
        query: ClientQuery<'_>,
        answer: Answer<'_>,
        presentation: Presentation,
        target: &[u8],
    ) {
        let mut indirection = Indirection {
            denial: None,
            ..query.indirection.clone()
        };
        let cname = Cname {
            answer: answer.to_owned(),
            target: target.into(),
            presentation,
            alias: indirection.alias.take(),
            zone: link.zone,
        };
        indirection.cnames.push(cname);
        let next = self.begin_link(
            link.question.about(target),
            link.trail.clone(),
            query.with(&indirection),
        );
        if let Some((lookup, alias)) = next {
            debug!("{lookup}: the target of a CNAME");
            indirection.alias = alias;
            self.state
                .continued
                .push_back((lookup, Waiter::of(query, indirection)));
        }
    }
}

/// A CNAME is itself the answer to these two types.
fn is_followed(link: &Link<'_>, query: ClientQuery<'_>) -> bool {
    !matches!(link.question.qtype(), rtype::CNAME | rtype::ANY)
        && query.indirection.cnames.len() < MAX_FOLLOWED
}

/// Whether a record is part of the links with these owners: their own, or a DNAME that one was made from.
fn belongs_to(record: RecordView<'_>, owners: &[NameBytes]) -> bool {
    if record.section != Section::Answer {
        return false;
    }
    let owner = record.owner();
    if record.covered_type() == rtype::DNAME {
        return owners.iter().any(|link| is_within(link, &owner));
    }
    owners.contains(&owner)
}
