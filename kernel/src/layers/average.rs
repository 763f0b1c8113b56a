//! The mean of each channel over a sliding window, computed in place.

use super::{Buffers, Layer, Placement, Plan, carve, region};
use crate::Shape;
use crate::format::{AverageRecord, MAX_PATCH, Packing, Reader};
use crate::tile::Tile;

pub struct Average<'a> {
    record: &'a AverageRecord,
    input: Shape,
    output: Shape,
}

impl<'a> Layer<'a> for Average<'a> {
    #[inline(never)]
    fn parse(body: &mut Reader<'a>, input: Shape, _packing: Packing) -> Option<Self> {
        let record: &AverageRecord = body.record()?;
        let output = record.window.covering_positions(input)?;
        let fits = record.window.patch(input).pixels() <= MAX_PATCH;
        fits.then_some(Self { record, input, output })
    }

    fn plan(&self, _lanes: usize) -> Plan {
        let work_bytes = self.input.channels as usize * size_of::<u32>();
        Plan { output: self.output, placement: Placement::InPlace, work_bytes }
    }

    /// An output pixel never lies after its window's first pixel, so it overwrites nothing that a
    /// later window reads.
    #[inline(always)]
    fn run<const L: usize, T: Tile<L>>(&self, tile: T, mut buffers: Buffers) -> Option<()> {
        let (map, mut at) = (buffers.output, 0);
        let sums = carve::<u32>(&mut buffers.work, self.input.channels as usize)?;
        for y in 0..self.output.height as usize {
            for x in 0..self.output.width as usize {
                let window = self.record.window.clipped(self.input, y, x);
                let pixels = region::totals(tile, (map, self.input), window, true, sums)?;
                let reciprocal = (1u32 << 24).checked_div(pixels)?;
                let means = map.get_mut(at..)?.iter_mut().zip(sums.iter());
                tile.outlined(
                    #[inline(always)]
                    || {
                        means.for_each(|(mean, sum)| {
                            *mean = ((sum * reciprocal + (1 << 23)) >> 24) as u8
                        })
                    },
                );
                at += sums.len();
            }
        }
        Some(())
    }
}
