//! Where the socket and the state go by default, for a user who may not write to `/run` and `/var/lib`.

use std::{
    env, fs,
    io::ErrorKind,
    os::unix::{
        fs::{DirBuilderExt, MetadataExt},
        net::UnixStream,
    },
    path::{Path, PathBuf},
};

use figment::{util::nest, value::Value};

use super::{AdminConfig, ServerConfig, layer::Layer};
use crate::sys;

const PRIVATE: u32 = 0o700;

impl AdminConfig {
    /// Whether the socket is at one of its two default paths.
    pub fn has_default_socket(&self) -> bool {
        self.socket == Self::default().socket || self.socket == socket()
    }
}

/// The defaults that a gateway of this user starts with.
pub(super) fn defaults_for_gateway() -> Vec<Layer> {
    let mut layers = Vec::new();
    if is_closed(&AdminConfig::default().socket) && claim_folder() {
        layers.extend(layer("admin.socket", &socket()));
    }
    if is_closed(&ServerConfig::default().state_dir) && claim_folder() {
        layers.extend(layer("server.state_dir", &folder().join("state")));
    }
    layers
}

/// The defaults that lead a command to this user's own gateway, while one runs.
pub(super) fn defaults_for_command() -> Vec<Layer> {
    if folder_is_ours() && UnixStream::connect(socket()).is_ok() {
        return defaults_for_gateway();
    }
    Vec::new()
}

fn folder() -> PathBuf {
    env::temp_dir().join(format!("dnsgate-{}", sys::user_id()))
}

fn socket() -> PathBuf {
    folder().join("control.sock")
}

/// Makes the folder if need be, and returns whether it is safe to use.
fn claim_folder() -> bool {
    // The folder may be there from an earlier start.
    let _ = fs::DirBuilder::new().mode(PRIVATE).create(folder());
    folder_is_ours()
}

/// Any user could have made a folder with this user's id in its name.
fn folder_is_ours() -> bool {
    folder().symlink_metadata().is_ok_and(|found| {
        found.is_dir() && found.uid() == sys::user_id() && found.mode() & 0o777 == PRIVATE
    })
}

/// Whether this user lacks the permission to create `path`, or to write in it.
fn is_closed(path: &Path) -> bool {
    let Some(nearest) = path.ancestors().find(|folder| folder.is_dir()) else {
        return false;
    };
    tempfile::tempfile_in(nearest).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
}

fn layer(key: &str, path: &Path) -> Option<Layer> {
    let settings = nest(key, Value::from(path.to_str()?));
    Some(Layer::named("by default", 0, settings))
}
