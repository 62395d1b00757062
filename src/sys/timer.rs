//! A timer that the kernel keeps. With one of tokio's, every sleep in epoll would start and cancel a kernel timer,
//! which on a VM is a trip to the hypervisor on the way of each query.

use std::{
    io,
    os::fd::OwnedFd,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::io::{Interest, unix::AsyncFd};

pub struct Timer {
    timer: AsyncFd<OwnedFd>,
    set_for: Option<Instant>,
}

impl Timer {
    pub fn new() -> io::Result<Self> {
        let timer = timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC,
        )?;
        // SAFETY: the `AsyncFd` owns the descriptor, which nothing here replaces.
        let timer = unsafe { AsyncFd::register_with_interest(timer, Interest::READABLE) }?;
        Ok(Self {
            timer,
            set_for: None,
        })
    }

    /// Has the task woken at `due` or sooner: an early wake costs less than moving the timer after every batch.
    pub fn wake_by(&mut self, cx: &mut Context<'_>, due: Instant) {
        // Each expiry is a new edge for epoll, so the descriptor is never read.
        while let Poll::Ready(Ok(mut expired)) = self.timer.poll_read_ready(cx) {
            expired.clear_ready();
            self.set_for = None;
        }
        if self.set_for.is_some_and(|at| at <= due) {
            return;
        }
        // A wait of zero would disarm the timer.
        let wait = due
            .saturating_duration_since(Instant::now())
            .max(Duration::from_nanos(1));
        let it_value = Timespec {
            tv_sec: wait.as_secs() as _,
            tv_nsec: wait.subsec_nanos().into(),
        };
        let once = Itimerspec {
            it_value,
            it_interval: Timespec::default(),
        };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)
            .expect("the timer and the time are valid");
        self.set_for = Some(due);
    }
}
