//! An RBM's parameters, and one step of contrastive divergence (Krizhevsky 2009, section 1.4).
//!
//! Gaussian units work on `v / σ`, for which equation 1.8 has unit variance. The hidden units are
//! split into blocks by their number alone, so the sums have one order on any number of threads.

use faer::Accum;
use ndarray::{Array1, Array2, ArrayView2, ArrayViewMut2, Axis, concatenate, s};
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
        let both = with_reconstruction(schedule.visible, data, &shares, &self.now.visible_bias);
        blocks
            .par_iter_mut()
            .zip(hidden)
            .for_each(|(block, hidden)| block.learn(schedule, &both, hidden));

        let (data, reconstruction) = both.view().split_at(Axis(0), batch);
        let velocity = flat_mut(&mut self.velocity.visible_bias);
        add_rows(velocity, data, rate);
        add_rows(velocity, reconstruction, -rate);
        advance(flat_mut(&mut self.now.visible_bias), velocity, schedule.momentum, 0.0);
        simd::sum_pairs(flat(&data), flat(&reconstruction), |a, b| (a - b) * (a - b)).into()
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
        let mut draws = vec![0u32; hidden.len()];
        key.stream().fill(&mut draws[..]);
        let mut states = hidden.clone();
        simd::update(flat_mut(&mut states), &draws, |state, draw| {
            *state = f32::from(((draw >> 8) as i32 as f32) < *state * (1 << 24) as f32);
        });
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

/// The data's rows, followed by the visible units' means given the blocks' shares.
fn with_reconstruction(
    visible: Visible,
    data: &Array2<f32>,
    shares: &[Array2<f32>],
    bias: &Array1<f32>,
) -> Array2<f32> {
    let mut both = concatenate![Axis(0), *data, shares[0]];
    let rows = flat_mut(&mut both)[data.len()..].par_chunks_mut(bias.len());
    rows.enumerate().with_min_len((1 << 14) / bias.len()).for_each(|(index, row)| {
        for share in &shares[1..] {
            simd::update(row, flat(&share.row(index)), |sum, share| *sum += share);
        }
        match visible {
            Visible::Binary => {
                simd::update(row, flat(bias), |sum, bias| *sum = logistic(*sum + bias))
            }
            Visible::Gaussian => simd::update(row, flat(bias), |sum, bias| *sum += bias),
        }
    });
    both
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
