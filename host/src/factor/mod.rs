//! Bayesian convolutional factor analysis (Chen et al. 2013, equation 5).
//!
//! An image is a sum of filters, each convolved with a map of weights and switched on or off, plus
//! noise. [`Dictionary`] holds what all images share, and [`Group`] what belongs to each of a few.
//!
//! - [`convolve`] has all the arithmetic on maps, with one image in each lane of a vector. Every
//!   update is then of one value at a time, as the conditionals require, and still vectorizes.
//! - [`group`] keeps the residuals current, whichever method changes a weight, switch or filter.
//! - [`vb`] and [`gibbs`] say what those change to.
//! - [`greedy`] starts the weights, with [`spectra`] for large filters, and [`warm_up`] the filters.
//!
//! Ranks share the groups out in order. A sum over images passes through the ranks in turn, and so is
//! the same as in one process.

pub mod convolve;
pub mod gibbs;
mod greedy;
pub mod group;
mod spectra;
#[cfg(test)]
mod tests;
pub mod vb;
pub mod warm_up;

use std::ops::Range;
use std::sync::Arc;

pub use convolve::Geometry;
pub use group::Group;
use ndarray::{Array1, Array2, Axis};
use serde::{Deserialize, Serialize};

use crate::math::random::Key;
use crate::math::{draws, simd};
use crate::ranks::Ranks;

/// A filter is faint if it has less than this share of a typical one's energy.
const FAINT: f32 = 0.01;
/// The power iterations for the norm of the convolution.
const NORM_ITERATIONS: usize = 12;

/// The hyperparameters, by their letters in the paper. Each gamma distribution has a shape and a rate.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Priors {
    /// A filter's chance of being on is Beta(1/K, `b`).
    pub b: f32,
    /// The shape for an image's noise precision.
    pub c: f32,
    /// The rate for that.
    pub d: f32,
    /// The shape for a weight's precision.
    pub e: f32,
    /// The rate for that.
    pub f: f32,
    /// The shape for the precision of a filter's tap.
    pub g: f32,
    /// The rate for that.
    pub h: f32,
}

impl Default for Priors {
    fn default() -> Self {
        Self { b: 1.0, c: 1e-6, d: 1e-6, e: 1.0, f: 1e-3, g: 1.0, h: 1e-6 }
    }
}

impl Priors {
    /// The magnitude above which a weight counts as active: ten times the scale of its prior.
    pub fn active(self) -> f32 {
        10.0 * (self.f / (self.e + 0.5)).sqrt()
    }
}

/// The filters, and what is known of them. Each array has one row a filter.
#[derive(Clone)]
pub struct Dictionary {
    pub geometry: Arc<Geometry>,
    pub priors: Priors,
    /// K. Filters that were dropped count as off in all images.
    pub truncation: usize,
    /// A sample, or the variational means, which have unit length.
    pub filters: Array2<f32>,
    /// The variational precisions of `filters`.
    pub precisions: Array2<f32>,
    /// The share of the images in which each filter is on.
    pub usage: Array1<f32>,
    /// The mean over images of each filter's summed squared weights.
    pub energy: Array1<f32>,
    /// The number of images that the filters are learned from.
    pub images: usize,
    /// The most rounds of matching pursuit that start an image's weights.
    pub rounds: usize,
    /// They all have the same dictionary, and each a run of the groups.
    pub ranks: Ranks,
}

impl Dictionary {
    /// With no filters yet.
    pub fn empty(
        geometry: Arc<Geometry>,
        priors: Priors,
        truncation: usize,
        images: usize,
        rounds: usize,
    ) -> Self {
        let [filters, precisions] = [(); 2].map(|()| Array2::zeros((0, geometry.taps.len())));
        let [usage, energy] = [(); 2].map(|()| Array1::zeros(0));
        Self {
            geometry,
            priors,
            truncation,
            filters,
            precisions,
            usage,
            energy,
            images,
            rounds,
            ranks: Ranks::ALONE,
        }
    }

    /// The number of filters.
    pub fn len(&self) -> usize {
        self.filters.nrows()
    }

    /// This rank's among so many images.
    pub fn own_images(&self, count: usize) -> Range<usize> {
        self.ranks.share(count, simd::lanes())
    }

    /// The rows of a group's arrays.
    pub fn slots(&self) -> usize {
        convolve::Bank::slots_for(self.len())
    }

    /// Only these filters, in this order.
    pub fn select(&self, filters: &[usize]) -> Self {
        Self {
            filters: self.filters.select(Axis(0), filters),
            precisions: self.precisions.select(Axis(0), filters),
            usage: self.usage.select(Axis(0), filters),
            energy: self.energy.select(Axis(0), filters),
            geometry: self.geometry.clone(),
            ..*self
        }
    }

    /// The filters that contribute, the most used first, or the first filter if none does. Being on is
    /// not enough, since a filter with tiny weights costs little.
    pub fn used(&self) -> Vec<usize> {
        // Neither many idle filters nor one that takes the mean level moves this much.
        let typical = (self.energy.sum() / self.energy.sqrt().sum()).powi(2);
        let mut used =
            Vec::from_iter((0..self.len()).filter(|&k| self.energy[k] > FAINT * typical));
        // Filters that nearly all images use are told apart by their energy.
        let rank = |filter: usize| ((20.0 * self.usage[filter]).round(), self.energy[filter]);
        used.sort_by(|&a, &b| {
            rank(b).0.total_cmp(&rank(a).0).then(rank(b).1.total_cmp(&rank(a).1))
        });
        if used.is_empty() { vec![0] } else { used }
    }

    /// The most that correlating a map with all filters, and reconstructing from that, amplifies it.
    pub fn squared_norm(&self) -> f32 {
        let (geometry, bank) = (&*self.geometry, convolve::Bank::new(self.filters.view()));
        let mut map = simd::zeros(2 * geometry.input.values() * simd::lanes());
        draws::normals(&mut Key::new(0).stream(), &mut map);
        map.truncate(map.len() / 2);
        let mut norm = 1.0;
        for _ in 0..NORM_ITERATIONS {
            let mut image = simd::zeros(map.len());
            geometry.subtract_echo(&bank, &map, &mut image);
            let growth = group::lane_sums(&image, &image) / group::lane_sums(&map, &map);
            norm = growth.fold(1.0, |most: f32, &growth| most.max(growth.sqrt()));
            simd::change(&mut image, move |value| value / norm);
            map = image;
        }
        norm
    }

    /// The parameters of the beta distribution of a filter's chance of being on.
    fn chance(&self, filter: usize) -> [f64; 2] {
        let on = f64::from(self.usage[filter]) * self.images as f64;
        let off = (self.images as f64 - on).max(0.0);
        [1.0 / self.truncation as f64 + on, f64::from(self.priors.b) + off]
    }

    /// The shape of each tap's gamma distribution of precisions, and their rates, given the squares
    /// of the filters.
    fn tap_precisions(&self, squares: Array2<f32>) -> (f32, Array1<f32>) {
        let Priors { g, h, .. } = self.priors;
        (g + self.len() as f32 / 2.0, squares.sum_axis(Axis(0)) / 2.0 + h)
    }
}
