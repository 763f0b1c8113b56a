use core::iter::zip;
use core::ops::Range;

use crate::format::{Reader, Rescale, TABLE_LEN};
use crate::tile::plain::unroll;
use crate::tile::{LANES, Native, Tile};

const TOP_LEVEL: i32 = TABLE_LEN as i32 - 1;

/// Turns each channel's sum into a byte: rescaled, clamped, and looked up if there is a table.
pub struct Activation<'a> {
    pub rescales: &'a [Rescale],
    table: Option<&'a [u8; TABLE_LEN]>,
}

impl<'a> Activation<'a> {
    #[inline(never)]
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
            Some(table) => table[level.clamp(0, TOP_LEVEL) as usize],
        }
    }

    /// Writes one byte a channel.
    pub fn apply(&self, sums: &[i32], output: &mut [u8]) -> Option<()> {
        self.apply_lane::<1>(sums.as_chunks().0, 0, output)
    }

    /// As [`Self::apply`] for each lane of `sums`. `output` has the channels of as many as are wanted.
    #[inline(always)]
    pub fn apply_lanes<const L: usize>(
        &self,
        tile: impl Tile<L>,
        sums: &[[i32; L]],
        mut output: &mut [u8],
    ) -> Option<()> {
        if L > LANES {
            return tile.outlined(
                #[inline(always)]
                || self.apply_vectors(sums, output),
            );
        }
        for lane in 0..L {
            let Some(pixel) = output.split_off_mut(..self.rescales.len()) else { break };
            self.apply_lane(sums, lane, pixel)?;
        }
        Some(())
    }

    #[inline(never)]
    fn apply_lane<const L: usize>(
        &self,
        sums: &[[i32; L]],
        lane: usize,
        output: &mut [u8],
    ) -> Option<()> {
        (lane < L).then_some(())?;
        if L == 1
            && Native.activate(sums.as_flattened(), self.rescales, self.table, output).is_some()
        {
            return Some(());
        }
        let channels = zip(output, zip(sums, self.rescales));
        // With the choice outside the loops, each is a few instructions.
        match self.table {
            Some(table) => channels.for_each(|(byte, (sums, rescale))| {
                *byte = table[rescale.apply_within(sums[lane], TOP_LEVEL) as usize % TABLE_LEN];
            }),
            None => channels.for_each(|(byte, (sums, rescale))| {
                *byte = rescale.apply_within(sums[lane], 255) as u8
            }),
        }
        Some(())
    }

    /// [`Self::apply_lanes`] on wide vectors. Four channels of a lane make a word, which is stored at once.
    #[inline(always)]
    fn apply_vectors<const L: usize>(&self, sums: &[[i32; L]], output: &mut [u8]) -> Option<()> {
        let (top, channels) =
            (if self.table.is_some() { TOP_LEVEL } else { 255 }, self.rescales.len());
        for (group, (sums, rescales)) in zip(sums.chunks(4), self.rescales.chunks(4)).enumerate() {
            let mut words = [0u32; L];
            for (place, (sums, rescale)) in zip(sums, rescales).enumerate() {
                let mut levels = [0u32; L];
                unroll!(lane in L => levels[lane] = rescale.apply_within(sums[lane], top) as u32);
                if let Some(table) = self.table {
                    unroll!(lane in L => levels[lane] = table[levels[lane] as usize % TABLE_LEN].into());
                }
                unroll!(lane in L => words[lane] |= levels[lane] << (8 * place));
            }
            for (lane, word) in words.into_iter().enumerate() {
                let Some(pixel) = output.get_mut(lane * channels + 4 * group..) else { break };
                match (pixel.first_chunk_mut(), rescales.len()) {
                    (Some(bytes), 4) => *bytes = word.to_le_bytes(),
                    (_, count) => {
                        zip(pixel, word.to_le_bytes()).take(count).for_each(|(to, from)| *to = from)
                    }
                }
            }
        }
        Some(())
    }
}
