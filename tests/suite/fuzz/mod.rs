//! Seeded fuzzing of the parsers. What they accept is then used.
//!
//! `RETINULA_FUZZ_RUNS` sets the runs of each test, as `END` or `FIRST..END`. A run's number is its seed.

mod arrays;
mod memory;
mod models;
mod mutate;
mod protocol;
mod states;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use crate::support::{Stream, stream};

/// What one run may ask the allocator for, in all. No input is longer than a few kilobytes.
const MOST_BYTES: usize = 16 << 20;
/// A run that is still going after this long hangs.
const PATIENCE: Duration = Duration::from_secs(60);

/// What came of an input.
#[derive(Clone, Copy)]
enum Outcome {
    Refused,
    /// Valid, but it asks for more work than a run has time for.
    TooLarge,
    Used,
}

fn runs(default: u64) -> Range<u64> {
    let Ok(text) = std::env::var("RETINULA_FUZZ_RUNS") else { return 0..default };
    let (first, end) = text.split_once("..").unwrap_or(("0", &text));
    first.parse().unwrap()..end.parse().unwrap()
}

/// Fails if a run of `target` panics, hangs or takes too much memory, or if nearly all end alike.
fn fuzz(
    name: &str,
    default_runs: u64,
    mut target: impl FnMut(&mut Stream) -> Outcome + Send + 'static,
) {
    let (runs, start, current) = (runs(default_runs), Instant::now(), Arc::new(AtomicU64::new(0)));
    let (shown, (sender, result)) = (current.clone(), mpsc::channel());
    let all = move || {
        let (mut counts, mut most) = ([0u64; 3], 0);
        for run in runs {
            shown.store(run, Relaxed);
            let (outcome, bytes) = memory::requested_by(|| target(&mut stream(run)));
            assert!(bytes <= MOST_BYTES, "{bytes} bytes were allocated");
            counts[outcome as usize] += 1;
            most = most.max(bytes);
        }
        (counts, most)
    };
    // In a pool of one thread, all of a run's allocations are that thread's.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    pool.spawn(move || drop(sender.send(catch_unwind(AssertUnwindSafe(all)))));

    let mut seen = None;
    let ([refused, too_large, used], most) = loop {
        let (result, run) = (result.recv_timeout(PATIENCE), current.load(Relaxed));
        match result {
            Ok(result) => break result.unwrap_or_else(|_| panic!("{name}: run {run} fails")),
            Err(_) => assert!(seen.replace(run) != Some(run), "{name}: run {run} hangs"),
        }
    };
    let (all, seconds) = (refused + too_large + used, start.elapsed().as_secs_f64());
    println!("| {name} | {all} | {} | {used} | {most} | {seconds:.0} |", too_large + used);
    assert!(refused.min(used) >= all / 20, "{name}: {refused} refused and {used} used");
}
