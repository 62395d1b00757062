//! Finds out whether a backend has the API that its zone only implies.
//!
//! Rounds leave that API alone until it has answered, so that a firewall before its port cannot slow them. Once it has,
//! they rely on it as on a configured one, through restarts too, until it has failed for long beside working DNS.

use std::time::Duration;

use tokio::{
    task::JoinSet,
    time::{Instant, timeout},
};

use crate::{
    backend::{Contact, Observation},
    config::HealthConfig,
    consul::{AgentClient, ApiError},
};

/// How long a round waits for the API of a backend that is new or just back, and so may be replaying its log.
const ROUND_WAIT: Duration = Duration::from_millis(100);
/// For how many replies a backend counts as just back. An agent opens its DNS port before its HTTP port.
const REPLIES_WHEN_BACK: u32 = 3;
/// After those replies, the backend's API is tried once in this many probe intervals.
const INTERVALS: u32 = 5;
/// Longer than a restarted server is kept out of use while its API is silent.
const GIVEN_UP_AFTER: Duration = Duration::from_secs(15);

pub struct ImpliedApi {
    agent: AgentClient,
    health: HealthConfig,
    /// The API has answered, and has not been given up since.
    answers: bool,
    /// How long a round waits for an attempt, while the backend is just back.
    wait: Duration,
    /// The last failure.
    error: Option<ApiError>,
    /// Holds the one attempt that is under way.
    attempt: JoinSet<Result<(), ApiError>>,
    next_attempt: Instant,
    /// Rounds in a row in which the backend's DNS replied.
    replies: u32,
    failing_since: Option<Instant>,
}

impl ImpliedApi {
    /// `answers` is what was known before a reload.
    pub fn new(agent: AgentClient, health: HealthConfig, answers: bool) -> Self {
        Self {
            agent,
            health,
            answers,
            wait: ROUND_WAIT,
            error: None,
            attempt: JoinSet::new(),
            next_attempt: Instant::now(),
            replies: 0,
            failing_since: None,
        }
    }

    /// For a command, which has only one round.
    pub fn patient(self) -> Self {
        Self {
            wait: self.health.timeout * 2,
            ..self
        }
    }

    pub fn agent(&self) -> AgentClient {
        self.agent.clone()
    }

    /// A step of each round. Returns whether the API has just been found to answer.
    pub async fn try_api(&mut self) -> bool {
        if self.answers {
            return false;
        }
        let is_just_back = self.replies < REPLIES_WHEN_BACK;
        let is_due = is_just_back || Instant::now() >= self.next_attempt;
        if let Some(Ok(outcome)) = self.attempt.try_join_next() {
            self.record(outcome);
        }
        if !self.answers && is_due && self.attempt.is_empty() {
            self.next_attempt = Instant::now() + self.health.interval * INTERVALS;
            self.attempt
                .spawn(attempt(self.agent.clone(), self.health.timeout));
            if is_just_back
                && let Ok(Some(Ok(outcome))) = timeout(self.wait, self.attempt.join_next()).await
            {
                self.record(outcome);
            }
        }
        self.answers
    }

    fn record(&mut self, outcome: Result<(), ApiError>) {
        self.answers = outcome.is_ok();
        self.error = outcome.err();
    }

    /// The last step of each round. Returns whether the API is not to be used any more. Only the API can clear a
    /// backend that it has shown to be stale, so it is kept while the backend `is_stale`.
    pub fn gives_up_after(&mut self, seen: &Observation, is_stale: bool) -> bool {
        self.replies = match seen.contact {
            Contact::Replied => self.replies.saturating_add(1),
            Contact::Unknown => self.replies,
            Contact::PortClosed | Contact::Silent => 0,
        };
        let error = match seen.api.as_ref().map(|api| &api.reading) {
            Some(Err(error)) if seen.probes.is_ok() && !comes_from_consul(error) && !is_stale => {
                error
            }
            _ => {
                self.failing_since = None;
                return false;
            }
        };
        let since = self.failing_since.get_or_insert_with(Instant::now);
        if since.elapsed() > GIVEN_UP_AFTER {
            self.record(Err(error.clone()));
        }
        !self.answers
    }

    /// Why the API is not used, once that is known.
    pub fn failure(&self) -> Option<String> {
        let error = self.error.as_ref()?;
        Some(format!("the HTTP API at {} {error}", self.agent))
    }
}

async fn attempt(agent: AgentClient, limit: Duration) -> Result<(), ApiError> {
    match agent.freshness(limit).await {
        Ok(reply) => reply.required_index().map(drop),
        Err(error) if comes_from_consul(&error) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Whether the error tells of an agent's state, rather than of a port that the gateway cannot use.
fn comes_from_consul(error: &ApiError) -> bool {
    matches!(error, ApiError::Status { code: 500, .. }) || error.is_withheld()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{backend::ApiObservation, config::ConsulConfig};

    #[test]
    fn an_api_that_has_long_timed_out_is_given_up_unless_it_left_its_backend_stale() {
        let seen = Observation {
            contact: Contact::Replied,
            probes: Ok(Duration::ZERO),
            failed_canaries: Vec::new(),
            edns: None,
            api: Some(ApiObservation {
                url: String::new(),
                reading: Err(ApiError::Timeout),
            }),
        };
        for is_stale in [false, true] {
            let agent = AgentClient::new(&ConsulConfig::default()).unwrap();
            let mut api = ImpliedApi::new(agent, HealthConfig::default(), true);
            api.failing_since = Some(Instant::now() - GIVEN_UP_AFTER * 2);
            assert_eq!(api.gives_up_after(&seen, is_stale), !is_stale);
        }
    }
}
