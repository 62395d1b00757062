//! The records that a backend adds to what was asked: the addresses of SRV targets, and name servers with their glue.
//!
//! Clients use and keep those too, so they obey access lists, overrides and fixed records as an answer does.

use super::{Link, NameRules, Routing};
use crate::{
    engine::{
        outbox::{Outcome, Presentation},
        query::ClientQuery,
    },
    policy::FixedContent,
    wire::{Answer, Denial, RecordEdit, RecordView, Section, Ttl, is_within, rtype},
};

impl<'a> Routing<'a> {
    pub(super) fn screen_and_reply(
        &mut self,
        link: &Link<'_>,
        query: ClientQuery<'_>,
        answer: Answer<'_>,
        presentation: Presentation,
    ) {
        let is_kept = |record| self.edit_of(record, link, query) == RecordEdit::Keep;
        if !self.rules.can_hide_records || answer.records().all(is_kept) {
            return self.reply(link.zone, query, answer, presentation);
        }
        let edits = self.edits_of(answer, link, query);
        let answers = &edits[..answer.shape.answer_count().into()];
        if !answers.is_empty() && answers.iter().all(|&edit| edit == RecordEdit::Drop) {
            let no_data = Denial::no_data(presentation.ttl.of(answer.shape.ttl));
            return self.deny(link, no_data, query, presentation);
        }
        let mut rewriter = std::mem::take(&mut self.state.rewriter);
        match rewriter.edit(answer, presentation.ttl, &edits) {
            Ok(edited) => {
                let presentation = Presentation {
                    ttl: Ttl::Aged(0),
                    ..presentation
                };
                self.reply(link.zone, query, edited, presentation);
            }
            Err(_) => self.fail(link.zone, query, Outcome::BackendError),
        }
        self.state.rewriter = rewriter;
    }

    /// One for each record. A set is replaced once, and the glue of a dropped name server goes with it.
    fn edits_of(
        &self,
        answer: Answer<'_>,
        link: &Link<'_>,
        query: ClientQuery<'_>,
    ) -> Vec<RecordEdit<'a>> {
        let mut replaced = foldhash::HashSet::default();
        let mut dropped_servers = foldhash::HashSet::default();
        let mut edits = Vec::new();
        for record in answer.records() {
            let mut edit = self.edit_of(record, link, query);
            if edit == RecordEdit::Drop && record.rtype() == rtype::NS {
                dropped_servers.extend(record.target());
            }
            let is_glue =
                record.section == Section::Additional && dropped_servers.contains(&record.owner());
            let is_repeat = matches!(edit, RecordEdit::Replace { .. })
                && !replaced.insert((record.owner(), record.rtype()));
            if is_glue || is_repeat {
                edit = RecordEdit::Drop;
            }
            edits.push(edit);
        }
        edits
    }

    fn edit_of(
        &self,
        record: RecordView<'_>,
        link: &Link<'_>,
        query: ClientQuery<'_>,
    ) -> RecordEdit<'a> {
        let NameRules { routes, fixed, .. } = self.rules;
        let rtype = record.covered_type();
        let was_asked = record.section == Section::Answer
            && (rtype == link.question.qtype() || rtype == rtype::CNAME)
            && record.is_about_question();
        // An SOA, and the proofs beside it, lead no client anywhere.
        let is_bookkeeping =
            rtype == rtype::SOA || record.section == Section::Authority && rtype != rtype::NS;
        if was_asked || is_bookkeeping {
            return RecordEdit::Keep;
        }
        let Some(owner) = query.indirection.in_client_spelling(&record.owner()) else {
            return RecordEdit::Keep;
        };
        if rtype == rtype::NS {
            // A resolver that learns of Consul's own servers stops asking those of the fixed NS records.
            let is_superseded = fixed
                .delegation(link.route, routes)
                .is_some_and(|top| owner[..] == *top || !is_within(&owner, top));
            return if is_superseded {
                RecordEdit::Drop
            } else {
                RecordEdit::Keep
            };
        }
        let Ok(route) = routes.route(&owner) else {
            return RecordEdit::Keep;
        };
        let own = fixed.answer(&route, rtype);
        if self.is_closed(&route, own.is_some(), query) {
            return RecordEdit::Drop;
        }
        match own.map(|own| own.content) {
            None => RecordEdit::Keep,
            Some(FixedContent::Records { set, .. })
                if record.section == Section::Additional
                    && rtype::is_address(record.rtype())
                    && set.rtype().code() == rtype =>
            {
                RecordEdit::Replace {
                    ttl: set.ttl(),
                    data: set.wire_data(),
                }
            }
            Some(_) => RecordEdit::Drop,
        }
    }
}
