//! Contrast normalization of patches in 32-bit integers.

use crate::format::{CONTRAST_LENGTH, ConvRecord};
use crate::tile::plain::unroll;
use crate::tile::{Pair, Scaling, Tile};

/// Normalizes each lane's `depth` pixels. If `depth` is odd, the last value is padding, and stays zero.
#[inline(always)]
pub fn normalize<const L: usize>(
    tile: impl Tile<L>,
    columns: &mut [[Pair; L]],
    depth: u32,
    &ConvRecord { contrast_floor, brightness, .. }: &ConvRecord,
) -> Option<()> {
    tile.scale(
        columns,
        #[inline(always)]
        |sum, squares| scaling([sum, squares], depth, contrast_floor, brightness),
    )?;
    if depth % 2 == 1 {
        let last = columns.last_mut()?;
        unroll!(lane in L => last[lane].0[1] = 0);
    }
    Some(())
}

/// What takes a patch's pixels to `(x - mean) * CONTRAST_LENGTH / sqrt(energy + floor)`, where the energy
/// is the sum of `(x - mean)²`, plus `(mean - 128) * brightness / 256`. With at most `MAX_PATCH` pixels,
/// no step here overflows.
#[cfg_attr(target_os = "none", inline(never))]
#[cfg_attr(not(target_os = "none"), inline(always))]
pub fn scaling([sum, squares]: [u32; 2], depth: u32, floor: u32, brightness: u32) -> Scaling {
    let depth = depth.max(1);
    let mean_256 = (sum << 8) / depth;
    let mean = mean_256 >> 8;
    let rest = sum - mean * depth;
    let energy = squares - mean * (sum + rest) - rest * rest / depth;

    // Moving the leading bit to the top gives every root 16 significant bits.
    let energy = energy.saturating_add(floor);
    let doublings = energy.leading_zeros() / 2;
    let inverse = ((1 << 29) / root(energy << (2 * doublings)).max(1)) as i32;
    let shift = 29 + 8 - CONTRAST_LENGTH.ilog2() - doublings;
    Scaling {
        multiplier: inverse << 8,
        offset: (1 << (shift - 1)) - mean_256 as i32 * inverse,
        shift,
        level: ((mean_256 as i32 - (1 << 15)) * brightness as i32 + (1 << 15)) >> 16,
    }
}

/// `isqrt` from 2³⁰ up, without that function's table: a straight line, and two of Newton's steps.
#[inline(always)]
fn root(square: u32) -> u32 {
    let step = |root: u32| (root + square / root.max(1)) / 2;
    let root = step(step((((square >> 16) * 171) >> 8) + 23_000)).min(0xFFFF);
    root - u32::from(root * root > square)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_root_is_exact_at_and_between_all_squares() {
        for root in 1u32 << 15..1 << 16 {
            for square in [root * root, root * root + root, root * root + 2 * root] {
                assert_eq!(super::root(square), root);
            }
        }
    }
}
