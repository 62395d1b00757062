//! One instance of a service, as Consul's health endpoints list it.

use serde::Deserialize;

/// Two lines of a terminal.
const MAX_OUTPUT_CHARACTERS: usize = 200;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Instance {
    node: Node,
    service: Service,
    checks: Vec<Check>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Node {
    node: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Service {
    tags: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Check {
    name: String,
    status: String,
    #[serde(default)]
    output: String,
}

impl Instance {
    pub fn tags(&self) -> impl Iterator<Item = &str> {
        self.service.tags.iter().flatten().map(String::as_str)
    }

    pub fn is_passing(&self) -> bool {
        self.checks.iter().all(|check| check.status == "passing")
    }

    /// Its checks in that state, if it has any.
    pub fn describe(&self, status: &str) -> Option<String> {
        let describe = |check: &Check| {
            let words = check
                .output
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ");
            let output: String = words.chars().take(MAX_OUTPUT_CHARACTERS).collect();
            format!(
                "check \"{}\" is {status}{}{output}",
                check.name,
                if output.is_empty() { "" } else { ": " }
            )
        };
        let checks: Vec<_> = self
            .checks
            .iter()
            .filter(|check| check.status == status)
            .map(describe)
            .collect();
        (!checks.is_empty()).then(|| format!("on {}, {}", self.node.node, checks.join("; ")))
    }
}
