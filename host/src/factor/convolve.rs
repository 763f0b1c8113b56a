//! Convolutions on several images at once, one in each lane of a vector.
//!
//! A map of such vectors is stored as a flat, aligned slice of floats. Weights go position by
//! position, with [`Bank::slots`] vectors at each.

use std::array;

use ndarray::ArrayView2;
use pulp::Simd;
use pulp::bytemuck::{cast_slice, cast_slice_mut};
use retinula_kernel::{Shape, Window};

use crate::math::linalg::product;
use crate::math::simd::{self, Buffer, with_simd};

/// The sums that are kept in registers together: enough to hide the latency of two multipliers.
const BLOCK: usize = 8;
/// The positions whose part of a map stays in the first cache while all lags pass over it.
const CACHED_POSITIONS: usize = 128;

/// Where a filter goes on an image.
pub struct Geometry {
    pub input: Shape,
    pub window: Window,
    /// The grid of the filter's positions.
    pub positions: Shape,
    /// Where each position starts in the image.
    pub corners: Vec<usize>,
    /// Where each of the filter's values lies from there.
    pub taps: Vec<usize>,
}

impl Geometry {
    /// For a window with stride 1 that fits the input.
    pub fn new(input: Shape, window: Window) -> Self {
        let positions = window.positions(input).expect("a window that fits");
        let places = |rows: u32, columns: usize, step: usize| {
            let places = ndarray::indices((rows as usize, columns)).into_iter();
            places.map(|(y, x)| input.offset(y, 0) + x * step).collect()
        };
        let corners = places(positions.height, positions.width as usize, input.channels as usize);
        let taps = places(window.height, window.patch(input).row_values(), 1);
        Self { input, window, positions, corners, taps }
    }

    /// Shows `visit` each position's correlations of `map` with all filters.
    #[inline(always)]
    pub fn correlate<S: Simd>(
        &self,
        simd: S,
        bank: &Bank,
        map: &[f32],
        mut visit: impl FnMut(usize, &[S::f32s]),
    ) {
        let zero = simd.splat_f32s(0.0);
        let (mut patch, mut sums) = (vec![zero; self.taps.len()], vec![zero; bank.slots]);
        for (position, &corner) in self.corners.iter().enumerate() {
            self.gather(&cast_slice(map)[corner..], &mut patch);
            for (sums, rows) in sums.as_chunks_mut().0.iter_mut().zip(bank.analysis.blocks()) {
                *sums = accumulate(simd, [zero; BLOCK], rows, &patch);
            }
            visit(position, &sums);
        }
    }

    /// Takes all filters, convolved with their weights, off `map`.
    pub fn subtract(&self, bank: &Bank, weights: &[f32], map: &mut [f32]) {
        with_simd!(|simd| {
            let weights = cast_slice(weights).chunks_exact(bank.slots);
            for (&corner, weights) in self.corners.iter().zip(weights) {
                self.subtract_at(simd, bank, weights, &mut cast_slice_mut(map)[corner..]);
            }
        })
    }

    /// [`Self::subtract`], with the filters' correlations with `source` as the weights.
    pub fn subtract_echo(&self, bank: &Bank, source: &[f32], map: &mut [f32]) {
        with_simd!(|simd| self.correlate(
            simd,
            bank,
            source,
            #[inline(always)]
            |position, weights| {
                let map = &mut cast_slice_mut(map)[self.corners[position]..];
                self.subtract_at(simd, bank, weights, map);
            }
        ))
    }

    /// Changes every weight in turn by `gain * c + offset`, where `c` is its filter's correlation
    /// with the residual as all earlier changes have left it. `rule` takes one position's weights
    /// and writes their gains and offsets.
    pub fn sweep(
        &self,
        bank: &Bank,
        weights: &mut [f32],
        residual: &mut [f32],
        mut rule: impl FnMut(&[f32], &mut [f32], &mut [f32]),
    ) {
        let length = bank.slots * simd::lanes();
        let [mut gains, mut offsets, mut changes] = [(); 3].map(|()| simd::zeros(length));
        let mut patch = simd::zeros::<f32>(self.taps.len() * simd::lanes());
        with_simd!(|simd| {
            for (&corner, weights) in self.corners.iter().zip(weights.chunks_exact_mut(length)) {
                rule(weights, &mut gains, &mut offsets);
                let residual = &mut cast_slice_mut(residual)[corner..];
                self.gather(residual, cast_slice_mut(&mut patch));
                bank.changes(simd, &patch, [&gains, &offsets], &mut changes);
                weights.iter_mut().zip(&*changes).for_each(|(weight, change)| *weight += change);
                self.subtract_at(simd, bank, cast_slice(&changes), residual);
            }
        })
    }

    /// Adds one filter, convolved with one map of weights, to `map`.
    pub fn spread(&self, filter: &[f32], weights: &[f32], map: &mut [f32]) {
        with_simd!(|simd| self.spread_with(simd, filter, cast_slice(weights), cast_slice_mut(map)))
    }

    /// For each tap, its products with `weights` over all positions and lanes.
    pub fn tap_sums(&self, weights: &[f32], map: &[f32]) -> Vec<f32> {
        let taps = &self.taps;
        with_simd!(|simd| tap_sums(simd, &self.corners, taps, cast_slice(weights), cast_slice(map)))
    }

    #[inline(always)]
    fn gather<V: Copy>(&self, map: &[V], patch: &mut [V]) {
        patch.iter_mut().zip(&self.taps).for_each(|(value, &tap)| *value = map[tap]);
    }

    #[inline(always)]
    fn subtract_at<S: Simd>(&self, simd: S, bank: &Bank, weights: &[S::f32s], map: &mut [S::f32s]) {
        for (taps, rows) in self.taps.chunks(BLOCK).zip(bank.synthesis.blocks()) {
            let sums = accumulate(simd, [simd.splat_f32s(0.0); BLOCK], rows, weights);
            for (index, sum) in sums.into_iter().enumerate() {
                if let Some(&tap) = taps.get(index) {
                    map[tap] = simd.sub_f32s(map[tap], sum);
                }
            }
        }
    }

    #[inline(always)]
    fn spread_with<S: Simd>(
        &self,
        simd: S,
        filter: &[f32],
        weights: &[S::f32s],
        map: &mut [S::f32s],
    ) {
        let [height, width, rows, columns, channels] = [
            self.window.height,
            self.window.width,
            self.positions.height,
            self.positions.width,
            self.input.channels,
        ]
        .map(|side| side as usize);
        // With a margin of zeros, a block of pixels can take its weights from past a row's ends.
        let (margin, zero) = (BLOCK - 1, simd.splat_f32s(0.0));
        let pitch = columns + margin;
        let mut padded = vec![zero; rows * pitch + margin];
        for (padded, row) in padded[margin..].chunks_mut(pitch).zip(weights.chunks(columns)) {
            padded[..columns].copy_from_slice(row);
        }
        for (y, line) in map.chunks_exact_mut(self.input.row_values()).enumerate() {
            for (block, pixels) in line.chunks_mut(BLOCK * channels).enumerate() {
                let left = block * BLOCK;
                let across = (left + 1).saturating_sub(columns)..width.min(left + BLOCK);
                for channel in 0..channels {
                    let mut sums = [zero; BLOCK];
                    for down in (y + 1).saturating_sub(rows)..height.min(y + 1) {
                        let first = (y - down) * pitch + margin + left + 1 - across.end;
                        let shifted =
                            padded[first..][..across.len() + margin].array_windows::<BLOCK>();
                        let taps = &filter[down * width * channels + channel..];
                        for (weights, x) in shifted.zip(across.clone().rev()) {
                            let tap = simd.splat_f32s(taps[x * channels]);
                            for (sum, &weight) in sums.iter_mut().zip(weights) {
                                *sum = simd.mul_add_e_f32s(tap, weight, *sum);
                            }
                        }
                    }
                    for (x, sum) in sums.into_iter().enumerate() {
                        if let Some(value) = pixels.get_mut(x * channels + channel) {
                            *value = simd.add_f32s(*value, sum);
                        }
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn tap_sums<S: Simd>(
    simd: S,
    corners: &[usize],
    taps: &[usize],
    weights: &[S::f32s],
    map: &[S::f32s],
) -> Vec<f32> {
    let mut totals = vec![[simd.splat_f32s(0.0); BLOCK]; taps.len().div_ceil(BLOCK)];
    let span = corners[corners.len() - 1] + 1;
    for (corners, weights) in corners.chunks(CACHED_POSITIONS).zip(weights.chunks(CACHED_POSITIONS))
    {
        for (totals, taps) in totals.iter_mut().zip(taps.chunks(BLOCK)) {
            // Places past the last tap repeat it, and their sums are dropped.
            let mut maps = [map; BLOCK];
            for (index, shifted) in maps.iter_mut().enumerate() {
                *shifted = &map[taps[index.min(taps.len() - 1)]..][..span];
            }
            let mut sums = *totals;
            for (&corner, &weight) in corners.iter().zip(weights) {
                for (sum, map) in sums.iter_mut().zip(maps) {
                    *sum = simd.mul_add_e_f32s(weight, map[corner], *sum);
                }
            }
            *totals = sums;
        }
    }
    let mut sums = vec![0.0; taps.len()];
    for (sum, &total) in sums.iter_mut().zip(totals.as_flattened()) {
        *sum = simd.reduce_sum_f32s(total);
    }
    sums
}

/// Filters, laid out for the products.
pub struct Bank {
    /// The number of filters, with zero ones added to fill the last block.
    pub slots: usize,
    analysis: Blocks,
    synthesis: Blocks,
    /// Each filter's product with each other, negated.
    overlaps: Blocks,
}

impl Bank {
    /// Takes one filter a row.
    pub fn new(filters: ArrayView2<f32>) -> Self {
        Self {
            slots: Self::slots_for(filters.nrows()),
            analysis: Blocks::new(filters),
            synthesis: Blocks::new(filters.t()),
            overlaps: Blocks::new((-product(filters, filters.t())).view()),
        }
    }

    pub fn slots_for(filters: usize) -> usize {
        filters.next_multiple_of(BLOCK)
    }

    /// Zero weights for all positions.
    pub fn zero_weights(&self, geometry: &Geometry) -> Buffer<f32> {
        simd::zeros(geometry.corners.len() * self.slots * simd::lanes())
    }

    /// One position's part of [`Geometry::sweep`]. The overlaps stand in for the changes to the patch.
    #[inline(always)]
    fn changes<S: Simd>(&self, simd: S, patch: &[f32], rule: [&[f32]; 2], changes: &mut [f32]) {
        let [gains, offsets] = rule.map(|values| cast_slice(values).as_chunks::<BLOCK>().0);
        let changes: &mut [S::f32s] = cast_slice_mut(changes);
        let blocks = self.analysis.blocks().zip(self.overlaps.blocks());
        for (block, (rows, overlaps)) in blocks.enumerate() {
            let (earlier, own) = changes.split_at_mut(block * BLOCK);
            let sums = accumulate(simd, [simd.splat_f32s(0.0); BLOCK], rows, cast_slice(patch));
            let mut sums = accumulate(simd, sums, overlaps, earlier);
            for index in 0..BLOCK {
                let change =
                    simd.mul_add_e_f32s(gains[block][index], sums[index], offsets[block][index]);
                own[index] = change;
                if let Some(overlaps) = overlaps.get(earlier.len() + index) {
                    for later in index + 1..BLOCK {
                        let overlap = simd.splat_f32s(overlaps[later]);
                        sums[later] = simd.mul_add_e_f32s(overlap, change, sums[later]);
                    }
                }
            }
        }
    }
}

/// A matrix in blocks of rows, each stored column by column.
struct Blocks {
    values: Vec<[f32; BLOCK]>,
    columns: usize,
}

impl Blocks {
    fn new(matrix: ArrayView2<f32>) -> Self {
        let places = ndarray::indices((matrix.nrows().div_ceil(BLOCK), matrix.ncols()));
        let column = |(block, column)| {
            array::from_fn(|row| matrix.get((block * BLOCK + row, column)).copied().unwrap_or(0.0))
        };
        Self { values: places.into_iter().map(column).collect(), columns: matrix.ncols() }
    }

    #[inline(always)]
    fn blocks(&self) -> impl Iterator<Item = &[[f32; BLOCK]]> {
        self.values.chunks_exact(self.columns)
    }
}

/// Adds a block of rows times `inputs` to `sums`, as far as both reach.
#[inline(always)]
fn accumulate<S: Simd>(
    simd: S,
    mut sums: [S::f32s; BLOCK],
    rows: &[[f32; BLOCK]],
    inputs: &[S::f32s],
) -> [S::f32s; BLOCK] {
    for (column, &input) in rows.iter().zip(inputs) {
        for (sum, &value) in sums.iter_mut().zip(column) {
            *sum = simd.mul_add_e_f32s(simd.splat_f32s(value), input, *sum);
        }
    }
    sums
}
