//! Images as a model's lowest layers reconstruct them.

use std::iter::zip;

use ndarray::{Array2, Array3, ArrayView2, Axis, concatenate, s};
use retinula_kernel::Shape;

use super::{cube, factor, signed_levels};
use crate::boltzmann::Machine;
use crate::data::Images;
use crate::layers::Settings;
use crate::math::flat;
use crate::model::Model;
use crate::network::{Patches, Stage};
use crate::rtn::Rtn;
use crate::{Result, train};

/// A row of inputs, and then a row for each layer that reconstructs them, in levels from 0 to 255.
pub type Rows = Vec<Vec<Array3<f32>>>;

/// From the lowest `rbm` layers, the lowest `cfa` layers, or a first `patch-rbm` layer.
pub fn of_model(model: &Model, images: &Images) -> Result<Rows> {
    let rebuilt = match model.layers[0].settings {
        Settings::Cfa(_) => {
            let rows = factor::reconstructions(model, images)?;
            let levels =
                |row: &Vec<Array3<f32>>| row.iter().map(|map| signed_levels(map.view())).collect();
            return Ok(rows.iter().map(levels).collect());
        }
        Settings::PatchRbm(_) => from_patches(model, images)?,
        _ => from_stack(model, images)?,
    };
    let rebuilt = rebuilt.mapv(|value| (255.0 * value).clamp(0.0, 255.0));
    Ok(under_inputs(images, rebuilt.view()))
}

/// From the lowest RBMs that have their visible halves, as a chip computes it.
pub fn on_chip(rtn: &Rtn, images: &Images) -> Result<Rows> {
    let traces = images.bytes.outer_iter().map(|pixels| rtn.trace(flat(&pixels)));
    let traces = traces.collect::<Result<Vec<_>>>()?;
    let outputs = rtn.model().layers().map(|layer| layer.output.values());
    let sizes = Vec::from_iter([images.shape.values()].into_iter().chain(outputs));
    let mut scratch = rtn.scratch();
    let mut descend = |top: usize, trace: &[Vec<u8>]| {
        (0..=top).try_rfold(trace[top][..sizes[top + 1]].to_vec(), |hidden, layer| {
            let mut visible = vec![0; sizes[layer]];
            rtn.model().reconstruct(layer, &hidden, &mut visible, &mut scratch).ok()?;
            Some(visible)
        })
    };
    let rows = (0..sizes.len() - 1).map_while(|top| {
        traces.iter().map(|trace| descend(top, trace)).collect::<Option<Vec<_>>>()
    });
    let levels = Vec::from_iter(rows.flatten().flatten().map(f32::from));
    let rebuilt = ArrayView2::from_shape((levels.len() / sizes[0], sizes[0]), &levels);
    Ok(under_inputs(images, rebuilt.expect("whole images")))
}

/// `rebuilt` has all images for one layer after another.
fn under_inputs(images: &Images, rebuilt: ArrayView2<f32>) -> Rows {
    let cubes = |rows: ArrayView2<f32>| {
        rows.outer_iter().map(|row| cube(row.to_vec(), images.shape)).collect()
    };
    let inputs = cubes(images.bytes.mapv(f32::from).view());
    [inputs].into_iter().chain(rebuilt.axis_chunks_iter(Axis(0), images.len()).map(cubes)).collect()
}

/// Up through the probabilities of the lowest RBMs, and down again from each.
fn from_stack(model: &Model, images: &Images) -> Result<Array2<f32>> {
    let (mut rows, mut shape) = (images.bytes.mapv(Images::float), images.shape);
    let mut stack = Vec::new();
    for layer in model.layers.iter().take_while(|layer| matches!(layer.settings, Settings::Rbm(_)))
    {
        let machine = Machine::of(layer, shape)?;
        rows = machine.encode(rows);
        shape = Shape::new(1, 1, rows.ncols() as u32);
        stack.push((machine, rows.clone()));
    }
    Ok(stack.iter().rfold(Array2::zeros((0, shape.values())), |above, (machine, own)| {
        machine.decode(&concatenate![Axis(0), *own, above].as_standard_layout().into_owned())
    }))
}

/// The mean of overlapping patches. Each gets back any mean and contrast that the layer took from
/// it.
fn from_patches(model: &Model, images: &Images) -> Result<Array2<f32>> {
    let (layer, input) = (&model.layers[0], images.shape);
    let network = train::network(&model.layers[..1], input)?;
    let Some((_, Stage::Conv(conv))) = network.stages.first() else {
        unreachable!("a `patch-rbm` layer starts with its filters")
    };
    let (patches @ Patches { window, .. }, machine) = (conv.patches, Machine::of(layer, input)?);
    let starts = |side: u32, size: u32| {
        let last = (side - size) as usize;
        (0..last).step_by((size as usize / 2).max(1)).chain([last])
    };
    let in_image = starts(input.height, window.height)
        .flat_map(|y| starts(input.width, window.width).map(move |x| input.offset(y, x)));
    let corners =
        Vec::from_iter(in_image.flat_map(|corner| {
            (0..images.len()).map(move |image| image * input.values() + corner)
        }));

    let raw = Patches { contrast: None, ..patches }.gather(flat(&images.bytes), &corners);
    let seen = patches.gather(flat(&images.bytes), &corners);
    let rebuilt = machine.decode(&machine.encode(seen.clone()));
    let run = machine.shape.row_values();
    let [mut sums, mut counts] = [(); 2].map(|()| ndarray::Array1::zeros(images.bytes.len()));
    for (index, &corner) in corners.iter().enumerate() {
        let [raw, seen, rebuilt] = [&raw, &seen, &rebuilt].map(|rows| rows.row(index));
        let gain = raw.std(0.0) / seen.std(0.0).max(1e-6);
        let patch = (&rebuilt - &seen) * if patches.contrast.is_some() { gain } else { 1.0 };
        let shift = patch.mean().filter(|_| patches.contrast.is_some()).unwrap_or(0.0);
        let patch = patch - shift + raw;
        for (y, line) in zip(0.., patch.exact_chunks(run)) {
            let start = corner + input.offset(y, 0);
            sums.slice_mut(s![start..start + run]).scaled_add(1.0, &line);
            counts.slice_mut(s![start..start + run]).map_inplace(|count| *count += 1.0);
        }
    }
    Ok((sums / counts).into_shape_with_order(images.bytes.dim()).expect("whole images"))
}
