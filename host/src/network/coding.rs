//! Factor coding in floats: damped passes with shrinkage, as the kernel makes them.

use ndarray::{Array2, ArrayView2, Axis};
use pulp::Simd;
use pulp::bytemuck::cast_slice_mut;

use super::Conv;
use crate::factor::Geometry;
use crate::factor::convolve::Bank;
use crate::factor::group::{deinterleave, interleave};
use crate::math::simd::{self, with_simd};

/// What turns a [`Conv`]'s responses into weights that reconstruct its input, less its centre.
///
/// Each pass takes the weights `u` to `shrink(u + F (x - step · Fᵀ u))`, where `F` is the convolution
/// and the shrinkage is its bias. So the first pass gives the plain responses.
#[derive(Clone, Copy)]
pub struct Coding {
    /// At least 1.
    pub passes: u32,
    /// The passes converge if this is under 2 over the largest eigenvalue of `F Fᵀ`.
    pub step: f32,
}

impl Coding {
    /// The largest weight of each channel in each block.
    pub(super) fn peaks(&self, conv: &Conv, images: ArrayView2<f32>) -> Array2<f32> {
        let geometry = Geometry::new(conv.patches.input, conv.patches.window);
        let filters = &conv.affine.weights;
        let (analysis, synthesis) =
            (Bank::new(filters.view()), Bank::new((filters * self.step).view()));
        let (channels, threshold) = (geometry.input.channels as usize, -conv.affine.bias[0]);
        let centre =
            Array2::from_shape_fn((1, images.ncols()), |(_, i)| conv.affine.centre[i % channels]);

        let mut peaks = Array2::zeros((0, conv.output.values()));
        for images in images.axis_chunks_iter(Axis(0), simd::lanes()) {
            let centred = interleave((&images - &centre).view());
            let mut weights = analysis.zero_weights(&geometry);
            for pass in 0..self.passes {
                let mut residual = centred.clone();
                if pass > 0 {
                    geometry.subtract(&synthesis, &weights, &mut residual);
                }
                with_simd!(|simd| step(
                    simd,
                    &geometry,
                    &analysis,
                    &residual,
                    threshold,
                    &mut weights
                ));
            }
            let pooled = deinterleave(&pool(conv, &geometry, &weights), images.nrows());
            peaks.append(Axis(0), pooled.view()).expect("rows of one length");
        }
        peaks
    }
}

#[inline(always)]
fn step<S: Simd>(
    simd: S,
    geometry: &Geometry,
    bank: &Bank,
    residual: &[f32],
    threshold: f32,
    weights: &mut [f32],
) {
    let [low, high] = [simd.splat_f32s(-threshold), simd.splat_f32s(threshold)];
    geometry.correlate(
        simd,
        bank,
        residual,
        #[inline(always)]
        |position, correlations| {
            let weights = &mut cast_slice_mut(weights)[position * bank.slots..];
            for (weight, &correlation) in weights.iter_mut().zip(correlations) {
                let moved = simd.add_f32s(*weight, correlation);
                *weight = simd.sub_f32s(moved, simd.max_f32s(low, simd.min_f32s(moved, high)));
            }
        },
    );
}

fn pool(conv: &Conv, geometry: &Geometry, weights: &[f32]) -> Vec<f32> {
    let (lanes, signs) = (simd::lanes(), conv.signs());
    let (width, stride) = (geometry.positions.width, weights.len() / geometry.corners.len());
    let mut peaks = vec![0.0f32; conv.output.values() * lanes];
    for (weights, position) in weights.chunks_exact(stride).zip(0..) {
        let (row, column) =
            (position / width / conv.pooling.height, position % width / conv.pooling.width);
        if row < conv.output.height && column < conv.output.width {
            let peaks = &mut peaks[conv.output.offset(row as usize, column as usize) * lanes..];
            for (channel, peaks) in
                peaks.chunks_exact_mut(lanes).take(conv.ranges.len()).enumerate()
            {
                let sign = if channel % signs == 0 { 1.0 } else { -1.0 };
                for (peak, weight) in peaks.iter_mut().zip(&weights[channel / signs * lanes..]) {
                    *peak = peak.max(sign * weight);
                }
            }
        }
    }
    peaks
}
