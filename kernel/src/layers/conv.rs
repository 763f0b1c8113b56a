//! Convolution fused with max-pooling.
//!
//! Each lane of a tile works on one pooling block, so pooling is a running maximum of 32-bit sums.
//! The unpooled map is never stored, and only the pooled values are rescaled.

use core::array;

use super::activation::Activation;
use super::matrix::Matrix;
use super::{Buffers, Layer, Placement, Plan, carve};
use crate::format::{ConvRecord, MAX_BRIGHTNESS_SQUARED, MAX_PATCH, Reader};
use crate::tile::{LANES, Pair, Tile};
use crate::{Shape, contrast};

pub struct Conv<'a> {
    record: &'a ConvRecord,
    input: Shape,
    output: Shape,
    activation: Activation<'a>,
    weights: Matrix<'a>,
}

impl<'a> Layer<'a> for Conv<'a> {
    fn parse(body: &mut Reader<'a>, input: Shape) -> Option<Self> {
        let record: &ConvRecord = body.record()?;
        let blocks = record.pooling.blocks(record.window.positions(input)?)?;
        let output = Shape { channels: record.filters.checked_mul(record.signs)?, ..blocks };
        let depth = record.window.patch(input).values();
        let brightness = record.brightness.saturating_pow(2).saturating_mul(depth as u32);
        if record.signs > 2
            || !output.is_valid()
            || depth > MAX_PATCH
            || brightness > MAX_BRIGHTNESS_SQUARED
        {
            return None;
        }
        let activation = Activation::parse(body, output.channels, record.table_bytes)?;
        let weights = Matrix::parse(body, record.filters, depth)?;
        Some(Self { record, input, output, activation, weights })
    }

    fn plan(&self, lanes: usize) -> Plan {
        let lane_bytes = self.weights.steps * size_of::<Pair>() + self.peaks() * size_of::<i32>();
        let positions = self.output.pixels() * self.record.pooling.area();
        Plan {
            name: "conv",
            output: self.output,
            placement: Placement::Beside,
            work_bytes: alignment(lanes) - 4
                + lanes * lane_bytes
                + self.weights.steps * size_of::<[u32; 2]>(),
            macs: positions as u64 * self.patch().values() as u64 * u64::from(self.record.filters),
        }
    }

    #[inline(always)]
    fn run<const L: usize>(&self, tile: impl Tile<L>, mut buffers: Buffers) -> Option<()> {
        let skip = buffers.work.as_ptr().addr().wrapping_neg() % alignment(L);
        carve::<u8>(&mut buffers.work, skip)?;
        let columns = carve::<[Pair; L]>(&mut buffers.work, self.weights.steps)?;
        let peaks = carve::<[i32; L]>(&mut buffers.work, self.peaks())?;
        let taps = carve::<[u32; 2]>(&mut buffers.work, self.weights.steps)?;
        self.list_taps(taps.as_flattened_mut());
        let ConvRecord { window, pooling, contrast_floor, .. } = *self.record;
        let stride = window.stride as usize;
        let channels = self.output.channels as usize;

        for (group, output) in buffers.output.chunks_mut(L * channels).enumerate() {
            // Lanes past the last block repeat it, and their results are dropped.
            let corners: [usize; L] = array::from_fn(|lane| {
                self.corner((group * L + lane).min(self.output.pixels() - 1))
            });
            peaks.fill([i32::MIN; L]);
            for y in 0..pooling.height as usize {
                for x in 0..pooling.width as usize {
                    let shifted = buffers.input.get(self.input.offset(y * stride, x * stride)..)?;
                    tile.outlined(
                        #[inline(always)]
                        || self.gather(shifted, &corners, taps, columns),
                    )?;
                    if contrast_floor > 0 {
                        let depth = self.patch().values() as u32;
                        tile.outlined(
                            #[inline(always)]
                            || contrast::normalize(columns, depth, self.record),
                        );
                    }
                    tile.outlined(
                        #[inline(always)]
                        || self.raise_peaks(tile, columns, peaks),
                    );
                }
            }
            for (lane, pixel) in output.chunks_exact_mut(channels).enumerate() {
                tile.outlined(
                    #[inline(always)]
                    || self.activation.apply(peaks.iter().map(|peaks| peaks[lane % L]), pixel),
                );
            }
        }
        Some(())
    }
}

impl Conv<'_> {
    fn patch(&self) -> Shape {
        self.record.window.patch(self.input)
    }

    /// The output channels, and those of the padding row if the filters are odd in number.
    fn peaks(&self) -> usize {
        2 * self.weights.row_pairs * self.record.signs as usize
    }

    /// Where in the input a pooling block's first patch starts.
    #[inline(always)]
    fn corner(&self, block: usize) -> usize {
        let ConvRecord { window, pooling, .. } = self.record;
        let (width, stride) = (self.output.width as usize, window.stride as usize);
        let y = block / width * pooling.height as usize;
        let x = block % width * pooling.width as usize;
        self.input.offset(y * stride, x * stride)
    }

    /// Lists where each of a patch's values lies from its corner. Padding repeats the corner.
    fn list_taps(&self, taps: &mut [u32]) {
        let (run, pitch) = (self.patch().row_values(), self.input.row_values());
        taps.fill(0);
        let rows = taps.chunks_mut(run).take(self.record.window.height as usize);
        for (y, row) in rows.enumerate() {
            row.iter_mut().zip(y * pitch..).for_each(|(tap, offset)| *tap = offset as u32);
        }
    }

    /// Copies the patch at each corner into its lane of `columns`.
    #[inline(always)]
    fn gather<const L: usize>(
        &self,
        input: &[u8],
        corners: &[usize; L],
        taps: &[[u32; 2]],
        columns: &mut [[Pair; L]],
    ) -> Option<()> {
        // With one length for all lanes, a tap's bounds are checked once.
        let span = self.input.offset(self.patch().height as usize - 1, self.patch().width as usize);
        let mut patches = [input; L];
        for (patch, &corner) in patches.iter_mut().zip(corners) {
            *patch = input.get(corner..)?.get(..span)?;
        }
        for (step, &[x, y]) in columns.iter_mut().zip(taps) {
            for (pair, patch) in step.iter_mut().zip(patches) {
                *pair = Pair([(*patch.get(x as usize)?).into(), (*patch.get(y as usize)?).into()]);
            }
        }
        Some(())
    }

    /// Raises each output channel's peak to its response to the columns.
    #[allow(clippy::redundant_closure, reason = "a function passed by name is not inlined")]
    #[inline(always)]
    fn raise_peaks<const L: usize>(
        &self,
        tile: impl Tile<L>,
        columns: &[[Pair; L]],
        peaks: &mut [[i32; L]],
    ) {
        if self.record.signs == 1 {
            self.weights.times_columns(
                tile,
                columns,
                peaks.as_chunks_mut().0,
                #[inline(always)]
                |peaks, sums| raise::<L, 1, 2>(peaks, sums),
            );
        } else {
            self.weights.times_columns(
                tile,
                columns,
                peaks.as_chunks_mut().0,
                #[inline(always)]
                |peaks, sums| raise::<L, 2, 4>(peaks, sums),
            );
        }
    }
}

/// Vectors of columns start on a cache line. A microcontroller's few need only whole words.
fn alignment(lanes: usize) -> usize {
    if lanes > LANES { 64 } else { 4 }
}

/// Raises the `CHANNELS` peaks that belong to two filters.
#[inline(always)]
fn raise<const L: usize, const SIGNS: usize, const CHANNELS: usize>(
    peaks: &mut [[i32; L]; CHANNELS],
    sums: [[i32; L]; 2],
) {
    for (channel, peaks) in peaks.iter_mut().enumerate() {
        for (peak, &sum) in peaks.iter_mut().zip(&sums[channel / SIGNS]) {
            *peak = (*peak).max(if channel % SIGNS == 0 { sum } else { sum.wrapping_neg() });
        }
    }
}
