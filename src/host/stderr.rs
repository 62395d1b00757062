//! Standard error behind a bounded queue, so that a reader who has stopped holds up one thread and no other.

use std::{
    collections::VecDeque,
    io::{self, Write},
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use crate::sys;

/// About 8,000 lines: a burst at `debug`, or minutes of ordinary trouble while the journal restarts.
const QUEUE_BYTES: usize = 1 << 20;
/// How long the end of the process waits for the last lines. A reader that works takes milliseconds.
const FLUSH_LIMIT: Duration = Duration::from_millis(500);

struct LineQueue {
    lines: VecDeque<Vec<u8>>,
    /// The size of the lines that wait, and of the line being written.
    bytes: usize,
    dropped: u64,
}

static QUEUE: Mutex<LineQueue> = Mutex::new(LineQueue {
    lines: VecDeque::new(),
    bytes: 0,
    dropped: 0,
});
static FILLED: Condvar = Condvar::new();
static EMPTIED: Condvar = Condvar::new();

static HAS_WRITER: LazyLock<bool> = LazyLock::new(|| {
    sys::at_exit(flush);
    thread::Builder::new()
        .name("log".into())
        .spawn(write_lines)
        .is_ok()
});

/// Takes each `write` as one log line, and never waits for the reader.
pub struct QueuedStderr;

impl Write for QueuedStderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if !*HAS_WRITER {
            // A process that cannot start a thread is about to say so and end.
            return io::stderr().write(line);
        }
        let mut queue = QUEUE.lock();
        if queue.bytes + line.len() > QUEUE_BYTES {
            queue.dropped += 1;
        } else {
            queue.bytes += line.len();
            queue.lines.push_back(line.to_vec());
            FILLED.notify_one();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Lines lost since the start, to a full queue or a failed write.
pub fn dropped_lines() -> u64 {
    QUEUE.lock().dropped
}

/// Waits a moment for the queue to empty. An exit calls this by itself, but an abort does not.
pub extern "C" fn flush() {
    EMPTIED.wait_while_until(
        &mut QUEUE.lock(),
        |queue| queue.bytes > 0,
        Instant::now() + FLUSH_LIMIT,
    );
}

fn write_lines() {
    let mut reported = 0;
    loop {
        let line = next_line();
        let is_written = io::stderr().write_all(&line).is_ok();
        let mut queue = QUEUE.lock();
        queue.bytes -= line.len();
        if !is_written {
            queue.dropped += 1;
        }
        if queue.bytes > 0 {
            continue;
        }
        EMPTIED.notify_all();
        if is_written && queue.dropped > reported {
            let lost = queue.dropped - reported;
            reported = queue.dropped;
            // The warning goes through the queue too.
            drop(queue);
            tracing::warn!(
                "{lost} log lines were dropped, because standard error was not being read"
            );
        }
    }
}

fn next_line() -> Vec<u8> {
    let mut queue = QUEUE.lock();
    loop {
        match queue.lines.pop_front() {
            Some(line) => return line,
            None => FILLED.wait(&mut queue),
        }
    }
}
