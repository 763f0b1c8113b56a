//! How well an `rbm` layer models some images.

use ndarray::{Array1, Axis};
use rayon::prelude::*;

use super::{Annealing, Estimate, Flips, Machine, probabilities};
use crate::data::Images;
use crate::layers::Settings;
use crate::math::draws::states;
use crate::math::random::Key;
use crate::model::Model;
use crate::progress::Bar;
use crate::train::Visible;
use crate::{Error, Result, math, train};

/// The images that one task scores.
const TASK_IMAGES: usize = 64;

/// One value an image, in nats unless stated. Binary units see a draw from each grey pixel.
pub struct Scores {
    /// Lower is likelier.
    pub free_energy: Array1<f64>,
    /// The mean squared distance of the input, from 0 to 1, from its mean-field reconstruction.
    pub reconstruction_error: Array1<f64>,
    /// For binary units, the sum of each one's log-probability given all others.
    pub pseudo_likelihood: Option<Array1<f64>>,
    /// If it was asked for: what is taken off the negated free energy to give the log-likelihood. For
    /// Gaussian units that is the density of the scaled or whitened inputs.
    pub log_partition: Option<Estimate>,
}

/// Scores the `rbm` layer at `index` on its inputs for these images.
pub fn score(
    model: &Model,
    index: usize,
    images: &Images,
    annealing: Option<Annealing>,
    seed: u64,
) -> Result<Scores> {
    let Some(layer) =
        model.layers.get(index).filter(|layer| matches!(layer.settings, Settings::Rbm(_)))
    else {
        let kinds =
            Vec::from_iter(model.layers.iter().map(|layer| layer.settings.name())).join(", ");
        return Err(Error::Setting(format!(
            "scores need an `rbm` layer, and layer {} is none; the model has: {kinds}",
            index + 1
        )));
    };
    let inputs = train::outputs(&model.layers[..index], images)?;
    let machine = Machine::of(layer, inputs.shape)?;
    let is_binary = machine.visible == Visible::Binary;
    let flips = is_binary.then(|| Flips::new(&machine));
    let dewhitening = (!is_binary).then(|| machine.whitening.inverse());

    let (key, bar) = (Key::new(seed).named("scores"), Bar::new("scoring", inputs.len()));
    let of_part = |part: std::ops::Range<usize>| {
        let (key, rows) = (key.at(part.start), inputs.floats(&Vec::from_iter(part)));
        let rows = if is_binary { states(rows, key.at(0)) } else { rows };
        let values = machine.values(rows.clone());
        let hidden_inputs = machine.hidden_inputs(&values);
        let pseudo = flips.as_ref().map(|flips| {
            let of = |row| flips.of(values.row(row), hidden_inputs.row(row), key.at(1).at(row));
            Array1::from_shape_fn(values.nrows(), of)
        });
        let mut again = machine.means(machine.visible_inputs(&probabilities(hidden_inputs)));
        if let Some(dewhitening) = &dewhitening {
            again = dewhitening(again * &machine.sigma);
        }
        let errors =
            (again - &rows).pow2().mean_axis(Axis(1)).expect("some values").mapv(f64::from);
        bar.advance(rows.nrows());
        [machine.free_energy(&values), errors, pseudo.unwrap_or_default()]
    };
    let parts: Vec<_> =
        math::split(inputs.len(), TASK_IMAGES).into_par_iter().map(of_part).collect();
    drop(bar);
    let [free_energy, reconstruction_error, pseudo] =
        [0, 1, 2].map(|score| parts.iter().flat_map(|part| &part[score]).copied().collect());

    let log_sigma = machine.sigma.ln().mapv(f64::from).sum();
    let log_partition = annealing.map(|annealing| machine.log_partition(annealing, seed));
    let log_partition =
        log_partition.map(|found| Estimate { value: found.value + log_sigma, ..found });
    Ok(Scores {
        free_energy,
        reconstruction_error,
        pseudo_likelihood: is_binary.then_some(pseudo),
        log_partition,
    })
}
