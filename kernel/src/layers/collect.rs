//! Setting a map's regions aside as features, while the map goes on to the next layer.

use super::{Buffers, Layer, Placement, Plan, carve};
use crate::Shape;
use crate::format::{CollectRecord, Grid, MAX_VALUES, Reader};
use crate::tile::Tile;

pub struct Collect<'a> {
    record: &'a CollectRecord,
    grids: &'a [Grid],
    input: Shape,
    bytes: usize,
}

impl<'a> Layer<'a> for Collect<'a> {
    fn parse(body: &mut Reader<'a>, input: Shape) -> Option<Self> {
        let record: &CollectRecord = body.record()?;
        let grids: &[Grid] = body.slice(record.grids as usize)?;
        let bytes = grids.iter().try_fold(0u32, |bytes, grid| {
            let regions = Shape::new(grid.rows, grid.columns, input.channels);
            bytes.checked_add(regions.is_valid().then(|| regions.values() as u32)?)
        })?;
        let is_valid =
            record.is_mean <= 1 && (1..=MAX_VALUES).contains(&bytes) && record.total <= MAX_VALUES;
        is_valid.then_some(Self { record, grids, input, bytes: bytes as usize })
    }

    fn plan(&self, _lanes: usize) -> Plan {
        let is_last = self.record.total > 0;
        let output = if is_last { Shape::new(1, 1, self.record.total) } else { self.input };
        let placement = Placement::Collected { bytes: self.bytes, is_last };
        Plan::without_weights("collect", output, placement, 4 * self.input.channels as usize)
    }

    #[inline(always)]
    fn run<const L: usize>(&self, _tile: impl Tile<L>, mut buffers: Buffers) -> Option<()> {
        let channels = self.input.channels as usize;
        let totals = carve::<u32>(&mut buffers.work, channels)?;
        let regions = self.grids.iter().flat_map(|grid| grid.regions(self.input));
        for ((rows, columns), output) in regions.zip(buffers.output.chunks_exact_mut(channels)) {
            totals.fill(0);
            for y in rows.clone() {
                let line = self.input.offset(y, columns.start)..self.input.offset(y, columns.end);
                for pixel in buffers.input.get(line)?.chunks_exact(channels) {
                    let values = totals.iter_mut().zip(pixel);
                    match self.record.is_mean {
                        0 => values.for_each(|(most, &value)| *most = (*most).max(value.into())),
                        _ => values.for_each(|(sum, &value)| *sum += u32::from(value)),
                    }
                }
            }
            let count =
                if self.record.is_mean == 0 { 1 } else { rows.len() * columns.len() } as u32;
            for (byte, total) in output.iter_mut().zip(totals.iter()) {
                *byte = (total + count / 2).checked_div(count)? as u8;
            }
        }
        Some(())
    }
}
