//! Each channel's sum or maximum over a rectangle of a map.

use core::ops::Range;

use crate::Shape;
use crate::tile::{Runs, Tile};

/// Writes one total a channel, which is the sum or else the maximum, and gives the number of pixels.
#[inline(never)]
pub fn totals<const L: usize>(
    tile: impl Tile<L>,
    (map, shape): (&[u8], Shape),
    (rows, columns): (Range<usize>, Range<usize>),
    is_sum: bool,
    totals: &mut [u32],
) -> Option<u32> {
    let (count, width) = (rows.end - rows.start, columns.end - columns.start);
    let runs = Runs { count, length: width * totals.len(), pitch: shape.row_values() };
    tile.totals(map.get(shape.offset(rows.start, columns.start)..)?, runs, is_sum, totals)?;
    Some((count * width) as u32)
}
