//! Pictures of `cfa` layers, with the upper ones brought down to the image plane (Chen et al. 2013,
//! section II-C).

use std::fmt::Write;
use std::iter::repeat;

use image::{Rgb, RgbImage};
use ndarray::{Array1, Array3, ArrayView3, Axis, s};
use retinula_kernel::{Shape, Window};

use super::{Album, MOST_FILTERS, MOST_IMAGES, cube, sheet, tile, wide_sheet};
use crate::data::Images;
use crate::factor::Dictionary;
use crate::factor::group::{deinterleave, residuals};
use crate::layers::Settings;
use crate::layers::cfa::{Activation, Learner};
use crate::model::{Layer, Model};
use crate::ranks::Ranks;
use crate::{Result, train};

/// The pixels a side of one switch in the usage matrix.
const SWITCH_SIDE: usize = 4;

/// Adds the pictures of the model's lowest `cfa` layers. With `images`, they include the first one's
/// weights and the first few's reconstructions.
pub(super) fn add_layers(model: &Model, images: Option<&Images>, album: &mut Album) -> Result<()> {
    let levels = levels(model)?;
    for (index, level) in levels.iter().enumerate() {
        let filters = (0..level.dictionary.len().min(MOST_FILTERS)).map(|filter| {
            tile(project(&levels[..index], level.dictionary.cube(filter).to_owned()).view())
        });
        album.add(index, "filters", &wide_sheet(&Vec::from_iter(filters)))?;
        album.add(index, "usage", &level.usage()?)?;
        if let Some(counts) = level.layer.tensors.0.get("counts") {
            let chart = histogram(&Vec::from_iter(counts.iter().copied()));
            album.add_chart(index, "counts", &chart)?;
        }
        let Some(images) = images else { continue };
        let shown = images.select(&Vec::from_iter(0..images.len().min(MOST_IMAGES)));
        let (weights, reconstructions) =
            level.explain(&train::outputs(&model.layers[..index], &shown)?)?;
        album.add(index, "weights", &weights)?;
        let prepared = levels[0].learner.preparation.apply(&shown);
        let originals =
            prepared.outer_iter().map(|row| tile(cube(row.to_vec(), shown.shape).view()));
        let rebuilt = reconstructions
            .into_iter()
            .map(|map| tile(fit(project(&levels[..index], map), shown.shape).view()));
        let tiles = Vec::from_iter(originals.chain(rebuilt));
        album.add(index, "reconstructions", &sheet(&tiles, shown.len() as u32))?;
    }
    Ok(())
}

struct Level<'a> {
    layer: &'a Layer,
    learner: Learner,
    /// The used filters.
    dictionary: Dictionary,
    /// The pooling blocks under one pixel of the output.
    average: Window,
}

fn levels(model: &Model) -> Result<Vec<Level<'_>>> {
    let mut levels = Vec::new();
    for (index, layer) in model.layers.iter().enumerate() {
        let Settings::Cfa(settings) = &layer.settings else { break };
        let input = train::network(&model.layers[..index], model.input.shape)?.output();
        let learner = Learner::load(settings, &layer.tensors, input, 1)?;
        let dictionary = learner.used_dictionary(input);
        let blocks = settings.pooling(input).blocks(dictionary.geometry.positions).unwrap_or(input);
        let single = Window { height: 1, width: 1, stride: 1 };
        let average = settings.average(blocks)?.map_or(single, |average| average.window);
        levels.push(Level { layer, learner, dictionary, average });
    }
    Ok(levels)
}

/// Brings a map of the inputs of the layer above `levels` down to the image plane (equation 3).
fn project(levels: &[Level], map: Array3<f32>) -> Array3<f32> {
    levels.iter().rev().fold(map, |map, level| level.project(map.view()))
}

impl Level<'_> {
    /// The filters, times a map of the layer's outputs. Each is put in the middle of its pooling block.
    fn project(&self, outputs: ArrayView3<f32>) -> Array3<f32> {
        let (settings, geometry) = (&self.learner.settings, &self.dictionary.geometry);
        let (pooling, window) = (settings.pooling(geometry.input), geometry.window);
        let root = settings.activation == Activation::SignedRoot;
        let ranges = self.layer.ranges.iter().map(|&range| if root { range.sqrt() } else { range });
        let outputs =
            &outputs * &Array1::from_iter(ranges.chain(repeat(1.0)).take(outputs.dim().2));
        let weights = match settings.activation {
            Activation::SignedRoot | Activation::SignedRelu => {
                &outputs.slice(s![.., .., ..;2]) - &outputs.slice(s![.., .., 1..;2])
            }
            Activation::Largest | Activation::Relu => outputs,
        };
        let step =
            [pooling.height, pooling.width].map(|side| (side * self.average.stride) as usize);
        let block = [pooling.height * self.average.height, pooling.width * self.average.width]
            .map(|side| side as usize);
        let (height, width) = (window.height as usize, window.width as usize);
        let (rows, columns, _) = weights.dim();
        let mut map = Array3::zeros((
            (rows - 1) * step[0] + block[0] + height - 1,
            (columns - 1) * step[1] + block[1] + width - 1,
            geometry.input.channels as usize,
        ));
        for ((row, column, filter), &weight) in weights.indexed_iter() {
            let (y, x) = (row * step[0] + block[0] / 2, column * step[1] + block[1] / 2);
            map.slice_mut(s![y..y + height, x..x + width, ..])
                .scaled_add(weight, &self.dictionary.cube(filter));
        }
        map
    }

    /// One row an image and one column a filter, white where it is on. The used filters come first.
    fn usage(&self) -> Result<RgbImage> {
        let (tensors, used) = (&self.layer.tensors, &self.learner.used);
        let switches =
            tensors.get("switches", (tensors.rows("switches"), self.learner.dictionary.len()))?;
        let (width, height) =
            (self.dictionary.truncation * SWITCH_SIDE, switches.nrows() * SWITCH_SIDE);
        Ok(RgbImage::from_fn(width as u32, height as u32, |x, y| {
            let filter = used.get(x as usize / SWITCH_SIDE);
            let switch = filter.map_or(0.0, |&filter| switches[[y as usize / SWITCH_SIDE, filter]]);
            Rgb([(255.0 * switch) as u8; 3])
        }))
    }

    /// A sheet of the first input's weights under the variational posterior, and each input's
    /// reconstruction from its own.
    fn explain(&self, inputs: &Images) -> Result<(RgbImage, Vec<Array3<f32>>)> {
        let ((rows, groups), geometry) = (self.learner.explain(inputs)?, &self.dictionary.geometry);
        let rows = &rows - residuals(&groups, rows.ncols(), Ranks::ALONE);

        let slots = Shape { channels: groups[0].switches.nrows() as u32, ..geometry.positions };
        let weights = cube(deinterleave(&groups[0].weights, 1).row(0).to_vec(), slots).abs();
        let largest = weights.fold(f32::MIN_POSITIVE, |largest, &weight| weight.max(largest));
        let maps =
            weights.axis_chunks_iter(Axis(2), 1).take(self.dictionary.len().min(MOST_FILTERS));
        let tiles = maps.map(|map| super::shaded(map, |weight| 255.0 * (weight / largest).sqrt()));
        let reconstructions = rows.outer_iter().map(|row| cube(row.to_vec(), geometry.input));
        Ok((wide_sheet(&Vec::from_iter(tiles)), reconstructions.collect()))
    }
}

/// Cuts or extends a map to a shape, from its top left corner.
fn fit(map: Array3<f32>, shape: Shape) -> Array3<f32> {
    let mut fitted = cube(vec![0.0; shape.values()], shape);
    fitted
        .indexed_iter_mut()
        .for_each(|(place, value)| *value = map.get(place).copied().unwrap_or(0.0));
    fitted
}

/// A bar for each number of filters around those that have samples.
fn histogram(counts: &[f32]) -> String {
    let first = counts.iter().position(|&count| count > 0.0).unwrap_or(0).saturating_sub(3);
    let end =
        counts.iter().rposition(|&count| count > 0.0).map_or(0, |last| last + 4).min(counts.len());
    let (total, width) =
        (counts.iter().sum::<f32>().max(1.0), 40 * end.saturating_sub(first).max(7));
    let mut chart = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='270' font-family='sans-serif' \
         font-size='13' text-anchor='middle'>\n<rect width='100%' height='100%' fill='white'/>\n\
         <text x='50%' y='262'>filters used, in {total} samples</text>\n"
    );
    for (place, (filters, count)) in counts.iter().enumerate().take(end).skip(first).enumerate() {
        let (x, height) = (40 * place + 20, 200.0 * count / total);
        let top = 220.0 - height;
        let _ = writeln!(
            chart,
            "<rect x='{}' y='{top}' width='32' height='{height}' fill='steelblue'/>\
             <text x='{x}' y='{}'>{count}</text><text x='{x}' y='238'>{filters}</text>",
            x - 16,
            top - 5.0
        );
    }
    chart + "</svg>\n"
}
