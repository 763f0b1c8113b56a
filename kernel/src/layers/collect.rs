//! Setting a map's regions aside as features, while the map goes on to the next layer.

use super::{Buffers, Layer, Placement, Plan, carve, region};
use crate::Shape;
use crate::format::{CollectRecord, Grid, MAX_VALUES, Packing, Reader};
use crate::tile::Tile;

pub struct Collect<'a> {
    record: &'a CollectRecord,
    grids: &'a [Grid],
    input: Shape,
    bytes: usize,
}

impl<'a> Layer<'a> for Collect<'a> {
    #[inline(never)]
    fn parse(body: &mut Reader<'a>, input: Shape, _packing: Packing) -> Option<Self> {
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
        Plan { output, placement, work_bytes: 4 * self.input.channels as usize }
    }

    #[inline(always)]
    fn run<const L: usize, T: Tile<L>>(&self, tile: T, mut buffers: Buffers) -> Option<()> {
        let totals = carve::<u32>(&mut buffers.work, self.input.channels as usize)?;
        let (is_mean, mut bytes) = (self.record.is_mean == 1, buffers.output.iter_mut());
        for grid in self.grids {
            for place in grid.regions(self.input) {
                let pixels =
                    region::totals(tile, (buffers.input, self.input), place, is_mean, totals)?;
                let count = if is_mean { pixels } else { 1 };
                for &total in &*totals {
                    // Many cores divide slowly.
                    let mean = if count > 1 { (total + count / 2) / count } else { total };
                    *bytes.next()? = mean as u8;
                }
            }
        }
        Some(())
    }
}
