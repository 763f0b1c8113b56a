//! Logistic layers under a softmax, and backpropagation through them (Krizhevsky 2009, appendix B).

use faer::Accum;
use ndarray::{Array1, Array2, Axis};

use crate::fit::directions::Directions;
use crate::fit::softmax::{Score, logits_to_errors};
use crate::math::flat_mut;
use crate::math::linalg::{par_multiply, par_product};
use crate::math::random::Key;
use crate::math::simd::{self, logistic};
use crate::network::Affine;

/// The principal directions of a layer's input that its steps are evened out over.
const DIRECTIONS: usize = 64;

/// The hidden layers, lowest first, and then the head.
#[derive(Clone)]
pub struct Net(pub Vec<Affine>);

impl Net {
    /// Each layer's input, and then the logits, with one row an example.
    pub fn forward(&self, rows: Array2<f32>) -> Vec<Array2<f32>> {
        let mut values = vec![rows];
        for (index, Affine { weights, centre, bias }) in self.0.iter().enumerate() {
            let centred = &values[index] - centre;
            // With the units as rows, there is work for all threads.
            let columns = par_product(weights.view(), centred.t());
            let mut outputs = crate::math::transposed(&columns) + bias;
            if index + 1 < self.0.len() {
                simd::change(flat_mut(&mut outputs), logistic);
            }
            values.push(outputs);
        }
        values
    }

    /// The score of what [`Self::forward`] gave, and the loss's gradient at each layer's sums.
    pub fn backward(&self, values: &[Array2<f32>], labels: &[usize]) -> (Score, Vec<Array2<f32>>) {
        let (score, errors) = errors(values[self.0.len()].clone(), labels);
        let mut slopes = vec![errors];
        for (layer, inputs) in self.0.iter().zip(values).skip(1).rev() {
            let mut below = par_product(slopes[0].view(), layer.weights.view());
            below.zip_mut_with(inputs, |slope, &unit| *slope *= unit * (1.0 - unit));
            slopes.insert(0, below);
        }
        (score, slopes)
    }

    /// Moves each layer's centre to the mean of its inputs among `values`, and keeps its function.
    pub fn recentre(&mut self, values: &[Array2<f32>]) {
        for (layer, inputs) in self.0.iter_mut().zip(values) {
            let mean = inputs.mean_axis(Axis(0)).expect("some inputs");
            layer.bias += &layer.weights.dot(&(&mean - &layer.centre));
            layer.centre = mean;
        }
    }

    /// Moves this share of the way to `other`, which has the same centres.
    pub fn approach(&mut self, other: &Self, share: f32) {
        let blend = move |own: &mut f32, other: &f32| *own += share * (other - *own);
        for (own, other) in self.0.iter_mut().zip(&other.0) {
            ndarray::Zip::from(&mut own.weights).and(&other.weights).par_for_each(blend);
            own.bias.zip_mut_with(&other.bias, blend);
        }
    }
}

/// The score of logits, and the loss's gradient at them.
pub fn errors(mut logits: Array2<f32>, labels: &[usize]) -> (Score, Array2<f32>) {
    let mut score = Score::default();
    for (mut logits, &label) in logits.rows_mut().into_iter().zip(labels) {
        logits_to_errors(flat_mut(&mut logits), label, &mut score);
    }
    (score, logits)
}

/// Gradient descent for one layer, with steps that do not depend on the scale of its inputs or slopes.
///
/// Inputs are centred and partly whitened, and each unit's slopes are divided by their usual size. So
/// a step changes the sums for an example by up to about the rate times its slope over that size.
pub struct Descent {
    directions: Directions,
    /// Each unit's recent mean squared slope.
    squares: Array1<f32>,
}

impl Descent {
    /// For inputs like these, as rows, at whose mean the layer has its centre.
    pub fn new(layer: &Affine, inputs: &Array2<f32>, key: Key) -> Self {
        let directions = Directions::new((inputs - &layer.centre).view(), DIRECTIONS, key);
        Self { directions, squares: Array1::zeros(0) }
    }

    pub fn step(
        &mut self,
        layer: &mut Affine,
        inputs: &Array2<f32>,
        slopes: Array2<f32>,
        rate: f32,
    ) {
        let squares = slopes.pow2().mean_axis(Axis(0)).expect("some examples");
        self.squares =
            if self.squares.is_empty() { squares } else { &self.squares * 0.9 + squares * 0.1 };
        let floor = 0.1 * self.squares.mean().unwrap_or(0.0) + 1e-20;
        let slopes = slopes / (&self.squares + floor).sqrt();

        let (centred, floor) = (inputs - &layer.centre, 1e-3 * self.directions.largest() + 1e-12);
        let evened = self.directions.scale(centred.clone(), |variance| (variance + floor).recip());
        let length = (&centred * &evened).sum() / inputs.nrows() as f32;
        // With few inputs, the examples' steps pile up in the same directions.
        let slopes = slopes * (-rate / length.max(inputs.nrows() as f32));
        par_multiply(layer.weights.view_mut(), Accum::Add, slopes.t(), evened.view());
        layer.bias += &slopes.sum_axis(Axis(0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::train::cd::random_weights;

    #[test]
    fn backpropagation_matches_finite_differences() {
        let random = |rows, columns, seed| random_weights(rows, columns, 1.0, Key::new(seed));
        let layer = |[inputs, units]: [usize; 2]| Affine {
            weights: random(units, inputs, units as u64),
            centre: random(1, inputs, 10).remove_axis(Axis(0)) * 0.3,
            bias: random(1, units, 11).remove_axis(Axis(0)),
        };
        let net = Net([[5, 7], [7, 4], [4, 3]].map(layer).into());
        let (rows, labels) = (random(6, 5, 12), [0, 1, 2, 2, 1, 0]);
        let values = net.forward(rows.clone());
        let (_, slopes) = net.backward(&values, &labels);

        for (index, slopes) in slopes.iter().enumerate() {
            let gradient = slopes.t().dot(&(&values[index] - &net.0[index].centre));
            for (place, &found) in gradient.indexed_iter() {
                let loss = |change: f32| {
                    let mut net = net.clone();
                    net.0[index].weights[place] += change;
                    errors(net.forward(rows.clone()).pop().unwrap(), &labels).0.loss
                };
                let expected = (loss(0.01) - loss(-0.01)) / 0.02;
                assert!((f64::from(found) - expected).abs() < 1e-3, "{found} against {expected}");
            }
        }
    }
}
