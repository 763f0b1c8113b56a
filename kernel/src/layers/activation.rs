use core::iter::zip;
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

    /// As [`Self::apply`] for each lane of `sums`, in an order that suits wide vectors and a cache.
    /// `output` has the channels of as many lanes as are wanted.
    #[inline(always)]
    pub fn apply_lanes<const L: usize>(&self, sums: &[[i32; L]], output: &mut [u8]) {
        const PART: usize = 64;
        let top = if self.table.is_some() { TABLE_LEN as i32 - 1 } else { 255 };
        let (mut levels, mut bytes) = ([[0; L]; PART], [[0; PART]; L]);
        let parts = zip(sums.chunks(PART), self.rescales.chunks(PART));
        for (first, (sums, rescales)) in (0..).step_by(PART).zip(parts) {
            for (levels, (sums, rescale)) in zip(&mut levels, zip(sums, rescales)) {
                for (level, &sum) in zip(levels, sums) {
                    *level = rescale.apply_floor(sum).clamp(0, top) as u16;
                }
            }
            for (channel, levels) in levels.iter().enumerate().take(rescales.len()) {
                let lanes = zip(&mut bytes, levels)
                    .map(|(bytes, &level)| (&mut bytes[channel % PART], level));
                match self.table {
                    Some(table) => lanes
                        .for_each(|(byte, level)| *byte = table[usize::from(level) % TABLE_LEN]),
                    None => lanes.for_each(|(byte, level)| *byte = level as u8),
                }
            }
            for (pixel, bytes) in zip(output.chunks_exact_mut(self.rescales.len()), &bytes) {
                zip(pixel.get_mut(first..).unwrap_or_default(), bytes)
                    .for_each(|(to, from)| *to = *from);
            }
        }
    }
}
