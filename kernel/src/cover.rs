//! The mean of the source pixels under one target pixel.
//!
//! Along each axis a whole source pixel weighs as much as the target has pixels. So all weights are whole
//! numbers, and those under a target pixel add up to the source's length.

use core::ops::Range;

use crate::tile::plain::unroll;
use crate::wide::divide;

/// The source pixels under one target pixel, along one axis.
#[derive(Clone, Copy)]
pub struct Span {
    first: u32,
    last: u32,
    whole: u32,
    /// The parts of the first and of the last pixel's weight that lie outside.
    outside: [u32; 2],
    length: u32,
}

impl Span {
    /// The one before the first.
    pub fn start(source: &Range<u32>, target: &Range<u32>) -> Self {
        let (whole, length) = ((target.len() as u32).max(1), source.len() as u32);
        Self { first: 0, last: source.start, whole, outside: [0, whole], length }
    }

    /// Moves on to the next.
    #[inline(never)]
    pub fn advance(&mut self) {
        let Self { last, outside: [_, left], length, .. } = *self;
        let whole = self.whole.max(1);
        let (first, before) = if left == 0 { (last + 1, 0) } else { (last, whole - left) };
        let (more, within) = ((before + length - 1) / whole, (before + length - 1) % whole);
        (self.first, self.last, self.outside) = (first, first + more, [before, whole - 1 - within]);
    }

    /// The same part of a line that has one value for each two pixels.
    pub fn halved(&self) -> Self {
        let Self { first, last, whole, outside: [before, after], length } = *self;
        let outside = [before + first % 2 * whole, after + (1 - last % 2) * whole];
        Self { first: first / 2, last: last / 2, whole: 2 * whole, outside, length }
    }
}

/// Rows of bytes, and the part of them under a target pixel.
#[derive(Clone, Copy)]
pub struct Cover<'a> {
    pub bytes: &'a [u8],
    pub stride: usize,
    pub rows: &'a Span,
    pub columns: &'a Span,
}

impl Cover<'_> {
    /// Of one byte in every `step`, from an offset on.
    #[inline(never)]
    pub fn byte(&self, offset: usize, step: usize) -> Option<u8> {
        let (first, last) = (self.columns.first as usize * step, self.columns.last as usize * step);
        let [mean] = self.mean(
            offset + first..offset + last + 1,
            #[inline(always)]
            |row| {
                let (mut sum, mut at) = (0, 0);
                while let Some(&byte) = row.get(at) {
                    (sum, at) = (sum + u32::from(byte), at + step);
                }
                Some([[sum], [(*row.first()?).into()], [(*row.last()?).into()]])
            },
        )?;
        Some(mean)
    }

    /// Of pixels of three bytes.
    #[inline(never)]
    pub fn triple(&self) -> Option<[u8; 3]> {
        self.colour(
            #[inline(always)]
            |&[a, b, c]| [a.into(), b.into(), c.into()],
        )
    }

    /// Of pixels of 5, 6 and 5 bits, whose top bits are repeated to fill a byte.
    #[inline(never)]
    pub fn rgb565(&self, is_big_endian: bool) -> Option<[u8; 3]> {
        let turn = if is_big_endian { 8 } else { 0 };
        self.colour(
            #[inline(always)]
            |&bytes| {
                let bits = (u32::from(u16::from_le_bytes(bytes)) * 0x1_0001) >> turn;
                [
                    ((bits >> 11 & 31) * 33) >> 2,
                    ((bits >> 5 & 63) * 65) >> 4,
                    ((bits & 31) * 33) >> 2,
                ]
            },
        )
    }

    #[inline(always)]
    fn colour<const BYTES: usize>(
        &self,
        decode: impl Fn(&[u8; BYTES]) -> [u32; 3],
    ) -> Option<[u8; 3]> {
        self.mean(
            self.columns.first as usize * BYTES..(self.columns.last as usize + 1) * BYTES,
            #[inline(always)]
            |row| {
                let (first, later) = row.as_chunks().0.split_first()?;
                let first = decode(first);
                let (mut sums, mut last) = (first, first);
                for pixel in later {
                    last = decode(pixel);
                    unroll!(i in 3 => sums[i] += last[i]);
                }
                Some([sums, first, last])
            },
        )
    }

    /// `read` takes those bytes of a row, and gives the sums of their pixels, the first and the last.
    #[inline(always)]
    fn mean<const N: usize>(
        &self,
        part: Range<usize>,
        read: impl Fn(&[u8]) -> Option<[[u32; N]; 3]>,
    ) -> Option<[u8; N]> {
        let (rows, &Span { whole, outside: [before, after], .. }) = (self.rows, self.columns);
        let (mut start, length) = (rows.first as usize * self.stride + part.start, part.len());
        let (mut weight, mut left, mut totals) =
            (rows.whole - rows.outside[0], rows.length, [0u64; N]);
        while left > 0 {
            let ([sums, first, last], share) =
                (read(self.bytes.get(start..)?.get(..length)?)?, weight.min(left));
            unroll!(i in N => {
                let outside = first[i].wrapping_mul(before).wrapping_add(last[i].wrapping_mul(after));
                totals[i] += u64::from(sums[i].wrapping_mul(whole).wrapping_sub(outside)) * u64::from(share);
            });
            (start, weight, left) = (start.wrapping_add(self.stride), rows.whole, left - share);
        }
        let (area, mut means) = (u64::from(rows.length) * u64::from(self.columns.length), [0; N]);
        unroll!(i in N => means[i] = divide(totals[i] + area / 2, area) as u8);
        Some(means)
    }
}
