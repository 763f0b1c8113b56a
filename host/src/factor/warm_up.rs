//! A start for the filters, and the moves that coordinate updates cannot make.
//!
//! The warm-up is online VB at a rate of 1. Every few steps it moves filters that
//! have caught only part of a shape. In its first half it starts idle and doubled filters again, and
//! in its second it drops those that do not pay for themselves.

use ndarray::{Array1, Array2, Array4, ArrayView2, ArrayView3, Axis, s};
use rand::RngExt;
use rand_distr::StandardNormal;
use rand_distr::weighted::WeightedIndex;
use rayon::prelude::*;

use super::group::{add_up, mean_over_images, residuals};
use super::vb::{Posterior, normalize};
use super::{Dictionary, Geometry, Group};
use crate::math::random::Key;
use crate::math::{flat, flat_mut, simd};

/// The precision of a new filter's taps, as a multiple of their number: all but certain.
const NEW_PRECISION: f32 = 1e3;
/// A new filter is the strongest of this many patches.
const CANDIDATES: usize = 16;
/// The steps from one round of moves to the next.
const MOVE_STEPS: usize = 4;
/// The share of a filter's energy that is kept from one step to the next.
const MEMORY: f32 = 0.8;
/// A filter's window moves if that makes it stronger by this factor.
const LEAST_GAIN: f32 = 1.02;
/// Filters whose product passes this at some shift are copies.
const COPY_SIMILARITY: f32 = 0.95;
/// Pruning ends after this many filters in a row have been found worth keeping.
const PATIENCE: usize = 3;

impl Dictionary {
    /// With this many filters of Gaussian noise.
    pub fn with_noise(self, filters: usize, key: Key) -> Self {
        let (shape, mut stream) = ((filters, self.geometry.taps.len()), key.stream());
        let mut noise = Array2::from_shape_simple_fn(shape, || stream.sample(StandardNormal));
        for filter in flat_mut(&mut noise).chunks_exact_mut(shape.1) {
            normalize(filter);
        }
        Self {
            filters: noise,
            precisions: Array2::from_elem(shape, NEW_PRECISION * shape.1 as f32),
            usage: Array1::from_elem(filters, 0.5),
            energy: Array1::ones(filters),
            ..self
        }
    }

    /// Replaces these filters with strong patches of `maps`, which has one a row.
    pub fn seed(&mut self, filters: &[usize], maps: ArrayView2<f32>, key: Key) {
        let (Geometry { input, window, positions, taps, .. }, mut stream) =
            (&*self.geometry, key.stream());
        // However sparse the maps, a patch around a value that is drawn by its square has something in it.
        let Ok(values) = WeightedIndex::new(maps.iter().map(|&value| f64::from(value * value)))
        else {
            return;
        };
        for &filter in filters {
            let index = stream.sample(&values);
            let (map, pixel) = (
                maps.row(index / input.values()),
                (index % input.values()) as u32 / input.channels,
            );
            let patches = (0..CANDIDATES).map(|_| {
                let y = (pixel / input.width).saturating_sub(stream.random_range(0..window.height));
                let x = (pixel % input.width).saturating_sub(stream.random_range(0..window.width));
                let corner = input.offset(
                    y.min(positions.height - 1) as usize,
                    x.min(positions.width - 1) as usize,
                );
                Array1::from_iter(taps.iter().map(|tap| map[corner + tap]))
            });
            let mut patch =
                patches.max_by(|a, b| a.dot(a).total_cmp(&b.dot(b))).expect("candidates");
            if normalize(flat_mut(&mut patch)) {
                self.filters.row_mut(filter).assign(&patch);
                self.energy[filter] = 0.0;
            }
        }
    }

    /// Makes one of the warm-up's `steps`, on a mini-batch.
    pub fn warm_up(&mut self, images: ArrayView2<f32>, step: usize, steps: usize, key: Key) {
        self.usage.fill(0.5);
        self.precisions.fill(NEW_PRECISION * self.geometry.taps.len() as f32);
        let (mut posterior, earlier) = (Posterior::infer(self, images), self.energy.clone());
        posterior.learn(self);
        // A rare filter is missing from many batches, so its energy is remembered.
        let is_all = images.nrows() >= self.images;
        let memory = if is_all || step == 0 { 0.0 } else { MEMORY };
        self.energy = earlier * memory + &self.energy * (1.0 - memory);

        let left = steps - 1 - step;
        if !left.is_multiple_of(MOVE_STEPS) {
            return;
        }
        if left > 0 {
            self.centre(&posterior.groups, images);
        }
        self.orient(&posterior.groups);
        if left > step {
            let distinct = self.distinct();
            let others =
                Vec::from_iter((0..self.len()).filter(|filter| !distinct.contains(filter)));
            if !others.is_empty() {
                self.seed(
                    &others,
                    residuals(&posterior.groups, images.ncols(), self.ranks).view(),
                    key.named("again"),
                );
            }
        } else {
            drop(posterior);
            // With all images at hand the verdicts are exact, and worth having for every filter.
            self.prune(images, if is_all && left <= MOVE_STEPS { self.len() } else { PATIENCE });
        }
    }

    /// Drops the filters without which the bound on these images is higher, by more than twice its
    /// standard error. Those with the least energy are tried first, unless these images hardly show them.
    fn prune(&mut self, images: ArrayView2<f32>, patience: usize) {
        *self = self.select(&self.distinct());
        let bounds =
            |dictionary: &Self| Posterior::infer(dictionary, images).image_bounds(dictionary);
        let (mut best, shown) = {
            let posterior = Posterior::infer(self, images);
            let energy = mean_over_images(self, &posterior.groups, Group::energies);
            (posterior.image_bounds(self), energy / &self.energy)
        };
        let mut kept = 0;
        let (seen, all) = (images.nrows() as f64, self.images as f64);
        for filter in (1..self.len()).rev().filter(|&filter| seen >= all || shown[filter] > 0.5) {
            let mut without =
                self.select(&Vec::from_iter((0..self.len()).filter(|&k| k != filter)));
            if seen >= all {
                // The others may take its part over. On a sample, that would fit the sample alone.
                Posterior::infer(&without, images).learn(&mut without);
            }
            let found = bounds(&without);
            let gains = &found - &best;
            let doubt = gains.std(0.0) * ((1.0 - seen / all).max(0.0) / seen).sqrt();
            kept += 1;
            if gains.sum() / seen + (without.bound() - self.bound()) / all > 2.0 * doubt {
                (*self, best, kept) = (without, found, 0);
            } else if kept == patience {
                break;
            }
        }
    }

    /// The used filters, by falling energy, less those that are all but a shifted copy of an earlier one.
    fn distinct(&self) -> Vec<usize> {
        let mut order = self.used();
        order.sort_by(|&a, &b| self.energy[b].total_cmp(&self.energy[a]));
        let mut kept: Vec<usize> = Vec::new();
        for filter in order {
            if kept
                .iter()
                .all(|&other| similarity(self.cube(filter), self.cube(other)) <= COPY_SIMILARITY)
            {
                kept.push(filter);
            }
        }
        kept
    }

    /// Negates the filters whose large weights are mostly negative, which changes nothing in the model.
    fn orient(&mut self, groups: &[Group]) {
        let of_group = |group: &Group| {
            let mut skews = vec![0.0; group.switches.len()];
            for weights in group.weights.chunks_exact(skews.len()) {
                simd::update(&mut skews, weights, |skew, weight| *skew += weight * weight.abs());
            }
            skews
        };
        let (parts, mut skews): (Vec<_>, _) = (
            groups.par_iter().map(of_group).collect(),
            Array2::zeros((self.slots(), simd::lanes())),
        );
        add_up(flat_mut(&mut skews), &parts, self.ranks);
        for (mut filter, skew) in self.filters.rows_mut().into_iter().zip(skews.sum_axis(Axis(1))) {
            filter *= skew.signum();
        }
    }

    /// Moves each filter's window to where the images, summed around its weights, are strongest.
    fn centre(&mut self, groups: &[Group], images: ArrayView2<f32>) {
        let window = self.geometry.window;
        let (height, width) = (window.height as usize, window.width as usize);
        let margin = (height / 2, width / 2);
        for (filter, sum) in self.surroundings(groups, images, margin).outer_iter().enumerate() {
            let strengths = sum.pow2().sum_axis(Axis(2));
            let strength = |(y, x)| strengths.slice(s![y..y + height, x..x + width]).sum();
            let shifts = ndarray::indices((2 * margin.0 + 1, 2 * margin.1 + 1)).into_iter();
            let strengths = shifts.map(|shift| (strength(shift), shift));
            let (most, (y, x)) = strengths.max_by(|a, b| a.0.total_cmp(&b.0)).expect("shifts");
            let mut moved =
                Array1::from_iter(sum.slice(s![y..y + height, x..x + width, ..]).iter().copied());
            if most > LEAST_GAIN * strength(margin) && normalize(flat_mut(&mut moved)) {
                self.filters.row_mut(filter).assign(&moved);
            }
        }
    }

    /// For each filter, the sum of the images around its active weights, times those.
    fn surroundings(
        &self,
        groups: &[Group],
        images: ArrayView2<f32>,
        margin: (usize, usize),
    ) -> Array4<f32> {
        let Geometry { input, window, positions, .. } = *self.geometry;
        let wider = |height: u32, width: u32| {
            (height as usize + 2 * margin.0, width as usize + 2 * margin.1)
        };
        let ((height, width), outer) =
            (wider(window.height, window.width), wider(input.height, input.width));
        let (channels, lanes) = (input.channels as usize, simd::lanes());
        let (shape, active) = ((self.len(), height, width, channels), self.priors.active());
        let of_group = |(group, images): (&Group, ArrayView2<f32>)| {
            let mut sums = Array4::zeros(shape);
            let mut padded = Array4::zeros((group.count, outer.0, outer.1, channels));
            let mut inside = padded.slice_mut(s![
                ..,
                margin.0..outer.0 - margin.0,
                margin.1..outer.1 - margin.1,
                ..
            ]);
            let images = images.into_shape_with_order(inside.dim()).expect("whole images");
            inside.assign(&images);
            for (index, &weight) in
                group.weights.iter().enumerate().filter(|(_, weight)| weight.abs() > active)
            {
                let (position, filter) =
                    (index / group.switches.len(), index % group.switches.len() / lanes);
                let (y, x) =
                    (position / positions.width as usize, position % positions.width as usize);
                let around = padded.slice(s![index % lanes, y..y + height, x..x + width, ..]);
                sums.index_axis_mut(Axis(0), filter).scaled_add(weight, &around);
            }
            sums.into_raw_vec_and_offset().0
        };
        let own = images.slice(s![self.own_images(images.nrows()), ..]);
        let parts = groups.par_iter().zip(own.axis_chunks_iter(Axis(0), lanes));
        let (parts, mut sums): (Vec<_>, _) = (parts.map(of_group).collect(), Array4::zeros(shape));
        add_up(flat_mut(&mut sums), &parts, self.ranks);
        sums
    }

    /// A filter by row, column and channel.
    pub fn cube(&self, filter: usize) -> ArrayView3<'_, f32> {
        let patch = self.geometry.window.patch(self.geometry.input);
        let shape = [patch.height, patch.width, patch.channels].map(|side| side as usize);
        self.filters.row(filter).into_shape_with_order(shape).expect("one filter")
    }
}

/// The largest magnitude of two filters' product, at any shift by up to half their size.
fn similarity(a: ArrayView3<f32>, b: ArrayView3<f32>) -> f32 {
    let (height, width, channels) = a.dim();
    let (pitch, (a, b)) = (width * channels, (flat(&a), flat(&b)));
    let shifts = ndarray::indices((height / 2 * 2 + 1, width / 2 * 2 + 1)).into_iter();
    let products = shifts.map(|(down, across)| {
        let start = |y: usize, x: usize| y * pitch + x * channels;
        let a = &a[start(down.saturating_sub(height / 2), across.saturating_sub(width / 2))..];
        let b = &b[start((height / 2).saturating_sub(down), (width / 2).saturating_sub(across))..];
        let run = (width - across.abs_diff(width / 2)) * channels;
        let rows = a.chunks(pitch).zip(b.chunks(pitch));
        rows.map(|(a, b)| simd::sum_pairs(&a[..run], &b[..run], |a, b| a * b)).sum::<f32>().abs()
    });
    products.fold(0.0, f32::max)
}
