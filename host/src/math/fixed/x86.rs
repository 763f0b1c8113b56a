//! The fixed-point products' inner step for x86-64. Each type is proof that the CPU has its features.

#![allow(unsafe_code)]

use std::arch::x86_64::{
    __m256i, __m512i, _mm256_add_epi32, _mm256_madd_epi16, _mm256_set1_epi32, _mm512_dpwssd_epi32,
    _mm512_set1_epi32,
};

use pulp::cast;

use super::{COLUMNS, Lanes, Pair, Product};

/// Declares a proof of some features, with the means to get one and to compile a product for them.
macro_rules! features {
    ($name:ident: $($feature:tt),*) => {
        #[derive(Clone, Copy)]
        pub(super) struct $name(());

        impl $name {
            pub fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&*).then_some(Self(()))
            }

            pub fn run(self, product: Product) {
                $(#[target_feature(enable = $feature)])*
                fn run(lanes: $name, product: Product) {
                    product.run_with(lanes);
                }
                // SAFETY: `self` exists only where the CPU has the features.
                unsafe { run(self, product) }
            }
        }
    };
}

features!(Avx2: "avx2");
features!(Vnni: "avx512f", "avx512vnni");

impl Lanes for Avx2 {
    type Sums = [__m256i; 2];
    const ACROSS: usize = 1;

    #[inline(always)]
    fn zero(self) -> Self::Sums {
        cast([0i32; COLUMNS])
    }

    #[inline(always)]
    fn add(self, [left, right]: Self::Sums, a: Pair, b: &[Pair; COLUMNS]) -> Self::Sums {
        let b: Self::Sums = cast(*b);
        // SAFETY: `self` exists only where the CPU has AVX2.
        unsafe {
            let a = _mm256_set1_epi32(a as i32);
            [
                _mm256_add_epi32(left, _mm256_madd_epi16(a, b[0])),
                _mm256_add_epi32(right, _mm256_madd_epi16(a, b[1])),
            ]
        }
    }

    #[inline(always)]
    fn totals(self, sums: Self::Sums) -> [i32; COLUMNS] {
        cast(sums)
    }
}

impl Lanes for Vnni {
    type Sums = __m512i;
    const ACROSS: usize = 4;

    #[inline(always)]
    fn zero(self) -> Self::Sums {
        cast([0i32; COLUMNS])
    }

    #[inline(always)]
    fn add(self, sums: Self::Sums, a: Pair, b: &[Pair; COLUMNS]) -> Self::Sums {
        // SAFETY: `self` exists only where the CPU has AVX-512 with VNNI.
        unsafe { _mm512_dpwssd_epi32(sums, _mm512_set1_epi32(a as i32), cast(*b)) }
    }

    #[inline(always)]
    fn totals(self, sums: Self::Sums) -> [i32; COLUMNS] {
        cast(sums)
    }
}
