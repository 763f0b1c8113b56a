//! A start for the weights: matching pursuit, in which all filters and positions compete.
//!
//! Under the Student-t prior a weight near zero stays there, and coordinate updates from zero would
//! give each shape to whichever filter and position came first.

use ndarray::{Array1, Array2};
use pulp::Simd;
use pulp::bytemuck::cast_slice_mut;

use super::convolve::Bank;
use super::group::{deinterleave, interleave};
use super::spectra::Spectra;
use super::{Dictionary, Geometry, Group, Priors};
use crate::math::simd::{self, Buffer, with_simd};
use crate::math::{flat, flat_mut};

impl Group {
    /// Gives a weight to each match that is the best in its neighbourhood and pays for itself under the
    /// prior. Gives the number of such matches.
    pub(super) fn pursue(
        &mut self,
        dictionary: &Dictionary,
        bank: &Bank,
        spectra: Option<&Spectra>,
        round: usize,
    ) -> usize {
        let (geometry, lanes) = (&*dictionary.geometry, self.precision.len());
        let Priors { e, f, .. } = dictionary.priors;
        let matches = match spectra {
            Some(spectra) => Matches::by_fft(geometry, spectra, self, dictionary.len()),
            None => with_simd!(|simd| Matches::direct(simd, geometry, bank, &self.residual)),
        };
        // Once the large shapes are placed, nearer matches may be taken together.
        let rivals = neighbourhood_maxima(geometry, &matches.sizes, if round < 2 { 2 } else { 3 });
        // At first most of the residual is not noise, and a dense image would get no weight at all.
        self.precision = self.guess_precision(dictionary) * if round < 2 { 2.0 } else { 1.0 };

        let mut found = 0;
        for (index, (&size, &rival)) in matches.sizes.iter().zip(&*rivals).enumerate() {
            if size < rival || size == 0.0 {
                continue;
            }
            let (position, lane) = (index / lanes, index % lanes);
            let filter = matches.filters[index] as usize;
            let weight = &mut self.weights[(position * bank.slots + filter) * lanes + lane];
            let cost = |weight: f32| (e + 0.5) * simd::ln(f + weight * weight / 2.0);
            let pays = |change: f32, weight: f32| {
                self.precision[lane] * change * change / 2.0 > cost(weight + change) - cost(weight)
            };
            if *weight == 0.0 && !pays(size, 0.0) {
                continue;
            }
            // A match that was taken just before may overlap this one.
            let patch = &mut self.residual[geometry.corners[position] * lanes + lane..];
            let values = dictionary.filters.row(filter);
            let taps = || geometry.taps.iter().zip(flat(&values));
            let change: f32 = taps().map(|(tap, value)| patch[tap * lanes] * value).sum();
            if pays(change, *weight) {
                taps().for_each(|(tap, value)| patch[tap * lanes] -= change * value);
                *weight += change;
                found += 1;
            }
        }
        self.precision = self.guess_precision(dictionary);
        found
    }

    /// The noise precision if all filters are on and most weights are as uncertain as their prior.
    fn guess_precision(&self, dictionary: &Dictionary) -> Array1<f32> {
        let (Priors { e, f, .. }, geometry) = (dictionary.priors, &dictionary.geometry);
        let values = geometry.input.values() as f32;
        let uncertainty = (dictionary.len() * geometry.corners.len()) as f32 * f / (e + 0.5);
        values / (self.squared_errors() + uncertainty)
    }
}

/// The best filter at each position and lane, and the magnitude of its correlation.
pub(super) struct Matches {
    pub sizes: Buffer<f32>,
    pub filters: Buffer<f32>,
}

impl Matches {
    pub fn by_fft(geometry: &Geometry, spectra: &Spectra, group: &Group, count: usize) -> Self {
        let mut rows = [(); 2].map(|()| Array2::zeros((group.count, geometry.corners.len())));
        let (width, pitch) = (geometry.positions.width as usize, geometry.input.width as usize);
        for (lane, image) in deinterleave(&group.residual, group.count).outer_iter().enumerate() {
            for (rows, pixels) in rows.iter_mut().zip(spectra.best_matches(image)) {
                let mut row = rows.row_mut(lane);
                for (to, from) in
                    flat_mut(&mut row).chunks_exact_mut(width).zip(pixels.chunks(pitch))
                {
                    to.copy_from_slice(&from[..width]);
                }
            }
        }
        // Rounding can favour the zero filter that fills the last pair.
        rows[1].mapv_inplace(|filter: f32| filter.min(count as f32 - 1.0));
        let [sizes, filters] = rows.map(|rows| interleave(rows.view()));
        Self { sizes, filters }
    }

    #[inline(always)]
    pub fn direct<S: Simd>(simd: S, geometry: &Geometry, bank: &Bank, residual: &[f32]) -> Self {
        let [mut sizes, mut filters] =
            [(); 2].map(|()| simd::zeros(geometry.corners.len() * S::F32_LANES));
        geometry.correlate(
            simd,
            bank,
            residual,
            #[inline(always)]
            |position, correlations| {
                let [mut size, mut best, mut filter] = [simd.splat_f32s(0.0); 3];
                for &correlation in correlations {
                    let is_better = simd.greater_than_f32s(simd.abs_f32s(correlation), size);
                    size = simd.max_f32s(size, simd.abs_f32s(correlation));
                    best = simd.select_f32s(is_better, filter, best);
                    filter = simd.add_f32s(filter, simd.splat_f32s(1.0));
                }
                cast_slice_mut(&mut sizes)[position] = size;
                cast_slice_mut(&mut filters)[position] = best;
            },
        );
        Self { sizes, filters }
    }
}

/// The largest value within one of this many `parts` of a filter of each position.
fn neighbourhood_maxima(geometry: &Geometry, sizes: &Buffer<f32>, parts: usize) -> Buffer<f32> {
    let widen = |map: &[f32], maxima: &mut [f32], side: u32, step: usize| {
        for shift in (1..=(side as usize / parts).max(1))
            .map(|i| i * step)
            .take_while(|&shift| shift < map.len())
        {
            let raise =
                |most: &mut f32, value: f32| *most = if value > *most { value } else { *most };
            simd::update(maxima, &map[shift..], raise);
            simd::update(&mut maxima[shift..], map, raise);
        }
    };
    let row_values = geometry.positions.width as usize * simd::lanes();
    let mut across = sizes.clone();
    for (row, maxima) in sizes.chunks_exact(row_values).zip(across.chunks_exact_mut(row_values)) {
        widen(row, maxima, geometry.window.width, simd::lanes());
    }
    let mut maxima = across.clone();
    widen(&across, &mut maxima, geometry.window.height, row_values);
    maxima
}
