//! The mean of each channel over a sliding window, computed in place.

use super::{Buffers, Layer, Placement, Plan, carve};
use crate::Shape;
use crate::format::{AverageRecord, MAX_PATCH, Reader};
use crate::tile::Tile;

pub struct Average<'a> {
    record: &'a AverageRecord,
    input: Shape,
    output: Shape,
}

impl<'a> Layer<'a> for Average<'a> {
    fn parse(body: &mut Reader<'a>, input: Shape) -> Option<Self> {
        let record: &AverageRecord = body.record()?;
        let output = record.window.covering_positions(input)?;
        let fits = record.window.patch(input).pixels() <= MAX_PATCH;
        fits.then_some(Self { record, input, output })
    }

    fn plan(&self, _lanes: usize) -> Plan {
        let work_bytes = self.input.channels as usize * size_of::<u32>();
        Plan::without_weights("average", self.output, Placement::InPlace, work_bytes)
    }

    /// An output pixel never lies after its window's first pixel, so it overwrites nothing that a
    /// later window reads.
    #[inline(always)]
    fn run<const L: usize>(&self, _tile: impl Tile<L>, mut buffers: Buffers) -> Option<()> {
        let (map, channels) = (buffers.output, self.input.channels as usize);
        let sums = carve::<u32>(&mut buffers.work, channels)?;
        for y in 0..self.output.height as usize {
            for x in 0..self.output.width as usize {
                let (rows, columns) = self.record.window.clipped(self.input, y, x);
                let reciprocal = (1u32 << 24).checked_div((rows.len() * columns.len()) as u32)?;
                sums.fill(0);
                for row in rows {
                    for column in columns.clone() {
                        let pixel = map.get(self.input.offset(row, column)..)?;
                        sums.iter_mut().zip(pixel).for_each(|(sum, &v)| *sum += u32::from(v));
                    }
                }
                let means = map.get_mut(self.output.offset(y, x)..)?;
                for (mean, sum) in means.iter_mut().zip(sums.iter()) {
                    *mean = ((sum * reciprocal + (1 << 23)) >> 24) as u8;
                }
            }
        }
        Some(())
    }
}
