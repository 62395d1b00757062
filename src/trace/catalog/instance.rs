//! One instance of a service, as Consul's health endpoints list it.

use serde::Deserialize;

/// Two lines of a terminal.
const MAX_OUTPUT_CHARACTERS: usize = 200;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Instance {
    node: InstanceNode,
    service: InstanceService,
    checks: Vec<InstanceCheck>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct InstanceNode {
    node: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct InstanceService {
    tags: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct InstanceCheck {
    name: String,
    status: String,
    #[serde(default)]
    output: String,
}

impl Instance {
    pub fn tags(&self) -> impl Iterator<Item = &str> {
        self.service.tags.iter().flatten().map(String::as_str)
    }

    pub fn has_tag(&self, tag: &str) -> bool {
        self.tags().any(|own| own.eq_ignore_ascii_case(tag))
    }

    pub fn is_passing(&self) -> bool {
        self.checks.iter().all(|check| check.status == "passing")
    }

    /// The instance's checks that have this status, if there are any.
    pub fn describe(&self, status: &str) -> Option<String> {
        let in_state = self.checks.iter().filter(|check| check.status == status);
        let checks: Vec<_> = in_state.map(InstanceCheck::describe).collect();
        if checks.is_empty() {
            return None;
        }
        Some(format!("on {}, {}", self.node.node, checks.join("; ")))
    }
}

impl InstanceCheck {
    fn describe(&self) -> String {
        let Self {
            name,
            status,
            output,
        } = self;
        let words: Vec<_> = output.split_whitespace().collect();
        let output: String = words
            .join(" ")
            .chars()
            .take(MAX_OUTPUT_CHARACTERS)
            .collect();
        if output.is_empty() {
            format!("check \"{name}\" is {status}")
        } else {
            format!("check \"{name}\" is {status}: {output}")
        }
    }
}
