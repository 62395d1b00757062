//! One thing that `trace` or `doctor` has to say.

use serde::{Deserialize, Serialize};

use crate::backend::{BackendReport, BackendState, Cause};

/// The gravest sorts first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Problem,
    Warning,
    Note,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub severity: Severity,
    pub text: String,
    pub details: Vec<String>,
    pub remedy: Option<String>,
}

impl Finding {
    fn new(severity: Severity, text: impl Into<String>) -> Self {
        Self {
            severity,
            text: text.into(),
            details: Vec::new(),
            remedy: None,
        }
    }

    pub fn problem(text: impl Into<String>) -> Self {
        Self::new(Severity::Problem, text)
    }

    pub fn warning(text: impl Into<String>) -> Self {
        Self::new(Severity::Warning, text)
    }

    pub fn note(text: impl Into<String>) -> Self {
        Self::new(Severity::Note, text)
    }

    /// A backend's state and its reason. `subject` names the backend, or several that are in the same state.
    pub fn of_backend(subject: &str, backend: &BackendReport) -> Self {
        let severity = match backend.state() {
            BackendState::Good => Severity::Note,
            _ if backend.cause == Cause::NeverAnswered => Severity::Note,
            BackendState::Stale => Severity::Warning,
            BackendState::Down => Severity::Problem,
        };
        let text = format!("{subject} is {}: {}", backend.state(), backend.reason);
        Self {
            remedy: backend.remedy.clone(),
            ..Self::new(severity, text)
        }
    }

    pub fn remedy(self, remedy: impl Into<String>) -> Self {
        Self {
            remedy: Some(remedy.into()),
            ..self
        }
    }

    /// Adds up to `most` lines of detail, and a count of those left out.
    pub fn details(self, mut details: Vec<String>, most: usize) -> Self {
        let more = details.len().saturating_sub(most);
        details.truncate(most);
        if more > 0 {
            details.push(format!("and {more} more"));
        }
        Self { details, ..self }
    }
}
