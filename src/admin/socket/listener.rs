//! The socket's file: claiming it, and removing it afterwards.

use std::{
    fs::{self, Permissions},
    io::{self, ErrorKind},
    os::unix::{
        fs::{FileTypeExt, PermissionsExt},
        net::UnixListener,
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::host::FileId;

const MODE: u32 = 0o660;
const BACKLOG: i32 = 64;

/// Removes the file when dropped, unless another process has since put its own there.
pub struct SocketFile {
    path: PathBuf,
    id: FileId,
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if id_at(&self.path).is_ok_and(|found| found == self.id) {
            // A file left behind is replaced at the next start.
            let _ = fs::remove_file(&self.path);
        }
    }
}

pub fn listen(path: &Path) -> anyhow::Result<(UnixListener, SocketFile)> {
    let address = SockAddr::unix(path).context("a socket's path can have at most 107 bytes")?;
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
    }
    remove_if_stale(path, &address)?;
    let socket = unix_socket()?;
    socket.bind(&address)?;
    let file = SocketFile {
        path: path.to_owned(),
        id: id_at(path)?,
    };
    // Nobody can connect before `listen`, so the mode that the umask gave is never in force.
    fs::set_permissions(path, Permissions::from_mode(MODE))?;
    socket.listen(BACKLOG)?;
    Ok((socket.into(), file))
}

fn remove_if_stale(path: &Path, address: &SockAddr) -> anyhow::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        Err(error) => return Err(error.into()),
        Ok(found) if !found.file_type().is_socket() => {
            bail!("something that is not a socket is already there")
        }
        Ok(_) => {}
    }
    match unix_socket()?.connect(address) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(fs::remove_file(path)?),
        // A full backlog means a live listener too.
        Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error.into()),
        _ => bail!("another gateway is listening there"),
    }
}

fn unix_socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)
}

fn id_at(path: &Path) -> io::Result<FileId> {
    Ok(FileId::of(&fs::symlink_metadata(path)?))
}
