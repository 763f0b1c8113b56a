//! The weights, switches and noise of as many images as a vector has lanes.

use std::ops::Range;

use ndarray::{Array1, Array2, ArrayView2, Axis};
use rayon::prelude::*;
use retinula_kernel::{Shape, Window};

use super::convolve::Bank;
use super::{Dictionary, Geometry};
use crate::math::simd::{self, Buffer};
use crate::math::{self, flat, flat_mut};
use crate::ranks::Ranks;

/// Arrays have one column a lane and, if they have rows, one row a slot of the [`Bank`]. Lanes
/// without an image and slots without a filter are always off.
#[derive(Clone)]
pub struct Group {
    /// The lanes that hold an image.
    pub count: usize,
    /// The images less their whole reconstructions.
    pub residual: Buffer<f32>,
    /// A sample or the variational means. Zero for a filter that is off.
    pub weights: Buffer<f32>,
    /// 1 for a filter that is on, else 0.
    pub switches: Array2<f32>,
    /// The precision of the noise, or its variational mean.
    pub precision: Array1<f32>,
}

impl Group {
    /// Up to a vector's worth of images, one a row, with all filters on and no weights yet.
    pub fn new(dictionary: &Dictionary, bank: &Bank, images: ArrayView2<f32>) -> Self {
        let (count, lanes) = (images.nrows(), simd::lanes());
        let is_on = |(slot, lane)| f32::from(slot < dictionary.len() && lane < count);
        Self {
            count,
            residual: interleave(images),
            weights: bank.zero_weights(&dictionary.geometry),
            switches: Array2::from_shape_fn((bank.slots, lanes), is_on),
            precision: Array1::ones(lanes),
        }
    }

    /// Each lane's sum of squared residuals.
    pub fn squared_errors(&self) -> Array1<f32> {
        lane_sums(&self.residual, &self.residual)
    }

    /// Each slot's and lane's sum of squared weights.
    pub fn energies(&self) -> Array2<f32> {
        let mut sums = Array2::zeros(self.switches.dim());
        for weights in self.weights.chunks_exact(sums.len()) {
            simd::update(flat_mut(&mut sums), weights, |sum, weight| *sum += weight * weight);
        }
        sums
    }

    /// A copy of one filter's map of weights.
    pub fn plane(&self, filter: usize) -> Buffer<f32> {
        let lanes = self.precision.len();
        let mut plane = Buffer::with_capacity(0, self.weights.len() / self.switches.nrows());
        for weights in self.weights.chunks_exact(self.switches.len()) {
            plane.extend_from_slice(&weights[filter * lanes..][..lanes]);
        }
        plane
    }

    pub(super) fn uses(&self, filter: usize) -> bool {
        self.switches.row(filter).iter().any(|&switch| switch > 0.0)
    }

    /// Decides anew whether one filter is on. `plane` has its weights, and where it is off those that
    /// it would have if it were on. `decide` takes a lane and the log-likelihood that being on gains.
    pub(super) fn switch(
        &mut self,
        dictionary: &Dictionary,
        filter: usize,
        plane: &[f32],
        mut decide: impl FnMut(usize, f32) -> bool,
    ) {
        let mut part = simd::zeros(self.residual.len());
        dictionary.geometry.spread(flat(&dictionary.filters.row(filter)), plane, &mut part);
        let (overlaps, energies) = (lane_sums(&part, &self.residual), lane_sums(&part, &part));
        let (lanes, stride) = (self.precision.len(), self.switches.len());
        let mut changes = vec![0.0; lanes];
        for lane in 0..self.count {
            let was = self.switches[[filter, lane]];
            let gain = self.precision[lane] * (overlaps[lane] + (was - 0.5) * energies[lane]);
            changes[lane] = f32::from(decide(lane, gain)) - was;
            self.switches[[filter, lane]] += changes[lane];
        }
        if changes.iter().any(|&change| change != 0.0) {
            add_by_lane(&mut self.weights[filter * lanes..], stride, plane, &changes);
            changes.iter_mut().for_each(|change| *change = -*change);
            add_by_lane(&mut self.residual, lanes, &part, &changes);
        }
    }
}

/// The log-likelihood as a function of a change `x` to one filter: `gradient · x - x · curvature · x / 2`.
pub(super) struct Quadratic {
    /// One row a pixel of the filter, and one column a channel.
    pub gradient: Array2<f32>,
    /// Between pixels. Channels do not interact.
    pub curvature: Array2<f32>,
}

/// Replaces each filter in turn with what `choose` makes of it, given the likelihood on these groups.
pub(super) fn update_filters(
    dictionary: &mut Dictionary,
    groups: &mut [Group],
    mut choose: impl FnMut(&mut Dictionary, usize, Quadratic),
) {
    let geometry = &*dictionary.geometry.clone();
    let lags = Lags::new(geometry);
    for filter in 0..dictionary.len() {
        let old = dictionary.filters.row(filter).to_owned();
        let sums = lags.statistics(dictionary, groups, filter..filter + 1);
        choose(dictionary, filter, lags.likelihood(geometry, flat(&sums)));
        let fall = old - dictionary.filters.row(filter);
        groups.par_iter_mut().filter(|group| group.uses(filter)).for_each(|group| {
            geometry.spread(flat(&fall), &group.plane(filter), &mut group.residual);
        });
    }
}

/// The shifts at which a map of weights meets itself under a filter. Half of them mirror the others.
pub(super) struct Lags {
    /// A window of all shifts downward and sideways, on the map with a border of zeros.
    geometry: Geometry,
}

impl Lags {
    pub fn new(Geometry { window, positions, .. }: &Geometry) -> Self {
        let (height, width) =
            (window.height.min(positions.height), 2 * window.width.min(positions.width) - 1);
        let padded = Shape::new(positions.height + height - 1, positions.width + width - 1, 1);
        Self { geometry: Geometry::new(padded, Window { height, width, stride: 1 }) }
    }

    /// One group's gradient, and then its sum at each lag.
    fn sums(&self, geometry: &Geometry, group: &Group, filter: usize) -> Array1<f32> {
        let (mut plane, lanes) = (group.plane(filter), group.precision.len());
        let mut padded = simd::zeros(self.geometry.input.values() * lanes);
        let rows = padded.chunks_exact_mut(self.geometry.input.row_values() * lanes);
        let row_values = geometry.positions.width as usize * lanes;
        for (padded, row) in rows.zip(plane.chunks_exact(row_values)) {
            padded[self.geometry.window.width as usize / 2 * lanes..][..row.len()]
                .copy_from_slice(row);
        }
        let precisions = flat(&group.precision).repeat(row_values / lanes);
        for row in plane.chunks_exact_mut(row_values) {
            simd::update(row, &precisions, |weight, precision| *weight *= precision);
        }
        let gradient = geometry.tap_sums(&plane, &group.residual);
        [gradient, self.geometry.tap_sums(&plane, &padded)].concat().into()
    }

    /// All that the images say of some filters, with one row each.
    pub fn statistics(
        &self,
        dictionary: &Dictionary,
        groups: &[Group],
        filters: Range<usize>,
    ) -> Array2<f32> {
        let (geometry, length) =
            (&*dictionary.geometry, dictionary.geometry.taps.len() + self.geometry.taps.len());
        let of_filter = |filter| {
            let users = groups.par_iter().filter(|group| group.uses(filter));
            users.map(|group| self.sums(geometry, group, filter)).collect()
        };
        let parts: Vec<Vec<_>> = filters.into_par_iter().map(of_filter).collect();
        let mut sums = Array2::zeros((parts.len(), length));
        dictionary.ranks.in_turn(flat_mut(&mut sums), |sums| {
            for (sums, parts) in sums.chunks_exact_mut(length).zip(&parts) {
                parts
                    .iter()
                    .for_each(|part| simd::update(sums, flat(part), |sum, part| *sum += part));
            }
        });
        sums
    }

    /// The likelihood as a function of the filter that has these statistics.
    pub fn likelihood(&self, geometry: &Geometry, statistics: &[f32]) -> Quadratic {
        let (gradient, lags) = statistics.split_at(geometry.taps.len());

        // All shifts between two of the filter's pixels, with no shift in the middle.
        let [height, width] =
            [geometry.window.height, geometry.window.width].map(|side| side as usize);
        let (reach, pitch) = (self.geometry.window.width as usize / 2, 2 * width - 1);
        let mut shifts = vec![0.0; (2 * height - 1) * pitch];
        let middle = shifts.len() / 2;
        for (down, lags) in lags.chunks_exact(2 * reach + 1).enumerate() {
            for (across, &sum) in lags.iter().enumerate().skip(if down == 0 { reach } else { 0 }) {
                let shift = down * pitch + across - reach;
                (shifts[middle + shift], shifts[middle - shift]) = (sum, sum);
            }
        }
        let mut curvature = Array2::zeros((height * width, height * width));
        for (pixel, row) in flat_mut(&mut curvature).chunks_exact_mut(height * width).enumerate() {
            let shifts = shifts[middle - pixel / width * pitch - pixel % width..].chunks(pitch);
            row.chunks_exact_mut(width)
                .zip(shifts)
                .for_each(|(run, shifts)| run.copy_from_slice(&shifts[..width]));
        }
        let gradient = Array2::from_shape_vec(
            (height * width, geometry.input.channels as usize),
            gradient.to_vec(),
        );
        Quadratic { gradient: gradient.expect("whole pixels"), curvature }
    }
}

/// The images in the groups of all ranks.
pub fn count_images(groups: &[Group], ranks: Ranks) -> usize {
    ranks.gather(&[groups.iter().map(|group| group.count).sum::<usize>()]).iter().sum()
}

/// The sum, over the groups of all ranks, of a number for each.
pub fn sum_over_groups(groups: &[Group], ranks: Ranks, term: impl Fn(&Group) -> f64) -> f64 {
    let (terms, mut sum) = (Vec::from_iter(groups.iter().map(term)), [0.0]);
    ranks.in_turn(&mut sum, |sum| terms.iter().for_each(|term| sum[0] += term));
    sum[0]
}

/// Adds one part for each group of all ranks to `sums`.
pub(super) fn add_up(sums: &mut [f32], parts: &[Vec<f32>], ranks: Ranks) {
    ranks.in_turn(sums, |sums| {
        parts.iter().for_each(|part| simd::update(sums, part, |sum, part| *sum += part))
    });
}

/// Each filter's mean, over all images, of something that a group has for each slot and lane.
pub(super) fn mean_over_images<'a>(
    dictionary: &Dictionary,
    groups: &'a [Group],
    values: impl Fn(&'a Group) -> Array2<f32> + Send + Sync,
) -> Array1<f32> {
    let parts: Vec<_> =
        groups.par_iter().map(|group| values(group).sum_axis(Axis(1)).to_vec()).collect();
    let mut sums = Array1::zeros(dictionary.len());
    add_up(flat_mut(&mut sums), &parts, dictionary.ranks);
    sums / count_images(groups, dictionary.ranks) as f32
}

/// Rows as the lanes of a map. Any further lanes are zero.
pub fn interleave(rows: ArrayView2<f32>) -> Buffer<f32> {
    let mut map = simd::zeros(rows.ncols() * simd::lanes());
    math::transpose(flat(&rows), rows.ncols(), &mut map, simd::lanes());
    map
}

/// The first `count` lanes of a map, as rows.
pub fn deinterleave(map: &[f32], count: usize) -> Array2<f32> {
    let mut rows = Array2::zeros((count, map.len() / simd::lanes()));
    let length = rows.ncols();
    math::transpose(map, simd::lanes(), flat_mut(&mut rows), length);
    rows
}

/// The residuals of all ranks' images, as rows of so many values.
pub fn residuals(groups: &[Group], values: usize, ranks: Ranks) -> Array2<f32> {
    let own = groups.iter().flat_map(|group| deinterleave(&group.residual, group.count));
    let all = ranks.gather(&Vec::from_iter(own));
    Array2::from_shape_vec((all.len() / values, values), all).expect("whole images")
}

/// The product of two maps in each lane.
pub(super) fn lane_sums(a: &[f32], b: &[f32]) -> Array1<f32> {
    // Several vectors of sums keep the additions apart and their rounding small.
    let mut sums = Array2::zeros((16, simd::lanes()));
    let (length, flat_sums) = (sums.len(), flat_mut(&mut sums));
    simd::vectorize(
        #[inline(always)]
        || {
            for (a, b) in a.chunks(length).zip(b.chunks(length)) {
                flat_sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b);
            }
        },
    );
    sums.sum_axis(Axis(0))
}

/// Adds each vector of `source`, times a factor for each lane, to every `stride`th place of `target`.
fn add_by_lane(target: &mut [f32], stride: usize, source: &[f32], factors: &[f32]) {
    simd::vectorize(
        #[inline(always)]
        || {
            for (target, source) in
                target.chunks_mut(stride).zip(source.chunks_exact(factors.len()))
            {
                for ((target, source), factor) in target.iter_mut().zip(source).zip(factors) {
                    *target += source * factor;
                }
            }
        },
    );
}
