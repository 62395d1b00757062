//! A control group for one container. Two that shared one would end each other's services.

use std::fs;
use std::path::{Path, PathBuf};

/// The group's folder in each hierarchy that systemd uses to track processes.
pub struct Cgroup(Vec<PathBuf>);

impl Cgroup {
    pub fn create(name: &str) -> Self {
        let is_unified = Path::new("/sys/fs/cgroup/cgroup.procs").exists();
        let mut folders = Vec::new();
        for line in fs::read_to_string("/proc/self/cgroup").unwrap().lines() {
            let (root, own) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, "", own] if is_unified => ("/sys/fs/cgroup", own),
                [_, "", own] => ("/sys/fs/cgroup/unified", own),
                [_, "name=systemd", own] => ("/sys/fs/cgroup/systemd", own),
                _ => continue,
            };
            let parent = PathBuf::from(format!("{root}{own}"));
            if parent.is_dir() {
                fs::create_dir(parent.join(name)).unwrap();
                folders.push(parent.join(name));
            }
        }
        Self(folders)
    }

    /// Words that execute the command after them inside the group.
    pub fn prefix(&self) -> Vec<String> {
        let join = |folder: &PathBuf| format!("echo $$ >'{}/cgroup.procs'; ", folder.display());
        let script = self.0.iter().map(join).collect::<String>() + r#"exec "$@""#;
        ["sh", "-ec", &script, "sh"].map(String::from).into()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.0.iter().for_each(|folder| remove(folder));
    }
}

fn remove(folder: &Path) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.path().is_dir())
        .for_each(|entry| remove(&entry.path()));
    let _ = fs::remove_dir(folder);
}
