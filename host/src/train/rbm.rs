//! An RBM's parameters, and one step of contrastive divergence (Krizhevsky 2009, section 1.4).
//!
//! Gaussian units work on `v / σ`, for which equation 1.8 has unit variance. The hidden units are
//! split into blocks by their number alone, so the sums have one order on any number of threads.

use faer::Accum;
use ndarray::{Array1, Array2, ArrayView1, ArrayView2, ArrayViewMut2, Axis, concatenate, s};
use rand::RngExt;
use rand_distr::StandardNormal;
use rayon::prelude::*;

use super::cd::{Schedule, Visible};
use crate::Result;
use crate::math::linalg::{multiply, product};
use crate::math::random::Key;
use crate::math::simd::{self, logistic};
use crate::math::{flat, flat_mut};
use crate::tensors::Tensors;

/// How hard a hidden bias is pulled toward the sparsity target, relative to the gradient.
const SPARSITY_COST: f32 = 10.0;

struct Parameters {
    /// One row a hidden unit.
    weights: Array2<f32>,
    hidden_bias: Array1<f32>,
    visible_bias: Array1<f32>,
}

impl Parameters {
    fn zeros(hidden: usize, visible: usize) -> Self {
        let weights = Array2::zeros((hidden, visible));
        Self { weights, hidden_bias: Array1::zeros(hidden), visible_bias: Array1::zeros(visible) }
    }

    fn take(tensors: &mut Tensors, prefix: &str, hidden: usize, visible: usize) -> Result<Self> {
        Ok(Self {
            weights: tensors.take(&format!("{prefix}weights"), (hidden, visible))?,
            hidden_bias: tensors.take(&format!("{prefix}hidden_bias"), hidden)?,
            visible_bias: tensors.take(&format!("{prefix}visible_bias"), visible)?,
        })
    }

    fn store(self, tensors: &mut Tensors, prefix: &str) {
        tensors.set(&format!("{prefix}weights"), self.weights);
        tensors.set(&format!("{prefix}hidden_bias"), self.hidden_bias);
        tensors.set(&format!("{prefix}visible_bias"), self.visible_bias);
    }
}

/// An RBM in training.
pub struct Rbm {
    now: Parameters,
    /// What momentum and weight decay will add to the next step.
    velocity: Parameters,
}

impl Rbm {
    /// Small random weights, with the visible biases at the data's mean.
    pub fn new(schedule: &Schedule, mean: &Array1<f32>, key: Key) -> Self {
        let logit = |p: f32| (p / (1.0 - p)).ln();
        let mut now = Parameters::zeros(schedule.hidden, mean.len());
        let deviation = (0.5 / (schedule.hidden as f32).sqrt()).min(0.01);
        now.weights.outer_iter_mut().into_par_iter().enumerate().for_each(|(unit, mut weights)| {
            let mut stream = key.at(unit).stream();
            weights.map_inplace(|weight| {
                *weight = deviation * stream.sample::<f32, _>(StandardNormal)
            });
        });
        now.visible_bias = match schedule.visible {
            Visible::Binary => mean.mapv(|p| logit(p.clamp(0.001, 0.999))),
            Visible::Gaussian => mean / schedule.sigma,
        };
        if schedule.sparsity > 0.0 {
            now.hidden_bias.fill(logit(schedule.sparsity));
        }
        Self { now, velocity: Parameters::zeros(schedule.hidden, mean.len()) }
    }

    pub fn take(tensors: &mut Tensors, hidden: usize, visible: usize) -> Result<Self> {
        let now = Parameters::take(tensors, "", hidden, visible)?;
        Ok(Self { now, velocity: Parameters::take(tensors, "velocity.", hidden, visible)? })
    }

    pub fn store(self, tensors: &mut Tensors) {
        self.now.store(tensors, "");
        self.velocity.store(tensors, "velocity.");
    }

    pub fn is_finite(&self) -> bool {
        let Parameters { weights, hidden_bias, visible_bias } = &self.now;
        weights.iter().chain(hidden_bias).chain(visible_bias).all(|value| value.abs() < 1e6)
    }

    /// Learns from one batch, and gives its squared reconstruction error.
    pub fn step(&mut self, schedule: &Schedule, data: &Array2<f32>, key: Key) -> f64 {
        let batch = data.nrows();
        let rate = schedule.learning_rate / batch as f32;
        let mut blocks =
            blocks(&mut self.now.weights, &mut self.now.hidden_bias, &mut self.velocity);

        let passes =
            blocks.par_iter().enumerate().map(|(i, block)| block.up_and_down(data, key.at(i)));
        let (hidden, shares): (Vec<_>, Vec<_>) = passes.unzip();
        let mut both = concatenate![Axis(0), *data, shares[0]];
        let reconstruction = &mut flat_mut(&mut both)[data.len()..];
        let bias = flat(&self.now.visible_bias);
        let error = reconstruct(
            schedule.visible,
            flat(data),
            reconstruction,
            &shares[1..],
            bias,
            key.named("visible"),
        );
        blocks
            .par_iter_mut()
            .zip(hidden)
            .for_each(|(block, hidden)| block.learn(schedule, &both, hidden));

        let (data, reconstruction) = both.view().split_at(Axis(0), batch);
        let velocity = flat_mut(&mut self.velocity.visible_bias);
        add_rows(velocity, data, rate);
        add_rows(velocity, reconstruction, -rate);
        advance(flat_mut(&mut self.now.visible_bias), velocity, schedule.momentum, 0.0);
        error
    }

    /// The share of hidden units that are fully on for all of these rows, or fully off for all.
    pub fn stuck_share(&self, rows: &Array2<f32>) -> f32 {
        let inputs = product(rows.view(), self.now.weights.t()) + &self.now.hidden_bias;
        let is_stuck = |inputs: &ArrayView1<f32>| {
            inputs.iter().all(|&z| z > 9.0) || inputs.iter().all(|&z| z < -9.0)
        };
        inputs.columns().into_iter().filter(is_stuck).count() as f32 / inputs.ncols() as f32
    }
}

/// Some hidden units' share of the parameters.
struct Block<'a> {
    weights: ArrayViewMut2<'a, f32>,
    bias: &'a mut [f32],
    weight_velocity: ArrayViewMut2<'a, f32>,
    bias_velocity: &'a mut [f32],
}

fn blocks<'a>(
    weights: &'a mut Array2<f32>,
    bias: &'a mut Array1<f32>,
    velocity: &'a mut Parameters,
) -> Vec<Block<'a>> {
    let count = 1 << (bias.len() / 64).clamp(1, 16).ilog2();
    let units = bias.len().div_ceil(count).next_multiple_of(16);
    let weights = weights.axis_chunks_iter_mut(Axis(0), units);
    let weights = weights.zip(velocity.weights.axis_chunks_iter_mut(Axis(0), units));
    let biases =
        flat_mut(bias).chunks_mut(units).zip(flat_mut(&mut velocity.hidden_bias).chunks_mut(units));
    let block = |((weights, weight_velocity), (bias, bias_velocity))| Block {
        weights,
        bias,
        weight_velocity,
        bias_velocity,
    };
    weights.zip(biases).map(block).collect()
}

impl Block<'_> {
    /// The units' probabilities, and what a sample of their states adds to the visible units' input.
    fn up_and_down(&self, data: &Array2<f32>, key: Key) -> (Array2<f32>, Array2<f32>) {
        let hidden = self.probabilities(data.view());
        let mut states = hidden.clone();
        sample(flat_mut(&mut states), key);
        (hidden, product(states.view(), self.weights.view()))
    }

    fn probabilities(&self, visible: ArrayView2<f32>) -> Array2<f32> {
        let mut hidden = product(visible, self.weights.t());
        for row in flat_mut(&mut hidden).chunks_exact_mut(self.bias.len()) {
            simd::update(row, self.bias, |unit, bias| *unit = logistic(*unit + bias));
        }
        hidden
    }

    /// `both` holds the data above its reconstruction, so one product gives both terms of the gradient.
    fn learn(&mut self, schedule: &Schedule, both: &Array2<f32>, hidden: Array2<f32>) {
        let Schedule { learning_rate, momentum, weight_decay, sparsity, .. } = *schedule;
        let rate = learning_rate / hidden.nrows() as f32;
        if sparsity > 0.0 {
            add_rows(self.bias_velocity, hidden.view(), -rate * SPARSITY_COST);
            self.bias_velocity
                .iter_mut()
                .for_each(|v| *v += learning_rate * SPARSITY_COST * sparsity);
        }
        let again = self.probabilities(both.slice(s![hidden.nrows().., ..]));
        let signed = concatenate![Axis(0), hidden * rate, again * -rate];
        multiply(self.weight_velocity.view_mut(), Accum::Add, signed.t(), both.view());
        add_rows(self.bias_velocity, signed.view(), 1.0);

        let decay = learning_rate * weight_decay;
        advance(flat_mut(&mut self.weights), flat_mut(&mut self.weight_velocity), momentum, decay);
        advance(self.bias, self.bias_velocity, momentum, 0.0);
    }
}

/// Takes `units` from the first block's share of their input to their new values: a sample if they
/// are binary, and their mean if Gaussian. Gives the squared distance of the means from the data.
fn reconstruct(
    visible: Visible,
    data: &[f32],
    units: &mut [f32],
    shares: &[Array2<f32>],
    bias: &[f32],
    key: Key,
) -> f64 {
    let length = (1usize << 13).next_multiple_of(bias.len());
    let errors = units.par_chunks_mut(length).enumerate().map(|(part, units)| {
        for share in shares {
            simd::update(units, &flat(share)[part * length..], |sum, share| *sum += share);
        }
        for row in units.chunks_exact_mut(bias.len()) {
            match visible {
                Visible::Binary => {
                    simd::update(row, bias, |sum, bias| *sum = logistic(*sum + bias))
                }
                Visible::Gaussian => simd::update(row, bias, |sum, bias| *sum += bias),
            }
        }
        let error =
            simd::sum_pairs(units, &data[part * length..][..units.len()], |a, b| (a - b) * (a - b));
        if visible == Visible::Binary {
            sample(units, key.at(part));
        }
        f64::from(error)
    });
    errors.collect::<Vec<_>>().into_iter().sum()
}

/// Replaces probabilities with states drawn from them.
fn sample(units: &mut [f32], key: Key) {
    let mut draws = vec![0u16; units.len()];
    key.stream().fill(&mut draws[..]);
    simd::update(units, &draws, |unit, draw| {
        *unit = f32::from(f32::from(draw) + 0.5 < *unit * 65536.0)
    });
}

fn add_rows(sums: &mut [f32], rows: ArrayView2<f32>, factor: f32) {
    for row in flat(&rows).chunks_exact(sums.len()) {
        simd::update(sums, row, |sum, value| *sum += factor * value);
    }
}

/// Takes the step that `velocity` holds, and leaves in it the start of the next.
fn advance(values: &mut [f32], velocity: &mut [f32], momentum: f32, decay: f32) {
    simd::vectorize(
        #[inline(always)]
        || {
            for (value, velocity) in values.iter_mut().zip(velocity) {
                *value += *velocity;
                // Dropping what is left of an old step keeps it from turning subnormal and slow.
                let kept = if velocity.abs() < 1e-20 { 0.0 } else { momentum * *velocity };
                *velocity = kept - decay * *value;
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each block's states are drawn with that block's key; all else is the textbook rule.
    #[test]
    fn a_step_over_several_blocks_is_the_plain_rule() {
        for visible in [Visible::Binary, Visible::Gaussian] {
            let schedule = Schedule {
                visible,
                hidden: 300,
                sigma: 1.0,
                batch: 7,
                epochs: 1,
                learning_rate: 0.5,
                momentum: 0.8,
                weight_decay: 0.1,
                sparsity: 0.2,
            };
            let (key, mut stream) = (Key::new(1), Key::new(2).stream());
            let data = Array2::from_shape_simple_fn((7, 13), || stream.random::<f32>());
            let mut rbm = Rbm::new(&schedule, &Array1::from_elem(13, 0.3), key);
            rbm.now.weights *= 10.0;
            rbm.velocity.weights.fill(0.01);

            let Parameters { weights, hidden_bias, visible_bias } = &rbm.now;
            let squash = |z: f32| 1.0 / (1.0 + (-z).exp());
            let up = |rows: &Array2<f32>| (rows.dot(&weights.t()) + hidden_bias).mapv(squash);
            let (hidden, mut states) = (up(&data), up(&data));
            for (block, mut states) in states.axis_chunks_iter_mut(Axis(1), 80).enumerate() {
                let mut drawn = states.as_standard_layout().into_owned();
                sample(flat_mut(&mut drawn), key.at(block));
                states.assign(&drawn);
            }
            let mut down = states.dot(weights) + visible_bias;
            if visible == Visible::Binary {
                down.mapv_inplace(squash);
            }
            let error = (&data - &down).pow2().sum();
            if visible == Visible::Binary {
                sample(flat_mut(&mut down), key.named("visible").at(0));
            }
            let again = up(&down);
            let mean = |rows: Array2<f32>| rows.mean_axis(Axis(0)).unwrap();
            let step = (hidden.t().dot(&data) - again.t().dot(&down)) * 0.5 / 7.0 + 0.01;
            let weights = weights + &step;
            let pull = (0.2 - mean(hidden.clone())) * SPARSITY_COST;
            let hidden_bias = hidden_bias + (mean(hidden - again) + pull) * 0.5;
            let visible_bias = visible_bias + mean(&data - down) * 0.5;

            let found_error = rbm.step(&schedule, &data, key) as f32;
            let differences = (&rbm.now.weights - &weights)
                .into_iter()
                .chain(&rbm.velocity.weights - step * 0.8 + weights * 0.05)
                .chain(&rbm.now.hidden_bias - hidden_bias)
                .chain(&rbm.now.visible_bias - visible_bias)
                .chain([found_error / error - 1.0]);
            assert!(differences.fold(0.0, |most, difference| difference.abs().max(most)) < 1e-4);
        }
    }
}
