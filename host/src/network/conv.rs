use ndarray::{Array1, Array2, ArrayView2};
use retinula_kernel::{Pooling, Shape};

use super::{Affine, Curve, Patches};
use crate::math::{flat, flat_mut, simd};
use crate::{Error, Result};

/// About how many values of patches and responses are held at a time.
const CACHED_VALUES: usize = 1 << 16;

/// Filters at every position, max-pooled, then `curve(response / range)`.
#[derive(Clone)]
pub struct Conv {
    /// The input, the window, and contrast normalization.
    pub patches: Patches,
    /// One row of weights a filter.
    pub affine: Affine,
    /// The blocks of the max-pool.
    pub pooling: Pooling,
    /// The activation function.
    pub curve: Curve,
    /// One an output channel.
    pub ranges: Vec<f32>,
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
            let curve = self.curve;
            simd::update(row, &gains, move |peak, gain| *peak = curve.at(*peak * gain));
        }
        peaks
    }

    /// The largest response of each channel in each block, with its bias.
    pub(super) fn peaks(&self, images: ArrayView2<f32>) -> Array2<f32> {
        let (filters, area) = (self.affine.bias.len(), self.pooling.area());
        let corners = self.corners();
        let at_centre: Array1<f32> = self.affine.weights.dot(&self.affine.centre);
        let (high_bias, low_bias) =
            (&self.affine.bias - &at_centre, &self.affine.bias + &at_centre);
        let blocks_at_once = (CACHED_VALUES / (area * (filters + self.patches.depth()))).max(16);

        let mut peaks = Array2::zeros((images.nrows(), self.output.values()));
        let (mut high, mut low) = (vec![0.0; filters], vec![0.0; filters]);
        for (image, mut peaks) in images.rows().into_iter().zip(peaks.rows_mut()) {
            let parts = flat_mut(&mut peaks).chunks_mut(blocks_at_once * self.ranges.len());
            for (corners, peaks) in corners.chunks(blocks_at_once * area).zip(parts) {
                let columns = self.patches.gather(flat(&image), corners, |value| value);
                let responses = self.affine.linear_part(columns.t());
                let blocks = flat(&responses).chunks_exact(area * filters);
                for (block, peaks) in blocks.zip(peaks.chunks_exact_mut(self.ranges.len())) {
                    extreme(block, &mut high, flat(&high_bias), 1.0);
                    if self.signs() == 1 {
                        peaks.copy_from_slice(&high);
                        continue;
                    }
                    extreme(block, &mut low, flat(&low_bias), -1.0);
                    for (pair, (&high, &low)) in
                        peaks.as_chunks_mut().0.iter_mut().zip(high.iter().zip(&low))
                    {
                        *pair = [high, low];
                    }
                }
            }
        }
        peaks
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
}

/// For each filter, the largest of `sign` times its responses in a block, plus its bias.
fn extreme(block: &[f32], peaks: &mut [f32], bias: &[f32], sign: f32) {
    simd::vectorize(
        #[inline(always)]
        || {
            peaks.fill(f32::MIN);
            for responses in block.chunks_exact(peaks.len()) {
                for ((peak, response), bias) in peaks.iter_mut().zip(responses).zip(bias) {
                    let response = sign * response + bias;
                    *peak = if response > *peak { response } else { *peak };
                }
            }
        },
    );
}
