use ndarray::{Array1, Array2, ArrayView2, Axis};
use pulp::{Simd, WithSimd};
use retinula_kernel::{Pooling, Shape};

use super::patches::Normalization;
use super::{Affine, Coding, Curve, Patches};
use crate::math::{flat, flat_mut, simd};
use crate::{Error, Result};

/// The pooling blocks that are worked on together. With two vectors of filters, their sums fill
/// twelve registers.
const BLOCKS: usize = 6;

/// Filters at every position, max-pooled, then `curve(response / range)`.
#[derive(Clone)]
pub struct Conv {
    /// The input, the window, and contrast normalization.
    pub patches: Patches,
    /// One row of weights a filter.
    pub affine: Affine,
    /// Set if the responses are refined until they reconstruct the input.
    pub coding: Option<Coding>,
    /// The blocks of the max-pool.
    pub pooling: Pooling,
    /// The activation function.
    pub curve: Curve,
    /// One an output channel.
    pub ranges: Vec<f32>,
    /// Whether calibration gives all channels one range, which keeps their proportions.
    pub shares_range: bool,
    /// With twice as many channels as filters, each odd channel has its filter's weights negated.
    pub output: Shape,
}

impl Conv {
    /// A layer's stored ranges, or ones if it is not yet calibrated.
    pub(crate) fn checked_ranges(stored: &[f32], output: Shape) -> Result<Vec<f32>> {
        let channels = output.channels as usize;
        if stored.is_empty() {
            return Ok(vec![1.0; channels]);
        }
        if stored.len() != channels || !stored.iter().all(|range| range.is_normal() && *range > 0.0)
        {
            return Err(Error::Model(format!("expected {channels} calibration ranges above 0")));
        }
        Ok(stored.to_vec())
    }

    /// The number of output channels a filter has: 1 or 2.
    pub fn signs(&self) -> usize {
        self.ranges.len() / self.affine.bias.len()
    }

    pub(super) fn forward(&self, images: ArrayView2<f32>) -> Array2<f32> {
        let mut peaks = self.peaks(images);
        let gains: Vec<f32> = self.ranges.iter().map(|range| range.recip()).collect();
        let gains = gains.repeat(self.output.pixels());
        for row in flat_mut(&mut peaks).chunks_exact_mut(gains.len()) {
            self.curve.apply(row, &gains);
        }
        peaks
    }

    /// The largest response of each channel in each block, with its bias.
    pub(super) fn peaks(&self, images: ArrayView2<f32>) -> Array2<f32> {
        match &self.coding {
            Some(coding) => coding.peaks(self, images),
            None => simd::dispatch(Peaks { conv: self, images }),
        }
    }

    /// Where each patch of an image starts, block by block.
    fn corners(&self) -> Vec<usize> {
        let (Pooling { height, width }, stride) =
            (self.pooling, self.patches.window.stride as usize);
        let (height, width) = (height as usize, width as usize);
        let blocks = ndarray::indices((
            self.output.height as usize,
            self.output.width as usize,
            height,
            width,
        ));
        let corner = |(row, column, y, x)| {
            self.patches.input.offset((row * height + y) * stride, (column * width + x) * stride)
        };
        blocks.into_iter().map(corner).collect()
    }

    /// The weights with one row a tap, padded to whole vectors, and then a row of their sums.
    fn taps<S: Simd>(&self) -> Vec<S::f32s> {
        let mut weights = self.affine.weights.clone();
        let sums = weights.sum_axis(Axis(1));
        if self.patches.contrast.is_some() {
            // A filter that sums to zero takes the patch's mean out by itself.
            weights -= &(&sums / weights.ncols() as f32).insert_axis(Axis(1));
        }
        let vectors = weights.nrows().div_ceil(S::F32_LANES);
        let mut taps = vec![bytemuck::Zeroable::zeroed(); vectors * (weights.ncols() + 1)];
        for (tap, weights) in
            taps.chunks_exact_mut(vectors).zip(weights.columns().into_iter().chain([sums.view()]))
        {
            let tap: &mut [f32] = bytemuck::cast_slice_mut(tap);
            tap.iter_mut().zip(weights).for_each(|(to, from)| *to = *from);
        }
        taps
    }
}

struct Peaks<'a, 'i> {
    conv: &'a Conv,
    images: ArrayView2<'i, f32>,
}

impl WithSimd for Peaks<'_, '_> {
    type Output = Array2<f32>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Array2<f32> {
        let Self { conv, images } = self;
        let Affine { weights, centre, bias } = &conv.affine;
        let at_centre: Array1<f32> = weights.dot(centre);
        let (high_bias, low_bias) = ((bias - &at_centre).to_vec(), (bias + &at_centre).to_vec());
        let (corners, taps, offsets) = (conv.corners(), conv.taps::<S>(), conv.patches.offsets());
        let (area, channels, vectors) =
            (conv.pooling.area(), conv.ranges.len(), taps.len() / (offsets.len() + 1));
        let span = offsets[offsets.len() - 1] + 1;

        let mut peaks = Array2::zeros((images.nrows(), conv.output.values()));
        let mut extremes = Extremes { highs: Vec::new(), lows: Vec::new(), vectors };
        for (image, mut peaks) in images.rows().into_iter().zip(peaks.rows_mut()) {
            let image = flat(&image);
            let normalizations = conv.patches.normalizations(image, &corners);
            for (group, peaks) in flat_mut(&mut peaks).chunks_mut(BLOCKS * channels).enumerate() {
                extremes.reset(simd);
                for place in 0..area {
                    // Lanes past the last block repeat it, and their results are dropped.
                    let mut tile = Tile {
                        simd,
                        patches: [image; BLOCKS],
                        normalizations: [Normalization { mean: 0.0, gain: 1.0, brightness: 0.0 };
                            BLOCKS],
                        taps: &taps,
                        offsets: &offsets,
                    };
                    for lane in 0..BLOCKS {
                        let patch =
                            (group * BLOCKS + lane).min(conv.output.pixels() - 1) * area + place;
                        tile.patches[lane] = &image[corners[patch]..][..span];
                        if let Some(&normalization) = normalizations.get(patch) {
                            tile.normalizations[lane] = normalization;
                        }
                    }
                    for first in (0..vectors - 1).step_by(2) {
                        tile.respond::<2>(first, &mut extremes);
                    }
                    if vectors % 2 == 1 {
                        tile.respond::<1>(vectors - 1, &mut extremes);
                    }
                }
                for (lane, peaks) in peaks.chunks_exact_mut(channels).enumerate() {
                    extremes.write(lane, &high_bias, &low_bias, peaks);
                }
            }
        }
        peaks
    }
}

/// The largest and smallest response so far, for each of `BLOCKS` rows of filters.
struct Extremes<S: Simd> {
    highs: Vec<S::f32s>,
    lows: Vec<S::f32s>,
    vectors: usize,
}

impl<S: Simd> Extremes<S> {
    #[inline(always)]
    fn reset(&mut self, simd: S) {
        for (extremes, start) in [(&mut self.highs, f32::MIN), (&mut self.lows, f32::MAX)] {
            extremes.clear();
            extremes.resize(BLOCKS * self.vectors, simd.splat_f32s(start));
        }
    }

    #[inline(always)]
    fn write(&self, lane: usize, high_bias: &[f32], low_bias: &[f32], peaks: &mut [f32]) {
        let highs: &[f32] = bytemuck::cast_slice(&self.highs[lane * self.vectors..]);
        let lows: &[f32] = bytemuck::cast_slice(&self.lows[lane * self.vectors..]);
        let highs = highs.iter().zip(high_bias).map(|(high, bias)| high + bias);
        if peaks.len() == high_bias.len() {
            for (peak, high) in peaks.iter_mut().zip(highs) {
                *peak = high;
            }
        } else {
            for ((pair, high), (low, bias)) in
                peaks.as_chunks_mut().0.iter_mut().zip(highs).zip(lows.iter().zip(low_bias))
            {
                *pair = [high, bias - low];
            }
        }
    }
}

/// One patch from each of `BLOCKS` blocks.
struct Tile<'a, S: Simd> {
    simd: S,
    patches: [&'a [f32]; BLOCKS],
    normalizations: [Normalization; BLOCKS],
    taps: &'a [S::f32s],
    offsets: &'a [usize],
}

impl<S: Simd> Tile<'_, S> {
    /// Takes in the responses of `V` vectors of filters.
    #[inline(always)]
    fn respond<const V: usize>(&self, first: usize, extremes: &mut Extremes<S>) {
        let simd = self.simd;
        let mut sums = [[simd.splat_f32s(0.0); V]; BLOCKS];
        for (tap, &offset) in self.taps.chunks_exact(extremes.vectors).zip(self.offsets) {
            let weights = &tap[first..][..V];
            for (sums, patch) in sums.iter_mut().zip(self.patches) {
                let value = simd.splat_f32s(patch[offset]);
                for (sum, &weights) in sums.iter_mut().zip(weights) {
                    *sum = simd.mul_add_e_f32s(value, weights, *sum);
                }
            }
        }
        let totals = &self.taps[self.offsets.len() * extremes.vectors + first..][..V];
        for (lane, (sums, normalization)) in sums.into_iter().zip(self.normalizations).enumerate() {
            for (vector, sum) in sums.into_iter().enumerate() {
                let index = lane * extremes.vectors + first + vector;
                let level =
                    simd.mul_f32s(totals[vector], simd.splat_f32s(normalization.brightness));
                let response = simd.mul_add_e_f32s(sum, simd.splat_f32s(normalization.gain), level);
                extremes.highs[index] = simd.max_f32s(extremes.highs[index], response);
                extremes.lows[index] = simd.min_f32s(extremes.lows[index], response);
            }
        }
    }
}
