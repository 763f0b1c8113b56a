//! Factor coding: weights for every filter and position that together reconstruct the input.
//!
//! Each pass adds the filters' correlations with the residual to the weights, shrinks them, and
//! reconstructs. What one weight explains is then gone from the residual that its rivals see.
//! The weights are stored as the columns that the reconstruction multiplies. Most are zero, and
//! those at either end of a column are skipped.

use core::iter::zip;

use zerocopy::{FromBytes, IntoBytes};

use super::activation::Activation;
use super::matrix::{Columns, Matrix, Room, live};
use super::patches::{self, Corners};
use super::{Buffers, Cost, Layer, Placement, Plan, carve};
use crate::format::{FactorRecord, MAX_PATCH, Packing, Reader, Rescale};
use crate::tile::plain::{self, unroll};
use crate::tile::{Input, LANES, MAX_STEPS, Pair, Runs, Tile};
use crate::{Shape, wide};

/// The weights of two filters at `L` positions.
type Weights<const L: usize> = [[i16; 2]; L];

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
    #[inline(never)]
    fn parse(body: &mut Reader<'a>, input: Shape, _packing: Packing) -> Option<Self> {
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
            analysis: Matrix::parse(body, Packing::Quads, filters, depth)?,
            synthesis: Matrix::parse(body, Packing::Quads, depth as u32, filters as usize)?,
        })
    }

    /// The word for each output channel lets a core round the positions up to its own lanes.
    fn plan(&self, lanes: usize) -> Plan {
        let positions = self.positions.pixels().div_ceil(lanes.max(1)) * lanes;
        let words =
            positions * self.synthesis.steps + self.input.values() + self.output.channels as usize;
        let work_bytes = patches::work_bytes(self.analysis.steps, lanes) + 4 * words;
        Plan { output: self.output, placement: Placement::WithError, work_bytes }
    }

    fn cost(&self) -> Cost {
        let products = self.positions.values() as u64 * self.depth() as u64;
        Cost { macs: 2 * u64::from(self.record.passes) * products, filters: self.record.filters }
    }

    #[inline(always)]
    fn run<const L: usize, T: Tile<L>>(&self, tile: T, buffers: Buffers) -> Option<()> {
        let Buffers { input, output, mut work } = buffers;
        // A chip's work memory may have less to spare than the sums of two pairs of rows.
        let (mut least, groups) = ([0; 4 * LANES], self.positions.pixels().div_ceil(L));
        let columns = patches::carve_columns::<L>(&mut work, self.analysis.steps)?;
        let weights = carve::<Weights<L>>(&mut work, groups * self.synthesis.steps)?;
        let residual = carve::<i32>(&mut work, self.input.values())?;
        let mut room = self.analysis.room(work, &mut least)?;

        weights.as_mut_bytes().fill(0);
        residual.as_mut_bytes().fill(0);
        self.subtract_from(tile, input, Rescale { bias: 0, multiplier: 0 }, residual);
        // Each pass steps all weights, and then reconstructs from them.
        for half in 0..2 * self.record.passes {
            let (is_step, mut rest) = (half % 2 == 0, &mut *weights);
            let mut positions = Corners::new(self.input, self.positions, [1, 1]);
            if !is_step {
                residual.as_mut_bytes().fill(0);
            }
            while let Some(weights) = rest.split_off_mut(..self.synthesis.steps) {
                let work = (&positions.next_lanes(), &mut *columns, &mut room);
                match is_step {
                    true => self.step(tile, work, residual, weights),
                    false => self.reconstruct(tile, work, weights, residual),
                }?;
            }
            if !is_step {
                self.subtract_from(tile, input, self.record.reconstruction, residual);
            }
        }

        let (map, error) = output.split_last_chunk_mut()?;
        let squares: u64 = residual.iter().map(|value| u64::from((value * value) as u32)).sum();
        *error = (wide::divide(squares << 8, residual.len() as u64) as u32).to_le_bytes();
        self.pool(weights, map)
    }
}

/// Where a group's positions start in the input, and the memory for its products.
type Work<'w, 'r, const L: usize> = (&'w [usize; L], &'w mut [[Pair; L]], &'w mut Room<'r, L>);

impl Factor<'_> {
    /// Moves a group's weights by their correlations with the residual, and shrinks them.
    #[inline(never)]
    fn step<const L: usize>(
        &self,
        tile: impl Tile<L>,
        (corners, steps, room): Work<L>,
        residual: &[i32],
        weights: &mut [Weights<L>],
    ) -> Option<()> {
        tile.outlined(
            #[inline(always)]
            || {
                plain::gather(
                    residual,
                    corners,
                    Runs::new(self.record.window, self.input),
                    steps,
                    |value| value as Input,
                )
            },
        )?;
        let (threshold, limit) = (self.record.threshold as i32, self.record.limit as i32);
        let (columns, mut pair) = (Columns { first_step: 0, steps, run: MAX_STEPS }, 0);
        while pair < self.analysis.row_pairs {
            let sums = self.analysis.times_columns(tile, pair, &columns, room)?;
            let filters = zip(sums, zip(weights.get_mut(pair..)?, self.steps.get(pair..)?));
            tile.outlined(
                #[inline(always)]
                || {
                    for (sums, (weights, steps)) in filters {
                        for (lane, pair) in weights.iter_mut().enumerate() {
                            unroll!(row in 2 => {
                                let change = steps[row].apply_floor(sums[row][lane]);
                                let moved = change.wrapping_add(pair[row].into());
                                let shrunk = moved - moved.min(threshold).max(-threshold);
                                pair[row] = shrunk.min(limit).max(-limit) as i16;
                            });
                        }
                    }
                },
            );
            pair += sums.len();
        }
        Some(())
    }

    /// Adds a group's filters, times their weights, to the map.
    #[inline(never)]
    fn reconstruct<const L: usize>(
        &self,
        tile: impl Tile<L>,
        (corners, buffer, room): Work<L>,
        weights: &[Weights<L>],
        map: &mut [i32],
    ) -> Option<()> {
        // Lanes past the last position repeat it.
        let lanes = 1 + corners.iter().position(|corner| Some(corner) == corners.last())?;
        let run = FactorRecord::MAX_LIMIT.checked_div(self.record.limit)? as usize;
        let mut live = live(weights, |&[x, y]| (x | y).into());
        if live.end == 1 && weights.first()?.as_bytes().iter().all(|&byte| byte == 0) {
            return Some(());
        }
        while !live.is_empty() {
            let steps = as_pairs(weights.get(live.clone())?, buffer)?;
            let (columns, mut pair) = (Columns { first_step: live.start, steps, run }, 0);
            let mut taps = Runs::new(self.record.window, self.input).taps();
            while pair < self.synthesis.row_pairs {
                let sums = self.synthesis.times_columns(tile, pair, &columns, room)?;
                for sums in sums.as_flattened().iter().take(self.depth() - 2 * pair) {
                    let map = map.get_mut(taps()..)?;
                    unroll!(lane in L => if lane < lanes {
                        let value = map.get_mut(corners[lane])?;
                        *value = value.wrapping_add(sums[lane]);
                    });
                }
                pair += sums.len();
            }
            live.start += steps.len();
        }
        Some(())
    }

    fn depth(&self) -> usize {
        self.record.window.patch(self.input).values()
    }

    /// Replaces the sums with the input less the reconstruction that they stand for.
    #[inline(never)]
    fn subtract_from<const L: usize>(
        &self,
        tile: impl Tile<L>,
        input: &[u8],
        back: Rescale,
        sums: &mut [i32],
    ) {
        tile.outlined(
            #[inline(always)]
            || {
                for ((value, &byte), &zero) in zip(zip(sums, input), self.zeros.iter().cycle()) {
                    let centred = i32::from(byte) - i32::from(zero);
                    *value = centred.wrapping_sub(back.apply_floor(*value)).clamp(-255, 255);
                }
            },
        );
    }

    /// Writes each channel's largest weight in each block.
    #[inline(never)]
    fn pool<const L: usize>(&self, weights: &[Weights<L>], map: &mut [u8]) -> Option<()> {
        let (pooling, mut bytes) = (self.record.pooling, map.iter_mut());
        let grid = Shape { channels: 1, ..self.positions };
        let mut blocks = Corners::new(grid, self.output, [pooling.height, pooling.width]);
        for _ in 0..self.output.pixels() {
            let ([corner], mut rescales) = (blocks.next_lanes(), self.activation.rescales.iter());
            for filter in 0..self.record.filters as usize {
                let (mut low, mut high) = (i32::MAX, i32::MIN);
                for y in 0..pooling.height as usize {
                    let start = corner + grid.offset(y, 0);
                    for position in start..start + pooling.width as usize {
                        let lanes =
                            weights.get(position / L * self.synthesis.steps + filter / 2)?;
                        let weight = i32::from(lanes[position % L][filter % 2]);
                        (low, high) = (low.min(weight), high.max(weight));
                    }
                }
                for sign in 0..self.record.signs {
                    let peak = if sign == 0 { high } else { -low } << FactorRecord::PEAK_SHIFT;
                    *bytes.next()? = self.activation.byte(rescales.next()?.apply_floor(peak));
                }
            }
        }
        Some(())
    }
}

/// The weights as a tile's inputs. Where those are wider, it gives as many as fit the buffer.
#[inline(always)]
fn as_pairs<'p, const L: usize>(
    weights: &'p [Weights<L>],
    buffer: &'p mut [[Pair; L]],
) -> Option<&'p [[Pair; L]]> {
    if size_of::<Input>() == size_of::<i16>() {
        return <[[Pair; L]]>::ref_from_bytes(weights.as_bytes()).ok();
    }
    for (pair, &[x, y]) in zip(buffer.as_flattened_mut(), weights.as_flattened()) {
        *pair = Pair::new([x.into(), y.into()]);
    }
    buffer.get(..weights.len().min(buffer.len()))
}
