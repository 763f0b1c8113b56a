//! The AVX-512 tiles with VNNI, which adds as it multiplies, and takes bytes at twice the rate of
//! 16-bit numbers.

#![allow(unsafe_code)]

use core::arch::x86_64::*;
use core::iter::zip;

use zerocopy::transmute;

use super::plain::{Mixed, merge_pair};
use super::x86::Avx512;
use super::{Merge, Pair, Rows, Runs, Tile};
use crate::format::Quad;

const L: usize = Avx512::LANES;

/// The sums of a pair of rows: two vectors for each.
type Sums = [[__m512i; 2]; 2];

cpufeatures::new!(cpu, "avx512vnni");

/// Proof that the CPU has the features.
#[derive(Clone, Copy)]
pub struct Vnni {
    wide: Avx512,
    /// Whether each even step of the columns has the next one's bytes between its own.
    is_packed: bool,
}

impl Vnni {
    pub fn detect(wide: Avx512) -> Option<Self> {
        cpu::get().then_some(Self { wide, is_packed: false })
    }

    /// Two pairs of rows at a time, so that no addition waits for the last.
    #[inline(always)]
    fn halves(self, rows: [&[Quad]; 2], inputs: &[[Pair; L]]) -> [[[i32; L]; 2]; 2] {
        let [mut first, mut second]: [Sums; 2] = transmute!([[0i32; L]; 4]);
        for ((&a, &b), &step) in zip(zip(rows[0], rows[1]), inputs) {
            (first, second) = (self.add_halves(first, a, step), self.add_halves(second, b, step));
        }
        [
            Mixed(transmute!(first[0]), transmute!(first[1])).rows(),
            Mixed(transmute!(second[0]), transmute!(second[1])).rows(),
        ]
    }

    /// As [`Self::halves`], for packed columns.
    #[inline(always)]
    fn bytes(self, rows: [&[Quad]; 2], inputs: &[[Pair; L]]) -> [[[i32; L]; 2]; 2] {
        let [mut first, mut second]: [Sums; 2] = transmute!([[0i32; L]; 4]);
        let ((a, last_a), (b, last_b)) = (rows[0].as_chunks(), rows[1].as_chunks());
        let (steps, last_step) = inputs.as_chunks::<2>();
        for ((&a, &b), &[step, _]) in zip(zip(a, b), steps) {
            (first, second) = (self.add_bytes(first, a, step), self.add_bytes(second, b, step));
        }
        if let (&[a], &[b], &[step]) = (last_a, last_b, last_step) {
            first = self.add_bytes(first, [a, Quad([0; 2])], step);
            second = self.add_bytes(second, [b, Quad([0; 2])], step);
        }
        transmute!([first, second])
    }

    /// Adds one step's products to the mixed sums and to the second row's.
    #[inline(always)]
    fn add_halves(self, [mixed, b]: Sums, quad: Quad, step: [Pair; L]) -> Sums {
        let [left, right]: [__m512i; 2] = transmute!(step);
        // SAFETY: `self` exists only where the CPU has the features.
        unsafe {
            let both = _mm512_set1_epi32(transmute!(quad));
            let low = _mm512_srai_epi16(_mm512_slli_epi16(both, 8), 8);
            [
                [
                    _mm512_dpwssd_epi32(mixed[0], left, both),
                    _mm512_dpwssd_epi32(mixed[1], right, both),
                ],
                [_mm512_dpwssd_epi32(b[0], left, low), _mm512_dpwssd_epi32(b[1], right, low)],
            ]
        }
    }

    /// Adds two steps' products to each row's sums.
    #[inline(always)]
    fn add_bytes(self, [a, b]: Sums, quads: [Quad; 2], step: [Pair; L]) -> Sums {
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

    fn gather(
        self,
        map: &[u8],
        corners: &[usize; L],
        window: Runs,
        columns: &mut [[Pair; L]],
    ) -> Option<()> {
        self.wide.gather(map, corners, window, columns)
    }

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

    fn column(self, weights: Rows, inputs: &[Pair], sums: &mut [[i32; 2]]) -> Option<()> {
        self.wide.column(weights, inputs, sums)
    }

    fn columns(
        self,
        weights: Rows,
        inputs: &[[Pair; L]],
        targets: &mut [[i32; L]],
        merge: Merge,
    ) -> Option<()> {
        self.outlined(
            #[inline(always)]
            || {
                let pairs = targets.len() >> merge.shift();
                for index in (0..pairs).step_by(2) {
                    // A last pair of rows is taken twice, which changes nothing.
                    let next = (index + 1).min(pairs - 1);
                    let rows =
                        [weights.pair(index, inputs.len())?, weights.pair(next, inputs.len())?];
                    let [first, second] = match self.is_packed {
                        true => self.bytes(rows, inputs),
                        false => self.halves(rows, inputs),
                    };
                    merge_pair(targets, index, first, merge)?;
                    merge_pair(targets, next, second, merge)?;
                }
                Some(())
            },
        )
    }
}
