//! One thread a core, moving bytes for its engine.
//!
//! A worker's [`turn`] feeds the engine from the [`listeners`] and the [`upstream`] sockets, and then carries out the
//! engine's outbox. Each TCP client and each [`fetch`] is a task on the same thread, which reaches the engine through
//! the [`state`]. Other threads send commands through a [`Handle`], and take ended queries from a [`Subscription`].

mod events;
mod fetch;
mod handle;
mod listeners;
mod reply;
mod segments;
mod state;
mod stream;
mod turn;
mod upstream;

use std::{io, sync::Arc, thread, time::Instant};

pub use events::Subscription;
use handle::WorkerCommand;
pub use handle::{ConnectionEnds, Handle};
use rand::rngs::StdRng;
pub use reply::Reply;
use tokio::{runtime, sync::mpsc};

use crate::{
    engine::{Engine, Shared},
    policy::Policy,
};

/// Commands that may wait for a worker before their senders do.
const COMMAND_QUEUE: usize = 1024;

/// Starts the workers. They end when the last [`Handle`] is dropped.
pub fn spawn(count: usize, policy: Arc<Policy>) -> io::Result<Handle> {
    let mut rng: StdRng = rand::make_rng();
    let shared = Shared::new(Instant::now(), &mut rng);
    let mut senders = Vec::new();
    for index in 0..count {
        let engine = Engine::new(policy.clone(), &shared, &mut rng, Instant::now());
        let (sender, commands) = mpsc::channel(COMMAND_QUEUE);
        thread::Builder::new()
            .name(format!("worker-{index}"))
            .spawn(move || work(engine, commands))?;
        senders.push(sender);
    }
    Ok(Handle::new(senders))
}

fn work(engine: Engine, commands: mpsc::Receiver<WorkerCommand>) {
    // The kernel would go on giving a dead worker's socket its share of the queries.
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .build_local(Default::default())?;
        runtime.block_on(turn::run(engine, commands))
    }));
    match result {
        Ok(Ok(())) => return,
        Ok(Err(error)) => tracing::error!("a worker cannot start: {error}"),
        Err(_) => tracing::error!("a worker has died"),
    }
    std::process::exit(1);
}
