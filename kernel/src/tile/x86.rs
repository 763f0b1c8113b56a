//! Tiles for x86-64 workstations, chosen at run time. Each type is proof that the CPU has its features.

#![allow(unsafe_code)]

use core::arch::x86_64::*;
use core::iter::zip;

use zerocopy::transmute;

use super::plain::{self, Mixed, unroll};
use super::{Merge, Pair, Rows, Runs, Tile};
use crate::format::Quad;

/// Declares the tiles for one width of vector, which holds `$width` pairs. A tile is two vectors wide.
macro_rules! tiles {
    (
        $name:ident, $cpu:ident, $feature:tt, $vector:ty, $width:literal,
        [$splat:ident, $add:ident, $and:ident, $or:ident],
        [$multiply:ident, $left:ident, $right:ident, $word_left:ident, $word_right:ident],
        [$low_words:ident, $high_words:ident, $low_doubles:ident, $high_doubles:ident]
    ) => {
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
            fn add(self, [mixed, b]: [$vector; 2], quads: $vector, pairs: $vector) -> [$vector; 2] {
                // SAFETY: `self` exists only where the CPU has the features.
                unsafe {
                    let low_bytes = $right($left(quads, 8), 8);
                    [$add(mixed, $multiply(quads, pairs)), $add(b, $multiply(low_bytes, pairs))]
                }
            }

            #[inline(always)]
            fn add_step(self, sums: &mut [[$vector; 2]; 2], quad: Quad, step: [Pair; 2 * $width]) {
                // SAFETY: `self` exists only where the CPU has the features.
                let quads = unsafe { $splat(transmute!(quad)) };
                let [left, right]: [$vector; 2] = transmute!(step);
                *sums = [self.add(sums[0], quads, left), self.add(sums[1], quads, right)];
            }

            /// The 16 bytes from each place on, as four vectors with a word of each. Any past the end are zero.
            #[inline(always)]
            fn words(self, map: &[u8], places: &[usize; $width]) -> [$vector; 4] {
                let mut rows = [[[0u8; 16]; $width / 4]; 4];
                unroll!(row in 4 => unroll!(part in $width / 4 => {
                    let from = map.get(places[4 * part + row]..).unwrap_or_default();
                    rows[row][part] = from.first_chunk().copied().unwrap_or_else(|| padded(from));
                }));
                let [a, b, c, d]: [$vector; 4] = transmute!(rows);
                // SAFETY: `self` exists only where the CPU has the features.
                unsafe {
                    let ([e, f], [g, h]) = ([$low_words(a, b), $low_words(c, d)], [$high_words(a, b), $high_words(c, d)]);
                    [$low_doubles(e, f), $high_doubles(e, f), $low_doubles(g, h), $high_doubles(g, h)]
                }
            }

            /// Fills one vector of each step. Neighbouring values share one read of each lane.
            #[inline(always)]
            fn gather_half(
                self,
                map: &[u8],
                corners: &[usize; $width],
                window: Runs,
                (columns, half): (&mut [[Pair; 2 * $width]], usize),
            ) -> Option<()> {
                let (mut steps, mut open) = (columns.iter_mut(), None);
                let mut put = |pairs: $vector| {
                    *steps.next()?.as_chunks_mut::<$width>().0.get_mut(half)? = transmute!(pairs);
                    Some(())
                };
                for run in 0..window.count {
                    for start in (0..window.length).step_by(16) {
                        let words = self.words(map.get(run * window.pitch + start..)?, corners);
                        for at in 0..(window.length - start).min(16) {
                            // SAFETY: `self` exists only where the CPU has the features.
                            unsafe {
                                let bytes = $and($word_right(words[at / 4], $splat(at as i32 % 4 * 8)), $splat(0xFF));
                                match open.take() {
                                    None => open = Some(bytes),
                                    Some(first) => put($or(first, $word_left(bytes, 16)))?,
                                }
                            }
                        }
                    }
                }
                open.map_or(Some(()), put)
            }

            #[inline(always)]
            fn one_column(self, weights: &[Quad], inputs: &[Pair]) -> Mixed<1> {
                let ((weights, last_weights), (inputs, last_inputs)) =
                    (weights.as_chunks::<$width>(), inputs.as_chunks::<$width>());
                let mut sums = transmute!([[0i32; $width]; 2]);
                for (&weights, &inputs) in zip(weights, inputs) {
                    sums = self.add(sums, transmute!(weights), transmute!(inputs));
                }
                let [mixed, b]: [[i32; $width]; 2] = transmute!(sums);
                let total = |sums: [i32; $width]| [sums.into_iter().fold(0, i32::wrapping_add)];
                let mut mixed = Mixed(total(mixed), total(b));
                zip(last_weights, last_inputs).for_each(|(quad, &pair)| mixed.add(quad, &[pair]));
                mixed
            }
        }

        impl Tile<{ 2 * $width }> for $name {
            #[inline(always)]
            fn outlined<R>(self, work: impl FnOnce() -> R) -> R {
                #[target_feature(enable = $feature)]
                fn call<R>(work: impl FnOnce() -> R) -> R {
                    work()
                }
                // SAFETY: `self` exists only where the CPU has the features.
                unsafe { call(work) }
            }

            fn gather(
                self,
                map: &[u8],
                corners: &[usize; 2 * $width],
                window: Runs,
                columns: &mut [[Pair; 2 * $width]],
            ) -> Option<()> {
                self.outlined(
                    #[inline(always)]
                    || {
                        for (half, corners) in corners.as_chunks().0.iter().enumerate() {
                            self.gather_half(map, corners, window, (columns, half))?;
                        }
                        Some(())
                    },
                )
            }

            fn column(self, weights: Rows, inputs: &[Pair], sums: &mut [[i32; 2]]) -> Option<()> {
                self.outlined(
                    #[inline(always)]
                    || {
                        for (index, sums) in sums.iter_mut().enumerate() {
                            self.one_column(weights.pair(index, inputs.len())?, inputs)
                                .add_to(sums);
                        }
                        Some(())
                    },
                )
            }

            fn columns(
                self,
                weights: Rows,
                inputs: &[[Pair; 2 * $width]],
                targets: &mut [[i32; 2 * $width]],
                merge: Merge,
            ) -> Option<()> {
                self.outlined(
                    #[inline(always)]
                    || {
                        for index in 0..targets.len() >> merge.shift() {
                            let mut totals = transmute!([[0i32; $width]; 4]);
                            for (&quad, &step) in zip(weights.pair(index, inputs.len())?, inputs) {
                                self.add_step(&mut totals, quad, step);
                            }
                            let [left, right] = totals;
                            let (mixed, b) = ([left[0], right[0]], [left[1], right[1]]);
                            let sums = Mixed(transmute!(mixed), transmute!(b)).rows();
                            plain::merge_pair(targets, index, sums, merge)?;
                        }
                        Some(())
                    },
                )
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
    [_mm256_set1_epi32, _mm256_add_epi32, _mm256_and_si256, _mm256_or_si256],
    [_mm256_madd_epi16, _mm256_slli_epi16, _mm256_srai_epi16, _mm256_slli_epi32, _mm256_srlv_epi32],
    [_mm256_unpacklo_epi32, _mm256_unpackhi_epi32, _mm256_unpacklo_epi64, _mm256_unpackhi_epi64]
);
tiles!(
    Avx512,
    avx512,
    "avx512bw",
    __m512i,
    16,
    [_mm512_set1_epi32, _mm512_add_epi32, _mm512_and_si512, _mm512_or_si512],
    [_mm512_madd_epi16, _mm512_slli_epi16, _mm512_srai_epi16, _mm512_slli_epi32, _mm512_srlv_epi32],
    [_mm512_unpacklo_epi32, _mm512_unpackhi_epi32, _mm512_unpacklo_epi64, _mm512_unpackhi_epi64]
);

#[cold]
fn padded(bytes: &[u8]) -> [u8; 16] {
    core::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
}
