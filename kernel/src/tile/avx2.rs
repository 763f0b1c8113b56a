//! Tiles for x86-64 workstations with AVX2, chosen at run time.

#![allow(unsafe_code)]

use core::arch::x86_64::{
    __m256i, _mm256_add_epi32, _mm256_madd_epi16, _mm256_set1_epi32, _mm256_setzero_si256,
    _mm256_slli_epi16, _mm256_srai_epi16,
};

use zerocopy::transmute;

use super::{Native, Pair, Tile, unmix};
use crate::format::Quad;

cpufeatures::new!(cpu, "avx2");

/// Proof that this CPU has AVX2.
#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    /// Two vectors of columns.
    pub const LANES: usize = 16;

    pub fn detect() -> Option<Self> {
        cpu::get().then_some(Self(()))
    }
}

impl Tile<{ Avx2::LANES }> for Avx2 {
    #[inline(always)]
    fn outlined<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2")]
        fn call<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` exists only where the CPU has AVX2.
        unsafe { call(work) }
    }

    #[inline(always)]
    fn column(self, weights: &[Quad], inputs: &[Pair]) -> [i32; 2] {
        let (weights, last_weights) = weights.as_chunks::<8>();
        let (inputs, last_inputs) = inputs.as_chunks::<8>();
        let mut sums = Sums::new(self);
        for (&weights, &inputs) in weights.iter().zip(inputs) {
            sums.add(transmute!(weights), transmute!(inputs));
        }
        let total = |sums: __m256i| -> [i32; 1] {
            let sums: [i32; 8] = transmute!(sums);
            [sums.into_iter().fold(0, i32::wrapping_add)]
        };
        let [[a], [b]] = unmix(total(sums.mixed), total(sums.b));
        let last = Tile::<1>::column(Native, last_weights, last_inputs);
        [a + last[0], b + last[1]]
    }

    #[inline(always)]
    fn columns(self, weights: &[Quad], inputs: &[[Pair; 16]]) -> [[i32; 16]; 2] {
        let (mut left, mut right) = (Sums::new(self), Sums::new(self));
        for (&quad, &step) in weights.iter().zip(inputs) {
            // SAFETY: `self` exists only where the CPU has AVX2.
            let quad = unsafe { _mm256_set1_epi32(transmute!(quad)) };
            let step: [__m256i; 2] = transmute!(step);
            left.add(quad, step[0]);
            right.add(quad, step[1]);
        }
        unmix(transmute!([left.mixed, right.mixed]), transmute!([left.b, right.b]))
    }
}

/// Eight running sums of each kind. It can only be made from an [`Avx2`].
struct Sums {
    mixed: __m256i,
    b: __m256i,
}

impl Sums {
    #[inline(always)]
    fn new(_: Avx2) -> Self {
        // SAFETY: the argument exists only where the CPU has AVX2.
        let zero = unsafe { _mm256_setzero_si256() };
        Self { mixed: zero, b: zero }
    }

    #[inline(always)]
    fn add(&mut self, quads: __m256i, pairs: __m256i) {
        // SAFETY: `self` exists only where the CPU has AVX2.
        unsafe {
            let b = _mm256_srai_epi16(_mm256_slli_epi16(quads, 8), 8);
            self.mixed = _mm256_add_epi32(self.mixed, _mm256_madd_epi16(quads, pairs));
            self.b = _mm256_add_epi32(self.b, _mm256_madd_epi16(b, pairs));
        }
    }
}
