//! The query log's file. The writer follows the path, so that a rotation needs no signal.

use std::{
    fs::{self, File, Metadata},
    io::{self, ErrorKind, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::PathBuf,
    time::SystemTime,
};

use super::{
    json::LineEncoder,
    writer::{LogDestination, Opened},
};
use crate::{
    config::Config,
    engine::{EventDetail, QueryEvent},
    host::FileId,
    observe::services::ServiceReader,
};

/// The log shows names and clients, so like the control socket it is only for the user and the group.
const MODE: u32 = 0o640;

pub struct LogFile {
    path: PathBuf,
    open: Option<(File, FileId)>,
    encoder: LineEncoder,
    services: ServiceReader,
}

impl LogFile {
    pub fn new(path: PathBuf, services: ServiceReader) -> Self {
        Self {
            path,
            open: None,
            encoder: LineEncoder::default(),
            services,
        }
    }

    fn open(&self) -> io::Result<(File, FileId)> {
        let mut file = File::options()
            .append(true)
            .create(true)
            .mode(MODE)
            .open(&self.path)?;
        let metadata = file.metadata()?;
        if self.ends_within_a_line(&metadata) {
            file.write_all(b"\n")?;
        }
        Ok((file, FileId::of(&metadata)))
    }

    /// A crash or a full disk can leave half a line, which must not spoil the next entry.
    fn ends_within_a_line(&self, metadata: &Metadata) -> bool {
        if !metadata.is_file() || metadata.len() == 0 {
            return false;
        }
        let mut last = [0];
        let read = File::open(&self.path)
            .and_then(|file| file.read_exact_at(&mut last, metadata.len() - 1));
        read.is_ok() && last != *b"\n"
    }
}

fn with_remedy(error: io::Error) -> io::Error {
    let remedy = match error.kind() {
        ErrorKind::NotFound => "create its folder",
        ErrorKind::PermissionDenied => "let the gateway's user write there",
        ErrorKind::ReadOnlyFilesystem => {
            "use /var/log/dnsgate, or add the folder to the unit's ReadWritePaths"
        }
        ErrorKind::IsADirectory => "name a file in it",
        _ => return error,
    };
    io::Error::other(format!("{error}; {remedy}"))
}

impl LogDestination for LogFile {
    fn key(&self) -> &'static str {
        "file"
    }

    fn target(&self) -> String {
        self.path.display().to_string()
    }

    fn detail(&self) -> EventDetail {
        EventDetail::Summary
    }

    fn encode(&mut self, event: QueryEvent<'_>, time: SystemTime, out: &mut Vec<u8>) {
        let service = self.services.service(event.name);
        self.encoder.write(event, service.as_deref(), time, out);
    }

    fn prepare(&mut self) -> io::Result<Opened> {
        if let Some((_, id)) = &self.open
            && fs::metadata(&self.path).is_ok_and(|at_path| FileId::of(&at_path) == *id)
        {
            return Ok(Opened::Before);
        }
        // The old file is closed first, so that a deleted file gives its space back even if no new one can be made.
        self.open = None;
        self.open = Some(self.open().map_err(with_remedy)?);
        Ok(Opened::Anew)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (file, _) = self.open.as_mut().ok_or(ErrorKind::NotConnected)?;
        file.write(bytes)
    }

    fn reload(&mut self, _: &Config) {
        self.open = None;
    }
}
