//! Epochs of contrastive divergence: the settings, the batches, and the watch for divergence.

use std::ops::Range;

use ndarray::parallel::prelude::*;
use ndarray::{Array1, Array2, arr0};
use serde::{Deserialize, Serialize};

use super::rbm::{Rbm, Team};
use super::{Session, whitening};
use crate::layers::{require, require_positive};
use crate::math::random::Key;
use crate::math::{self, draws, flat, flat_mut, simd};
use crate::network::Windows;
use crate::progress::Bar;
use crate::tensors::{Share, Tensors};
use crate::{Error, Result};

/// About how many values of examples are prepared at a time, on all threads.
const PREPARED_VALUES: Range<usize> = 1 << 17..1 << 22;
/// Over fewer values than this, an epoch's error swings widely by chance.
const STEADY_VALUES: usize = 20_000;
/// With centering, the hidden units' centres move after this many updates, and after each epoch.
const RECENTRING: usize = 64;

/// The kind of an RBM's visible units.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Visible {
    /// On or off. A pixel's brightness is the probability that its unit is on.
    Binary,
    /// Real, with Gaussian noise.
    Gaussian,
}

/// An RBM's size and how it learns.
#[derive(Clone)]
pub struct Schedule {
    pub visible: Visible,
    pub hidden: usize,
    /// The noise of Gaussian units, or where it starts if it is learned. 1 for binary units.
    pub sigma: f32,
    pub learns_sigma: bool,
    pub batch: usize,
    pub epochs: u32,
    /// Gibbs steps an update.
    pub steps: u32,
    pub persistent: bool,
    /// Whether the weights learn from the hidden states, and not from their probabilities.
    pub samples_hidden: bool,
    /// Whether the hidden units are centred, as the visible ones always are.
    pub centering: bool,
    pub learning_rate: f32,
    /// The epochs over which the rate halves.
    pub half_life: Option<f32>,
    pub momentum: f32,
    pub weight_decay: f32,
    /// The mean activity that hidden units are pulled toward, or 0.
    pub sparsity: f32,
}

impl Schedule {
    pub fn check(&self) -> Result<()> {
        require("batch", self.batch, 1..=1 << 16, "from 1 to 65536")?;
        require("epochs", self.epochs, 0..=1_000_000, "at most 1000000")?;
        require("steps", self.steps, 1..=10_000, "from 1 to 10000")?;
        require_positive("sigma", self.sigma)?;
        require_positive("learning_rate", self.learning_rate)?;
        require_positive("half_life", self.half_life.unwrap_or(1.0))?;
        require("momentum", self.momentum, 0.0..=0.995, "from 0 to 0.995")?;
        require("weight_decay", self.weight_decay, 0.0..1.0, "at least 0 and under 1")?;
        require("sparsity", self.sparsity, 0.0..1.0, "at least 0 and under 1")
    }

    fn rate(&self, epoch: u32) -> f32 {
        self.learning_rate * self.half_life.map_or(1.0, |life| (-(epoch as f32) / life).exp2())
    }

    /// The biases with which visible units of this mean, and no weights, match the data.
    pub fn resting_bias(&self, mean: &Array1<f32>) -> Array1<f32> {
        mean.mapv(
            |p| if self.visible == Visible::Binary { logit(p.clamp(0.001, 0.999)) } else { 0.0 },
        )
    }

    /// Small random weights, for visible units of this mean. Each rank makes its own.
    pub fn random_start(&self, mean: &Array1<f32>, team: Team, key: Key) -> Tensors {
        let deviation = (0.5 / (self.hidden as f32).sqrt()).min(0.01);
        let mut tensors = Tensors::default();
        let own = team.own_units(self.hidden);
        let share = Share { first: own.start, total: self.hidden };
        tensors.set_share(
            "weights",
            random_rows(own, mean.len(), deviation, key),
            share,
            team.owners(),
        );
        tensors.set("visible_bias", self.resting_bias(mean));
        let bias = if self.sparsity > 0.0 { logit(self.sparsity) } else { 0.0 };
        tensors.set("hidden_bias", Array1::from_elem(self.hidden, bias));
        tensors
    }
}

fn logit(p: f32) -> f32 {
    (p / (1.0 - p)).ln()
}

/// Normal weights, with one row a unit.
pub fn random_weights(units: usize, inputs: usize, deviation: f32, key: Key) -> Array2<f32> {
    random_rows(0..units, inputs, deviation, key)
}

fn random_rows(units: Range<usize>, inputs: usize, deviation: f32, key: Key) -> Array2<f32> {
    let mut weights = Array2::zeros((units.len(), inputs));
    weights.outer_iter_mut().into_par_iter().zip(units).for_each(|(mut row, unit)| {
        let mut draws = vec![0.0; inputs.next_multiple_of(2)];
        draws::normals(&mut key.at(unit).stream(), &mut draws);
        simd::update(flat_mut(&mut row), &draws, |weight, draw| *weight = deviation * draw);
    });
    weights
}

/// What RBMs learn from.
pub trait Examples: Sync {
    /// The number of examples in an epoch, and of values in each.
    fn dim(&self) -> (usize, usize);

    /// Shows `visit` the first stretches of the epoch that `key` names, up to a number.
    fn each_stretch(
        &self,
        key: Key,
        most: usize,
        visit: &mut dyn FnMut(Stretch) -> Result<()>,
    ) -> Result<()>;

    /// Does some work on an epoch's first stretch.
    fn with_first<T>(&self, key: Key, mut work: impl FnMut(Stretch) -> Result<T>) -> Result<T> {
        let mut result = None;
        self.each_stretch(key, 1, &mut |stretch| work(stretch).map(|found| result = Some(found)))?;
        Ok(result.expect("at least one example"))
    }
}

/// Whole batches of an epoch, whose images are at hand together.
pub struct Stretch<'a> {
    pub examples: Range<usize>,
    /// Takes a batch of them, and gives those at some places in it, in row-major order.
    pub part: &'a (dyn Fn(Range<usize>, Range<usize>) -> Array2<f32> + Sync),
}

impl Stretch<'_> {
    /// A whole batch.
    pub fn rows(&self, batch: Range<usize>) -> Array2<f32> {
        (self.part)(batch.clone(), 0..batch.len())
    }

    /// The epoch's first examples, up to a count, in parts.
    pub fn first_parts(&self, most: usize) -> Vec<Range<usize>> {
        math::split(self.examples.end.min(most), 256)
    }
}

/// One of the RBMs that learn side by side from the same examples. Most layers have only one.
pub struct Learner<'a> {
    /// What the names of its tensors start with.
    pub prefix: String,
    /// They differ at most in their sizes and rates.
    pub schedule: Schedule,
    /// What has been taken off each of its values.
    pub centre: Array1<f32>,
    /// Gives its values, unless it sees the examples whole.
    pub view: Option<View<'a>>,
    pub windows: Option<&'a Windows>,
}

/// A function from examples to a learner's values, both as rows.
pub type View<'a> = Box<dyn Fn(&Array2<f32>) -> Array2<f32> + Sync + 'a>;

impl Learner<'_> {
    /// The only RBM of a layer.
    pub fn sole(schedule: Schedule, centre: Array1<f32>) -> Self {
        Self { prefix: String::new(), schedule, centre, view: None, windows: None }
    }

    fn take(&self, team: Team, tensors: &mut Tensors) -> Result<Rbm<'_>> {
        let mut own = tensors.split_off(&self.prefix);
        let rbm = Rbm::take(&self.schedule, team, flat(&self.centre), self.windows, &mut own);
        tensors.append(&self.prefix, own);
        rbm
    }

    fn store(&self, rbm: Rbm, tensors: &mut Tensors) {
        let mut own = Tensors::default();
        rbm.store(&mut own);
        tensors.append(&self.prefix, own);
    }

    fn with_values<T>(&self, rows: &Array2<f32>, work: impl FnOnce(&Array2<f32>) -> T) -> T {
        work(self.view.as_ref().map(|view| view(rows)).as_ref().unwrap_or(rows))
    }
}

/// Trains RBMs, whose start is in the session's tensors, up to their schedule's last epoch.
pub fn train(
    learners: &[Learner],
    examples: &impl Examples,
    team: Team,
    session: &mut Session,
) -> Result<()> {
    let (schedule, key, (count, _)) = (&learners[0].schedule, session.key(), examples.dim());
    if !session.tensors().has("visible_variance") {
        session.tensors().set("visible_variance", arr0(moments(examples, key.named("start"))?.1));
    }
    let mut variance = session.tensors().get("visible_variance", ())?[()];
    if session.is_update {
        // New examples may vary more, or lie away from the centre.
        let (mean, own) = moments(examples, key.named("start"))?;
        variance = variance.max(own + mean.pow2().mean().unwrap_or(0.0));
    }
    let values = count * learners.iter().map(|learner| learner.centre.len()).sum::<usize>();
    let epochs = session.errors().len() as u32..schedule.epochs;
    let bar = session.bar(epochs.len() * count.div_ceil(schedule.batch));
    let weights = learners.iter().map(|learner| learner.schedule.hidden * learner.centre.len());
    session.expect_checkpoints_of(2 * size_of::<f32>() * weights.sum::<usize>());

    let mut rbms = Vec::new();
    for epoch in epochs {
        let is_new = !session.tensors().has(&format!("{}velocity.weights", learners[0].prefix))
            && rbms.is_empty();
        if rbms.is_empty() {
            rbms = learners
                .iter()
                .map(|learner| learner.take(team, session.tensors()))
                .collect::<Result<_>>()?;
        }
        let key = key.at(epoch as usize);
        let mut run = Epoch {
            rbms: &mut rbms,
            learners,
            team,
            number: epoch,
            count,
            is_new,
            key,
            error: 0.0,
        };
        // Inside the pool, forking is far cheaper than from outside.
        rayon::scope(|_| {
            examples.each_stretch(key.named("examples"), usize::MAX, &mut |stretch| {
                run.learn(stretch, &bar)
            })
        })?;
        let error = (run.error / values as f64) as f32;

        // A chain that mixes well reconstructs up to twice as badly as the mean does. Training has
        // failed if it does worse than that, or if it ends with its hidden units no longer responding.
        let is_last = epoch + 1 == schedule.epochs;
        let slack = if values < STEADY_VALUES { 100.0 } else { 2.5 };
        let is_bounded = error <= slack * (variance + 0.012) && run.rbms.iter().all(Rbm::is_finite);
        let is_telling = count >= 100 || !session.is_update && error > 0.8 * variance;
        let should_respond = variance > 0.003 && is_telling;
        let is_dead = |stretch: Stretch| Ok(run.is_dead(stretch));
        if !is_bounded
            || is_last && should_respond && examples.with_first(key.named("examples"), is_dead)?
        {
            return Err(run.diverged());
        }
        bar.describe(format!("(epoch {}: error {error:.4})", epoch + 1));
        session.errors().push(error);
        // The RBMs move into the checkpoint and back, as a copy would double the memory.
        let mut store = |tensors: &mut Tensors| {
            learners
                .iter()
                .zip(rbms.drain(..))
                .for_each(|(learner, rbm)| learner.store(rbm, tensors))
        };
        if is_last {
            store(session.tensors());
        } else {
            session.checkpoint_in_place(store)?;
        }
    }
    Ok(())
}

/// The examples' mean, and their mean variance.
fn moments(examples: &impl Examples, key: Key) -> Result<(Array1<f32>, f32)> {
    examples.with_first(key.named("examples"), |stretch| {
        whitening::moments(&stretch.first_parts(4096), |part| Ok(stretch.rows(part.clone())))
    })
}

struct Epoch<'a, 'l> {
    rbms: &'a mut [Rbm<'l>],
    learners: &'a [Learner<'a>],
    team: Team,
    /// Counted from 0.
    number: u32,
    /// Its examples.
    count: usize,
    /// Whether it is the first that these RBMs learn in.
    is_new: bool,
    key: Key,
    /// The summed squared error so far.
    error: f64,
}

impl Epoch<'_, '_> {
    /// Stops early once the error is not finite.
    fn learn(&mut self, stretch: Stretch, bar: &Bar) -> Result<()> {
        let Self { learners, team, number, count, is_new, key, .. } = *self;
        let (size, batches) =
            (learners[0].schedule.batch, count.div_ceil(learners[0].schedule.batch));
        let batch = |index: usize| index * size..count.min((index + 1) * size);
        let (first, end) = (stretch.examples.start / size, stretch.examples.end.div_ceil(size));
        let values =
            batch(0).len() * learners.iter().map(|learner| learner.centre.len()).sum::<usize>();
        let at_once =
            PREPARED_VALUES.start.div_ceil(values).next_multiple_of(rayon::current_num_threads());
        // Ranks must agree on this, whatever their threads.
        let mut at_once = [at_once.min(PREPARED_VALUES.end.div_ceil(values))];
        team.ranks.combine(&mut at_once, usize::max);
        for start in (first..end).step_by(at_once[0]) {
            let group = start..end.min(start + at_once[0]);
            let prepare =
                |index| (stretch.part)(batch(index), team.examples(size, batch(index).len()));
            let prepared: Vec<_> = group.clone().into_par_iter().map(prepare).collect();
            let learn = |(part, (rbm, learner)): (usize, (&mut Rbm, &Learner))| {
                let (schedule, key) = (&learner.schedule, key.at(part));
                for (index, rows) in group.clone().zip(&prepared) {
                    if index == 0 {
                        rbm.round(key.named("rounding"));
                    }
                    learner.with_values(rows, |rows| {
                        if schedule.centering && is_new && index == 0 {
                            rbm.watch(rows, batch(0).len(), key.named("centring"));
                            rbm.recentre();
                        }
                        rbm.step(rows, batch(index).len(), schedule.rate(number), key.at(index))
                    });
                    if schedule.centering && (batches - 1 - index).is_multiple_of(RECENTRING) {
                        rbm.recentre();
                    }
                }
                rbm.is_erratic()
            };
            // Ranks exchange one message at a time.
            let is_erratic = match team.ranks.is_alone() {
                true => self.rbms.par_iter_mut().zip(learners).enumerate().map(learn).max(),
                false => self.rbms.iter_mut().zip(learners).enumerate().map(learn).max(),
            };
            bar.advance(group.len());
            if is_erratic == Some(true) {
                return Err(self.diverged());
            }
        }
        self.error += self.rbms.iter_mut().map(Rbm::take_error).sum::<f64>();
        Ok(())
    }

    fn is_dead(&mut self, stretch: Stretch) -> bool {
        let rows = stretch.rows(stretch.first_parts(256).swap_remove(0));
        let mut parts = self.rbms.iter_mut().zip(self.learners);
        parts.all(|(rbm, learner)| {
            learner.with_values(&rows, |rows| rbm.stuck_share(rows, self.key) > 0.9)
        })
    }

    fn diverged(&self) -> Error {
        Error::Diverged {
            epoch: self.number + 1,
            learning_rate: self.learners[0].schedule.learning_rate,
        }
    }
}
