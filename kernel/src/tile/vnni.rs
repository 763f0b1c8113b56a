//! The AVX-512 tiles with VNNI, which multiplies bytes at twice the rate of 16-bit numbers.

#![allow(unsafe_code)]

use core::arch::x86_64::*;

use zerocopy::transmute;

use super::{Avx512, Pair, Tile};
use crate::format::Quad;

const L: usize = Avx512::LANES;

cpufeatures::new!(cpu, "avx512vnni");

/// Proof that the CPU has the features.
#[derive(Clone, Copy)]
pub struct Vnni {
    wide: Avx512,
    /// Whether each even step of the columns has the next one's bytes between its own.
    is_packed: bool,
}

impl Vnni {
    pub fn detect() -> Option<Self> {
        Some(Self { wide: Avx512::detect().filter(|_| cpu::get())?, is_packed: false })
    }

    /// Adds two steps' products to each row's two vectors of sums.
    #[inline(always)]
    fn add(
        self,
        [a, b]: [[__m512i; 2]; 2],
        quads: [Quad; 2],
        step: [Pair; L],
    ) -> [[__m512i; 2]; 2] {
        let [left, right]: [__m512i; 2] = transmute!(step);
        // SAFETY: `self` exists only where the CPU has the features.
        unsafe {
            // A weight's low byte is `b`, and with 128 added its high byte is `a`.
            let mixed = _mm512_set1_epi64(transmute!(quads));
            let raised = _mm512_add_epi16(mixed, _mm512_set1_epi16(128));
            let first = _mm512_shuffle_epi8(raised, _mm512_set1_epi32(0x0703_0501));
            let second = _mm512_shuffle_epi8(mixed, _mm512_set1_epi32(0x0602_0400));
            [
                [_mm512_dpbusd_epi32(a[0], left, first), _mm512_dpbusd_epi32(a[1], right, first)],
                [_mm512_dpbusd_epi32(b[0], left, second), _mm512_dpbusd_epi32(b[1], right, second)],
            ]
        }
    }
}

impl Tile<L> for Vnni {
    #[inline(always)]
    fn outlined<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512bw,avx512vnni")]
        fn call<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` exists only where the CPU has the features.
        unsafe { call(work) }
    }

    #[inline(always)]
    fn gather(
        self,
        map: &[u8],
        corners: &[usize; L],
        taps: &[[u32; 2]],
        columns: &mut [[Pair; L]],
    ) -> Option<()> {
        self.wide.gather(map, corners, taps, columns)
    }

    #[inline(always)]
    fn pack_bytes(self, columns: &mut [[Pair; L]]) -> Self {
        self.outlined(
            #[inline(always)]
            || {
                for [even, odd] in columns.as_chunks_mut().0 {
                    let ([a, b], [c, d]): ([__m512i; 2], [__m512i; 2]) =
                        (transmute!(*even), transmute!(*odd));
                    // SAFETY: `self` exists only where the CPU has the features.
                    let words = unsafe {
                        [
                            _mm512_or_si512(a, _mm512_slli_epi32(c, 8)),
                            _mm512_or_si512(b, _mm512_slli_epi32(d, 8)),
                        ]
                    };
                    *even = transmute!(words);
                }
            },
        );
        Self { is_packed: true, ..self }
    }

    #[inline(always)]
    fn column(self, weights: &[Quad], inputs: &[Pair]) -> [i32; 2] {
        self.wide.column(weights, inputs)
    }

    #[inline(always)]
    fn columns(self, weights: &[Quad], inputs: &[[Pair; L]]) -> [[i32; L]; 2] {
        if !self.is_packed {
            return self.wide.columns(weights, inputs);
        }
        // With two sets of sums, no addition waits for the last.
        let [mut sums, mut more]: [[[__m512i; 2]; 2]; 2] = transmute!([[0i32; L]; 4]);
        let ((quads, last_quads), (steps, last_steps)) =
            (weights.as_chunks(), inputs.as_chunks::<4>());
        for (&[a, b, c, d], steps) in quads.iter().zip(steps) {
            sums = self.add(sums, [a, b], steps[0]);
            more = self.add(more, [c, d], steps[2]);
        }
        if let (&[a, ref rest @ ..], [step, ..]) = (last_quads, last_steps) {
            sums = self.add(sums, [a, rest.first().copied().unwrap_or(Quad([0; 2]))], *step);
        }
        if let (&[_, _, c], [_, _, step]) = (last_quads, last_steps) {
            more = self.add(more, [c, Quad([0; 2])], *step);
        }
        // SAFETY: `self` exists only where the CPU has the features.
        let totals = unsafe {
            [
                [
                    _mm512_add_epi32(sums[0][0], more[0][0]),
                    _mm512_add_epi32(sums[0][1], more[0][1]),
                ],
                [
                    _mm512_add_epi32(sums[1][0], more[1][0]),
                    _mm512_add_epi32(sums[1][1], more[1][1]),
                ],
            ]
        };
        transmute!(totals)
    }
}
