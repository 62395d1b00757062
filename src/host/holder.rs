//! Who holds a port, as far as a process without root can tell: the socket's control group and its user.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use super::sockets::{self, HolderIds, Listener};

/// Where the unified hierarchy is on a hybrid host, and on any other.
const CGROUP_ROOTS: [&str; 2] = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"];
/// Deeper than a container in a pod in its slices.
const MAX_DEPTH: u32 = 8;

/// The holder in words, such as `"dnsmasq.service" (user id 0)`.
pub fn describe(listener: &Listener) -> Option<String> {
    let HolderIds { uid, cgroup_id } = sockets::holder_of(listener)?;
    let mut roots = CGROUP_ROOTS.into_iter().map(Path::new);
    if let Some(id) = cgroup_id
        && let Some(root) = roots.find(|root| root.exists())
        && let Some(unit) = cgroup_name(root, id, MAX_DEPTH)
    {
        return Some(format!("{unit:?} (user id {uid})"));
    }
    Some(format!("a process with user id {uid}"))
}

/// A control group's id is the inode of its folder.
fn cgroup_name(folder: &Path, id: u64, depth: u32) -> Option<String> {
    for entry in fs::read_dir(folder).ok()?.flatten() {
        if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            continue;
        }
        if entry.metadata().is_ok_and(|folder| folder.ino() == id) {
            return Some(entry.file_name().to_string_lossy().into_owned());
        }
        if depth > 0
            && let Some(name) = cgroup_name(&entry.path(), id, depth - 1)
        {
            return Some(name);
        }
    }
    None
}
