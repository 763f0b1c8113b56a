//! Filters at every position, max-pooled, from products of 16-bit integers.
//!
//! An image of bytes is exact in them, and any other map is the sum of a coarse and a fine part. Each
//! filter keeps up to 15 bits, and its rounding errors cancel from each weight to the next.

use ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis};

use super::patches::Normalization;
use super::{Affine, Conv};
use crate::math::fixed::{self, COLUMNS, Lanes, Work};
use crate::math::{flat, flat_mut, simd};

/// The pooling blocks that are worked on together.
const BLOCKS: usize = 6;
/// A fine part's unit is this many bits under the coarse one's.
const FINE_BITS: u32 = 8;

type Vector = [f32; COLUMNS];

/// The largest response of each channel in each block, with its bias.
pub fn peaks(conv: &Conv, images: ArrayView2<f32>) -> Array2<f32> {
    let mut peaks = Array2::zeros((images.nrows(), conv.output.values()));
    fixed::dispatch(Peaks { conv, images, peaks: &mut peaks });
    peaks
}

/// The weights in pairs along each row of the window.
struct Filters {
    /// For each strip of filters and each pair, the strip's filters, padded to whole vectors.
    taps: simd::Buffer<u32>,
    vectors: usize,
    /// Where each pair lies from a patch's corner.
    offsets: Vec<usize>,
    /// What the integer 1 stands for in each filter.
    units: Vec<f32>,
    /// Each filter's summed weights, in its unit.
    totals: Vec<f32>,
}

impl Filters {
    fn new(Conv { affine, patches, .. }: &Conv, strip: usize) -> Self {
        let (mut weights, run) =
            (affine.weights.clone(), patches.window.patch(patches.input).row_values());
        let totals = weights.sum_axis(Axis(1));
        if patches.contrast.is_some() {
            // A filter that sums to zero takes the patch's mean out by itself.
            weights -= &(&totals / weights.ncols() as f32).insert_axis(Axis(1));
        }
        let offsets = Vec::from_iter(
            patches.offsets().chunks(run).flat_map(|row| row.iter().step_by(2)).copied(),
        );
        let width = weights.nrows().next_multiple_of(COLUMNS);
        let mut filters = Self {
            taps: simd::zeros(offsets.len() * width),
            vectors: width / COLUMNS,
            offsets,
            units: Vec::new(),
            totals: vec![0.0; width],
        };
        for (filter, weights) in weights.rows().into_iter().enumerate() {
            let (unit, halves) = rounded(weights);
            let pairs = halves.chunks(run).flat_map(|row| row.chunks(2));
            let first = filter / strip * strip;
            let taps = filters.taps[first * filters.offsets.len() + filter - first..].iter_mut();
            for (tap, pair) in taps.step_by(strip.min(width - first)).zip(pairs) {
                *tap = u32::from(pair[0]) | u32::from(pair.get(1).copied().unwrap_or(0)) << 16;
            }
            filters.units.push(unit);
            filters.totals[filter] = totals[filter] / unit;
        }
        filters
    }
}

/// A filter's unit and its 16-bit weights, whose products with bytes cannot overflow.
fn rounded(weights: ArrayView1<f32>) -> (f32, Vec<u16>) {
    let unit = (simd::largest(flat(&weights)) / 32_000.0).max(weights.abs().sum() / 8e6).max(1e-30);
    let mut owed = 0.0;
    let halves = weights.iter().map(|weight| {
        let exact = weight / unit + owed;
        let shifted = exact + simd::ROUNDER;
        owed = exact - (shifted - simd::ROUNDER);
        shifted.to_bits() as u16
    });
    (unit, halves.collect())
}

/// A map as each value's integers, paired with the next value's.
#[derive(Default)]
struct Map {
    coarse: Vec<u32>,
    /// Empty if it would be all zeros.
    fine: Vec<u32>,
    unit: f32,
}

impl Map {
    #[inline(always)]
    fn set(&mut self, values: &[f32]) {
        self.unit = simd::largest(values).max(1.0).log2().ceil().exp2() / 255.0;
        let gain = (1 << FINE_BITS) as f32 / self.unit;
        let (mut whole, mut any_fine) = (vec![0; values.len() + 1], 0);
        for (whole, value) in whole.iter_mut().zip(values) {
            *whole = ((value * gain + simd::ROUNDER).to_bits() as i32)
                .wrapping_sub(simd::ROUNDER.to_bits() as i32);
            any_fine |= *whole as u8;
        }
        pair(
            &mut self.coarse,
            &whole,
            #[inline(always)]
            |whole| whole >> FINE_BITS,
        );
        pair(
            &mut self.fine,
            if any_fine == 0 { &[0] } else { &whole },
            #[inline(always)]
            |whole| whole & 0xFF,
        );
    }
}

#[inline(always)]
fn pair(pairs: &mut Vec<u32>, values: &[i32], part: impl Fn(i32) -> i32) {
    pairs.resize(values.len() - 1, 0);
    for ((pair, &low), &high) in pairs.iter_mut().zip(values).zip(&values[1..]) {
        *pair = part(low) as u32 & 0xFFFF | (part(high) as u32) << 16;
    }
}

struct Peaks<'a, 'i> {
    conv: &'a Conv,
    images: ArrayView2<'i, f32>,
    peaks: &'a mut Array2<f32>,
}

impl Work for Peaks<'_, '_> {
    #[inline(always)]
    fn run<L: Lanes>(self, lanes: L) {
        let Self { conv, images, peaks } = self;
        let filters = &Filters::new(conv, L::ACROSS * COLUMNS);
        let Affine { weights, centre, bias } = &conv.affine;
        let at_centre: Array1<f32> = weights.dot(centre);
        let biases = [(bias - &at_centre).to_vec(), (bias + &at_centre).to_vec()];
        let (corners, area, channels) = (conv.corners(), conv.pooling.area(), conv.ranges.len());
        let last = conv.output.pixels() - 1;
        let (mut map, mut extremes) =
            (Map::default(), vec![[[0.0; COLUMNS]; 2]; BLOCKS * filters.vectors]);

        for (image, mut peaks) in images.rows().into_iter().zip(peaks.rows_mut()) {
            map.set(flat(&image));
            let normalizations = conv.patches.normalizations(flat(&image), &corners);
            for (group, peaks) in flat_mut(&mut peaks).chunks_mut(BLOCKS * channels).enumerate() {
                extremes.fill([[f32::MIN; COLUMNS], [f32::MAX; COLUMNS]]);
                for place in 0..area {
                    let plain = Normalization { mean: 0.0, gain: 1.0, brightness: 0.0 };
                    let mut tile = Tile {
                        lanes,
                        filters,
                        map: &map,
                        corners: [0; BLOCKS],
                        normalizations: [plain; BLOCKS],
                    };
                    for lane in 0..BLOCKS {
                        // Lanes past the last block repeat it, and their results are dropped.
                        let patch = (group * BLOCKS + lane).min(last) * area + place;
                        tile.corners[lane] = corners[patch];
                        tile.normalizations[lane] =
                            normalizations.get(patch).copied().unwrap_or(plain);
                    }
                    for first in (0..filters.vectors).step_by(L::ACROSS) {
                        match (filters.vectors - first).min(L::ACROSS) {
                            1 => tile.respond::<1>(first, &mut extremes),
                            2 => tile.respond::<2>(first, &mut extremes),
                            3 => tile.respond::<3>(first, &mut extremes),
                            _ => tile.respond::<4>(first, &mut extremes),
                        }
                    }
                }
                for (peaks, extremes) in
                    peaks.chunks_exact_mut(channels).zip(extremes.chunks(filters.vectors))
                {
                    write(extremes, &filters.units, &biases, peaks);
                }
            }
        }
    }
}

/// Writes one block's channels from its highest and lowest responses.
#[inline(always)]
fn write(
    extremes: &[[Vector; 2]],
    units: &[f32],
    [high_bias, low_bias]: &[Vec<f32>; 2],
    peaks: &mut [f32],
) {
    let signs = peaks.len() / units.len();
    for (index, ([highs, lows], peaks)) in
        extremes.iter().zip(peaks.chunks_mut(signs * COLUMNS)).enumerate()
    {
        let first = index * COLUMNS;
        let filters = highs.iter().zip(&units[first..]).zip(&high_bias[first..]);
        if signs == 1 {
            for (peak, ((high, unit), bias)) in peaks.iter_mut().zip(filters) {
                *peak = high * unit + bias;
            }
        } else {
            let lows = lows.iter().zip(&low_bias[first..]);
            for ((pair, ((high, unit), bias)), (low, low_bias)) in
                peaks.as_chunks_mut().0.iter_mut().zip(filters).zip(lows)
            {
                *pair = [high * unit + bias, low_bias - low * unit];
            }
        }
    }
}

/// One patch from each of [`BLOCKS`] blocks.
struct Tile<'a, L> {
    lanes: L,
    filters: &'a Filters,
    map: &'a Map,
    corners: [usize; BLOCKS],
    normalizations: [Normalization; BLOCKS],
}

impl<L: Lanes> Tile<'_, L> {
    /// Takes in the responses of `V` vectors of filters, in each filter's unit.
    #[inline(always)]
    fn respond<const V: usize>(&self, first: usize, extremes: &mut [[Vector; 2]]) {
        let lanes = self.lanes;
        let mut sums = [[lanes.start(0); V]; BLOCKS];
        if !self.map.fine.is_empty() {
            let fine = self.add(sums, &self.map.fine, first);
            for lane in 0..BLOCKS {
                for vector in 0..V {
                    sums[lane][vector] = lanes.shifted(fine[lane][vector], FINE_BITS);
                }
            }
        }
        let sums = self.add(sums, &self.map.coarse, first);

        let totals = &self.filters.totals.as_chunks::<COLUMNS>().0[first..][..V];
        for lane in 0..BLOCKS {
            let Normalization { gain, brightness, .. } = self.normalizations[lane];
            let (gain, extremes) =
                (gain * self.map.unit, &mut extremes[lane * self.filters.vectors + first..][..V]);
            for vector in 0..V {
                let (sums, [mut highs, mut lows]) =
                    (lanes.totals(sums[lane][vector]), extremes[vector]);
                for column in 0..COLUMNS {
                    let response = sums[column] as f32 * gain + totals[vector][column] * brightness;
                    highs[column] = if highs[column] > response { highs[column] } else { response };
                    lows[column] = if lows[column] < response { lows[column] } else { response };
                }
                extremes[vector] = [highs, lows];
            }
        }
    }

    #[inline(always)]
    fn add<const V: usize>(
        &self,
        mut sums: [[L::Sums; V]; BLOCKS],
        pairs: &[u32],
        first: usize,
    ) -> [[L::Sums; V]; BLOCKS] {
        let Filters { taps, offsets, .. } = self.filters;
        // With one length for all patches, an offset's bounds are checked once.
        let mut patches = [pairs; BLOCKS];
        for lane in 0..BLOCKS {
            patches[lane] = &pairs[self.corners[lane]..][..=offsets[offsets.len() - 1]];
        }
        let strip = taps.as_chunks().0[first * offsets.len()..].as_chunks::<V>().0;
        for (weights, &offset) in strip.iter().zip(offsets) {
            for lane in 0..BLOCKS {
                for vector in 0..V {
                    sums[lane][vector] = self.lanes.add_halves(
                        sums[lane][vector],
                        patches[lane][offset],
                        &weights[vector],
                    );
                }
            }
        }
        sums
    }
}
