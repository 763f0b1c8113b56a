//! Factor coding: weights for every filter and position that together reconstruct the input.
//!
//! Each pass adds the filters' correlations with the residual to the weights, shrinks them, and
//! reconstructs. What one weight explains is then gone from the residual that its rivals see.
//! The weights are stored as the columns that the reconstruction multiplies.

use core::array;

use super::activation::Activation;
use super::matrix::Matrix;
use super::patches::{self, Patches};
use super::{Buffers, Layer, Placement, Plan, carve};
use crate::Shape;
use crate::format::{FactorRecord, MAX_PATCH, Reader, Rescale};
use crate::tile::{MAX_STEPS, Pair, Tile};

pub struct Factor<'a> {
    record: &'a FactorRecord,
    input: Shape,
    /// One channel a filter.
    positions: Shape,
    output: Shape,
    zeros: &'a [u8],
    /// One a filter, and one for the padding row.
    steps: &'a [[Rescale; 2]],
    activation: Activation<'a>,
    analysis: Matrix<'a>,
    synthesis: Matrix<'a>,
}

impl<'a> Layer<'a> for Factor<'a> {
    fn parse(body: &mut Reader<'a>, input: Shape) -> Option<Self> {
        let record: &FactorRecord = body.record()?;
        let &FactorRecord { filters, signs, window, passes, threshold, limit, .. } = record;
        let positions = Shape { channels: filters, ..window.positions(input)? };
        let output =
            Shape { channels: filters.checked_mul(signs)?, ..record.pooling.blocks(positions)? };
        let depth = window.patch(input).values();
        let is_valid = positions.is_valid()
            && output.is_valid()
            && signs <= 2
            && window.stride == 1
            && depth <= MAX_PATCH
            && (1..=FactorRecord::MAX_PASSES).contains(&passes)
            && (255..=FactorRecord::MAX_LIMIT).contains(&limit)
            && threshold <= limit;
        is_valid.then_some(())?;
        Some(Self {
            record,
            input,
            positions,
            output,
            zeros: body.padded(input.channels)?,
            steps: body.slice(filters.div_ceil(2) as usize)?,
            activation: Activation::parse(body, output.channels, record.table_bytes)?,
            analysis: Matrix::parse(body, filters, depth)?,
            synthesis: Matrix::parse(body, depth as u32, filters as usize)?,
        })
    }

    fn plan(&self, lanes: usize) -> Plan {
        let weights = self.positions.pixels().next_multiple_of(lanes) * self.synthesis.steps;
        let words = weights + self.input.values() + self.output.channels as usize;
        let depth = self.record.window.patch(self.input).values() as u64;
        Plan {
            name: "factor",
            output: self.output,
            placement: Placement::WithError,
            work_bytes: patches::work_bytes(self.analysis.steps, lanes) + 4 * words,
            macs: 2 * u64::from(self.record.passes) * self.positions.values() as u64 * depth,
            filters: self.record.filters,
        }
    }

    #[inline(always)]
    fn run<const L: usize>(&self, tile: impl Tile<L>, mut buffers: Buffers) -> Option<()> {
        let work = &mut buffers.work;
        let mut patches = Patches::<L>::carve(work, self.input, self.record.window)?;
        let groups = self.positions.pixels().div_ceil(L);
        let weights = carve::<[Pair; L]>(work, groups * self.synthesis.steps)?;
        let residual = carve::<i32>(work, self.input.values())?;
        let peaks = carve::<i32>(work, self.output.channels as usize)?;

        weights.fill([Pair([0; 2]); L]);
        for ((value, &byte), &zero) in residual.iter_mut().zip(buffers.input).zip(self.zeros()) {
            *value = i32::from(byte) - i32::from(zero);
        }
        for _ in 0..self.record.passes {
            for (group, weights) in weights.chunks_exact_mut(self.synthesis.steps).enumerate() {
                tile.outlined(
                    #[inline(always)]
                    || patches.gather(residual, &self.corners(group), |value| value as i16),
                )?;
                tile.outlined(
                    #[inline(always)]
                    || self.step(tile, patches.columns, weights),
                );
            }
            residual.fill(0);
            for (group, weights) in weights.chunks_exact(self.synthesis.steps).enumerate() {
                tile.outlined(
                    #[inline(always)]
                    || self.reconstruct(tile, group, weights, patches.taps(), residual),
                );
            }
            tile.outlined(
                #[inline(always)]
                || self.subtract_from(buffers.input, residual),
            );
        }

        tile.outlined(
            #[inline(always)]
            || self.finish(weights, residual, peaks, buffers.output),
        )
    }
}

impl Factor<'_> {
    /// Writes the pooled weights and the error.
    #[inline(always)]
    fn finish<const L: usize>(
        &self,
        weights: &[[Pair; L]],
        residual: &[i32],
        peaks: &mut [i32],
        output: &mut [u8],
    ) -> Option<()> {
        let (map, error) = output.split_last_chunk_mut()?;
        let squares: u64 = residual.iter().map(|value| value.pow(2) as u64).sum();
        *error = (((squares << 8).checked_div(residual.len() as u64)?) as u32).to_le_bytes();
        for (block, pixel) in map.chunks_exact_mut(peaks.len()).enumerate() {
            self.pool(block, weights, peaks)?;
            self.activation.apply(peaks.iter().map(|peak| peak << FactorRecord::PEAK_SHIFT), pixel);
        }
        Some(())
    }

    fn zeros(&self) -> impl Iterator<Item = &u8> {
        self.zeros.iter().cycle()
    }

    /// Where each of a group's positions starts in the input. Lanes past the last repeat it.
    #[inline(always)]
    fn corners<const L: usize>(&self, group: usize) -> [usize; L] {
        let width = self.positions.width as usize;
        array::from_fn(|lane| {
            let position = (group * L + lane).min(self.positions.pixels() - 1);
            self.input.offset(position / width, position % width)
        })
    }

    /// Moves a group's weights by their correlations with the columns, and shrinks them.
    #[inline(always)]
    fn step<const L: usize>(
        &self,
        tile: impl Tile<L>,
        columns: &[[Pair; L]],
        weights: &mut [[Pair; L]],
    ) {
        let (threshold, limit) = (self.record.threshold as i32, self.record.limit as i32);
        self.analysis.times_columns(
            tile,
            columns,
            MAX_STEPS,
            weights.iter_mut().zip(self.steps),
            #[inline(always)]
            |(weights, steps), sums| {
                for (lane, Pair(pair)) in weights.iter_mut().enumerate() {
                    for row in 0..2 {
                        let change = steps[row].apply_floor(sums[row][lane]);
                        let moved = change.wrapping_add(pair[row].into());
                        let shrunk = moved - moved.min(threshold).max(-threshold);
                        pair[row] = shrunk.min(limit).max(-limit) as i16;
                    }
                }
            },
        );
    }

    /// Adds a group's filters, times their weights, to the sums.
    #[inline(always)]
    fn reconstruct<const L: usize>(
        &self,
        tile: impl Tile<L>,
        group: usize,
        weights: &[[Pair; L]],
        taps: &[[u32; 2]],
        map: &mut [i32],
    ) {
        let (corners, count) = (self.corners::<L>(group), self.positions.pixels() - group * L);
        self.synthesis.times_columns(
            tile,
            weights,
            (FactorRecord::MAX_LIMIT / self.record.limit) as usize,
            taps.iter(),
            #[inline(always)]
            |taps, sums| {
                for (&tap, sums) in taps.iter().zip(sums) {
                    for (corner, sum) in corners.iter().zip(sums).take(count) {
                        if let Some(value) = map.get_mut(corner + tap as usize) {
                            *value = value.wrapping_add(sum);
                        }
                    }
                }
            },
        );
    }

    /// Replaces the sums with the input less the reconstruction that they stand for.
    #[inline(always)]
    fn subtract_from(&self, input: &[u8], sums: &mut [i32]) {
        for ((value, &byte), &zero) in sums.iter_mut().zip(input).zip(self.zeros()) {
            let reconstruction = self.record.reconstruction.apply_floor(*value);
            *value =
                (i32::from(byte) - i32::from(zero)).wrapping_sub(reconstruction).clamp(-255, 255);
        }
    }

    /// Finds each channel's largest weight in a block.
    #[inline(always)]
    fn pool<const L: usize>(
        &self,
        block: usize,
        weights: &[[Pair; L]],
        peaks: &mut [i32],
    ) -> Option<()> {
        let (height, width) =
            (self.record.pooling.height as usize, self.record.pooling.width as usize);
        let (row, column) =
            (block / self.output.width as usize, block % self.output.width as usize);
        peaks.fill(i32::MIN);
        for y in row * height..(row + 1) * height {
            for x in column * width..(column + 1) * width {
                let position = y * self.positions.width as usize + x;
                let pairs = weights.get(position / L * self.synthesis.steps..)?;
                let weights = pairs.iter().flat_map(|lanes| lanes[position % L].0);
                for (peaks, weight) in peaks.chunks_mut(self.record.signs as usize).zip(weights) {
                    for (peak, sign) in peaks.iter_mut().zip([1, -1]) {
                        *peak = (*peak).max(sign * i32::from(weight));
                    }
                }
            }
        }
        Some(())
    }
}
