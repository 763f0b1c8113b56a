//! What some units hold in a batch, and sums over its examples.

use rand::RngExt;

use super::{Floats, Step};
use crate::math::fixed::{Bytes, COLUMNS, Left, ROWS, Right, Rounding};
use crate::math::random::Key;
use crate::math::simd;

/// Adding this and taking it off again leaves a multiple of 2⁻²⁴. Sums of those are exact up to 2²⁹.
const FINE_GRID: f64 = 1.5 * (1 << 28) as f64;

pub struct Values {
    /// The number of units, with the padding.
    pub width: usize,
    /// One row an example.
    pub floats: Floats,
    /// The magnitude that becomes the largest byte.
    pub largest: f32,
    pub rounded: Right<Bytes>,
    /// For sums over the units, and over the examples.
    pub rows: Left<Bytes>,
    pub columns: Left<Bytes>,
}

impl Values {
    pub fn new(units: usize) -> Self {
        let (width, (rounded, rows, columns)) =
            (units.next_multiple_of(COLUMNS), Default::default());
        Self { width, floats: simd::zeros(0), largest: 0.0, rounded, rows, columns }
    }

    /// Becomes zeros.
    pub fn clear(&mut self, examples: usize) {
        self.floats.resize(examples * self.width, 0.0);
        self.floats.fill(0.0);
    }

    /// Becomes a copy of some rows.
    pub fn copy(&mut self, floats: &[f32]) {
        self.floats.resize(floats.len(), 0.0);
        self.floats.copy_from_slice(floats);
    }

    /// Calls `work` while rows of zeros fill the last tile. A rank without examples has one such tile.
    pub fn padded(&mut self, work: impl FnOnce(&mut Self)) {
        let length = self.floats.len();
        self.floats.resize(length.max(1).next_multiple_of(ROWS * self.width), 0.0);
        work(self);
        self.floats.truncate(length);
    }

    /// Applies `change` to each value and its unit's partner.
    #[inline(always)]
    pub fn update(&mut self, partners: &[f32], change: impl Fn(f32, f32) -> f32) {
        let rows: &mut [f32] = &mut self.floats;
        simd::vectorize(
            #[inline(always)]
            move || {
                for row in rows.chunks_exact_mut(partners.len()) {
                    for (value, &partner) in row.iter_mut().zip(partners) {
                        *value = change(*value, partner);
                    }
                }
            },
        );
    }

    /// Replaces probabilities with states drawn from them.
    pub fn sample(&mut self, step: Step, key: Key) {
        let before = step.first * self.width;
        let mut draws = vec![0u16; before + self.floats.len()];
        key.stream().fill(&mut draws[..]);
        simd::update(&mut self.floats, &draws[before..], |unit, draw| {
            *unit = f32::from(f32::from(draw) + 0.5 < *unit * 65536.0)
        });
    }

    pub fn measure(&mut self) {
        self.largest = simd::largest(&self.floats);
    }

    pub fn round(&mut self, step: Step, rounding: fn(f32, u32) -> Rounding, key: Key) {
        let rounding = rounding(self.largest, key.word()).starting_at(step.first);
        self.padded(|own| own.rounded.round(&own.floats, own.width, rounding));
    }

    /// Makes both left factors.
    pub fn lay_out(&mut self) {
        self.rows.copy(&self.rounded);
        self.columns.transpose(&self.rounded);
    }

    /// Adds binary states to a message.
    pub fn write_bits(&self, message: &mut Vec<u16>) {
        let (start, states) = (message.len(), self.floats.as_chunks::<COLUMNS>().0);
        message.resize(start + states.len(), 0);
        simd::update(&mut message[start..], states, |word, states| {
            *word = (0..COLUMNS).fold(0, |word, unit| word | u16::from(states[unit] > 0.5) << unit)
        });
    }

    /// Becomes the states at the start of a message, and takes those off.
    pub fn read_bits(&mut self, examples: usize, message: &mut &[u16]) {
        self.floats.resize(examples * self.width, 0.0);
        let states = self.floats.as_chunks_mut::<COLUMNS>().0;
        let words = message.split_off(..states.len()).expect("a bit for each state");
        simd::update(states, words, |states, word| {
            *states = std::array::from_fn(|unit| f32::from(u32::from(word) & 1 << unit != 0))
        });
    }

    /// Adds `term` of each value and its partner in `other` to its unit's sum. The result is the same
    /// however the examples are shared out in whole tiles.
    #[inline(always)]
    pub fn add_sums(&self, other: &Self, sums: &mut [f64], term: impl Fn(f32, f32) -> f32) {
        let (width, sums) = (self.width, sums.as_chunks_mut::<COLUMNS>().0);
        let tiles = self.floats.chunks(ROWS * width).zip(other.floats.chunks(ROWS * width));
        simd::vectorize(
            #[inline(always)]
            move || {
                for (a, b) in tiles {
                    let (a, b) = (a.as_chunks::<COLUMNS>().0, b.as_chunks::<COLUMNS>().0);
                    for (group, sums) in sums.iter_mut().enumerate() {
                        let (mut parts, mut at) = ([0.0; COLUMNS], group);
                        while let (Some(a), Some(b)) = (a.get(at), b.get(at)) {
                            for unit in 0..COLUMNS {
                                parts[unit] += term(a[unit], b[unit]);
                            }
                            at += width / COLUMNS;
                        }
                        for (sum, part) in sums.iter_mut().zip(parts) {
                            *sum += f64::from(part) + FINE_GRID - FINE_GRID;
                        }
                    }
                }
            },
        );
    }
}
