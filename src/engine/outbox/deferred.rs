//! Large replies to stream clients. Thousands may wait for one answer, so they share it until each can take its own.

use std::sync::{Arc, Weak};

use crate::{
    engine::query::ClientQuery,
    wire::{self, Answer, Edits, Opt, OwnedAnswer, QuestionBytes, Request, Summary, Ttl},
};

/// A smaller reply is written at once. All the waiters that a zone admits by default then take 32 MiB.
pub(super) const LARGE_ANSWER: usize = 2048;
/// How many different answers are recognised when they come again.
const RECENT_ANSWERS: usize = 8;

#[derive(Debug)]
pub struct DeferredReply {
    answer: Arc<OwnedAnswer>,
    request: Request,
    question: QuestionBytes,
    ttl: Ttl,
    rotation: usize,
    opt: Opt<'static>,
    nsid: Option<Box<[u8]>>,
}

impl DeferredReply {
    pub fn write(&self, out: &mut Vec<u8>) {
        let opt = Opt {
            nsid: self.nsid.as_deref(),
            ..self.opt
        };
        let edits = Edits {
            limit: u16::MAX.into(),
            ttl: self.ttl,
            rotation: self.rotation,
            subset: None,
            opt,
        };
        wire::write_answer(
            out,
            &self.request,
            &self.question,
            self.answer.view(),
            &edits,
        );
    }

    pub fn size(&self) -> usize {
        self.answer.view().size()
    }

    /// The size, divided among the replies that now share the answer.
    pub fn share_of_size(&self) -> usize {
        size_of::<Self>() + self.size() / Arc::strong_count(&self.answer)
    }

    /// The memory that these replies would keep if no others shared their answers.
    pub fn size_together<'a>(replies: impl Iterator<Item = &'a Self>) -> usize {
        let mut previous = None;
        let mut size = 0;
        for reply in replies {
            size += size_of::<Self>();
            let answer = Some(Arc::as_ptr(&reply.answer));
            if answer != previous {
                size += reply.size();
            }
            previous = answer;
        }
        size
    }

    /// What [`DeferredReply::write`] gives, unless the answer is so near 64 KiB that the OPT record displaces some.
    pub(super) fn summary(&self) -> Summary {
        let shape = self.answer.view().shape;
        Summary {
            rcode: shape.rcode,
            answers: shape.answer_count(),
            truncated: shape.is_truncated(),
        }
    }
}

/// The answers of the latest deferred replies, for as long as those wait.
#[derive(Debug, Default)]
pub(super) struct SharedAnswers([Weak<OwnedAnswer>; RECENT_ANSWERS]);

impl SharedAnswers {
    pub fn defer(
        &mut self,
        query: ClientQuery<'_>,
        answer: Answer<'_>,
        edits: &Edits<'_>,
    ) -> DeferredReply {
        let Opt {
            udp_size,
            scoped,
            extended_error,
            nsid,
        } = edits.opt;
        DeferredReply {
            answer: self.share(answer),
            request: *query.request,
            question: query.question.into(),
            ttl: edits.ttl,
            rotation: edits.rotation,
            opt: Opt {
                udp_size,
                scoped,
                extended_error,
                nsid: None,
            },
            nsid: nsid.map(Into::into),
        }
    }

    fn share(&mut self, answer: Answer<'_>) -> Arc<OwnedAnswer> {
        for recent in self.0.iter().filter_map(Weak::upgrade) {
            if recent.view().has_same_content_as(&answer) {
                return recent;
            }
        }
        let shared = Arc::new(answer.ready_to_rotate().to_owned());
        self.0.rotate_right(1);
        self.0[0] = Arc::downgrade(&shared);
        shared
    }
}
