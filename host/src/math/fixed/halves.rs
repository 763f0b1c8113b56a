//! Factors of whole numbers of up to 16 bits.

use super::{COLUMNS, Lanes, Left, Packing, ROWS, Right, Word};
use crate::math::simd;

/// Two signed halves to a word.
#[derive(Clone, Copy)]
pub struct Halves;

impl Packing for Halves {
    #[inline(always)]
    fn add<L: Lanes>(lanes: L, sums: L::Sums, a: Word, b: &[Word; COLUMNS]) -> L::Sums {
        lanes.add_halves(sums, a, b)
    }
}

impl Left<Halves> {
    /// A matrix of whole numbers, with an even width and a multiple of [`ROWS`] rows.
    pub fn new(values: &[f32], width: usize) -> Self {
        let mut words = vec![0; values.len() / 2];
        simd::update(&mut words, values.as_chunks().0, |word, pair: [f32; 2]| {
            let [low, high] = pair.map(|value| (value + simd::ROUNDER).to_bits());
            *word = low & 0xFFFF | high << 16;
        });
        let steps = width / 2;
        let cells = words.chunks_exact(ROWS * steps).flat_map(|rows| {
            (0..steps).map(move |step| std::array::from_fn(|row| rows[row * steps + step]))
        });
        let starts = vec![[0; ROWS]; words.len() / (ROWS * steps)];
        Self { cells: cells.collect(), starts, unit: 1.0, ..Self::default() }
    }

    /// The transpose, padded by zeros to `width` columns.
    pub fn transposed(&self, width: usize) -> Right<Halves> {
        let steps = self.cells.len() / self.starts.len();
        let mut words = simd::zeros(steps * width);
        crate::math::transpose(&self.cells, steps, words.as_chunks_mut().0, width / ROWS);
        Right { words, width, unit: self.unit, ..Right::default() }
    }
}
