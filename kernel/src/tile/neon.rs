//! Tiles for 64-bit Arm workstations, all of which have NEON.

#![allow(unsafe_code)]

use core::arch::aarch64::*;
use core::iter::zip;

use zerocopy::transmute;

use super::plain::{Mixed, merge_pair, unroll};
use super::{Merge, Pair, Rows, Tile};

pub const LANES: usize = 16;

#[derive(Clone, Copy)]
pub struct Neon;

impl Tile<LANES> for Neon {
    fn columns(
        self,
        weights: Rows,
        inputs: &[[Pair; LANES]],
        targets: &mut [[i32; LANES]],
        merge: Merge,
    ) -> Option<()> {
        for index in 0..targets.len() >> merge.shift() {
            let [mut mixed, mut b]: [[int32x4_t; 4]; 2] = transmute!([[0i32; LANES]; 2]);
            for (quad, step) in zip(weights.pair(index, inputs.len())?, inputs) {
                unroll!(half in 2 => {
                    // SAFETY: this module is built only with NEON, and a step has two halves of 16 inputs.
                    let pairs = unsafe { vld2q_s16(step.as_ptr().add(8 * half).cast()) };
                    for (inputs, weight) in zip([pairs.0, pairs.1], quad.0) {
                        add(&mut mixed[2 * half..], inputs, weight);
                        add(&mut b[2 * half..], inputs, (weight as i8).into());
                    }
                });
            }
            merge_pair(targets, index, Mixed(transmute!(mixed), transmute!(b)).rows(), merge)?;
        }
        Some(())
    }

    fn column(self, weights: Rows, inputs: &[Pair], sums: &mut [[i32; 2]]) -> Option<()> {
        let (vectors, last_pairs) = inputs.as_chunks::<4>();
        for (index, sums) in sums.iter_mut().enumerate() {
            let (quads, last_quads) = weights.pair(index, inputs.len())?.as_chunks::<4>();
            let mut totals: [[int32x4_t; 2]; 2] = transmute!([[0i32; 8]; 2]);
            // SAFETY: this module is built only with NEON.
            let mut mixed = unsafe {
                for (&quads, &pairs) in zip(quads, vectors) {
                    let (quads, pairs): (int16x8_t, int16x8_t) =
                        (transmute!(quads), transmute!(pairs));
                    let low_bytes = vshrq_n_s16::<8>(vshlq_n_s16::<8>(quads));
                    for ([low, high], weights) in zip(&mut totals, [quads, low_bytes]) {
                        *low = vmlal_s16(*low, vget_low_s16(weights), vget_low_s16(pairs));
                        *high = vmlal_high_s16(*high, weights, pairs);
                    }
                }
                let [mixed, b] = totals.map(|[low, high]| [vaddvq_s32(vaddq_s32(low, high))]);
                Mixed(mixed, b)
            };
            zip(last_quads, last_pairs).for_each(|(quad, &pair)| mixed.add(quad, &[pair]));
            mixed.add_to(sums);
        }
        Some(())
    }
}

/// Adds eight inputs times a weight to the first two vectors of sums.
#[inline(always)]
fn add(sums: &mut [int32x4_t], inputs: int16x8_t, weight: i16) {
    if let [low, high, ..] = sums {
        // SAFETY: this module is built only with NEON.
        unsafe {
            *low = vmlal_n_s16(*low, vget_low_s16(inputs), weight);
            *high = vmlal_high_n_s16(*high, inputs, weight);
        }
    }
}
