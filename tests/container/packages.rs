//! The deb, the rpm and the image of the binary under test.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::support::{command, run_ok};

const BINARY: &str = env!("CARGO_BIN_EXE_dnsgate");

pub fn project_file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub struct Packages {
    pub deb: PathBuf,
    pub rpm: PathBuf,
    pub image: PathBuf,
}

impl Packages {
    /// Runs `packaging/build`, unless another test has since the last edit. A higher revision is an upgrade.
    pub fn build(revision: u32) -> Self {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("packages-{revision}"));
        fs::create_dir_all(&folder).unwrap();
        let lock = fs::File::create(folder.join("lock")).unwrap();
        lock.lock().unwrap();

        let inputs = [BINARY, "packaging", "systemd", "docs"].map(project_file);
        let (stamp, state) = (
            folder.join("inputs"),
            format!("{:?}", inputs.map(|input| last_change(&input))),
        );
        let listing = folder.join("listing");
        if fs::read_to_string(&stamp).ok().as_ref() != Some(&state) {
            let mut build = command(&[], project_file("packaging/build"));
            build
                .args([
                    "--fast",
                    "--binary",
                    BINARY,
                    "--revision",
                    &revision.to_string(),
                    "--output",
                ])
                .arg(&folder);
            fs::write(&listing, run_ok(&mut build)).unwrap();
            fs::write(stamp, state).unwrap();
        }
        let listing = fs::read_to_string(listing).unwrap();
        let find = |ending| {
            listing
                .lines()
                .find(|line| line.ends_with(ending))
                .unwrap()
                .into()
        };
        Self {
            deb: find(".deb"),
            rpm: find(".rpm"),
            image: find(".oci.tar"),
        }
    }
}

fn last_change(path: &Path) -> SystemTime {
    let inner = fs::read_dir(path)
        .into_iter()
        .flatten()
        .map(|entry| last_change(&entry.unwrap().path()));
    inner.fold(
        fs::metadata(path).unwrap().modified().unwrap(),
        SystemTime::max,
    )
}
