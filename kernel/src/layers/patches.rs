//! Where patches start, and the columns that they are copied into.

use super::carve;
use super::matrix::MOST_SUMS;
use crate::Shape;
use crate::tile::{LANES, Pair};

/// Vectors of columns start on a cache line. A microcontroller's few need only whole words.
const LINE: usize = 64;

/// The work memory of [`carve_columns`], and some to spare for wider inputs and for stored sums.
pub fn work_bytes(steps: usize, lanes: usize) -> usize {
    let beside_vectors = if lanes > LANES { LINE + MOST_SUMS * size_of::<[i32; 2]>() } else { 0 };
    beside_vectors + steps * 4 * (lanes + 2)
}

/// Takes columns off `work`. They start where a vector can, and so does what follows.
#[inline(always)]
pub fn carve_columns<'a, const L: usize>(
    work: &mut &'a mut [u8],
    steps: usize,
) -> Option<&'a mut [[Pair; L]]> {
    if L > LANES {
        work.split_off_mut(..work.as_ptr().addr().wrapping_neg() % LINE)?;
    }
    carve(work, steps)
}

/// The places in a map of a grid's points, row by row. It repeats the last for ever.
pub struct Corners {
    next: usize,
    row_start: usize,
    /// The points after the next one in its row, and in all.
    left: [usize; 2],
    width: usize,
    /// From one row to the next, and from one point to the next.
    pitches: [usize; 2],
}

impl Corners {
    /// The points are this many pixels apart, down and across.
    pub fn new(map: Shape, grid: Shape, [down, across]: [u32; 2]) -> Self {
        // A pitch may be of any size if it is never taken.
        let pitches = [
            map.row_values().wrapping_mul(down as usize),
            (map.channels as usize).wrapping_mul(across as usize),
        ];
        let width = grid.width as usize;
        Self { next: 0, row_start: 0, left: [width - 1, grid.pixels() - 1], width, pitches }
    }

    #[inline(never)]
    pub fn next_lanes<const L: usize>(&mut self) -> [usize; L] {
        let mut corners = [0; L];
        for corner in &mut corners {
            *corner = self.next;
            match self.left {
                [_, 0] => {}
                [0, all] => {
                    self.row_start += self.pitches[0];
                    (self.next, self.left) = (self.row_start, [self.width - 1, all - 1]);
                }
                [row, all] => {
                    (self.next, self.left) = (self.next + self.pitches[1], [row - 1, all - 1])
                }
            }
        }
        corners
    }
}
