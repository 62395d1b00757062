//! Who holds a port, as far as a process without root can tell: the socket's control group and its user.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use super::sockets::{self, Listener};

/// Where the unified hierarchy is on a hybrid host, and on any other.
const CGROUP_ROOTS: [&str; 2] = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"];
/// Deeper than a container in a pod in its slices.
const MAX_DEPTH: u32 = 8;

/// Such as `"dnsmasq.service" (user id 0)`.
pub fn describe(listener: &Listener) -> Option<String> {
    let (uid, cgroup_id) = sockets::user_and_cgroup(listener)?;
    let root = CGROUP_ROOTS
        .into_iter()
        .map(Path::new)
        .find(|root| root.exists());
    Some(
        match root
            .zip(cgroup_id)
            .and_then(|(root, id)| cgroup_name(root, id, MAX_DEPTH))
        {
            Some(unit) => format!("{unit:?} (user id {uid})"),
            None => format!("a process with user id {uid}"),
        },
    )
}

/// A control group's id is the inode of its folder.
fn cgroup_name(folder: &Path, id: u64, depth: u32) -> Option<String> {
    let entries = fs::read_dir(folder).ok()?.flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .find_map(|entry| {
            if entry.metadata().ok()?.ino() == id {
                return Some(entry.file_name().to_string_lossy().into_owned());
            }
            cgroup_name(&entry.path(), id, depth.checked_sub(1)?)
        })
}
