//! Tiles for x86-64 workstations, chosen at run time. Each type is proof that the CPU has its features.

#![allow(unsafe_code)]

use core::arch::x86_64::*;

use zerocopy::transmute;

use super::{Native, Pair, Tile, unmix};
use crate::format::Quad;

/// Declares the tiles for one width of vector, which holds `$width` pairs. A tile is two vectors wide.
/// `$words` reads four bytes at each of a vector of places.
macro_rules! tiles {
    (
        $name:ident, $cpu:ident, $feature:tt, $vector:ty, $width:literal,
        [$splat:ident, $add:ident, $subtract:ident, $least:ident, $and:ident, $or:ident],
        [$multiply:ident, $left:ident, $right:ident, $word_left:ident, $word_right:ident],
        |$map:ident, $places:ident| $words:expr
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

            /// The four bytes from each place on, with zeros for those past the end.
            /// `None` if the map has under four.
            #[inline(always)]
            fn words(self, map: &[u8], wanted: $vector) -> Option<$vector> {
                let last = map.len().checked_sub(4)?;
                // SAFETY: `self` exists only where the CPU has the features, and no place is past `last`.
                unsafe {
                    let $places = $least(wanted, $splat(last.min(i32::MAX as usize) as i32));
                    let $map = map.as_ptr().cast();
                    Some($word_right($words, $word_left($subtract(wanted, $places), 3)))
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
                // SAFETY: `self` exists only where the CPU has the features.
                unsafe { call(work) }
            }

            /// Neighbouring taps share one read of four bytes.
            #[inline(always)]
            fn gather(
                self,
                map: &[u8],
                corners: &[usize; 2 * $width],
                taps: &[[u32; 2]],
                columns: &mut [[Pair; 2 * $width]],
            ) -> Option<()> {
                let mut places = [0u32; 2 * $width];
                places.iter_mut().zip(corners).for_each(|(place, &corner)| *place = corner as u32);
                let corners: [$vector; 2] = transmute!(places);
                let (mut start, mut words) =
                    (0, [self.words(map, corners[0])?, self.words(map, corners[1])?]);
                for (step, &taps) in columns.iter_mut().zip(taps) {
                    let mut bytes = [corners; 2];
                    // SAFETY: `self` exists only where the CPU has the features.
                    let pairs = unsafe {
                        for (bytes, tap) in bytes.iter_mut().zip(taps) {
                            if tap.wrapping_sub(start) > 3 {
                                let offset = $splat(tap as i32);
                                start = tap;
                                words[0] = self.words(map, $add(corners[0], offset))?;
                                words[1] = self.words(map, $add(corners[1], offset))?;
                            }
                            let (shift, mask) = ($splat(8 * (tap - start) as i32), $splat(0xFF));
                            *bytes = [
                                $and($word_right(words[0], shift), mask),
                                $and($word_right(words[1], shift), mask),
                            ];
                        }
                        let [x, y] = bytes;
                        [$or(x[0], $word_left(y[0], 16)), $or(x[1], $word_left(y[1], 16))]
                    };
                    *step = transmute!(pairs);
                }
                Some(())
            }

            #[inline(always)]
            fn column(self, weights: &[Quad], inputs: &[Pair]) -> [i32; 2] {
                let ((weights, last_weights), (inputs, last_inputs)) =
                    (weights.as_chunks::<$width>(), inputs.as_chunks::<$width>());
                let mut sums = transmute!([[0i32; $width]; 2]);
                for (&weights, &inputs) in weights.iter().zip(inputs) {
                    sums = self.add(sums, transmute!(weights), transmute!(inputs));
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
                // Even and odd steps have sums of their own, so that no addition waits for the last.
                let mut sums: [[[$vector; 2]; 2]; 2] = transmute!([[0i32; $width]; 8]);
                let ((quads, last_quad), (steps, last_step)) =
                    (weights.as_chunks::<2>(), inputs.as_chunks::<2>());
                for (quads, steps) in quads.iter().zip(steps) {
                    self.add_step(&mut sums[0], quads[0], steps[0]);
                    self.add_step(&mut sums[1], quads[1], steps[1]);
                }
                if let (&[quad], &[step]) = (last_quad, last_step) {
                    self.add_step(&mut sums[0], quad, step);
                }
                let [[left, right], [more_left, more_right]] = sums;
                // SAFETY: `self` exists only where the CPU has the features.
                let (mixed, b) = unsafe {
                    (
                        [$add(left[0], more_left[0]), $add(right[0], more_right[0])],
                        [$add(left[1], more_left[1]), $add(right[1], more_right[1])],
                    )
                };
                unmix(transmute!(mixed), transmute!(b))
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
    [
        _mm256_set1_epi32,
        _mm256_add_epi32,
        _mm256_sub_epi32,
        _mm256_min_epu32,
        _mm256_and_si256,
        _mm256_or_si256
    ],
    [_mm256_madd_epi16, _mm256_slli_epi16, _mm256_srai_epi16, _mm256_slli_epi32, _mm256_srlv_epi32],
    |map, places| _mm256_i32gather_epi32::<1>(map, places)
);
tiles!(
    Avx512,
    avx512,
    "avx512bw",
    __m512i,
    16,
    [
        _mm512_set1_epi32,
        _mm512_add_epi32,
        _mm512_sub_epi32,
        _mm512_min_epu32,
        _mm512_and_si512,
        _mm512_or_si512
    ],
    [_mm512_madd_epi16, _mm512_slli_epi16, _mm512_srai_epi16, _mm512_slli_epi32, _mm512_srlv_epi32],
    |map, places| _mm512_i32gather_epi32::<1>(places, map)
);
