//! Contrast normalization of patches in 32-bit integers.

use zerocopy::transmute;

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
        for lane in 0..LANES {
            let [x, y] = bytes(step[lane]);
            sums[lane] += x + y;
            squares[lane] += x * x + y * y;
        }
    }

    // One array a field, so that a workstation's lanes make vectors.
    let [mut multipliers, mut offsets, mut shifts, mut levels] = [[0; LANES]; 4];
    for lane in 0..LANES {
        let gain = Gain::new(sums[lane], squares[lane], depth, record.contrast_floor);
        (multipliers[lane], offsets[lane]) = (gain.multiplier, gain.offset);
        shifts[lane] = gain.shift as i32;
        levels[lane] = ((gain.mean_256 - (1 << 15)) * record.brightness as i32 + (1 << 15)) >> 16;
    }
    for step in columns.iter_mut() {
        for lane in 0..LANES {
            let apply = |x: u32| {
                ((x as i32 * multipliers[lane] + offsets[lane]) >> shifts[lane]) + levels[lane]
            };
            let [x, y] = bytes(step[lane]);
            step[lane] = transmute!(apply(x) & 0xFFFF | apply(y) << 16);
        }
    }
    clear_padding(columns, depth);
}

#[inline(always)]
fn bytes(pair: Pair) -> [u32; 2] {
    let word: u32 = transmute!(pair);
    [word & 0xFFFF, word >> 16]
}

#[inline(always)]
fn clear_padding<const LANES: usize>(columns: &mut [[Pair; LANES]], depth: u32) {
    if let (1, Some(last)) = (depth % 2, columns.last_mut()) {
        last.iter_mut().for_each(|pair| pair.0[1] = 0);
    }
}

/// One patch's normalization as a multiplication, an addition and a shift.
pub struct Gain {
    multiplier: i32,
    offset: i32,
    shift: u32,
    mean_256: i32,
}

impl Gain {
    /// With at most `MAX_PATCH` pixels, no step here overflows.
    #[inline(always)]
    pub fn new(sum: u32, squares: u32, depth: u32, floor: u32) -> Self {
        let mean_256 = (sum << 8) / depth;
        let mean = mean_256 >> 8;
        let rest = sum - mean * depth;
        let energy = squares - mean * (sum + rest) - rest * rest / depth;

        // Moving the leading bit to the top gives every root 16 significant bits.
        let energy = energy.saturating_add(floor);
        let doublings = energy.leading_zeros() / 2;
        let inverse = ((1 << 29) / (energy << (2 * doublings)).isqrt()) as i32;
        let shift = 29 + 8 - CONTRAST_LENGTH.ilog2() - doublings;
        Self {
            multiplier: inverse << 8,
            offset: (1 << (shift - 1)) - mean_256 as i32 * inverse,
            shift,
            mean_256: mean_256 as i32,
        }
    }

    /// A byte of the patch, normalized.
    #[inline(always)]
    pub fn apply(&self, byte: u8) -> i32 {
        (i32::from(byte) * self.multiplier + self.offset) >> self.shift
    }
}
