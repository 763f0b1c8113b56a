//! Matrix products of small integers, which CPUs run at two to four times the rate of 32-bit floats.
//!
//! A factor is a block that fits the cache. Its values are packed into words along the summed axis,
//! as four [`Bytes`] or two [`Halves`], and the sums are exact in 32 bits.

mod bytes;
mod halves;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::marker::PhantomData;

pub use bytes::{Bytes, Rounding};
pub use halves::Halves;

use super::simd::{self, Buffer};

/// A result's rows come in multiples of this.
pub const ROWS: usize = 4;
/// A result's columns come in multiples of this.
pub const COLUMNS: usize = 16;
const CACHE_LINE: usize = 64;

/// The values that meet their partners in one step of a sum. The first has the lowest bits.
type Word = u32;
/// One step's words for [`ROWS`] rows, or as many columns.
type Cell = [Word; ROWS];

/// How values are packed into a word.
pub trait Packing: Copy {
    /// Adds each column's products with `a` to its sum.
    fn add<L: Lanes>(lanes: L, sums: L::Sums, a: Word, b: &[Word; COLUMNS]) -> L::Sums;
}

/// A left factor.
pub struct Left<P> {
    /// For each [`ROWS`] rows, all steps.
    cells: Vec<Cell>,
    /// What each row's sums start from.
    starts: Vec<[i32; ROWS]>,
    /// The float that the integer 1 stands for.
    unit: f32,
    packing: PhantomData<P>,
}

/// A right factor.
pub struct Right<P> {
    /// For each step, all columns.
    words: Buffer<Word>,
    width: usize,
    unit: f32,
    packing: PhantomData<P>,
}

impl<P> Default for Left<P> {
    fn default() -> Self {
        Self { cells: Vec::new(), starts: Vec::new(), unit: 0.0, packing: PhantomData }
    }
}

impl<P> Default for Right<P> {
    fn default() -> Self {
        Self { words: simd::zeros(0), width: 0, unit: 0.0, packing: PhantomData }
    }
}

impl<P> Right<P> {
    /// The memory that a product reads.
    pub fn memory(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words)
    }

    /// Adds itself to a message.
    pub fn write_to(&self, message: &mut Vec<u32>) {
        message.extend([self.words.len() as u32, self.width as u32, self.unit.to_bits()]);
        message.extend_from_slice(&self.words);
    }

    /// Becomes what [`Self::write_to`] has put at the start of a message, and takes that off.
    pub fn read_from(&mut self, message: &mut &[u32]) {
        let (&[length, width, unit], rest) = message.split_first_chunk().expect("a factor");
        let (words, rest) = rest.split_at(length as usize);
        (self.width, self.unit, *message) = (width as usize, f32::from_bits(unit), rest);
        self.words.clear();
        self.words.extend_from_slice(words);
    }

    fn cells(&self) -> &[Cell] {
        self.words.as_chunks().0
    }
}

/// `result += a · b`. Meanwhile it fetches `ahead`, which later work will need, into the cache.
pub fn add_product<P: Packing>(result: &mut [f32], a: &Left<P>, b: &Right<P>, ahead: &[u8]) {
    let unit = unit(a, b);
    join_product(result, a, b, ahead, move |result, total| *result += unit * total as f32);
}

/// The float that 1 stands for in a product's integers.
pub fn unit<P>(a: &Left<P>, b: &Right<P>) -> f32 {
    a.unit * b.unit
}

/// As [`add_product`], but `join` takes each of the product's integers to its place in `result`.
pub fn join_product<P: Packing, T>(
    result: &mut [T],
    a: &Left<P>,
    b: &Right<P>,
    ahead: &[u8],
    join: impl Fn(&mut T, i32) + Copy,
) {
    dispatch(Product { result, a, b, ahead, join });
}

/// Something that is compiled for each CPU's [`Lanes`].
pub trait Work {
    /// It must be `#[inline(always)]`.
    fn run<L: Lanes>(self, lanes: L);
}

/// Runs `work` with this CPU's best lanes.
pub fn dispatch(work: impl Work) {
    #[cfg(target_arch = "x86_64")]
    if let Some(lanes) = x86::Vnni::detect() {
        return lanes.run(work);
    } else if let Some(lanes) = x86::AvxVnni::detect() {
        return lanes.run(work);
    } else if let Some(lanes) = x86::Avx2::detect() {
        return lanes.run(work);
    }
    work.run(Portable);
}

/// A CPU's way to sum [`COLUMNS`] columns at once.
pub trait Lanes: Copy {
    type Sums: Copy;
    /// How many [`Self::Sums`] a row of a tile has room for in the registers: 1 or 4.
    const ACROSS: usize;

    fn start(self, value: i32) -> Self::Sums;
    /// The bytes of `a` are signed, and those of `b` unsigned.
    fn add_bytes(self, sums: Self::Sums, a: Word, b: &[Word; COLUMNS]) -> Self::Sums;
    fn add_halves(self, sums: Self::Sums, a: Word, b: &[Word; COLUMNS]) -> Self::Sums;
    /// Each sum over `2^bits`, rounded down.
    fn shifted(self, sums: Self::Sums, bits: u32) -> Self::Sums;
    fn totals(self, sums: Self::Sums) -> [i32; COLUMNS];
}

#[derive(Clone, Copy)]
struct Portable;

impl Lanes for Portable {
    /// The two halves of a word are kept apart, which suits widening multiply-adds such as NEON's.
    type Sums = [[i32; 2]; COLUMNS];
    const ACROSS: usize = 1;

    #[inline(always)]
    fn start(self, value: i32) -> Self::Sums {
        [[value, 0]; COLUMNS]
    }

    #[inline(always)]
    fn add_bytes(self, sums: Self::Sums, a: Word, b: &[Word; COLUMNS]) -> Self::Sums {
        let a: [i16; 2] = pulp::cast(a);
        let (even, odd) = (pulp::cast(a.map(|a| a << 8 >> 8)), pulp::cast(a.map(|a| a >> 8)));
        let sums = self.add_halves(sums, even, &b.map(|b| b & 0x00FF_00FF));
        self.add_halves(sums, odd, &b.map(|b| b >> 8 & 0x00FF_00FF))
    }

    #[inline(always)]
    fn add_halves(self, mut sums: Self::Sums, a: Word, b: &[Word; COLUMNS]) -> Self::Sums {
        let (a, b): ([i16; 2 * COLUMNS], [i16; 2 * COLUMNS]) =
            (pulp::cast([a; COLUMNS]), pulp::cast(*b));
        for ((sum, a), b) in sums.as_flattened_mut().iter_mut().zip(a).zip(b) {
            *sum = sum.wrapping_add(i32::from(a) * i32::from(b));
        }
        sums
    }

    #[inline(always)]
    fn shifted(self, sums: Self::Sums, bits: u32) -> Self::Sums {
        self.totals(sums).map(|total| [total >> bits, 0])
    }

    #[inline(always)]
    fn totals(self, sums: Self::Sums) -> [i32; COLUMNS] {
        sums.map(|[low, high]| low.wrapping_add(high))
    }
}

struct Product<'a, P, T, J> {
    result: &'a mut [T],
    join: J,
    a: &'a Left<P>,
    b: &'a Right<P>,
    ahead: &'a [u8],
}

impl<P: Packing, T, J: Fn(&mut T, i32) + Copy> Work for Product<'_, P, T, J> {
    #[inline(always)]
    fn run<L: Lanes>(mut self, lanes: L) {
        let across = self.b.width / COLUMNS;
        let strips = across.div_ceil(L::ACROSS);
        let fetched = self.ahead.len().div_ceil(strips * self.a.starts.len());
        let fetched = fetched.next_multiple_of(CACHE_LINE);
        for strip in 0..strips {
            let first = strip * across / strips;
            match ((strip + 1) * across / strips - first).min(L::ACROSS) {
                1 => self.strip::<L, 1>(lanes, first, fetched),
                2 => self.strip::<L, 2>(lanes, first, fetched),
                3 => self.strip::<L, 3>(lanes, first, fetched),
                _ => self.strip::<L, 4>(lanes, first, fetched),
            }
        }
    }
}

impl<P: Packing, T, J: Fn(&mut T, i32) + Copy> Product<'_, P, T, J> {
    /// All rows of the result, for `N` groups of columns. Each tile fetches this many bytes ahead.
    #[inline(always)]
    fn strip<L: Lanes, const N: usize>(&mut self, lanes: L, first: usize, fetched: usize) {
        let (a, b, join) = (self.a, self.b, self.join);
        let steps = b.words.chunks_exact(b.width);
        let tiles = a.cells.chunks_exact(steps.len()).zip(&a.starts);
        for ((cells, starts), result) in tiles.zip(self.result.chunks_exact_mut(ROWS * b.width)) {
            let now = self.ahead.split_off(..fetched.min(self.ahead.len())).unwrap_or_default();
            now.iter().step_by(CACHE_LINE).for_each(prefetch);

            let mut sums = [[lanes.start(0); N]; ROWS];
            for row in 0..ROWS {
                sums[row] = [lanes.start(starts[row]); N];
            }
            for (cell, step) in cells.iter().zip(steps.clone()) {
                let groups = &step.as_chunks().0[first..][..N];
                for row in 0..ROWS {
                    for group in 0..N {
                        sums[row][group] =
                            P::add(lanes, sums[row][group], cell[row], &groups[group]);
                    }
                }
            }
            for (row, sums) in sums.into_iter().enumerate() {
                let result = &mut result[row * b.width + first * COLUMNS..][..N * COLUMNS];
                for (result, sums) in result.as_chunks_mut::<COLUMNS>().0.iter_mut().zip(sums) {
                    for (result, total) in result.iter_mut().zip(lanes.totals(sums)) {
                        join(result, total);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn prefetch(_byte: &u8) {
    #[cfg(target_arch = "x86_64")]
    x86::prefetch(_byte);
}

#[cfg(test)]
mod tests;
