//! The products' inner step for x86-64. Each type is proof that the CPU has its features.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use pulp::cast;

use super::{COLUMNS, Lanes, Word, Work};

/// Declares a proof of some features, with the means to get one and to compile work for them.
macro_rules! features {
    ($name:ident: $($feature:tt),*) => {
        #[derive(Clone, Copy)]
        pub(super) struct $name(());

        impl $name {
            pub fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&*).then_some(Self(()))
            }

            pub fn run(self, work: impl Work) {
                $(#[target_feature(enable = $feature)])*
                fn run(lanes: $name, work: impl Work) {
                    work.run(lanes);
                }
                // SAFETY: `self` exists only where the CPU has the features.
                unsafe { run(self, work) }
            }
        }
    };
}

/// Implements [`Lanes`] on `$count` vectors, from the expressions for one vector's new sums.
macro_rules! lanes {
    ($name:ident: [$vector:ty; $count:literal] * $across:literal, $splat:ident, $shift:ident, |$sums:ident, $a:ident, $b:ident| $bytes:expr, $halves:expr) => {
        impl Lanes for $name {
            type Sums = [$vector; $count];
            const ACROSS: usize = $across;

            #[inline(always)]
            fn start(self, value: i32) -> Self::Sums {
                // SAFETY: `self` exists only where the CPU has the features.
                [unsafe { $splat(value) }; $count]
            }

            lanes!(add_bytes, |$sums, $a, $b| $bytes);
            lanes!(add_halves, |$sums, $a, $b| $halves);

            #[inline(always)]
            fn shifted(self, mut all: Self::Sums, bits: u32) -> Self::Sums {
                for sums in &mut all {
                    // SAFETY: `self` exists only where the CPU has the features.
                    *sums = unsafe { $shift(*sums, $splat(bits as i32)) };
                }
                all
            }

            #[inline(always)]
            fn totals(self, sums: Self::Sums) -> [i32; COLUMNS] {
                cast(sums)
            }
        }
    };
    ($method:ident, |$sums:ident, $a:ident, $b:ident| $sum:expr) => {
        #[inline(always)]
        fn $method(self, mut all: Self::Sums, a: Word, b: &[Word; COLUMNS]) -> Self::Sums {
            let ($a, b): (_, Self::Sums) = (self.start(a as i32)[0], cast(*b));
            for (sums, $b) in all.iter_mut().zip(b) {
                let $sums = *sums;
                // SAFETY: `self` exists only where the CPU has the features.
                *sums = unsafe { $sum };
            }
            all
        }
    };
}

features!(Avx2: "avx2");
features!(AvxVnni: "avx2", "avxvnni");
features!(Vnni: "avx512f", "avx512vnni");

lanes!(Avx2: [__m256i; 2] * 1, _mm256_set1_epi32, _mm256_srav_epi32, |sums, a, b|
    _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_maddubs_epi16(b, a), _mm256_set1_epi16(1))),
    _mm256_add_epi32(sums, _mm256_madd_epi16(a, b))
);
lanes!(AvxVnni: [__m256i; 2] * 1, _mm256_set1_epi32, _mm256_srav_epi32, |sums, a, b|
    _mm256_dpbusd_avx_epi32(sums, b, a),
    _mm256_dpwssd_avx_epi32(sums, a, b)
);
lanes!(Vnni: [__m512i; 1] * 4, _mm512_set1_epi32, _mm512_srav_epi32, |sums, a, b|
    _mm512_dpbusd_epi32(sums, b, a),
    _mm512_dpwssd_epi32(sums, a, b)
);

/// Whether products of bytes are summed in pairs to 16 bits, which holds a left factor to ±64.
pub(super) fn saturates() -> bool {
    Vnni::detect().is_none() && AvxVnni::detect().is_none() && Avx2::detect().is_some()
}

#[inline(always)]
pub(super) fn prefetch(byte: &u8) {
    // SAFETY: every x86-64 CPU has SSE.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(std::ptr::from_ref(byte).cast()) }
}
