//! Child processes: short commands, and servers that die with their fixture.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::{env, fmt, fs};

use super::wait::wait_for;

/// `program` behind a `prefix` such as `ip netns exec vm1`, without the developer's own settings.
pub fn command(prefix: &[String], program: impl AsRef<OsStr>) -> Command {
    let mut words = prefix.iter().map(OsStr::new).chain([program.as_ref()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).stdin(Stdio::null());
    for (key, _) in env::vars_os() {
        let text = key.to_string_lossy();
        let ours = ["DNSGATE_", "CONSUL_", "NOTIFY_SOCKET", "JOURNAL_STREAM"];
        if ours.iter().any(|start| text.starts_with(start)) {
            command.env_remove(&key);
        }
    }
    command
}

/// A command that has ended. Its `Display` form suits an assertion's message.
#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    pub fn success(&self) -> bool {
        self.status.success()
    }
}

impl fmt::Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.status)?;
        write!(f, "-- stdout\n{}-- stderr\n{}", self.stdout, self.stderr)
    }
}

#[track_caller]
pub fn run(command: &mut Command) -> Finished {
    let output = match command.output() {
        Ok(output) => output,
        Err(error) => panic!("cannot run {command:?}: {error}"),
    };
    Finished {
        status: output.status,
        stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    }
}

/// Runs a command that must succeed, and returns its standard output.
#[track_caller]
pub fn run_ok(command: &mut Command) -> String {
    let finished = run(command);
    assert!(finished.success(), "{command:?}: {finished}");
    finished.stdout
}

/// A server that appends its output to a file, and is killed when dropped.
pub struct Process(Mutex<Child>);

impl Process {
    pub fn spawn(command: &mut Command, log: &Path) -> Self {
        let log = fs::File::options().create(true).append(true).open(log);
        let log = log.unwrap();
        match command.stdout(log.try_clone().unwrap()).stderr(log).spawn() {
            Ok(child) => Self(Mutex::new(child)),
            Err(error) => panic!("cannot start {command:?}: {error}"),
        }
    }

    pub fn pid(&self) -> u32 {
        self.0.lock().unwrap().id()
    }

    /// Sends a signal by name, such as `"TERM"`.
    #[track_caller]
    pub fn signal(&self, signal: &str) {
        // Once the child is reaped, its id may belong to a stranger.
        assert_eq!(self.exit_status(), None, "the process has ended");
        let kill = format!("kill -s {signal} {}", self.pid());
        run_ok(command(&[], "sh").args(["-c", &kill]));
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.0.lock().unwrap().try_wait().unwrap()
    }

    #[track_caller]
    pub fn wait_exit(&self) -> ExitStatus {
        wait_for("the process to end", || self.exit_status())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(child) = self.0.get_mut() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

pub(super) fn read_log(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// Adds the end of a server's log to the output of a test that is failing.
pub(super) fn show_log_on_failure(server: impl fmt::Display, path: &Path) {
    if std::thread::panicking() {
        let log = read_log(path);
        let lines: Vec<_> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(60)..].join("\n");
        eprintln!("---- log of {server}\n{tail}");
    }
}
