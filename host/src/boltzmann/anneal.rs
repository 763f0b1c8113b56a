//! Annealed importance sampling (Neal 2001; Salakhutdinov and Murray 2008).
//!
//! The path runs from independent units that match the data's mean to the RBM. At heat `t`, the
//! weights and hidden biases are `t` times the RBM's, and the visible biases lie between the two ends.

use ndarray::{Array1, Array2};
use rayon::prelude::*;
use serde::Serialize;

use super::{Machine, probabilities, softplus_sum};
use crate::math::draws::states;
use crate::math::random::Key;
use crate::math::{self, flat};
use crate::progress::Bar;
use crate::train::Visible;

/// The chains that one task runs.
pub(super) const TASK_CHAINS: usize = 32;

/// How much work goes into annealing.
#[derive(Clone, Copy, Debug)]
pub struct Annealing {
    /// The independent runs.
    pub chains: usize,
    /// The Gibbs steps in each.
    pub steps: usize,
}

/// A value that was found by sampling.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Estimate {
    /// The value.
    pub value: f64,
    /// Its standard error.
    pub error: f64,
}

impl Machine<'_> {
    /// `ln Σ exp(-energy)` over all states. It needs two chains or more. Too few steps make it too
    /// low, by more than its error shows.
    pub fn log_partition(&self, annealing: Annealing, seed: u64) -> Estimate {
        let weights =
            self.anneal(annealing, Key::new(seed).named("annealing"), |_, weights| weights);
        let weights = Array1::from_iter(weights.into_iter().flatten());
        let (top, count) =
            (weights.fold(f64::MIN, |top, &weight| weight.max(top)), weights.len() as f64);
        let ratios = (weights - top).exp();
        let mean = ratios.sum() / count;
        let visible = match self.visible {
            Visible::Binary => softplus_sum(flat(&self.resting_bias), 1.0),
            Visible::Gaussian => 0.5 * self.sigma.len() as f64 * std::f64::consts::TAU.ln(),
        };
        let start = visible + self.hidden_bias.len() as f64 * std::f64::consts::LN_2;
        Estimate { value: start + top + mean.ln(), error: ratios.std(1.0) / mean / count.sqrt() }
    }

    /// Runs the path. For each group of chains, gives
    /// what `keep` makes of their last hidden states and their log-weights.
    pub(super) fn anneal<T: Send>(
        &self,
        annealing: Annealing,
        key: Key,
        keep: impl Fn(Array2<f32>, Array1<f64>) -> T + Sync,
    ) -> Vec<T> {
        let tasks = math::split(annealing.chains, TASK_CHAINS.min(annealing.chains.div_ceil(2)));
        let bar = Bar::new("annealing", tasks.len() * annealing.steps);
        // The steps shrink toward the end, where the distribution changes fastest.
        let heat = |step: usize| 1.0 - (1.0 - step as f64 / annealing.steps as f64).powi(2) as f32;
        let bias = |heat: f32| &self.resting_bias * (1.0 - heat) + &self.visible_bias * heat;
        let run = |chains: std::ops::Range<usize>| {
            let (key, resting) = (key.at(chains.start), self.resting_inputs(chains.len()));
            let mut values = self.draw_visible(resting.clone(), key.at(0));
            let (mut hidden, mut weights) = (Array2::zeros((0, 0)), Array1::zeros(chains.len()));
            for step in 1..=annealing.steps {
                let (before, now, inputs) =
                    (heat(step - 1), heat(step), self.hidden_inputs(&values));
                for (heat, sign) in [(before, 1.0), (now, -1.0)] {
                    let bias = bias(heat);
                    for (weight, (values, inputs)) in
                        weights.iter_mut().zip(values.rows().into_iter().zip(inputs.rows()))
                    {
                        *weight += sign
                            * (self.visible_energy(values, &bias)
                                - softplus_sum(flat(&inputs), heat));
                    }
                }
                hidden = states(probabilities(inputs * now), key.at(2 * step));
                let mut inputs = self.visible_inputs(&hidden) * now;
                inputs.scaled_add(1.0 - now, &resting);
                values = self.draw_visible(inputs, key.at(2 * step + 1));
                bar.advance(1);
            }
            keep(hidden, weights)
        };
        tasks.into_par_iter().map(run).collect()
    }
}
