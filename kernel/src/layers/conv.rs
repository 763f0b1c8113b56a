//! Convolution fused with max-pooling.
//!
//! Each lane of a tile works on one pooling block, so pooling is a running maximum of 32-bit sums.
//! The unpooled map is never stored, and only the pooled values are rescaled.

use super::activation::Activation;
use super::matrix::{Columns, Matrix, live};
use super::patches::{self, Corners};
use super::{Buffers, Cost, Layer, Placement, Plan, carve};
use crate::format::{ConvRecord, MAX_BRIGHTNESS_SQUARED, MAX_PATCH, Packing, Reader};
use crate::tile::{MAX_STEPS, Merge, Pair, Runs, Tile};
use crate::{Shape, contrast};

pub struct Conv<'a> {
    record: &'a ConvRecord,
    input: Shape,
    output: Shape,
    /// The filters' window on the input.
    runs: Runs,
    activation: Activation<'a>,
    weights: Matrix<'a>,
}

impl<'a> Layer<'a> for Conv<'a> {
    #[inline(never)]
    fn parse(body: &mut Reader<'a>, input: Shape, packing: Packing) -> Option<Self> {
        let record: &ConvRecord = body.record()?;
        let blocks = record.pooling.blocks(record.window.positions(input)?)?;
        let output = Shape { channels: record.filters.checked_mul(record.signs)?, ..blocks };
        let runs = Runs::new(record.window, input);
        let depth = runs.count * runs.length;
        let is_valid = record.signs <= 2
            && output.is_valid()
            && depth <= MAX_PATCH
            && record.brightness < 1 << 16
            && record.brightness.pow(2).checked_mul(depth as u32)? <= MAX_BRIGHTNESS_SQUARED
            && (packing != Packing::Bytes || record.contrast_floor == 0);
        is_valid.then_some(())?;
        let activation = Activation::parse(body, output.channels, record.table_bytes)?;
        let weights = Matrix::parse(body, packing, record.filters, depth)?;
        Some(Self { record, input, output, runs, activation, weights })
    }

    fn is_sound(&self, _packing: Packing) -> bool {
        self.weights.is_sound()
    }

    fn plan(&self, lanes: usize) -> Plan {
        let strip = if self.weights.packing == Packing::Bytes { self.strip().count } else { 0 };
        let work_bytes = patches::work_bytes(self.weights.steps, lanes)
            + lanes * self.peaks() * size_of::<i32>()
            + self.weights.unpacking_bytes()
            + (strip * self.runs.length).next_multiple_of(4);
        Plan { output: self.output, placement: Placement::Beside, work_bytes }
    }

    fn cost(&self) -> Cost {
        let positions = self.output.pixels() * self.record.pooling.area();
        let (depth, filters) = (self.runs.count * self.runs.length, self.record.filters);
        Cost { macs: positions as u64 * depth as u64 * u64::from(filters), filters }
    }

    #[inline(always)]
    fn run<const L: usize, T: Tile<L>>(&self, tile: T, buffers: Buffers) -> Option<()> {
        let Buffers { input, mut output, mut work } = buffers;
        let columns = patches::carve_columns::<L>(&mut work, self.weights.steps)?;
        let peaks = carve::<[i32; L]>(&mut work, self.peaks())?;

        let ConvRecord { window, pooling, .. } = self.record;
        let [down, across] =
            [pooling.height, pooling.width].map(|side| side.wrapping_mul(window.stride));
        let mut blocks = Corners::new(self.input, self.output, [down, across]);
        while !output.is_empty() {
            // Lanes past the last block repeat it, and their results are dropped.
            let corners = blocks.next_lanes();
            match self.weights.bytes_for(tile) {
                Some(bytes) => self.pool_strips(tile, bytes, input.get(corners[0]..)?, peaks, work),
                None => self.pool(tile, input, &corners, columns, peaks, work),
            }?;
            let length = output.len().min(L * self.output.channels as usize);
            self.activation.apply_lanes(tile, peaks, output.split_off_mut(..length)?)?;
        }
        Some(())
    }
}

impl Conv<'_> {
    /// The output channels, and those of the padding row if the filters are odd in number.
    fn peaks(&self) -> usize {
        2 * self.weights.row_pairs * self.record.signs as usize
    }

    /// The patches of one column of a pooling block, which overlap.
    fn strip(&self) -> Runs {
        let below = (self.record.pooling.height - 1) * self.record.window.stride;
        Runs { count: self.runs.count + below as usize, ..self.runs }
    }

    /// Sets each output channel's peak to its largest response in the blocks at these corners.
    #[inline(always)]
    fn pool<const L: usize>(
        &self,
        tile: impl Tile<L>,
        input: &[u8],
        corners: &[usize; L],
        steps: &mut [[Pair; L]],
        peaks: &mut [[i32; L]],
        work: &mut [u8],
    ) -> Option<()> {
        let &ConvRecord { window, pooling, signs, contrast_floor, .. } = self.record;
        let (stride, depth) = (window.stride as usize, self.runs.count * self.runs.length);
        let mut merge = Merge { raises: false, negates: signs == 2 };
        // Sums are stored only for a long patch or for one lane, and then there is room to spare.
        let mut room = self.weights.room(work, &mut [])?;
        for y in 0..pooling.height as usize {
            for x in 0..pooling.width as usize {
                let shifted = input.get(self.input.offset(y * stride, x * stride)..)?;
                tile.gather(shifted, corners, self.runs, steps)?;
                if contrast_floor > 0 {
                    contrast::normalize(tile, steps, depth as u32, self.record)?;
                }
                let live = live(steps, |pair| pair.bits());
                let (first_step, steps) = (live.start, steps.get_mut(live)?);
                let tile = if contrast_floor > 0 { tile } else { tile.pack_bytes(steps) };
                let columns = Columns { first_step, steps, run: MAX_STEPS };
                self.weights.merge_columns(tile, &columns, peaks, merge, &mut room)?;
                merge.raises = true;
            }
        }
        Some(())
    }

    /// As [`Self::pool`], for a core with one lane that multiplies bytes as they are. Once a strip is
    /// copied, each of its patches is one run.
    #[inline(always)]
    fn pool_strips<const L: usize>(
        &self,
        tile: impl Tile<L>,
        weights: &[u8],
        block: &[u8],
        peaks: &mut [[i32; L]],
        mut work: &mut [u8],
    ) -> Option<()> {
        let &ConvRecord { window, pooling, signs, .. } = self.record;
        let (stride, depth) = (window.stride as usize, self.runs.count * self.runs.length);
        let (sums, strip) =
            (carve::<[i32; L]>(&mut work, 2 * self.weights.row_pairs)?, self.strip());
        let patches = Runs {
            count: pooling.height as usize,
            length: depth,
            pitch: stride.wrapping_mul(strip.length),
        };
        for x in 0..pooling.width as usize {
            tile.copy(block.get(self.input.offset(0, x * stride)..)?, strip, work)?;
            if signs == 1 {
                tile.byte_columns(
                    weights,
                    work,
                    patches,
                    peaks.as_flattened_mut().as_chunks_mut().0,
                    x > 0,
                )?;
                continue;
            }
            for y in 0..patches.count {
                let (patch, one) = (work.get(y * patches.pitch..)?, Runs { count: 1, ..patches });
                tile.byte_columns(
                    weights,
                    patch,
                    one,
                    sums.as_flattened_mut().as_chunks_mut().0,
                    false,
                )?;
                tile.merge(peaks, sums, Merge { raises: x + y > 0, negates: true })?;
            }
        }
        Some(())
    }
}
