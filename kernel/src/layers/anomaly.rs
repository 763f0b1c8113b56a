//! The anomaly head: its threshold and its score as the scores of two classes, and then its map.
//!
//! The prototypes are stored as weights, so that the core's tiles find the nearest.

use zerocopy::little_endian::U32;

use super::matrix::Matrix;
use super::{Buffers, Cost, Layer, Placement, Plan, carve};
use crate::Shape;
use crate::anomaly::{MAX_FEATURES, Oddness, Prototypes};
use crate::format::{AnomalyRecord, Packing, Reader};
use crate::tile::Tile;

pub struct Anomaly<'a> {
    record: &'a AnomalyRecord,
    input: Shape,
    usual: &'a [U32],
    /// Each prototype's sum of squares.
    squares: &'a [u32],
    prototypes: Matrix<'a>,
}

impl<'a> Layer<'a> for Anomaly<'a> {
    #[inline(never)]
    fn parse(body: &mut Reader<'a>, input: Shape, _packing: Packing) -> Option<Self> {
        let record: &AnomalyRecord = body.record()?;
        if input.values() > MAX_FEATURES || record.prototypes == 0 || record.scale.threshold <= 0 {
            return None;
        }
        Some(Self {
            record,
            input,
            usual: body.slice(input.pixels())?,
            squares: body.slice(record.prototypes as usize)?,
            prototypes: Matrix::parse(body, Packing::Quads, record.prototypes, input.values())?,
        })
    }

    fn plan(&self, _lanes: usize) -> Plan {
        Plan {
            output: Shape::new(1, 1, 2),
            placement: Placement::Scores { logit_step: 1.0, map_bytes: self.usual.len() },
            work_bytes: self.prototypes.work_bytes().max(self.input.values().next_multiple_of(4)),
        }
    }

    fn cost(&self) -> Cost {
        Cost { macs: self.squares.len() as u64 * self.input.values() as u64, filters: 0 }
    }

    #[inline(always)]
    fn run<const L: usize, T: Tile<L>>(&self, tile: T, mut buffers: Buffers) -> Option<()> {
        // These differ from the squared distances by the same amount for every prototype.
        let sums = self.prototypes.times_bytes(tile, buffers.input, buffers.work)?;
        let (mut nearest, mut least) = (0, i64::MAX);
        for (index, (&square, &sum)) in self.squares.iter().zip(sums).enumerate() {
            let distance = i64::from(square) - 2 * i64::from(sum);
            if distance < least {
                (nearest, least) = (index, distance);
            }
        }
        let bytes = buffers.work.get_mut(..self.input.values())?;
        // The second row's weight is the low byte, and may have borrowed from the first's.
        let (carry, shift) = if nearest % 2 == 0 { (128, 8) } else { (0, 0) };
        for (byte, mixed) in bytes.iter_mut().zip(self.prototypes.pair(nearest / 2)?) {
            *byte = AnomalyRecord::ZERO.wrapping_add((mixed.wrapping_add(carry) >> shift) as u8);
        }

        let (scores, scale) = (carve::<i32>(&mut buffers.output, 2)?, self.record.scale);
        let prototype = Prototypes { shape: self.input, bytes, pitch: bytes.len() };
        let oddness =
            Oddness::new(&mut prototype.cells_from(0, buffers.input)?, self.usual, buffers.output);
        *scores.first_chunk_mut()? = [scale.threshold.get(), scale.score(oddness)];
        Some(())
    }
}
