use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    Warning,
    Failure,
}

impl Level {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Failure => "failure",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub step: &'static str,
    pub status: Level,
    pub message: String,
    pub remedy: Option<String>,
}

/// The remedy for whatever an ordinary user may not see.
pub(super) const AS_ROOT: &str = "sudo dnsgate doctor";

/// One step on a query's path, and what was found there.
pub(super) struct Step {
    name: &'static str,
    pub findings: Vec<Finding>,
}

impl Step {
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            findings: Vec::new(),
        }
    }

    pub fn ok(&mut self, message: impl ToString) {
        self.add(Level::Ok, message.to_string(), None);
    }

    /// The verdict of a step that found nothing else to say.
    pub fn or_ok(mut self, message: impl ToString) -> Self {
        if self.findings.is_empty() {
            self.ok(message);
        }
        self
    }

    pub fn warn(&mut self, message: impl ToString, remedy: impl ToString) {
        self.report(Level::Warning, message, remedy);
    }

    pub fn fail(&mut self, message: impl ToString, remedy: impl ToString) {
        self.report(Level::Failure, message, remedy);
    }

    pub fn report(&mut self, level: Level, message: impl ToString, remedy: impl ToString) {
        self.add(level, message.to_string(), Some(remedy.to_string()));
    }

    fn add(&mut self, status: Level, message: String, remedy: Option<String>) {
        let finding = Finding {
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
