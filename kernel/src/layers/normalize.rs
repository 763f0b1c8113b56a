//! Local contrast normalization of a whole map.

use super::{Buffers, Layer, Placement, Plan, carve};
use crate::Shape;
use crate::contrast::Gain;
use crate::format::{MAX_PATCH, NormalizeRecord, Reader};
use crate::tile::Tile;

pub struct Normalize<'a> {
    record: &'a NormalizeRecord,
    shape: Shape,
}

impl<'a> Layer<'a> for Normalize<'a> {
    fn parse(body: &mut Reader<'a>, shape: Shape) -> Option<Self> {
        let record: &NormalizeRecord = body.record()?;
        record.window.positions(shape)?;
        let is_valid = record.window.stride == 1
            && record.window.patch(shape).values() <= MAX_PATCH
            && record.floor > 0
            && record.gain <= NormalizeRecord::MAX_GAIN;
        is_valid.then_some(Self { record, shape })
    }

    fn plan(&self, _lanes: usize) -> Plan {
        let work_bytes = self.shape.width as usize * size_of::<Sums>();
        Plan::without_weights("normalize", self.shape, Placement::Beside, work_bytes)
    }

    /// The window's sums follow it: a row or a column comes in and another leaves.
    #[inline(always)]
    fn run<const L: usize>(&self, _tile: impl Tile<L>, mut buffers: Buffers) -> Option<()> {
        let &NormalizeRecord { window, floor, gain: contrast } = self.record;
        let (height, width) = (window.height as usize, window.width as usize);
        let (channels, depth) = (self.shape.channels as usize, window.patch(self.shape).values());
        let columns = carve::<Sums>(&mut buffers.work, self.shape.width as usize)?;
        let rows = || buffers.input.chunks_exact(self.shape.row_values());
        let add_row = |columns: &mut [Sums], row: &[u8], sign: i32| {
            for (column, pixel) in columns.iter_mut().zip(row.chunks_exact(channels)) {
                pixel.iter().for_each(|&x| add(column, [x.into(), u32::from(x).pow(2)], sign));
            }
        };

        columns.fill([0; 2]);
        rows().take(height).for_each(|row| add_row(columns, row, 1));
        let mut row_changes = rows().zip(rows().skip(height));
        let output = buffers.output.chunks_exact_mut(self.shape.row_values());
        for (y, (row, output)) in rows().zip(output).enumerate() {
            if y > height / 2
                && let Some((leaving, coming)) = row_changes.next()
            {
                add_row(columns, leaving, -1);
                add_row(columns, coming, 1);
            }
            let mut sums = [0; 2];
            columns.iter().take(width).for_each(|&column| add(&mut sums, column, 1));
            let mut changes = columns.iter().zip(columns.iter().skip(width));
            let mut gain = Gain::new(sums[0], sums[1], depth as u32, floor);
            let pixels = row.chunks_exact(channels).zip(output.chunks_exact_mut(channels));
            for (x, (pixel, output)) in pixels.enumerate() {
                if x > width / 2
                    && let Some((&leaving, &coming)) = changes.next()
                    && leaving != coming
                {
                    add(&mut sums, leaving, -1);
                    add(&mut sums, coming, 1);
                    gain = Gain::new(sums[0], sums[1], depth as u32, floor);
                }
                for (output, &byte) in output.iter_mut().zip(pixel) {
                    let level = (gain.apply(byte) * contrast as i32 + (1 << 15)) >> 16;
                    *output = (128 + level).clamp(0, 255) as u8;
                }
            }
        }
        Some(())
    }
}

/// Of some bytes, and of their squares.
type Sums = [u32; 2];

#[inline(always)]
fn add(sums: &mut Sums, values: Sums, sign: i32) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum = sum.wrapping_add(value.wrapping_mul(sign as u32));
    }
}
