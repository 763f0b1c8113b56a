//! Threads whose work can be cancelled, for a program that outlives it.
//!
//! Long loops call `check`, mostly through a progress bar. On a cancelled thread that unwinds the
//! job, without a panic's message, so no function has to pass cancellation on.

use std::cell::OnceCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, channel};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{Error, Result};

thread_local! {
    static IS_CANCELLED: OnceCell<Arc<AtomicBool>> = const { OnceCell::new() };
}

/// A pool of threads. Dropping it returns at once, and cancels its jobs and no others.
pub struct Workers {
    pool: ThreadPool,
    is_cancelled: Arc<AtomicBool>,
}

impl Workers {
    /// Starts this many threads or, with 0, one for each core.
    pub fn new(threads: usize) -> Result<Self> {
        let is_cancelled = Arc::new(AtomicBool::new(false));
        let flag = is_cancelled.clone();
        let pool = ThreadPoolBuilder::new()
            .num_threads(threads)
            .start_handler(move |_| IS_CANCELLED.with(|own| _ = own.set(flag.clone())))
            .build()
            .map_err(|error| Error::Setting(format!("cannot start threads: {error}")))?;
        Ok(Self { pool, is_cancelled })
    }

    /// Starts a job, all of whose parallel work stays on these threads. Its result or its panic is
    /// sent when it ends.
    pub fn start<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Receiver<std::thread::Result<T>> {
        let (sender, receiver) = channel();
        self.pool.spawn(move || _ = sender.send(catch_unwind(AssertUnwindSafe(job))));
        receiver
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }
}

/// Ends this thread's job if its [`Workers`] have been dropped.
pub(crate) fn check() {
    if IS_CANCELLED.with(|own| own.get().is_some_and(|flag| flag.load(Ordering::Relaxed))) {
        resume_unwind(Box::new("cancelled"));
    }
}
