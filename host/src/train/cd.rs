//! Epochs of contrastive divergence: the settings, the batches, and the watch for divergence.

use std::ops::Range;

use ndarray::parallel::prelude::*;
use ndarray::{Array1, Array2, arr0};
use serde::{Deserialize, Serialize};

use super::parameters::{Parameters, VELOCITY};
use super::rbm::Rbm;
use super::{Session, whitening};
use crate::layers::{require, require_positive};
use crate::math::random::Key;
use crate::progress::Bar;
use crate::tensors::Tensors;
use crate::{Error, Result, math};

/// About how many values of examples are prepared at a time, on all threads.
const PREPARED_VALUES: usize = 1 << 17;
/// Over fewer values than this, an epoch's error swings widely by chance.
const STEADY_VALUES: usize = 20_000;

/// The kind of an RBM's visible units.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Visible {
    /// On or off. A pixel's brightness is the probability that its unit is on.
    Binary,
    /// Real, with Gaussian noise of a fixed σ.
    Gaussian,
}

/// An RBM's size and how it learns.
pub struct Schedule {
    pub visible: Visible,
    pub hidden: usize,
    pub sigma: f32,
    pub batch: usize,
    pub epochs: u32,
    pub learning_rate: f32,
    pub momentum: f32,
    pub weight_decay: f32,
    /// The mean activity that hidden units are pulled toward, or 0.
    pub sparsity: f32,
}

impl Schedule {
    pub fn check(&self) -> Result<()> {
        require("batch", self.batch, 1..=1 << 16, "from 1 to 65536")?;
        require("epochs", self.epochs, 0..=1_000_000, "at most 1000000")?;
        require_positive("learning_rate", self.learning_rate)?;
        require("momentum", self.momentum, 0.0..1.0, "at least 0 and under 1")?;
        require("weight_decay", self.weight_decay, 0.0..1.0, "at least 0 and under 1")?;
        require("sparsity", self.sparsity, 0.0..1.0, "at least 0 and under 1")
    }
}

/// What an RBM learns from.
pub trait Examples: Sync {
    /// The number of examples in an epoch, and of values in each.
    fn dim(&self) -> (usize, usize);

    /// What has been taken off each value.
    fn centre(&self) -> &Array1<f32>;

    fn start_epoch(&mut self, key: Key);

    /// Some of the epoch's examples, in row-major order.
    fn rows(&self, range: Range<usize>) -> Array2<f32>;
}

/// The weights and biases that give the hidden units' inputs from visible values.
pub fn encoder(
    schedule: &Schedule,
    tensors: &Tensors,
    visible: usize,
) -> Result<(Array2<f32>, Array1<f32>)> {
    let weights = &tensors.get("weights", (schedule.hidden, visible))? / schedule.sigma;
    Ok((weights, tensors.get("hidden_bias", schedule.hidden)?.to_owned()))
}

/// Trains the session's layer up to the schedule's last epoch.
pub fn train(
    schedule: &Schedule,
    examples: &mut impl Examples,
    session: &mut Session,
) -> Result<()> {
    let (count, visible) = examples.dim();
    let key = session.key();
    if !session.tensors().has("weights") {
        initialize(schedule, examples, key.named("start"), session.tensors());
    }
    let mut take = |prefix| Parameters::take(session.tensors(), prefix, schedule.hidden, visible);
    let mut rbm = Rbm::new(schedule, math::flat(examples.centre()), &take("")?, &take(VELOCITY)?);
    let store = |rbm: &Rbm, tensors: &mut Tensors| {
        rbm.now().store(tensors, "");
        rbm.velocity().store(tensors, VELOCITY);
    };
    let variance = session.tensors().get("visible_variance", ())?[()];
    let batches = math::split(count, schedule.batch);
    let epochs = session.errors().len() as u32..schedule.epochs;
    let bar = session.bar(epochs.len() * batches.len());

    for epoch in epochs {
        let key = key.at(epoch as usize);
        examples.start_epoch(key.named("examples"));
        // Inside the pool, forking is far cheaper than from outside.
        let squared_error = rayon::scope(|_| run_epoch(&mut rbm, examples, &batches, key, &bar));
        let error = (squared_error / (count * visible) as f64) as f32 * schedule.sigma.powi(2);

        // A chain that mixes well reconstructs up to twice as badly as the mean does. Training has
        // failed if it does worse than that, or if it ends with its hidden units no longer responding.
        let slack = if count * visible < STEADY_VALUES { 100.0 } else { 2.5 };
        let is_bounded = error <= slack * (variance + 0.012) && rbm.is_finite();
        let is_dead = || rbm.stuck_share(&rbm.batch(&examples.rows(0..count.min(256)))) > 0.9;
        let should_respond = variance > 0.003 && (count >= 100 || error > 0.8 * variance);
        if !is_bounded || epoch + 1 == schedule.epochs && should_respond && is_dead() {
            return Err(Error::Diverged {
                epoch: epoch + 1,
                learning_rate: schedule.learning_rate,
            });
        }
        bar.describe(format!("(epoch {}: error {error:.4})", epoch + 1));
        session.errors().push(error);
        if epoch + 1 < schedule.epochs {
            session.checkpoint(|tensors| store(&rbm, tensors))?;
        }
    }
    store(&rbm, session.tensors());
    Ok(())
}

/// Gives the summed squared error, and stops early once that is not finite.
fn run_epoch(
    rbm: &mut Rbm,
    examples: &impl Examples,
    batches: &[Range<usize>],
    key: Key,
    bar: &Bar,
) -> f64 {
    let at_once = PREPARED_VALUES
        .div_ceil(batches[0].len() * examples.dim().1)
        .next_multiple_of(rayon::current_num_threads());
    let mut squared_error = 0.0f64;
    for group in batches.chunks(at_once) {
        let prepared = group.par_iter().map(|range| rbm.batch(&examples.rows(range.clone())));
        for (batch, range) in prepared.collect::<Vec<_>>().iter().zip(group) {
            squared_error += rbm.step(batch, key.at(range.start));
            bar.advance(1);
        }
        if !squared_error.is_finite() {
            break;
        }
    }
    squared_error
}

fn initialize(schedule: &Schedule, examples: &mut impl Examples, key: Key, tensors: &mut Tensors) {
    examples.start_epoch(key.named("examples"));
    let (count, visible) = examples.dim();
    let count = count.min(4096);
    let parts = || (0..count).step_by(256).map(|i| examples.rows(i..count.min(i + 256)));
    let (mean, _) = whitening::mean(parts());
    let squares: f32 = parts().map(|rows| (rows - &mean).pow2().sum()).sum();
    tensors.set("visible_variance", arr0(squares / (count * visible) as f32));

    Parameters::random(schedule, examples.centre(), key).store(tensors, "");
    Parameters::zeros(schedule.hidden, visible).store(tensors, VELOCITY);
}
