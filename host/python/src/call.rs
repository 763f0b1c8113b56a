//! Calling the library without the GIL, in a way that Ctrl-C ends and `fork` survives.
//!
//! Each running call has its own [`Workers`], so rayon's global pool, whose threads a forked child
//! would wait for in vain, is never started.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, Once};
use std::time::Duration;

use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use rayon::ThreadPoolBuilder;
use retinula::workers::Workers;
use retinula::{Error, Result};

/// How often a waiting call lets Python handle its signals.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// 0 stands for all cores.
static THREADS: AtomicUsize = AtomicUsize::new(0);
/// Those between calls. It is locked only under the GIL, and so never during a fork.
static IDLE: Mutex<Vec<(Origin, Workers)>> = Mutex::new(Vec::new());

#[derive(PartialEq)]
struct Origin {
    process: u32,
    threads: usize,
}

/// Sets the threads of each later call. 0 stands for all cores.
#[pyfunction]
pub fn set_threads(count: u16) {
    THREADS.store(count.into(), Ordering::Relaxed);
    // A parent process's threads are not here to be stopped.
    idle().retain(|(origin, _)| origin.process != std::process::id());
}

/// Runs a job on other threads. If a signal's handler raises, the job is cancelled and left to end by
/// itself, which is why it must own all that it uses.
pub fn run<T: Send + 'static>(
    py: Python,
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let here = Origin { process: std::process::id(), threads: THREADS.load(Ordering::Relaxed) };
    let found = idle().extract_if(.., |(origin, _)| *origin == here).next();
    let workers = found.map_or_else(|| Workers::new(here.threads), |(_, workers)| Ok(workers));
    let workers = workers.map_err(exception)?;
    let mut receiver = workers.start(job);
    let outcome = loop {
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(SIGNAL_INTERVAL)) {
            Ok(outcome) => break outcome,
            Err(_) => py.check_signals()?,
        }
    };
    idle().push((here, workers));
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(exception)
}

/// As [`run`], but a job that `is_brief` stays on this thread, as waking another would take longer.
pub fn run_unless<T: Send + 'static>(
    py: Python,
    is_brief: bool,
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    // A thread that is a pool of its own keeps rayon's work. That can never be undone or freed, so only
    // the first to ask gets one.
    static ADOPTION: Once = Once::new();
    if is_brief {
        let pool = || ThreadPoolBuilder::new().num_threads(1).use_current_thread().build();
        ADOPTION.call_once(|| std::mem::forget(pool()));
    }
    match is_brief && rayon::current_thread_index().is_some() {
        true => py.detach(job).map_err(exception),
        false => run(py, job),
    }
}

/// Python picks the subclass of `OSError` by the error's number.
pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Io { source, .. } => match source.raw_os_error().filter(|_| cfg!(unix)) {
            Some(number) => PyOSError::new_err((number, message)),
            None => std::io::Error::new(source.kind(), message).into(),
        },
        _ => PyValueError::new_err(message),
    }
}

fn idle() -> std::sync::MutexGuard<'static, Vec<(Origin, Workers)>> {
    IDLE.lock().expect("no panic while it is held")
}
