//! Correlations with large filters, through the FFT.
//!
//! An image's rows are laid end to end. A filter then has gaps, and its correlation wraps round only
//! at places that are no position of it. Two filters share a transform, as its real and imaginary part.

use std::sync::Arc;

use ndarray::{Array2, Array3, ArrayView1, ArrayView2, Axis};
use rustfft::num_complex::Complex32;
use rustfft::{Fft, FftPlanner};

use super::Geometry;
use crate::math::{flat, flat_mut, simd};

/// What a filter costs for each value of a transform, in direct multiply-adds: for each doubling of its
/// length, and for each channel. Both were measured with AVX-512.
const COST_A_DOUBLING: usize = 8;
const COST_A_CHANNEL: usize = 18;
/// The most complex values that the filters' spectra may take.
const MOST_VALUES: usize = 1 << 23;

/// The filters' transforms.
pub struct Spectra {
    forward: Arc<dyn Fft<f32>>,
    inverse: Arc<dyn Fft<f32>>,
    /// By pair of filters, channel and frequency.
    pairs: Array3<Complex32>,
}

impl Spectra {
    /// Whether [`Self::best_matches`] is quicker than direct correlation with this many filters.
    pub fn pay_off(geometry: &Geometry, filters: usize) -> bool {
        let (length, channels) = (length(geometry), geometry.input.channels as usize);
        let cost = length * (COST_A_DOUBLING * length.ilog2() as usize + COST_A_CHANNEL * channels);
        geometry.taps.len() * geometry.corners.len() > cost
            && filters * channels * length / 2 <= MOST_VALUES
    }

    /// Takes one filter a row.
    pub fn new(geometry: &Geometry, filters: ArrayView2<f32>) -> Self {
        let (length, channels) = (length(geometry), geometry.input.channels as usize);
        let mut planner = FftPlanner::new();
        let (forward, inverse) =
            (planner.plan_fft_forward(length), planner.plan_fft_inverse(length));
        let mut pairs = Array3::<Complex32>::zeros((filters.nrows().div_ceil(2), channels, length));
        for ((filter, index), &value) in filters.indexed_iter() {
            let tap = geometry.taps[index];
            let place = &mut pairs[[filter / 2, tap % channels, tap / channels]];
            *if filter % 2 == 0 { &mut place.re } else { &mut place.im } = value / length as f32;
        }
        // The inverse transform is the forward one of the filter reversed, which correlation needs.
        inverse.process(flat_mut(&mut pairs));
        Self { forward, inverse, pairs }
    }

    /// For each pixel of an image at which a filter can start, the largest magnitude of any filter's
    /// correlation, and that filter.
    pub fn best_matches(&self, image: ArrayView1<f32>) -> [Vec<f32>; 2] {
        let (_, channels, length) = self.pairs.dim();
        let mut spectra = Array2::<Complex32>::zeros((channels, length));
        for (channel, mut spectrum) in spectra.outer_iter_mut().enumerate() {
            spectrum
                .iter_mut()
                .zip(flat(&image)[channel..].iter().step_by(channels))
                .for_each(|(to, &value)| to.re = value);
        }
        let most =
            self.forward.get_inplace_scratch_len().max(self.inverse.get_inplace_scratch_len());
        let [mut scratch, mut sums] = [most, length].map(|length| vec![Complex32::ZERO; length]);
        self.forward.process_with_scratch(flat_mut(&mut spectra), &mut scratch);

        let [mut sizes, mut filters] = [(); 2].map(|()| vec![0.0; length]);
        for (pair, first) in self.pairs.axis_iter(Axis(0)).zip((0..).step_by(2)) {
            sums.fill(Complex32::ZERO);
            for (filter, image) in pair.outer_iter().zip(spectra.outer_iter()) {
                multiply_add(&mut sums, flat(&filter), flat(&image));
            }
            self.inverse.process_with_scratch(&mut sums, &mut scratch);
            raise(&mut sizes, &mut filters, &sums, first as f32);
        }
        [sizes, filters]
    }
}

/// At least the image's pixels, with only small factors.
fn length(geometry: &Geometry) -> usize {
    let pixels = geometry.input.pixels();
    let lengths = [1, 3, 5, 9].map(|factor| factor * pixels.div_ceil(factor).next_power_of_two());
    lengths.into_iter().min().expect("four lengths")
}

fn multiply_add(sums: &mut [Complex32], a: &[Complex32], b: &[Complex32]) {
    simd::vectorize(
        #[inline(always)]
        || sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b),
    );
}

fn raise(sizes: &mut [f32], filters: &mut [f32], pairs: &[Complex32], first: f32) {
    simd::vectorize(
        #[inline(always)]
        move || {
            for ((size, filter), pair) in sizes.iter_mut().zip(filters).zip(pairs) {
                let (even, odd) = (pair.re.abs(), pair.im.abs());
                let (better, which) = if odd > even { (odd, first + 1.0) } else { (even, first) };
                (*size, *filter) = if better > *size { (better, which) } else { (*size, *filter) };
            }
        },
    );
}
