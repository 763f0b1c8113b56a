//! Rounding rows of weights, and the steps from their sums to bytes.
//!
//! Each row of weights gets its own step, which puts its largest weight at 127. The step is coarser
//! where a sum could otherwise overflow 32 bits.

use std::iter::zip;

use ndarray::ArrayView1;
use retinula_kernel::format::{Quad, Rescale, TABLE_LEN};
use zerocopy::IntoBytes;

use super::Bits;
use crate::network::{Affine, Curve};

/// The logistic function's table covers -8 to 8, beyond which it rounds to 0 and 255 anyway.
const LOGISTIC_REACH: f64 = 8.0;
/// A bound for each of a row's sum and bias. Rounding can double a small weight, and 2³¹ holds both.
pub const SUM_LIMIT: f64 = (1u32 << 29) as f64;
/// The least scale that a multiplier holds to 8 significant bits.
const LEAST_SCALE: f64 = 1.0 / (1 << (Rescale::SHIFT - 8)) as f64;

/// The integers that a matrix multiplies.
#[derive(Clone, Copy)]
pub struct Inputs {
    /// The float that 1 stands for.
    pub step: f64,
    pub largest: f64,
}

impl Inputs {
    pub const BYTES: Self = Self { step: 1.0 / 255.0, largest: 255.0 };
}

/// The integers that a channel's response is rounded to: `response / step + zero`.
#[derive(Clone, Copy)]
pub struct Levels {
    pub step: f64,
    pub zero: f64,
}

/// A curve's levels, and its table over them if it needs one.
pub fn activation(curve: Curve) -> (Levels, Vec<u8>) {
    let entries = TABLE_LEN as f64;
    let levels = match curve {
        Curve::Relu => return (Levels { step: 1.0 / 255.0, zero: 0.0 }, Vec::new()),
        Curve::Root => Levels { step: 1.0 / (entries - 1.0), zero: 0.0 },
        Curve::Logistic => Levels { step: 2.0 * LOGISTIC_REACH / entries, zero: entries / 2.0 },
    };
    let entry = |level| {
        (255.0 * curve.at(((level as f64 - levels.zero) * levels.step) as f32)).round() as u8
    };
    (levels, (0..TABLE_LEN).map(entry).collect())
}

/// The finest step that a row's integer sum can stand for.
pub fn sum_step(row: ArrayView1<f32>, bias: f64, inputs: Inputs) -> f64 {
    let sizes = row.iter().map(|weight| f64::from(weight.abs()) * inputs.step);
    let (largest, total) =
        sizes.fold((0.0, 0.0), |(largest, total), size| (size.max(largest), total + size));
    // Where fewer than 127 levels fit, the largest weight still falls exactly on one.
    let finest = (total * inputs.largest).max(bias.abs()) / SUM_LIMIT;
    let levels = (largest / finest).floor().min(127.0);
    if levels >= 1.0 && largest > 0.0 { largest / levels } else { finest }
}

/// Packed weights, and one rescaling an output channel.
pub struct Matrix {
    pub quads: Vec<Quad>,
    pub rescales: Vec<Rescale>,
    /// What 1 in each row's sum stands for.
    pub steps: Vec<f64>,
}

impl Matrix {
    /// With two `channels` a row, the second has the row negated.
    pub fn new(affine: &Affine, inputs: Inputs, channels: &[Levels], bits: Bits) -> Self {
        let channels = channels.chunks(channels.len() / affine.bias.len());
        let round = |((row, &bias), channels): ((ArrayView1<f32>, &f32), &[Levels])| {
            let least = channels.iter().map(|levels| levels.step * LEAST_SCALE).fold(0.0, f64::max);
            let (grain, widening) =
                if bits == Bits::Four { (16.0, 127.0 / 112.0) } else { (1.0, 1.0) };
            let step = (widening * sum_step(row, bias.into(), inputs)).max(least);
            let level = |&weight| grain * (f64::from(weight) * inputs.step / step / grain).round();
            (Vec::from_iter(row.iter().map(|weight| level(weight) as i8)), step)
        };
        let (mut rows, steps): (Vec<_>, Vec<_>) =
            zip(zip(affine.weights.rows(), &affine.bias), channels.clone()).map(round).unzip();
        if bits == Bits::Four {
            // A negative weight borrows 1 from the row before it, which the high nibbles alone do not repay.
            for [first, second] in rows.as_chunks_mut().0 {
                zip(first, second).for_each(|(a, b)| *a += i8::from(*b < 0));
            }
        }

        let mut rescales = Vec::new();
        for ((row, &step), (&bias, channels)) in
            zip(zip(&rows, &steps), zip(&affine.bias, channels))
        {
            let products = zip(row, &affine.centre);
            let at_centre =
                products.fold(0.0, |sum, (&q, &x)| sum + f64::from(q) * f64::from(x) / inputs.step);
            let largest_sum = row.iter().map(|q| f64::from(q.abs())).sum::<f64>() * inputs.largest;
            for (levels, sign) in channels.iter().zip([1.0, -1.0]) {
                let bias = f64::from(bias) / step - sign * at_centre;
                rescales.push(rescale(bias, largest_sum, step / levels.step, levels.zero));
            }
        }
        Self { quads: pack(&rows), rescales, steps }
    }

    pub fn body(&self, record: &[u8], table: &[u8]) -> Vec<u8> {
        [record, self.rescales.as_bytes(), table, self.quads.as_bytes()].concat()
    }
}

/// `(sum + bias) * scale + zero`, rounded to nearest. A scale too steep for the multiplier, or one
/// that could overflow the result, is lowered; the output is then all but a step function anyway.
pub fn rescale(bias: f64, largest_sum: f64, scale: f64, zero: f64) -> Rescale {
    let unit = f64::from(1 << Rescale::SHIFT);
    let steepest = f64::from(i32::MAX - TABLE_LEN as i32) / (largest_sum + bias.abs() + 1.0);
    let multiplier = (scale.min(steepest) * unit) as i32;
    let bias = bias + (zero + 0.5) * unit / f64::from(multiplier);
    Rescale { bias: bias.round() as i64 as i32, multiplier }
}

/// Lays rows of weights out as the kernel reads them.
pub fn pack(rows: &[Vec<i8>]) -> Vec<Quad> {
    let steps = rows.first().map_or(0, |row| row.len().div_ceil(2));
    let pair = |row: usize, step: usize| {
        [0, 1].map(|i| rows.get(row).and_then(|row| row.get(2 * step + i)).copied().unwrap_or(0))
    };
    let quads = |row| (0..steps).map(move |step| Quad::new(pair(row, step), pair(row + 1, step)));
    (0..rows.len()).step_by(2).flat_map(quads).collect()
}
