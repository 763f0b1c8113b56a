//! Drawing images from an RBM or a deep belief network.

use std::ops::Range;

use ndarray::Array2;
use rayon::prelude::*;
use retinula_kernel::Shape;

use super::anneal::TASK_CHAINS;
use super::{Annealing, Machine};
use crate::layers::Settings;
use crate::math::draws::states;
use crate::math::random::Key;
use crate::model::Model;
use crate::train::Visible;
use crate::{Error, Result, math, picture, train};

/// Images that a model has drawn.
pub struct Samples {
    /// The shape of each.
    pub shape: Shape,
    /// One row each: the pixels' means given the drawn hidden states, on a scale from 0 to 1.
    pub rows: Array2<f32>,
    /// Whether they are patches, which may be contrast-normalized and then have no such scale.
    pub are_patches: bool,
}

/// Where the chains start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Start {
    /// At the hidden states of training images, if the model has them.
    #[default]
    Data,
    /// At independent units, from which they are annealed. This shows the model's own distribution.
    Noise,
}

/// Draws from the model's lowest `rbm` layers, or patches from a lowest `patch-rbm`. Each sample has
/// its own chain in the top RBM. `steps` is 100 from the data if unset, and 2,000 from noise.
pub fn sample(
    model: &Model,
    count: usize,
    start: Start,
    steps: Option<usize>,
    seed: u64,
) -> Result<Samples> {
    let depth =
        model.layers.iter().take_while(|layer| matches!(layer.settings, Settings::Rbm(_))).count();
    let machine = |index: usize| {
        Machine::of(
            &model.layers[index],
            train::network(&model.layers[..index], model.input.shape)?.output(),
        )
    };
    let mut machines = (0..depth.max(1)).rev().map(machine);
    let top = machines.next().expect("a layer").map_err(|error| {
        Error::Setting(format!(
            "{error}; samples need a model that starts with an `rbm` or `patch-rbm` layer"
        ))
    })?;
    let shape = if depth == 0 { top.shape } else { model.input.shape };
    picture::check_sheet(count, shape)?;
    let key = Key::new(seed).named("samples");
    let (tensors, units) = (&model.layers[depth.max(1) - 1].tensors, top.hidden_bias.len());
    let stored = tensors.rows("example_states");
    let parts = if start == Start::Data && stored > 0 {
        let states = tensors.get("example_states", (stored, units))?;
        let of_chains = |chains: Range<usize>| {
            let starts = Array2::from_shape_fn((chains.len(), units), |(row, unit)| {
                states[[(chains.start + row) % stored, unit]]
            });
            top.run(starts, steps.unwrap_or(100), key.at(chains.start))
        };
        math::split(count, TASK_CHAINS).into_par_iter().map(of_chains).collect()
    } else {
        let annealing = Annealing { chains: count, steps: steps.unwrap_or(2000) };
        top.anneal(annealing, key, |hidden, _| hidden)
    };
    let hidden = Array2::from_shape_vec((count, units), parts.into_iter().flatten().collect())
        .expect("a row a chain");

    let down =
        |machine: &Machine, hidden| machine.inputs(machine.means(machine.visible_inputs(&hidden)));
    let (mut rows, mut visible) = (down(&top, hidden), top.visible);
    for (index, machine) in machines.enumerate() {
        let machine = machine?;
        let hidden = if visible == Visible::Binary {
            states(rows, key.named("down").at(index))
        } else {
            rows
        };
        (rows, visible) = (down(&machine, hidden), machine.visible);
    }
    Ok(Samples { shape, rows, are_patches: depth == 0 })
}

impl Machine<'_> {
    /// The hidden states after this many Gibbs steps.
    fn run(&self, hidden: Array2<f32>, steps: usize, key: Key) -> Array2<f32> {
        (0..steps).fold(hidden, |hidden, step| {
            let values = self.draw_visible(self.visible_inputs(&hidden), key.at(2 * step));
            self.draw_hidden(&values, key.at(2 * step + 1))
        })
    }
}
