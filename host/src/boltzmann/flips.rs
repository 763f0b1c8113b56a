//! The pseudo-likelihood of binary units, from what flipping each does to the free energy.
//!
//! Turning a visible unit on multiplies an image's probability by `q + p e^w` for each hidden unit,
//! where that is on with probability `p = 1 - q`. Turning it off gives `(p + q e^w) / e^w`. So the
//! exponentials are shared by all images, and many factors by one logarithm.

use ndarray::{Array1, Array2, ArrayView1, Axis};

use super::Machine;
use crate::data::Images;
use crate::math::draws::states;
use crate::math::random::Key;
use crate::math::simd::{self, logistic, softplus};
use crate::math::{flat, flat_mut, transposed};

/// It is exact up to this many values an image, and otherwise from as many at random.
const MOST_FLIPS: usize = 1024;
/// A product's logarithm stays within this, so that it is a normal float.
const REACH: f32 = 80.0;

pub struct Flips<'a> {
    machine: &'a Machine<'a>,
    /// `e^w`, with one row a visible unit.
    factors: Array2<f32>,
    /// Each visible unit's summed weights.
    sums: Array1<f32>,
    /// The products among which a row's factors are shared out.
    products: usize,
}

impl<'a> Flips<'a> {
    pub fn new(machine: &'a Machine<'a>) -> Self {
        let mut factors = transposed(&machine.weights);
        let depth = ((REACH / simd::largest(flat(&factors))) as usize).max(1);
        let (sums, hidden) = (factors.sum_axis(Axis(1)), factors.ncols());
        simd::change(flat_mut(&mut factors), simd::exp);
        let products = hidden.div_ceil(depth).next_multiple_of(64).min(hidden);
        Self { machine, factors, sums, products }
    }

    /// For one image, whose own bytes decide all draws.
    pub fn of_image(&self, image: &Images) -> f64 {
        let key = Key::new(crc32fast::hash(flat(&image.bytes)).into()).named("scores");
        let values = states(image.floats(&[0]), key.at(0));
        self.of(values.row(0), self.machine.hidden_inputs(&values).row(0), key.at(1))
    }

    /// For these states of the visible units, which give the hidden ones these inputs.
    pub fn of(&self, values: ArrayView1<f32>, inputs: ArrayView1<f32>, key: Key) -> f64 {
        let [on, off] = [1.0, -1.0].map(|sign| {
            let mut chances = inputs.to_vec();
            simd::change(&mut chances, move |input| logistic(sign * input));
            chances
        });
        let (flips, mut products) =
            (key.sample(values.len(), MOST_FLIPS), vec![0.0; self.products]);
        let terms = flips.iter().map(|&unit| {
            let (bias, row) = (self.machine.visible_bias[unit], self.factors.row(unit));
            let gain = match values[unit] == 0.0 {
                true => log_product(&off, &on, flat(&row), &mut products) + bias,
                false => log_product(&on, &off, flat(&row), &mut products) - self.sums[unit] - bias,
            };
            -f64::from(softplus(gain))
        });
        terms.sum::<f64>() * values.len() as f64 / flips.len() as f64
    }
}

/// `Σ ln(a + b c)`
fn log_product(a: &[f32], b: &[f32], c: &[f32], products: &mut [f32]) -> f32 {
    simd::vectorize(
        #[inline(always)]
        || {
            products.fill(1.0);
            let width = products.len();
            for ((a, b), c) in a.chunks(width).zip(b.chunks(width)).zip(c.chunks(width)) {
                for (((product, a), b), c) in products.iter_mut().zip(a).zip(b).zip(c) {
                    *product *= a + b * c;
                }
            }
        },
    );
    simd::sum_pairs(
        products,
        products,
        #[inline(always)]
        |product, _| simd::ln(product),
    )
}
