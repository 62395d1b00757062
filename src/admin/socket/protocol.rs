//! What goes over the control socket: lines of JSON.

use std::io;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::TailFilter;
use crate::{control::operator::Action, trace::TraceRequest};

pub const MAX_REQUEST_BYTES: usize = 64 * 1024;
/// Room for a trace of several dozen backends that each give a 64 KiB answer.
pub const MAX_REPLY_BYTES: usize = 64 * 1024 * 1024;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum ControlRequest {
    Status,
    Reload,
    Trace(TraceRequest),
    Top,
    Tail(TailFilter),
    Act(Action),
    /// The batches that follow the reply end with an empty one.
    ListCache {
        name: String,
    },
    FlushCache {
        name: String,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlReply<T> {
    Ok(T),
    Error(String),
}

pub async fn write_line(
    writer: &mut (impl AsyncWrite + Unpin),
    value: &impl Serialize,
) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    writer.write_all(&line).await
}
