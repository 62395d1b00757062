//! The query log's file. It follows its path, so that a rotation needs no signal.

use std::{
    fs::{self, File, Metadata},
    io::{self, ErrorKind, Write},
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::PathBuf,
    time::SystemTime,
};

use super::{
    json::LineEncoder,
    writer::{Destination, Stream},
};
use crate::{
    config::Config,
    engine::{EventDetail, QueryEvent},
};

/// Names and clients are for the same people as the control socket.
const MODE: u32 = 0o640;

pub struct LogFile {
    path: PathBuf,
    open: Option<(File, FileId)>,
    encoder: LineEncoder,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct FileId {
    device: u64,
    inode: u64,
}

impl FileId {
    fn of(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
        }
    }
}

impl LogFile {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            open: None,
            encoder: LineEncoder::default(),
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

    /// As after a crash or a full disk. The torn line must not spoil the next.
    fn ends_within_a_line(&self, metadata: &Metadata) -> bool {
        let Some(last) = metadata.len().checked_sub(1).filter(|_| metadata.is_file()) else {
            return false;
        };
        let mut byte = [0];
        File::open(&self.path)
            .and_then(|file| file.read_exact_at(&mut byte, last))
            .is_ok()
            && byte != *b"\n"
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

impl Destination for LogFile {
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
        self.encoder.write(event, time, out);
    }

    fn prepare(&mut self) -> io::Result<Stream> {
        let at_path = fs::metadata(&self.path)
            .map(|metadata| FileId::of(&metadata))
            .ok();
        if self
            .open
            .as_ref()
            .is_some_and(|(_, id)| Some(*id) == at_path)
        {
            return Ok(Stream::Same);
        }
        // First, so that a deleted file gives its space back even if no new one can be made.
        self.open = None;
        self.open = Some(self.open().map_err(with_remedy)?);
        Ok(Stream::New)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.open
            .as_mut()
            .ok_or(ErrorKind::NotConnected)?
            .0
            .write(bytes)
    }

    fn reload(&mut self, _: &Config) {
        self.open = None;
    }
}
