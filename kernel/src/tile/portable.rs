//! Tiles in plain Rust, for any core.

use super::{Pair, Tile, unmix};
use crate::format::Quad;

#[derive(Clone, Copy)]
pub struct Native;

impl<const L: usize> Tile<L> for Native {
    #[inline(always)]
    fn column(self, weights: &[Quad], inputs: &[Pair]) -> [i32; 2] {
        let [[a], [b]] = Tile::<1>::columns(self, weights, inputs.as_chunks::<1>().0);
        [a, b]
    }

    #[inline(always)]
    fn columns(self, weights: &[Quad], inputs: &[[Pair; L]]) -> [[i32; L]; 2] {
        let (mut mixed, mut b) = ([0i32; L], [0i32; L]);
        for (Quad(weights), step) in weights.iter().zip(inputs) {
            for (i, &weight) in weights.iter().enumerate() {
                for lane in 0..L {
                    let input = i32::from(step[lane].0[i]);
                    mixed[lane] = mixed[lane].wrapping_add(i32::from(weight) * input);
                    b[lane] += i32::from(weight as i8) * input;
                }
            }
        }
        unmix(mixed, b)
    }
}
