//! Tiles for x86-64 workstations, chosen at run time. Each type is proof that the CPU has its features.

#![allow(unsafe_code)]

use core::arch::x86_64::*;

use zerocopy::transmute;

use super::{Native, Pair, Tile, unmix};
use crate::format::Quad;

/// Declares the tiles for one width of vector, which holds `$width` pairs. A tile is two vectors wide.
macro_rules! tiles {
    ($name:ident, $cpu:ident, $feature:tt, $vector:ty, $width:literal, $add:ident, $multiply:ident, $left:ident, $right:ident) => {
        cpufeatures::new!($cpu, $feature);

        #[derive(Clone, Copy)]
        pub struct $name(());

        impl $name {
            pub const LANES: usize = 2 * $width;

            pub fn detect() -> Option<Self> {
                $cpu::get().then_some(Self(()))
            }

            /// Adds a vector of products to the mixed sums and to the second row's.
            #[inline(always)]
            fn add(
                self,
                [mixed, b]: [$vector; 2],
                quads: [Quad; $width],
                pairs: [Pair; $width],
            ) -> [$vector; 2] {
                let (quads, pairs): ($vector, $vector) = (transmute!(quads), transmute!(pairs));
                // SAFETY: `self` exists only where the CPU has the feature.
                unsafe {
                    let low_bytes = $right($left(quads, 8), 8);
                    [$add(mixed, $multiply(quads, pairs)), $add(b, $multiply(low_bytes, pairs))]
                }
            }
        }

        impl Tile<{ 2 * $width }> for $name {
            #[inline(always)]
            fn outlined<R>(self, work: impl FnOnce() -> R) -> R {
                #[target_feature(enable = $feature)]
                fn call<R>(work: impl FnOnce() -> R) -> R {
                    work()
                }
                // SAFETY: `self` exists only where the CPU has the feature.
                unsafe { call(work) }
            }

            #[inline(always)]
            fn column(self, weights: &[Quad], inputs: &[Pair]) -> [i32; 2] {
                let ((weights, last_weights), (inputs, last_inputs)) =
                    (weights.as_chunks(), inputs.as_chunks());
                let mut sums = transmute!([[0i32; $width]; 2]);
                for (&weights, &inputs) in weights.iter().zip(inputs) {
                    sums = self.add(sums, weights, inputs);
                }
                let [mixed, b]: [[i32; $width]; 2] = transmute!(sums);
                let total = |sums: [i32; $width]| [sums.into_iter().fold(0, i32::wrapping_add)];
                let [[a], [b]] = unmix(total(mixed), total(b));
                let last = Tile::<1>::column(Native, last_weights, last_inputs);
                [a + last[0], b + last[1]]
            }

            #[inline(always)]
            fn columns(
                self,
                weights: &[Quad],
                inputs: &[[Pair; 2 * $width]],
            ) -> [[i32; 2 * $width]; 2] {
                let [mut left, mut right]: [[$vector; 2]; 2] = transmute!([[0i32; $width]; 4]);
                for (&quad, &step) in weights.iter().zip(inputs) {
                    let step: [[Pair; $width]; 2] = transmute!(step);
                    let word: u32 = transmute!(quad);
                    let quads = transmute!([word; $width]);
                    left = self.add(left, quads, step[0]);
                    right = self.add(right, quads, step[1]);
                }
                unmix(transmute!([left[0], right[0]]), transmute!([left[1], right[1]]))
            }
        }
    };
}

tiles!(
    Avx2,
    avx2,
    "avx2",
    __m256i,
    8,
    _mm256_add_epi32,
    _mm256_madd_epi16,
    _mm256_slli_epi16,
    _mm256_srai_epi16
);
tiles!(
    Avx512,
    avx512,
    "avx512bw",
    __m512i,
    16,
    _mm512_add_epi32,
    _mm512_madd_epi16,
    _mm512_slli_epi16,
    _mm512_srai_epi16
);
