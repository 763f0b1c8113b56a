//! Matrix products in 16-bit fixed point, which CPUs run at twice the rate of 32-bit floats.
//!
//! A factor is a small block with a scale of its own, so it keeps about 12 significant bits. Its
//! values are paired along the summed axis, and the sums are exact in 32 bits.

#[cfg(target_arch = "x86_64")]
mod x86;

use super::simd::{self, Buffer};

/// A result's rows come in multiples of this.
pub const ROWS: usize = 4;
/// A result's columns come in multiples of this.
pub const COLUMNS: usize = 16;

/// Two 16-bit integers that meet their partners in one step of a sum. The first is the low half.
type Pair = u32;

/// A block of pairs, row by row, and the float that the integer 1 stands for.
pub struct Fixed {
    pairs: Buffer<Pair>,
    width: usize,
    step: f32,
}

/// How floats are rounded to integers.
#[derive(Clone, Copy)]
pub struct Scale {
    step: f32,
    inverse: f32,
}

impl Scale {
    /// The finest scale for values up to `largest`, at which a sum of `terms` products with values
    /// on another such scale cannot overflow.
    pub fn new(largest: f32, terms: usize) -> Self {
        let levels = (i32::MAX as usize / terms).isqrt().min(i16::MAX as usize) as f32;
        // A comparison keeps a NaN, which then spreads to the result as it would in floats.
        let largest = if largest < 1e-20 { 1e-20 } else { largest };
        Self { step: largest / levels, inverse: levels / largest }
    }

    #[inline(always)]
    fn pair(self, low: f32, high: f32) -> Pair {
        let round = |value: f32| (value * self.inverse + simd::ROUNDER).to_bits();
        round(low) & 0xFFFF | round(high) << 16
    }

    #[inline(always)]
    fn pair_all(self, pairs: &mut [Pair], low: &[f32], high: &[f32]) {
        for ((pair, &low), &high) in pairs.iter_mut().zip(low).zip(high) {
            *pair = self.pair(low, high);
        }
    }
}

impl Default for Fixed {
    fn default() -> Self {
        Self { pairs: simd::zeros(0), width: 0, step: 0.0 }
    }
}

impl Fixed {
    /// Pairs each value of `low` with the one at the same place in `high`.
    pub fn pair_matrices(&mut self, low: &[f32], high: &[f32], width: usize, scale: Scale) {
        self.fill(
            low.len(),
            width,
            scale,
            #[inline(always)]
            |pairs| scale.pair_all(pairs, low, high),
        );
    }

    /// Pairs each even row with the row after it.
    pub fn pair_rows(&mut self, values: &[f32], width: usize, scale: Scale) {
        self.fill(
            values.len() / 2,
            width,
            scale,
            #[inline(always)]
            |pairs| {
                for (pairs, rows) in
                    pairs.chunks_exact_mut(width).zip(values.chunks_exact(2 * width))
                {
                    let (low, high) = rows.split_at(width);
                    scale.pair_all(pairs, low, high);
                }
            },
        );
    }

    /// Pairs each even column with the column after it.
    pub fn pair_columns(&mut self, values: &[f32], width: usize, scale: Scale) {
        self.fill(
            values.len() / 2,
            width / 2,
            scale,
            #[inline(always)]
            |pairs| {
                for (pair, &[low, high]) in pairs.iter_mut().zip(values.as_chunks().0) {
                    *pair = scale.pair(low, high);
                }
            },
        );
    }

    /// Becomes the transpose of `other`, with its rows padded by zeros to `width`.
    pub fn transpose(&mut self, other: &Self, width: usize) {
        self.pairs = simd::zeros(other.width * width);
        super::transpose(&other.pairs, other.width, &mut self.pairs, width);
        (self.width, self.step) = (width, other.step);
    }

    #[inline(always)]
    fn fill(&mut self, length: usize, width: usize, scale: Scale, fill: impl FnOnce(&mut [Pair])) {
        self.pairs.resize(length, 0);
        (self.width, self.step) = (width, scale.step);
        simd::vectorize(
            #[inline(always)]
            || fill(&mut self.pairs),
        );
    }
}

/// `result += a · b`, summed over the rows of `b`. Any further columns of `a` are left out.
pub fn add_product(result: &mut [f32], a: &Fixed, b: &Fixed) {
    Product { result, a, b, is_transposed: false }.run();
}

/// `result += aᵀ · b`, for as many columns of `a` as `result` has rows.
pub fn add_transposed_product(result: &mut [f32], a: &Fixed, b: &Fixed) {
    Product { result, a, b, is_transposed: true }.run();
}

/// A CPU's way to sum [`COLUMNS`] columns at once.
trait Lanes: Copy {
    type Sums: Copy;
    /// How many [`Self::Sums`] a row of a tile has room for in the registers: 1 or 4.
    const ACROSS: usize;

    fn zero(self) -> Self::Sums;
    fn add(self, sums: Self::Sums, a: Pair, b: &[Pair; COLUMNS]) -> Self::Sums;
    fn totals(self, sums: Self::Sums) -> [i32; COLUMNS];
}

#[derive(Clone, Copy)]
struct Portable;

impl Lanes for Portable {
    /// The two halves of a pair are kept apart, which suits widening multiply-adds such as NEON's.
    type Sums = [[i32; 2]; COLUMNS];
    const ACROSS: usize = 1;

    #[inline(always)]
    fn zero(self) -> Self::Sums {
        [[0; 2]; COLUMNS]
    }

    #[inline(always)]
    fn add(self, mut sums: Self::Sums, a: Pair, b: &[Pair; COLUMNS]) -> Self::Sums {
        let (a, b): ([i16; 2 * COLUMNS], [i16; 2 * COLUMNS]) =
            (pulp::cast([a; COLUMNS]), pulp::cast(*b));
        for ((sum, a), b) in sums.as_flattened_mut().iter_mut().zip(a).zip(b) {
            *sum = sum.wrapping_add(i32::from(a) * i32::from(b));
        }
        sums
    }

    #[inline(always)]
    fn totals(self, sums: Self::Sums) -> [i32; COLUMNS] {
        sums.map(|[low, high]| low.wrapping_add(high))
    }
}

struct Product<'a> {
    result: &'a mut [f32],
    a: &'a Fixed,
    b: &'a Fixed,
    is_transposed: bool,
}

impl Product<'_> {
    fn run(self) {
        #[cfg(target_arch = "x86_64")]
        if let Some(lanes) = x86::Vnni::detect() {
            return lanes.run(self);
        } else if let Some(lanes) = x86::Avx2::detect() {
            return lanes.run(self);
        }
        self.run_with(Portable);
    }

    #[inline(always)]
    fn run_with<L: Lanes>(mut self, lanes: L) {
        let across = self.b.width / COLUMNS;
        for first in (0..across).step_by(L::ACROSS) {
            match (across - first).min(L::ACROSS) {
                1 => self.strip::<L, 1>(lanes, first),
                2 => self.strip::<L, 2>(lanes, first),
                3 => self.strip::<L, 3>(lanes, first),
                _ => self.strip::<L, 4>(lanes, first),
            }
        }
    }

    /// All rows of the result, for `N` groups of columns.
    #[inline(always)]
    fn strip<L: Lanes, const N: usize>(&mut self, lanes: L, first: usize) {
        let (a, b, step) = (self.a, self.b, self.a.step * self.b.step);
        let (b_rows, steps) = (b.pairs.chunks_exact(b.width), b.pairs.len() / b.width);
        for (tile, result) in self.result.chunks_exact_mut(ROWS * b.width).enumerate() {
            let mut sums = [[lanes.zero(); N]; ROWS];
            if self.is_transposed {
                for (a, b) in a.pairs.chunks_exact(a.width).zip(b_rows.clone()) {
                    add_step(lanes, &mut sums, a.as_chunks().0[tile], b, first);
                }
            } else {
                let rows: [&[Pair]; ROWS] =
                    std::array::from_fn(|row| &a.pairs[(ROWS * tile + row) * a.width..][..steps]);
                for (index, b) in (0..steps).zip(b_rows.clone()) {
                    add_step(
                        lanes,
                        &mut sums,
                        [rows[0][index], rows[1][index], rows[2][index], rows[3][index]],
                        b,
                        first,
                    );
                }
            }
            for (row, sums) in sums.into_iter().enumerate() {
                let result = result[row * b.width + first * COLUMNS..][..N * COLUMNS]
                    .as_chunks_mut::<COLUMNS>()
                    .0;
                for (result, sums) in result.iter_mut().zip(sums) {
                    for (result, total) in result.iter_mut().zip(lanes.totals(sums)) {
                        *result += step * total as f32;
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn add_step<L: Lanes, const N: usize>(
    lanes: L,
    sums: &mut [[L::Sums; N]; ROWS],
    a: [Pair; ROWS],
    b: &[Pair],
    first: usize,
) {
    let b = &b.as_chunks().0[first..][..N];
    for row in 0..ROWS {
        for group in 0..N {
            sums[row][group] = lanes.add(sums[row][group], a[row], &b[group]);
        }
    }
}

#[cfg(test)]
mod tests {
    use ndarray::Array2;
    use rand::RngExt;

    use super::*;
    use crate::math::flat;
    use crate::math::random::Key;

    /// The results of every variant that this CPU can run.
    fn variants(length: usize, a: &Fixed, b: &Fixed, is_transposed: bool) -> Vec<Vec<f32>> {
        let with = |run: &dyn Fn(Product)| {
            let mut result = vec![1.0; length];
            run(Product { result: &mut result, a, b, is_transposed });
            result
        };
        let results = [with(&|product| product.run_with(Portable))].into_iter();
        #[cfg(target_arch = "x86_64")]
        let results = results
            .chain(x86::Avx2::detect().map(|lanes| with(&|product| lanes.run(product))))
            .chain(x86::Vnni::detect().map(|lanes| with(&|product| lanes.run(product))));
        results.collect()
    }

    #[test]
    fn every_variant_gives_the_same_bits_close_to_the_float_product_even_at_the_extremes() {
        let mut stream = Key::new(0).stream();
        for (case, (rows, terms, columns)) in
            [(16, 2, 16), (32, 96, 48), (16, 130, 64), (48, 6, 96), (16, 1000, 80)]
                .into_iter()
                .cycle()
                .take(10)
                .enumerate()
        {
            let mut draw = || if case < 5 { stream.random_range(-3.0..3.0) } else { -3.0f32 };
            let a = Array2::from_shape_simple_fn((rows, terms), &mut draw);
            let b = Array2::from_shape_simple_fn((terms, columns), &mut draw);
            let [mut left, mut turned, mut right] = [(); 3].map(|()| Fixed::default());
            left.pair_columns(flat(&a), terms, Scale::new(3.0, terms));
            turned.transpose(&left, rows);
            right.pair_rows(flat(&b), columns, Scale::new(3.0, terms));

            let mut results = variants(rows * columns, &left, &right, false);
            results.extend(variants(rows * columns, &turned, &right, true));
            assert!(results.iter().all(|result| *result == results[0]));
            for (found, expected) in results[0].iter().zip(a.dot(&b) + 1.0) {
                assert!(
                    (found - expected).abs() < 2e-4 * terms as f32 + 1e-3,
                    "{found} against {expected}"
                );
            }
        }
    }
}
