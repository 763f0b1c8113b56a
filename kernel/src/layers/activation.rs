use core::ops::Range;

use crate::format::{Reader, Rescale, TABLE_LEN};

/// Turns each channel's sum into a byte: rescaled, clamped, and looked up if there is a table.
pub struct Activation<'a> {
    pub rescales: &'a [Rescale],
    table: Option<&'a [u8; TABLE_LEN]>,
}

impl<'a> Activation<'a> {
    pub fn parse(body: &mut Reader<'a>, channels: u32, table_bytes: u32) -> Option<Self> {
        let rescales = body.slice(channels as usize)?;
        let table = match table_bytes as usize {
            0 => None,
            TABLE_LEN => Some(body.record()?),
            _ => return None,
        };
        Some(Self { rescales, table })
    }

    /// Only these channels.
    pub fn part(&self, channels: Range<usize>) -> Option<Self> {
        Some(Self { rescales: self.rescales.get(channels)?, table: self.table })
    }

    /// The byte for a sum that has been rescaled.
    #[inline(always)]
    pub fn byte(&self, level: i32) -> u8 {
        match self.table {
            None => level.clamp(0, 255) as u8,
            Some(table) => table[level.clamp(0, TABLE_LEN as i32 - 1) as usize],
        }
    }

    /// Writes one byte a channel.
    #[inline(always)]
    pub fn apply(&self, sums: impl Iterator<Item = i32>, output: &mut [u8]) {
        let levels = sums.zip(self.rescales).map(|(sum, rescale)| rescale.apply_floor(sum));
        output.iter_mut().zip(levels).for_each(|(byte, level)| *byte = self.byte(level));
    }
}
