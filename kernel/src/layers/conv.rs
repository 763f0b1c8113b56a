//! Convolution fused with max-pooling.
//!
//! Each lane of a tile works on one pooling block, so pooling is a running maximum of 32-bit sums.
//! The unpooled map is never stored, and only the pooled values are rescaled.

use core::array;

use super::activation::Activation;
use super::matrix::Matrix;
use super::patches::{self, Patches};
use super::{Buffers, Layer, Placement, Plan, carve};
use crate::format::{ConvRecord, MAX_BRIGHTNESS_SQUARED, MAX_PATCH, Reader};
use crate::tile::{LANES, MAX_STEPS, Pair, Tile};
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
        let positions = self.output.pixels() * self.record.pooling.area();
        Plan {
            name: "conv",
            output: self.output,
            placement: Placement::Beside,
            work_bytes: patches::work_bytes(self.weights.steps, lanes)
                + lanes * self.peaks() * size_of::<i32>(),
            macs: positions as u64 * self.patch().values() as u64 * u64::from(self.record.filters),
            filters: self.record.filters,
        }
    }

    #[inline(always)]
    fn run<const L: usize>(&self, tile: impl Tile<L>, mut buffers: Buffers) -> Option<()> {
        let mut patches = Patches::<L>::carve(&mut buffers.work, self.input, self.record.window)?;
        let peaks = carve::<[i32; L]>(&mut buffers.work, self.peaks())?;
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
                        || {
                            let quickly =
                                tile.gather(shifted, &corners, patches.taps(), patches.columns);
                            if quickly.is_some() {
                                quickly
                            } else {
                                patches.gather(shifted, &corners, i16::from)
                            }
                        },
                    )?;
                    let tile = if contrast_floor > 0 {
                        let depth = self.patch().values() as u32;
                        tile.outlined(
                            #[inline(always)]
                            || contrast::normalize(patches.columns, depth, self.record),
                        );
                        tile
                    } else {
                        tile.pack_bytes(patches.columns)
                    };
                    tile.outlined(
                        #[inline(always)]
                        || self.raise_peaks(tile, patches.columns, peaks),
                    );
                }
            }
            if L > LANES {
                tile.outlined(
                    #[inline(always)]
                    || self.activation.apply_lanes(peaks, output),
                );
                continue;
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
                MAX_STEPS,
                peaks.as_chunks_mut().0.iter_mut(),
                #[inline(always)]
                |peaks, sums| raise::<L, 1, 2>(peaks, sums),
            );
        } else {
            self.weights.times_columns(
                tile,
                columns,
                MAX_STEPS,
                peaks.as_chunks_mut().0.iter_mut(),
                #[inline(always)]
                |peaks, sums| raise::<L, 2, 4>(peaks, sums),
            );
        }
    }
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
