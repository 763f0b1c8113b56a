//! Contrast normalization of patches in 32-bit integers.

use core::array;

use crate::format::{CONTRAST_LENGTH, ConvRecord};
use crate::tile::Pair;

/// Takes each lane's `depth` pixels to `(x - mean) * CONTRAST_LENGTH / sqrt(energy + floor)`,
/// where the energy is the sum of `(x - mean)²`, plus `(mean - 128) * brightness / 256`. If `depth` is odd, the last value is padding,
/// and becomes zero.
#[inline(always)]
pub fn normalize<const LANES: usize>(
    columns: &mut [[Pair; LANES]],
    depth: u32,
    record: &ConvRecord,
) {
    clear_padding(columns, depth);
    let (mut sums, mut squares) = ([0; LANES], [0; LANES]);
    for step in columns.iter() {
        for (lane, Pair([x, y])) in step.iter().enumerate() {
            let (x, y) = (*x as u16 as u32, *y as u16 as u32);
            sums[lane] += x + y;
            squares[lane] += x * x + y * y;
        }
    }

    let gains: [Gain; LANES] = array::from_fn(|i| Gain::new(sums[i], squares[i], depth, record));
    for step in columns.iter_mut() {
        for (pair, gain) in step.iter_mut().zip(&gains) {
            *pair = Pair([gain.apply(pair.0[0]), gain.apply(pair.0[1])]);
        }
    }
    clear_padding(columns, depth);
}

#[inline(always)]
fn clear_padding<const LANES: usize>(columns: &mut [[Pair; LANES]], depth: u32) {
    if let (1, Some(last)) = (depth % 2, columns.last_mut()) {
        last.iter_mut().for_each(|pair| pair.0[1] = 0);
    }
}

/// One patch's normalization as a multiplication, a shift and two additions.
#[derive(Clone, Copy)]
struct Gain {
    multiplier: i32,
    offset: i32,
    shift: u32,
    brightness: i32,
}

impl Gain {
    /// With at most `MAX_PATCH` pixels, no step here overflows.
    #[inline(always)]
    fn new(sum: u32, squares: u32, depth: u32, record: &ConvRecord) -> Self {
        let mean_256 = (sum << 8) / depth;
        let mean = mean_256 >> 8;
        let rest = sum - mean * depth;
        let energy = squares - mean * (sum + rest) - rest * rest / depth;

        // Moving the leading bit to the top gives every root 16 significant bits.
        let energy = energy.saturating_add(record.contrast_floor);
        let doublings = energy.leading_zeros() / 2;
        let inverse = ((1 << 29) / (energy << (2 * doublings)).isqrt()) as i32;
        let shift = 29 + 8 - CONTRAST_LENGTH.ilog2() - doublings;
        Self {
            multiplier: inverse << 8,
            offset: (1 << (shift - 1)) - mean_256 as i32 * inverse,
            shift,
            brightness: ((mean_256 as i32 - (1 << 15)) * record.brightness as i32 + (1 << 15))
                >> 16,
        }
    }

    #[inline(always)]
    fn apply(self, pixel: i16) -> i16 {
        (((i32::from(pixel) * self.multiplier + self.offset) >> self.shift) + self.brightness)
            as i16
    }
}
