//! Drawing images from an RBM or a deep belief network.

use ndarray::Array2;
use retinula_kernel::Shape;

use super::{Annealing, Machine};
use crate::layers::Settings;
use crate::math::draws::states;
use crate::math::random::Key;
use crate::model::Model;
use crate::train::Visible;
use crate::{Error, Result, picture, train};

/// Images that a model has drawn.
pub struct Samples {
    /// The shape of each.
    pub shape: Shape,
    /// One row each: the pixels' means given the drawn hidden states, on a scale from 0 to 1.
    pub rows: Array2<f32>,
    /// Whether they are patches, which may be contrast-normalized and then have no such scale.
    pub are_patches: bool,
}

/// Draws from the model's lowest `rbm` layers, or patches from a lowest `patch-rbm`. Each sample has
/// its own chain in the top RBM, which is annealed for half of the steps.
pub fn sample(model: &Model, count: usize, steps: usize, seed: u64) -> Result<Samples> {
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
    let annealing = Annealing { chains: count, steps: steps.div_ceil(2) };
    let last = top.anneal(annealing, steps / 2, key, |hidden, _| hidden).into_iter().flatten();
    let hidden = Array2::from_shape_vec((count, top.hidden_bias.len()), last.collect())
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
