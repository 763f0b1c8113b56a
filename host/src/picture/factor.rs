//! Pictures of `cfa` layers, with the upper ones brought down to the image plane (Chen et al. 2013,
//! section II-C).

use std::fmt::Write;
use std::iter::repeat;

use image::{Rgb, RgbImage};
use ndarray::{Array1, Array3, ArrayView3, Axis};
use retinula_kernel::Shape;

use super::bank::Bank;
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

/// Adds the pictures of the model's lowest `cfa` layers. With `images`, they include the first
/// one's weights and the first few's reconstructions.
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
        let (weights, rebuilt) = rebuild(model, &levels[..=index], &shown)?;
        album.add(index, "weights", &weights)?;
        let maps = levels[0].prepare(&shown).into_iter().chain(rebuilt);
        let tiles = Vec::from_iter(maps.map(|map| tile(map.view())));
        album.add(index, "reconstructions", &sheet(&tiles, shown.len() as u32))?;
    }
    Ok(())
}

/// The images as the model's first layer, a `cfa`, sees them, and then as each of its lowest `cfa`
/// layers reconstructs them.
pub(super) fn reconstructions(model: &Model, images: &Images) -> Result<Vec<Vec<Array3<f32>>>> {
    let levels = levels(model)?;
    let rebuilt = (1..=levels.len()).map(|end| Ok(rebuild(model, &levels[..end], images)?.1));
    [Ok(levels[0].prepare(images))].into_iter().chain(rebuilt).collect()
}

/// [`Level::explain`] for the last of some levels, with the reconstructions in the image plane.
fn rebuild(
    model: &Model,
    levels: &[Level],
    images: &Images,
) -> Result<(RgbImage, Vec<Array3<f32>>)> {
    let (level, lower) = levels.split_last().expect("a level");
    let (weights, maps) = level.explain(&train::outputs(&model.layers[..lower.len()], images)?)?;
    Ok((weights, maps.into_iter().map(|map| fit(project(lower, map), images.shape)).collect()))
}

struct Level<'a> {
    layer: &'a Layer,
    learner: Learner,
    /// The used filters.
    dictionary: Dictionary,
    bank: Bank,
}

fn levels(model: &Model) -> Result<Vec<Level<'_>>> {
    let mut levels = Vec::new();
    for (index, layer) in model.layers.iter().enumerate() {
        let Settings::Cfa(settings) = &layer.settings else { break };
        let input = train::network(&model.layers[..index], model.input.shape)?.output();
        let learner = Learner::load(settings, &layer.tensors, input, 1)?;
        let dictionary = learner.used_dictionary(input);
        let blocks = settings.pooling(input).blocks(dictionary.geometry.positions).unwrap_or(input);
        let (filters, window) = (dictionary.filters.clone(), settings.window(input));
        let mut bank = Bank::sliding(filters, input, window, settings.pooling(input));
        if let Some(average) = settings.average(blocks)? {
            bank.average(average.window);
        }
        levels.push(Level { layer, learner, dictionary, bank });
    }
    Ok(levels)
}

/// Brings a map of the inputs of the layer above `levels` down to the image plane (equation 3).
fn project(levels: &[Level], map: Array3<f32>) -> Array3<f32> {
    levels.iter().rev().fold(map, |map, level| level.project(map.view()))
}

impl Level<'_> {
    fn prepare(&self, inputs: &Images) -> Vec<Array3<f32>> {
        let rows = self.learner.preparation.apply(inputs);
        rows.outer_iter().map(|row| cube(row.to_vec(), inputs.shape)).collect()
    }

    /// The filters, times a map of the layer's outputs. Each is put in the middle of its pooling
    /// block.
    fn project(&self, outputs: ArrayView3<f32>) -> Array3<f32> {
        let root = self.learner.settings.activation == Activation::SignedRoot;
        let ranges = self.layer.ranges.iter().map(|&range| if root { range.sqrt() } else { range });
        let outputs =
            &outputs * &Array1::from_iter(ranges.chain(repeat(1.0)).take(outputs.dim().2));
        self.bank.project(outputs.view())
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
