//! What `doctor` reports, step by step.

use serde::{Serialize, Serializer};

use crate::observe::Severity;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct StepFinding {
    pub step: &'static str,
    #[serde(serialize_with = "as_status_word")]
    pub status: Severity,
    pub message: String,
    pub remedy: Option<String>,
}

pub fn status_word(severity: Severity) -> &'static str {
    match severity {
        Severity::Note => "ok",
        Severity::Warning => "warning",
        Severity::Problem => "failure",
    }
}

fn as_status_word<S: Serializer>(severity: &Severity, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(status_word(*severity))
}

/// The remedy for whatever an ordinary user may not see.
pub(super) const AS_ROOT: &str = "sudo dnsgate doctor";

/// One step on a query's path, and what was found there.
pub(super) struct DoctorStep {
    name: &'static str,
    pub findings: Vec<StepFinding>,
}

impl DoctorStep {
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            findings: Vec::new(),
        }
    }

    pub fn ok(&mut self, message: impl ToString) {
        self.add(Severity::Note, message.to_string(), None);
    }

    /// The verdict of a step that found nothing else to say.
    pub fn or_ok(mut self, message: impl ToString) -> Self {
        if self.findings.is_empty() {
            self.ok(message);
        }
        self
    }

    pub fn warn(&mut self, message: impl ToString, remedy: impl ToString) {
        self.report(Severity::Warning, message, remedy);
    }

    pub fn fail(&mut self, message: impl ToString, remedy: impl ToString) {
        self.report(Severity::Problem, message, remedy);
    }

    pub fn report(&mut self, severity: Severity, message: impl ToString, remedy: impl ToString) {
        self.add(severity, message.to_string(), Some(remedy.to_string()));
    }

    pub fn turn_warnings_into_notes(&mut self) {
        for finding in &mut self.findings {
            if finding.status == Severity::Warning {
                finding.status = Severity::Note;
                finding.remedy = None;
            }
        }
    }

    fn add(&mut self, status: Severity, message: String, remedy: Option<String>) {
        let finding = StepFinding {
            step: self.name,
            status,
            message,
            remedy,
        };
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }
}

/// "a, b, c and 7 more", since a cause may have any number of instances.
pub(super) fn a_few<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let shown = items
        .by_ref()
        .take(5)
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Someone else's name, safe to paste into a shell as part of a remedy.
pub(super) fn shell_word(name: &str) -> String {
    if name
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c))
    {
        name.to_owned()
    } else {
        format!("'{}'", name.replace('\'', r"'\''"))
    }
}
