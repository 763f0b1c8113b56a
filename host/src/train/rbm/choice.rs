//! Choosing between holding weights once and twice, by timing the link and the CPU.

use std::convert::Infallible;
use std::time::Instant;

use super::team::Holding;
use super::values::Values;
use super::{MOST_UNITS, Step};
use crate::math::fixed::{Rounding, add_product};
use crate::math::random::Key;
use crate::ranks::Ranks;
use crate::train::cd::Schedule;

/// The message that the link is timed with.
const PROBE_BYTES: usize = 1 << 18;
/// Moving and rounding a weight takes as long as this many multiply-accumulates.
const UPDATE_MACS: f64 = 100.0;

impl Holding {
    /// Holding weights twice is faster if the bytes that it saves take longer than the work that it repeats.
    pub(crate) fn fastest(ranks: Ranks, schedule: &Schedule, visible: usize) -> Self {
        let [visible, hidden, batch, steps, count] =
            [visible, schedule.hidden, schedule.batch, schedule.steps as usize, ranks.count()]
                .map(|number| number as f64);
        // Each figure is for one example, and over the share of the units that other ranks own.
        let passes = steps + f64::from(schedule.persistent);
        let for_copies = if schedule.samples_hidden { hidden / 8.0 } else { 2.0 * hidden };
        let saved = passes * (4.0 * visible - hidden / 8.0) - for_copies;
        if ranks.is_alone() || saved <= 0.0 {
            return Self::Once;
        }
        let repeated = visible * hidden / count * (2.0 + UPDATE_MACS / batch);

        let probe = vec![vec![0u8; PROBE_BYTES / ranks.count()]; ranks.count() - 1];
        let a_byte = least_seconds(|| drop(ranks.exchange(&probe))) / probe.concat().len() as f64;
        let wins = || Ok::<_, Infallible>(saved * a_byte > repeated * seconds_a_mac(schedule));
        if ranks.ask_first(wins) == Ok(true) { Self::Twice } else { Self::Once }
    }
}

/// On all of this rank's threads.
fn seconds_a_mac(schedule: &Schedule) -> f64 {
    let mut block = Values::new(MOST_UNITS);
    block.clear(MOST_UNITS);
    block.round(Step::alone(schedule, MOST_UNITS), Rounding::left, Key::new(0));
    block.lay_out();
    let seconds =
        least_seconds(|| add_product(&mut block.floats, &block.rows, &block.rounded, &[]));
    seconds / (MOST_UNITS.pow(3) * rayon::current_num_threads()) as f64
}

fn least_seconds(mut work: impl FnMut()) -> f64 {
    let timed = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..6).map(timed).fold(f64::MAX, f64::min)
}
