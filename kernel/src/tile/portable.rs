//! Tiles in plain Rust, for RISC-V and any other core.

use core::iter::zip;

use super::plain::{Mixed, merge_pair, unroll};
use super::{Merge, Pair, Rows, Tile};

pub type Input = i16;
const LANES: usize = 3;

#[derive(Clone, Copy)]
pub struct Native;

impl Tile<LANES> for Native {
    #[inline(never)]
    fn columns(
        self,
        weights: Rows,
        inputs: &[[Pair; LANES]],
        targets: &mut [[i32; LANES]],
        merge: Merge,
    ) -> Option<()> {
        for index in 0..targets.len() >> merge.shift() {
            merge_pair(targets, index, product::<LANES, 1>(weights, index, inputs)?.rows(), merge)?;
        }
        Some(())
    }

    #[inline(never)]
    fn column(self, weights: Rows, inputs: &[Pair], sums: &mut [[i32; 2]]) -> Option<()> {
        for (index, sums) in sums.iter_mut().enumerate() {
            product::<1, 4>(weights, index, inputs.as_chunks().0)?.add_to(sums);
        }
        Some(())
    }
}

/// One pair of rows times the columns, `STEPS` at a time.
#[inline(always)]
fn product<const L: usize, const STEPS: usize>(
    weights: Rows,
    index: usize,
    inputs: &[[Pair; L]],
) -> Option<Mixed<L>> {
    let (quads, last_quads) = weights.pair(index, inputs.len())?.as_chunks::<STEPS>();
    let ((steps, last_steps), mut mixed) = (inputs.as_chunks::<STEPS>(), Mixed::ZERO);
    for (quads, steps) in zip(quads, steps) {
        unroll!(i in STEPS => mixed.add(&quads[i], &steps[i]));
    }
    for (quad, step) in zip(last_quads, last_steps) {
        mixed.add(quad, step);
    }
    Some(mixed)
}
