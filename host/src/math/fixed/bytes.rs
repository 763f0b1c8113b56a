//! Factors of 8 bits, rounded at random so that they are right on average.

use ndarray::ArrayView2;

use super::{COLUMNS, Cell, Lanes, Left, Packing, ROWS, Right, Word};
use crate::math::{flat, simd};

/// The steps of the dither from row to row and from column to column: 2³² over the plastic number
/// and over its square, which spreads it evenly in both directions.
const DITHER_STEPS: [u32; 2] = [0xC13F_A9A9, 0x91E1_0DA5];
/// Turns four signed bytes into their values plus 128, and back.
const SIGNS: Word = 0x8080_8080;

/// Four bytes to a word. A right factor holds them plus 128, as the instructions want one unsigned,
/// and a left factor's sums start low to make up for that.
#[derive(Clone, Copy)]
pub struct Bytes;

impl Packing for Bytes {
    #[inline(always)]
    fn add<L: Lanes>(lanes: L, sums: L::Sums, a: Word, b: &[Word; COLUMNS]) -> L::Sums {
        lanes.add_bytes(sums, a, b)
    }
}

/// How floats become bytes.
#[derive(Clone, Copy)]
pub struct Rounding {
    largest: f32,
    levels: f32,
    seed: u32,
}

impl Rounding {
    /// For a right factor whose magnitudes reach `largest`. The seed decides which way each goes.
    pub fn right(largest: f32, seed: u32) -> Self {
        // A comparison keeps a NaN, which then spreads to the result as it would in floats.
        Self { largest: if largest < 1e-20 { 1e-20 } else { largest }, levels: 127.0, seed }
    }

    /// For values that will become a left factor.
    pub fn left(largest: f32, seed: u32) -> Self {
        #[cfg(target_arch = "x86_64")]
        if super::x86::saturates() {
            return Self { levels: 64.0, ..Self::right(largest, seed) };
        }
        Self::right(largest, seed)
    }

    /// For the rows from this one on, so that they go as they would in the whole matrix.
    pub fn starting_at(self, row: usize) -> Self {
        Self { seed: self.seed.wrapping_add(DITHER_STEPS[0].wrapping_mul(row as u32)), ..self }
    }

    /// The largest integer. It depends on the CPU.
    pub fn levels(self) -> u32 {
        self.levels as u32
    }
}

impl Right<Bytes> {
    /// Becomes a matrix of floats, whose rows and columns are both multiples of four in number.
    pub fn round(&mut self, values: &[f32], width: usize, rounding: Rounding) {
        let Rounding { largest, levels, seed } = rounding;
        self.words.resize(values.len() / 4, 0);
        (self.width, self.unit) = (width, largest / levels);
        let (words, gain) = (&mut self.words[..], 256.0 * levels / largest);
        let [down, across] = DITHER_STEPS;
        simd::vectorize(
            #[inline(always)]
            move || {
                let mut start = seed;
                for (words, rows) in
                    words.chunks_exact_mut(width).zip(values.chunks_exact(4 * width))
                {
                    let (upper, lower) = rows.split_at(2 * width);
                    let ((a, b), (c, d)) = (upper.split_at(width), lower.split_at(width));
                    let mut dither = start;
                    for ((((word, a), b), c), d) in words.iter_mut().zip(a).zip(b).zip(c).zip(d) {
                        // The byte is in bits 8 to 15, above its fraction.
                        let byte = |value: f32, row: u32| {
                            let noise = dither.wrapping_add(down.wrapping_mul(row)) >> 24;
                            (value * gain + simd::ROUNDER).to_bits().wrapping_add(noise) & 0xFF00
                        };
                        *word = SIGNS
                            ^ (byte(*a, 0) >> 8
                                | byte(*b, 1)
                                | byte(*c, 2) << 8
                                | byte(*d, 3) << 16);
                        dither = dither.wrapping_add(across);
                    }
                    start = start.wrapping_add(down.wrapping_mul(4));
                }
            },
        );
    }

    /// Bytes less 128, padded both ways to multiples of [`COLUMNS`] with any values.
    pub fn from_bytes(bytes: ArrayView2<u8>) -> Self {
        let width = bytes.ncols().next_multiple_of(COLUMNS);
        let mut words = simd::zeros(bytes.nrows().next_multiple_of(COLUMNS) / 4 * width);
        for (index, row) in bytes.rows().into_iter().enumerate() {
            let shift = index % 4 * 8;
            simd::update(&mut words[index / 4 * width..], flat(&row), move |word, byte| {
                *word |= Word::from(byte) << shift
            });
        }
        Self { words, width, unit: 1.0, ..Self::default() }
    }

    /// Becomes the transpose of `matrix`.
    pub fn transpose(&mut self, matrix: &Self) {
        self.words.resize(matrix.words.len(), 0);
        (self.width, self.unit) = (4 * matrix.words.len() / matrix.width, matrix.unit);
        transpose_cells(matrix, self.words.as_chunks_mut().0, turned);
    }
}

impl Left<Bytes> {
    /// Two factors whose sum is a matrix of floats, to 13 bits or more of its largest value. Its rows
    /// and columns are both multiples of four in number.
    pub fn limbs(values: &[f32], width: usize) -> [Self; 2] {
        let coarse = Rounding::left(simd::largest(values), 0);
        let (unit, mut part) = (coarse.largest / coarse.levels, values.to_vec());
        let limb = |values: &[f32], rounding| {
            let (mut rounded, mut limb) = (Right::default(), Self::default());
            rounded.round(values, width, rounding);
            limb.copy(&rounded);
            limb
        };
        simd::change(&mut part, move |value| (value / unit).round_ties_even() * unit);
        let first = limb(&part, coarse);
        simd::update(&mut part, values, |part, value| *part = value - *part);
        [first, limb(&part, Rounding::left(simd::largest(&part), 0))]
    }

    /// Becomes `matrix`.
    pub fn copy(&mut self, matrix: &Right<Bytes>) {
        self.cells.resize(matrix.cells().len(), [0; ROWS]);
        simd::update(&mut self.cells, matrix.cells(), |to, from| *to = signed(turned(from)));
        self.finish(matrix.width / 4, matrix.unit);
    }

    /// Becomes the transpose of `matrix`.
    pub fn transpose(&mut self, matrix: &Right<Bytes>) {
        self.cells.resize(matrix.cells().len(), [0; ROWS]);
        transpose_cells(matrix, &mut self.cells, signed);
        self.finish(matrix.words.len() / matrix.width, matrix.unit);
    }

    fn finish(&mut self, steps: usize, unit: f32) {
        self.unit = unit;
        self.starts.resize(self.cells.len() / steps, [0; ROWS]);
        let (starts, cells) = (&mut self.starts[..], &self.cells[..]);
        simd::vectorize(
            #[inline(always)]
            move || {
                for (starts, cells) in starts.iter_mut().zip(cells.chunks_exact(steps)) {
                    let mut sums = [0i32; 4 * ROWS];
                    for &cell in cells {
                        let bytes: [i8; 4 * ROWS] = pulp::cast(cell);
                        sums.iter_mut().zip(bytes).for_each(|(sum, byte)| *sum += i32::from(byte));
                    }
                    for (start, sums) in starts.iter_mut().zip(sums.as_chunks::<4>().0) {
                        *start = -128 * sums.iter().sum::<i32>();
                    }
                }
            },
        );
    }
}

/// Writes each column of a matrix's cells as a row of `to`, changed.
#[inline(always)]
fn transpose_cells(matrix: &Right<Bytes>, to: &mut [Cell], change: impl Fn(Cell) -> Cell) {
    let (cells, across) = (matrix.cells(), matrix.width / 4);
    simd::vectorize(
        #[inline(always)]
        || {
            for (column, to) in to.chunks_exact_mut(cells.len() / across).enumerate() {
                for (to, row) in to.iter_mut().zip(cells.chunks_exact(across)) {
                    *to = change(row[column]);
                }
            }
        },
    );
}

/// The transpose of four words of four bytes.
#[inline(always)]
fn turned(cell: Cell) -> Cell {
    let [[a, b, c, d], [e, f, g, h], [i, j, k, l], [m, n, o, p]]: [[u8; 4]; 4] = pulp::cast(cell);
    pulp::cast([a, e, i, m, b, f, j, n, c, g, k, o, d, h, l, p])
}

#[inline(always)]
fn signed(cell: Cell) -> Cell {
    let [a, b, c, d] = cell;
    [a ^ SIGNS, b ^ SIGNS, c ^ SIGNS, d ^ SIGNS]
}
