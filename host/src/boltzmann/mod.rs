//! A trained RBM as a distribution, in floats: its free energy, its likelihood and its samples.

mod anneal;
mod flips;
mod sample;
mod score;

pub use anneal::{Annealing, Estimate};
pub(crate) use flips::Flips;
use ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis};
use rayon::prelude::*;
use retinula_kernel::Shape;
pub use sample::{Samples, Start, sample};
pub use score::{Scores, score};

use crate::layers::Settings;
use crate::math::fixed::COLUMNS;
use crate::math::linalg::product;
use crate::math::random::Key;
use crate::math::simd::{self, logistic, softplus};
use crate::math::{draws, flat, flat_mut, transposed};
use crate::model::Layer;
use crate::network::VisibleUnits;
use crate::ranks::Ranks;
use crate::tensors::{Share, Tensors};
use crate::train::Visible;
use crate::train::cd::Schedule;
use crate::train::whitening::Whitening;
use crate::{Error, Result};

/// An RBM whose energy is `-hᵀ W v - cᵀ h`, plus `-bᵀ v` for binary visible units or `‖v - b‖² / 2`
/// for Gaussian ones. Those are the layer's whitened inputs over σ.
pub struct Machine<'a> {
    /// The kind of the visible units.
    pub visible: Visible,
    /// `W`, with one row a hidden unit.
    pub weights: ArrayView2<'a, f32>,
    /// `c`
    pub hidden_bias: Array1<f32>,
    /// `b`
    pub visible_bias: Array1<f32>,
    /// The shape of the visible units: the layer's input, or a patch of it.
    pub shape: Shape,
    pub(crate) sigma: Array1<f32>,
    pub(crate) whitening: Whitening,
    /// The visible biases that match the data if there are no weights.
    resting_bias: Array1<f32>,
}

impl<'a> Machine<'a> {
    /// The RBM of an `rbm` or `patch-rbm` layer that takes this input.
    pub fn of(layer: &'a Layer, input: Shape) -> Result<Self> {
        let (schedule, shape) = match &layer.settings {
            Settings::Rbm(settings) => (settings.schedule(), input),
            Settings::PatchRbm(settings) => {
                (settings.schedule(), settings.window(input).patch(input))
            }
            other => return Err(Error::Setting(format!("a `{}` layer is no RBM", other.name()))),
        };
        let (tensors, hidden, values) = (&layer.tensors, schedule.hidden, shape.values());
        let (weights, whitening) =
            (tensors.get("weights", (hidden, values))?, Whitening::load(tensors, values)?);
        let mut hidden_bias = tensors.get("hidden_bias", hidden)?.to_owned();
        let mut visible_bias = tensors.get("visible_bias", values)?.to_owned();
        if schedule.visible == Visible::Binary {
            hidden_bias -= &weights.dot(&whitening.mean);
        }
        if tensors.has("hidden_centre") {
            visible_bias -= &tensors.get("hidden_centre", hidden)?.dot(&weights);
        }
        Ok(Self {
            visible: schedule.visible,
            weights,
            hidden_bias,
            visible_bias,
            shape,
            sigma: sigma(&schedule, tensors, values)?,
            resting_bias: schedule.resting_bias(&whitening.mean),
            whitening,
        })
    }

    /// The weights and biases that give the hidden units' inputs from centred, whitened values.
    pub(crate) fn encoder(
        schedule: &Schedule,
        tensors: &Tensors,
        values: usize,
    ) -> Result<(Array2<f32>, Array1<f32>)> {
        let gains = sigma(schedule, tensors, values)?.recip();
        let weights = &tensors.get("weights", (schedule.hidden, values))? * &gains;
        Ok((weights, tensors.get("hidden_bias", schedule.hidden)?.to_owned()))
    }

    /// The visible units' values for inputs from 0 to 1, both as rows.
    pub fn values(&self, inputs: Array2<f32>) -> Array2<f32> {
        match self.visible {
            Visible::Binary => inputs,
            Visible::Gaussian => self.whitening.apply(inputs) / &self.sigma,
        }
    }

    /// The inputs that values stand for. It undoes [`Self::values`].
    pub fn inputs(&self, values: Array2<f32>) -> Array2<f32> {
        match self.visible {
            Visible::Binary => values,
            Visible::Gaussian => self.whitening.inverse()(values * &self.sigma),
        }
    }

    /// The hidden units' probabilities, given rows of inputs.
    pub(crate) fn encode(&self, inputs: Array2<f32>) -> Array2<f32> {
        probabilities(self.hidden_inputs(&self.values(inputs)))
    }

    /// The inputs' means, given rows of hidden states or probabilities.
    pub(crate) fn decode(&self, hidden: &Array2<f32>) -> Array2<f32> {
        self.inputs(self.means(self.visible_inputs(hidden)))
    }

    /// The visible units on the scale of the inputs, which must not be whitened.
    pub(crate) fn visible_units(&self) -> VisibleUnits {
        let to_inputs = |values: &Array1<f32>| {
            self.inputs(values.clone().insert_axis(Axis(0))).remove_axis(Axis(0))
        };
        let variance =
            || (to_inputs(&Array1::ones(self.sigma.len())) - &self.whitening.mean).pow2();
        VisibleUnits {
            bias: to_inputs(&self.visible_bias),
            variance: (self.visible == Visible::Gaussian).then(variance),
        }
    }

    /// `-ln Σ exp(-energy)` over all hidden states, for each row.
    pub fn free_energy(&self, values: &Array2<f32>) -> Array1<f64> {
        let inputs = self.hidden_inputs(values);
        let rows = values.rows().into_iter().zip(inputs.rows());
        rows.map(|(values, inputs)| {
            self.visible_energy(values, &self.visible_bias) - softplus_sum(flat(&inputs), 1.0)
        })
        .collect()
    }

    fn visible_energy(&self, values: ArrayView1<f32>, bias: &Array1<f32>) -> f64 {
        f64::from(match self.visible {
            Visible::Binary => -simd::sum_pairs(flat(&values), flat(bias), |v, b| v * b),
            Visible::Gaussian => {
                simd::sum_pairs(flat(&values), flat(bias), |v, b| 0.5 * (v - b) * (v - b))
            }
        })
    }

    fn hidden_inputs(&self, values: &Array2<f32>) -> Array2<f32> {
        product(values.view(), self.weights.t()) + &self.hidden_bias
    }

    /// Draws the hidden states, given the visible values.
    pub(crate) fn draw_hidden(&self, values: &Array2<f32>, key: Key) -> Array2<f32> {
        draws::states(probabilities(self.hidden_inputs(values)), key)
    }

    fn visible_inputs(&self, hidden: &Array2<f32>) -> Array2<f32> {
        product(hidden.view(), self.weights) + &self.visible_bias
    }

    /// The visible units' means, given their inputs.
    fn means(&self, inputs: Array2<f32>) -> Array2<f32> {
        if self.visible == Visible::Binary { probabilities(inputs) } else { inputs }
    }

    /// Draws the visible units, given their inputs.
    fn draw_visible(&self, mut inputs: Array2<f32>, key: Key) -> Array2<f32> {
        if self.visible == Visible::Binary {
            return draws::states(probabilities(inputs), key);
        }
        let mut noise = vec![0.0; inputs.len().next_multiple_of(2)];
        draws::normals(&mut key.stream(), &mut noise);
        simd::update(flat_mut(&mut inputs), &noise, |value, noise| *value += noise);
        inputs
    }

    fn resting_inputs(&self, rows: usize) -> Array2<f32> {
        self.resting_bias
            .view()
            .insert_axis(Axis(0))
            .select(Axis(0), &vec![0; rows])
            .as_standard_layout()
            .into_owned()
    }
}

/// The hidden units' probabilities for centred, whitened rows, from weights that ranks may share.
pub(crate) fn hidden_probabilities(
    schedule: &Schedule,
    tensors: &Tensors,
    rows: Array2<f32>,
    ranks: Ranks,
) -> Result<Array2<f32>> {
    let (hidden, (count, values)) = (schedule.hidden, rows.dim());
    let (rows, (_, weights)) =
        (rows / sigma(schedule, tensors, values)?, tensors.own_rows("weights", (hidden, values))?);
    // Shares start at multiples of this, so each product is the same on any rank.
    let parts = weights.axis_chunks_iter(Axis(0), COLUMNS).into_par_iter();
    let own: Vec<f32> = parts.flat_map_iter(|weights| product(weights, rows.t())).collect();
    let all = Share::holders(tensors.share("weights"), ranks).gather(&own);
    let inputs = transposed(&Array2::from_shape_vec((hidden, count), all).expect("all shares"));
    Ok(probabilities(inputs + tensors.get("hidden_bias", hidden)?))
}

fn sigma(schedule: &Schedule, tensors: &Tensors, values: usize) -> Result<Array1<f32>> {
    if !tensors.has("sigma") {
        return Ok(Array1::from_elem(values, schedule.sigma));
    }
    let sigma = tensors.get("sigma", values)?;
    match sigma.iter().all(|&sigma| sigma > 0.0) {
        true => Ok(sigma.to_owned()),
        false => Err(Error::Model("`sigma` is not all above 0".into())),
    }
}

fn softplus_sum(inputs: &[f32], gain: f32) -> f64 {
    let sum = |part: &[f32]| {
        simd::sum_pairs(
            part,
            part,
            #[inline(always)]
            move |input, _| softplus(gain * input),
        )
    };
    inputs.chunks(512).map(sum).map(f64::from).sum()
}

fn probabilities(mut inputs: Array2<f32>) -> Array2<f32> {
    simd::change(flat_mut(&mut inputs), logistic);
    inputs
}
