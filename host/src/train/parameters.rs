//! An RBM's parameters as files hold them.

use ndarray::{Array1, Array2};
use rand::RngExt;
use rand_distr::StandardNormal;
use rayon::prelude::*;

use super::cd::{Schedule, Visible};
use crate::Result;
use crate::math::random::Key;
use crate::tensors::Tensors;

/// What the names of the momentum's tensors start with.
pub const VELOCITY: &str = "velocity.";

/// The weights and biases, or their momentum.
pub struct Parameters {
    /// One row a hidden unit.
    pub weights: Array2<f32>,
    pub hidden_bias: Array1<f32>,
    pub visible_bias: Array1<f32>,
}

impl Parameters {
    pub fn zeros(hidden: usize, visible: usize) -> Self {
        let weights = Array2::zeros((hidden, visible));
        Self { weights, hidden_bias: Array1::zeros(hidden), visible_bias: Array1::zeros(visible) }
    }

    /// Small random weights, with the visible biases at the mean that was taken off the data.
    pub fn random(schedule: &Schedule, mean: &Array1<f32>, key: Key) -> Self {
        let logit = |p: f32| (p / (1.0 - p)).ln();
        let mut start = Self::zeros(schedule.hidden, mean.len());
        let deviation = (0.5 / (schedule.hidden as f32).sqrt()).min(0.01);
        start.weights.outer_iter_mut().into_par_iter().enumerate().for_each(
            |(unit, mut weights)| {
                let mut stream = key.at(unit).stream();
                weights.map_inplace(|weight| {
                    *weight = deviation * stream.sample::<f32, _>(StandardNormal)
                });
            },
        );
        if schedule.visible == Visible::Binary {
            start.visible_bias = mean.mapv(|p| logit(p.clamp(0.001, 0.999)));
        }
        if schedule.sparsity > 0.0 {
            start.hidden_bias.fill(logit(schedule.sparsity));
        }
        start
    }

    pub fn take(
        tensors: &mut Tensors,
        prefix: &str,
        hidden: usize,
        visible: usize,
    ) -> Result<Self> {
        Ok(Self {
            weights: tensors.take(&format!("{prefix}weights"), (hidden, visible))?,
            hidden_bias: tensors.take(&format!("{prefix}hidden_bias"), hidden)?,
            visible_bias: tensors.take(&format!("{prefix}visible_bias"), visible)?,
        })
    }

    pub fn store(self, tensors: &mut Tensors, prefix: &str) {
        tensors.set(&format!("{prefix}weights"), self.weights);
        tensors.set(&format!("{prefix}hidden_bias"), self.hidden_bias);
        tensors.set(&format!("{prefix}visible_bias"), self.visible_bias);
    }
}
