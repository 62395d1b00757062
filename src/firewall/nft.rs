//! Runs `nft`. The nftables crate's own runner has no timeout and loses the error text.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use serde::Deserialize;
use serde_json::Value as Json;
use tokio::{
    io::AsyncWriteExt,
    process::Command,
    task::{JoinError, spawn_blocking},
};

use super::{Expected, NAME, NftTable, TableListing, foreign::ForeignTable};
use crate::{config::NftablesConfig, text::excerpt};

const TIMEOUT: Duration = Duration::from_secs(5);
/// Where nft is usually installed. An ordinary user's `PATH` often lacks these folders.
const SYSTEM_FOLDERS: [&str; 3] = ["/usr/sbin", "/sbin", "/usr/local/sbin"];

#[derive(Debug, thiserror::Error)]
pub enum NftError {
    #[error("{0} was not found; install the nftables package, or set nftables.program")]
    Missing(PathBuf),
    #[error("cannot run {0}: {1}; check nftables.program")]
    Unusable(PathBuf, io::Error),
    #[error(
        "{0} timed out after {TIMEOUT:?} and was killed; see whether `nft list tables` hangs too"
    )]
    TimedOut(PathBuf),
    #[error(
        "nft lacks permission (Operation not permitted); run as root, or grant CAP_NET_ADMIN as an ambient capability"
    )]
    Denied,
    #[error("someone else replaced the table at the same moment")]
    Overtaken,
    #[error("nft failed: {0}")]
    Failed(String),
    #[error("nft's listing could not be read: {0}")]
    Interrupted(#[from] JoinError),
}

/// Another program's table, as `nft list chains` prints it.
pub struct Outline {
    family: String,
    name: String,
    chains: String,
}

impl Outline {
    pub(super) fn has_nat(&self, hook: &str) -> bool {
        self.chains.contains(&format!("type nat hook {hook} "))
    }
}

/// The tables of the kernel's older packet filter, which nft does not show. `family` is `ip` or `ip6`.
pub fn legacy_tables(family: &str) -> io::Result<Vec<String>> {
    match fs::read_to_string(format!("/proc/self/net/{family}_tables_names")) {
        Ok(names) => Ok(names.lines().map(str::to_owned).collect()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Nft {
    program: Option<PathBuf>,
}

impl Nft {
    pub fn new(config: &NftablesConfig) -> Self {
        Self {
            program: config.program.clone(),
        }
    }

    pub async fn install(&self, table: &NftTable, old: Expected) -> Result<(), NftError> {
        self.commit(&table.replacement(old), old).await
    }

    pub async fn remove(&self, old: Expected) -> Result<(), NftError> {
        self.commit(&NftTable::removal(old), old).await
    }

    /// Our table, if it exists. Other tables are not listed, so nothing in them can get in the way.
    pub async fn ours(&self) -> Result<Option<TableListing>, NftError> {
        Ok(self.objects("inet", NAME).await?.map(TableListing::new))
    }

    /// The other tables that see IP packets. This reads text, since nft 1.0.6 garbles the JSON of a table with flags.
    pub async fn other_tables(&self) -> Result<Vec<Outline>, NftError> {
        let text = format!("\n{}", self.run(&["list", "chains"], &[]).await?);
        let mut outlines = Vec::new();
        for table in text.split("\ntable ") {
            if let Some((heading, chains)) = table.split_once(" {")
                && let Some((family, name)) = heading.split_once(' ')
                && ["ip", "ip6", "inet"].contains(&family)
                && (family, name) != ("inet", NAME)
            {
                outlines.push(Outline {
                    family: family.into(),
                    name: name.into(),
                    chains: chains.into(),
                });
            }
        }
        Ok(outlines)
    }

    /// Reads the rules of these tables, skipping any that no longer exists.
    pub async fn read_tables(&self, outlines: Vec<Outline>) -> Result<Vec<ForeignTable>, NftError> {
        let mut tables = Vec::new();
        for Outline { family, name, .. } in outlines {
            let objects = match self.objects(&family, &name).await {
                Ok(Some(objects)) => objects,
                Ok(None) => continue,
                // A table that nft chokes on says nothing about the rest.
                Err(NftError::Failed(_)) => Vec::new(),
                Err(error) => return Err(error),
            };
            tables.push(ForeignTable::new(family, name, objects));
        }
        Ok(tables)
    }

    /// A table's objects: `None` if it does not exist, and an empty list if nft's listing is not valid JSON.
    async fn objects(&self, family: &str, name: &str) -> Result<Option<Vec<Json>>, NftError> {
        #[derive(Default, Deserialize)]
        struct Document {
            nftables: Vec<Json>,
        }
        // As a JSON command, a table's name stays a name whatever it holds.
        let request = serde_json::json!({"nftables": [{"list": {"table": {"family": family, "name": name}}}]});
        let text = match self.run_json(&request).await {
            Err(NftError::Failed(message)) if message.contains("No such file or directory") => {
                return Ok(None);
            }
            listed => listed?,
        };
        // Another program's table may have megabytes.
        let parse = move || serde_json::from_str::<Document>(&text).unwrap_or_default();
        Ok(Some(spawn_blocking(parse).await?.nftables))
    }

    async fn commit(&self, batch: &Json, old: Expected) -> Result<(), NftError> {
        let Err(error) = self.run_json(batch).await else {
            return Ok(());
        };
        // nft's message does not say whether the transaction failed for meeting another table than the expected one.
        if matches!(error, NftError::Failed(_)) && old != Expected::Anything {
            let found = Expected::from(self.ours().await?.as_ref());
            if found != old {
                return Err(NftError::Overtaken);
            }
        }
        Err(error)
    }

    async fn run_json(&self, commands: &Json) -> Result<String, NftError> {
        let input = commands.to_string();
        self.run(&["--json", "--file", "-"], input.as_bytes()).await
    }

    /// The program is looked up each time, so that installing the package repairs a running gateway.
    fn program(&self) -> PathBuf {
        if let Some(program) = &self.program {
            return program.clone();
        }
        let path = env::var_os("PATH").unwrap_or_default();
        for folder in env::split_paths(&path).chain(SYSTEM_FOLDERS.map(PathBuf::from)) {
            let program = folder.join("nft");
            if folder.is_absolute() && program.is_file() {
                return program;
            }
        }
        Path::new(SYSTEM_FOLDERS[0]).join("nft")
    }

    async fn run(&self, arguments: &[&str], input: &[u8]) -> Result<String, NftError> {
        let program = self.program();
        let exchange = async {
            let mut command = Command::new(&program);
            // Errors are told apart by their words. A terminal's Ctrl-C is for the gateway alone.
            command
                .args(arguments)
                .env("LC_ALL", "C")
                .process_group(0)
                .kill_on_drop(true);
            let mut child = command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()?;
            let stdin = child.stdin.take();
            let feed = async move {
                if let Some(mut stdin) = stdin {
                    // If nft stops reading, its own message says why.
                    let _ = stdin.write_all(input).await;
                }
            };
            let ((), output) = tokio::join!(feed, child.wait_with_output());
            output
        };
        let output = match tokio::time::timeout(TIMEOUT, exchange).await {
            Ok(Ok(output)) => output,
            Ok(Err(error)) if error.kind() == io::ErrorKind::NotFound => {
                return Err(NftError::Missing(program));
            }
            Ok(Err(error)) => return Err(NftError::Unusable(program, error)),
            Err(_) => return Err(NftError::TimedOut(program)),
        };
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }
        let complaint = String::from_utf8_lossy(&output.stderr);
        if complaint.contains("Operation not permitted") {
            return Err(NftError::Denied);
        }
        let cause = match complaint.lines().find(|line| !line.trim().is_empty()) {
            Some(line) => excerpt(line),
            None => output.status.to_string(),
        };
        Err(NftError::Failed(cause))
    }
}
