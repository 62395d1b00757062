//! Runs `nft`. The nftables crate's own runner has no timeout and loses the error text.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use serde::Deserialize;
use serde_json::Value as Json;
use tokio::{io::AsyncWriteExt, process::Command};

use super::{Expected, Listing, Mode, NAME, Table};
use crate::config::NftablesConfig;

const TIMEOUT: Duration = Duration::from_secs(5);
/// An ordinary user's `PATH` often lacks them.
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

    pub async fn install(&self, table: &Table, old: Expected) -> Result<(), NftError> {
        self.commit(&table.replacement(old), old).await
    }

    pub async fn remove(&self, old: Expected) -> Result<(), NftError> {
        self.commit(&Table::removal(old), old).await
    }

    /// Our table, if it exists. Other tables are not listed, so nothing in them can get in the way.
    pub async fn ours(&self) -> Result<Option<Listing>, NftError> {
        Ok(self.objects("inet", NAME).await?.map(Listing::new))
    }

    /// Whether a redirect may be taking the traffic: a bypass, or the usual start-up script's table while ours is absent.
    pub async fn needs_handover(&self, ours: Option<&Listing>) -> bool {
        match ours {
            Some(listing) => listing.mode() != Mode::Serving,
            None => self
                .tables()
                .await
                .is_ok_and(|tables| tables.iter().any(|(_, name)| name == "dnsnat")),
        }
    }

    /// Whether another table, of nftables or of iptables-legacy, may translate what this host's own programs send.
    pub async fn has_local_nat(&self) -> bool {
        let has_legacy_nat = |family: &&str| match fs::read_to_string(format!(
            "/proc/self/net/{family}_tables_names"
        )) {
            Ok(names) => names.lines().any(|name| name == "nat"),
            // Only root may read it, but on most kernels it exists only once iptables-legacy has been used.
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        };
        if ["ip", "ip6"].iter().any(has_legacy_nat) {
            return true;
        }
        let chains = format!(
            "\n{}",
            self.run(&["list", "chains"], &[]).await.unwrap_or_default()
        );
        let mut others = chains
            .split("\ntable ")
            .filter(|table| !table.starts_with(&format!("inet {NAME} {{")));
        others.any(|table| table.contains("type nat hook output"))
    }

    /// Each table's family and name. This reads text, since nft 1.0.6 garbles the JSON of a table with flags.
    pub async fn tables(&self) -> Result<Vec<(String, String)>, NftError> {
        let text = self.run(&["list", "tables"], &[]).await?;
        let names = text
            .lines()
            .filter_map(|line| line.strip_prefix("table ")?.split_once(' '));
        Ok(names
            .map(|(family, name)| (family.to_owned(), name.to_owned()))
            .collect())
    }

    /// A table's objects: `None` if it does not exist, and none if nft's listing is not valid JSON.
    pub async fn objects(&self, family: &str, name: &str) -> Result<Option<Vec<Json>>, NftError> {
        #[derive(Default, Deserialize)]
        struct Document {
            nftables: Vec<Json>,
        }
        // As a JSON command, a table's name stays a name whatever it holds.
        let request = serde_json::json!({"nftables": [{"list": {"table": {"family": family, "name": name}}}]});
        match self
            .run(&["--json", "--file", "-"], request.to_string().as_bytes())
            .await
        {
            Ok(text) => Ok(Some(
                serde_json::from_str::<Document>(&text)
                    .unwrap_or_default()
                    .nftables,
            )),
            Err(NftError::Failed(message)) if message.contains("No such file or directory") => {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    async fn commit(&self, batch: &Json, old: Expected) -> Result<(), NftError> {
        match self
            .run(&["--json", "--file", "-"], batch.to_string().as_bytes())
            .await
        {
            Err(NftError::Failed(_))
                if old != Expected::Anything && old != self.ours().await?.as_ref().into() =>
            {
                Err(NftError::Overtaken)
            }
            result => result.map(drop),
        }
    }

    /// Looked up each time, so that installing the package repairs a running gateway.
    fn program(&self) -> PathBuf {
        let search = || {
            let path = env::var_os("PATH").unwrap_or_default();
            let folders = env::split_paths(&path).chain(SYSTEM_FOLDERS.map(PathBuf::from));
            folders
                .filter(|folder| folder.is_absolute())
                .map(|folder| folder.join("nft"))
                .find(|file| file.is_file())
        };
        self.program
            .clone()
            .or_else(search)
            .unwrap_or_else(|| Path::new(SYSTEM_FOLDERS[0]).join("nft"))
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
            tokio::join!(feed, child.wait_with_output()).1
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
        Err(
            match complaint.lines().find(|line| !line.trim().is_empty()) {
                _ if complaint.contains("Operation not permitted") => NftError::Denied,
                Some(line) => {
                    NftError::Failed(line.chars().filter(|c| !c.is_control()).take(300).collect())
                }
                None => NftError::Failed(output.status.to_string()),
            },
        )
    }
}
