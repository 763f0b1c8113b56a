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

    /// Writes one byte a channel.
    #[inline(always)]
    pub fn apply(&self, sums: impl Iterator<Item = i32>, output: &mut [u8]) {
        let levels = sums.zip(self.rescales).map(|(sum, rescale)| rescale.apply_floor(sum));
        let channels = output.iter_mut().zip(levels);
        match self.table {
            None => channels.for_each(|(byte, level)| *byte = level.clamp(0, 255) as u8),
            Some(table) => channels.for_each(|(byte, level)| {
                *byte = table[level.clamp(0, TABLE_LEN as i32 - 1) as usize];
            }),
        }
    }
}
