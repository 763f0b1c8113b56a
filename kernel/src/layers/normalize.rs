//! Local contrast normalization of a whole map.

use super::{Buffers, Layer, Placement, Plan, carve};
use crate::Shape;
use crate::contrast::scaling;
use crate::format::{MAX_PATCH, NormalizeRecord, Packing, Reader};
use crate::tile::Tile;
use crate::tile::plain::unroll;

pub struct Normalize<'a> {
    record: &'a NormalizeRecord,
    shape: Shape,
}

impl<'a> Layer<'a> for Normalize<'a> {
    #[inline(never)]
    fn parse(body: &mut Reader<'a>, shape: Shape, _packing: Packing) -> Option<Self> {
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
        Plan { output: self.shape, placement: Placement::Beside, work_bytes }
    }

    /// The window's sums follow it: a row or a column comes in and another leaves.
    #[inline(always)]
    fn run<const L: usize, T: Tile<L>>(&self, _tile: T, mut buffers: Buffers) -> Option<()> {
        let columns = carve::<Sums>(&mut buffers.work, self.shape.width as usize)?;
        let (height, pitch) = (self.record.window.height as usize, self.shape.row_values());
        let (rows, mut end) = (self.shape.height as usize, 0);
        columns.fill([0; 2]);
        for y in 0..rows {
            while end < (y.saturating_sub(height / 2) + height).min(rows) {
                self.add_row(columns, buffers.input.get(end * pitch..)?, 1)?;
                if let Some(leaving) = end.checked_sub(height) {
                    self.add_row(columns, buffers.input.get(leaving * pitch..)?, -1)?;
                }
                end += 1;
            }
            let (row, output) =
                (buffers.input.get(y * pitch..)?, buffers.output.get_mut(y * pitch..)?);
            self.normalize_row(columns, row, output)?;
        }
        Some(())
    }
}

impl Normalize<'_> {
    #[inline(never)]
    fn add_row(&self, columns: &mut [Sums], mut row: &[u8], sign: i32) -> Option<()> {
        for column in columns {
            for &byte in row.split_off(..self.shape.channels as usize)? {
                add(column, [byte.into(), u32::from(byte) * u32::from(byte)], sign);
            }
        }
        Some(())
    }

    #[inline(always)]
    fn normalize_row(&self, columns: &[Sums], row: &[u8], output: &mut [u8]) -> Option<()> {
        let &NormalizeRecord { window, floor, gain: contrast } = self.record;
        let (width, depth) = (window.width as usize, window.patch(self.shape).values() as u32);
        let (mut values, mut sums, mut end) = (output.iter_mut().zip(row), [0; 2], 0);
        let (mut gain, mut gain_of) = (scaling([0; 2], depth, floor, 0), [0; 2]);
        for x in 0..columns.len() {
            while end < (x.saturating_sub(width / 2) + width).min(columns.len()) {
                add(&mut sums, *columns.get(end)?, 1);
                if let Some(&leaving) = columns.get(end.wrapping_sub(width)) {
                    add(&mut sums, leaving, -1);
                }
                end += 1;
            }
            if sums[0] != gain_of[0] || sums[1] != gain_of[1] {
                (gain, gain_of) = (scaling(sums, depth, floor, 0), sums);
            }
            for _ in 0..self.shape.channels {
                let (output, &byte) = values.next()?;
                let level = (gain.apply(byte.into()) * contrast as i32 + (1 << 15)) >> 16;
                *output = (128 + level).clamp(0, 255) as u8;
            }
        }
        Some(())
    }
}

/// Of some bytes, and of their squares.
type Sums = [u32; 2];

#[inline(always)]
fn add(sums: &mut Sums, values: Sums, sign: i32) {
    unroll!(i in 2 => sums[i] = sums[i].wrapping_add(values[i].wrapping_mul(sign as u32)));
}
