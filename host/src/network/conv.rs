use ndarray::{Array2, ArrayView2};
use retinula_kernel::{Pooling, Shape};

use super::{Affine, Coding, Curve, Patches};
use crate::math::flat_mut;
use crate::{Error, Result};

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
            None => super::peaks::peaks(self, images),
        }
    }

    /// Where each patch of an image starts, block by block.
    pub(super) fn corners(&self) -> Vec<usize> {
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
