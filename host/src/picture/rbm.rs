//! Pictures of RBMs and their whitening, after the figures of Krizhevsky 2009.

use std::fmt::Write;
use std::iter::zip;
use std::path::Path;

use image::RgbImage;
use ndarray::{Array2, ArrayView1, ArrayView2, Axis};
use retinula_kernel::Shape;

use super::{Album, MOST_IMAGES, cube, filter_sheet, save, shaded, sheet, tile, wide_sheet};
use crate::boltzmann::Samples;
use crate::data::Images;
use crate::layers::Settings;
use crate::model::Model;
use crate::network::Stage;
use crate::train::whitening::Whitening;
use crate::{Result, math};

/// The upper units that are shown, and the units below that are shown for each.
const UPPER_UNITS: usize = 16;
const LINKS: usize = 12;
/// The most pixels a side of the covariance's picture.
const COVARIANCE_SIDE: usize = 1024;

/// Saves samples as a sheet.
pub fn save_samples(samples: &Samples, path: &Path) -> Result<()> {
    let draw = if samples.are_patches { signed } else { plain };
    save(
        &wide_sheet(&Vec::from_iter(samples.rows.outer_iter().map(|row| draw(row, samples.shape)))),
        path,
    )
}

/// Adds the pictures of a lowest layer that is no `cfa`, and of the `rbm` layers above a lowest `rbm`.
pub(super) fn add_layers(model: &Model, images: Option<&Images>, album: &mut Album) -> Result<()> {
    let (network, first) = (model.network()?, &model.layers[0]);
    let shape = match &first.settings {
        Settings::PatchRbm(settings) => settings.window(model.input.shape).patch(model.input.shape),
        _ => model.input.shape,
    };
    if first.tensors.has("whitening") {
        add_whitening(model, shape, images.filter(|images| images.shape == shape), album)?;
    }
    if !matches!(first.settings, Settings::Pixels(_)) {
        album.add(0, "filters", &filter_sheet(&network)?)?;
    }

    let rbms = model.layers.iter().take_while(|layer| matches!(layer.settings, Settings::Rbm(_)));
    let stages = network.stages.iter().filter_map(|(_, stage)| match stage {
        Stage::Dense(dense) => Some(dense.affine.weights.view()),
        _ => None,
    });
    let weights = Vec::from_iter(zip(rbms, stages).map(|(_, weights)| weights));
    for layer in 1..weights.len() {
        album.add(layer, "units", &upper_units(&weights[..=layer], shape))?;
    }
    Ok(())
}

/// For some units of the top layer, a row: the sum of the filters below by its weights, and then those
/// that it connects to most strongly (figure 2.15).
fn upper_units(weights: &[ArrayView2<f32>], shape: Shape) -> RgbImage {
    let [lower @ .., below, top] = weights else { unreachable!("two layers or more") };
    let in_pixels = |row: ArrayView1<f32>| {
        signed(
            lower.iter().rev().fold(row.to_owned(), |row, weights| row.dot(weights)).view(),
            shape,
        )
    };
    let links = LINKS.min(below.nrows());
    let tiles = math::spread(top.nrows(), UPPER_UNITS).into_iter().flat_map(|unit| {
        let (own, mut strongest) = (top.row(unit), Vec::from_iter(0..below.nrows()));
        strongest.sort_by(|&a, &b| own[b].total_cmp(&own[a]));
        let filters = strongest.into_iter().take(links).map(|link| in_pixels(below.row(link)));
        [in_pixels(own.dot(below).view())].into_iter().chain(filters)
    });
    sheet(&Vec::from_iter(tiles), 1 + links as u32)
}

fn add_whitening(
    model: &Model,
    shape: Shape,
    images: Option<&Images>,
    album: &mut Album,
) -> Result<()> {
    let (tensors, values) = (&model.layers[0].tensors, shape.values());
    // Files of the first two versions have neither.
    if tensors.has("covariance") {
        album.add(
            0,
            "covariance",
            &covariance(tensors.get("covariance", (values, values))?, shape),
        )?;
        album.add_chart(0, "spectrum", &spectrum(tensors.get("spectrum", values)?))?;
    }

    let whitening = Whitening::load(tensors, values)?;
    let dewhiten = whitening.inverse();
    let [height, width, channels] =
        [shape.height, shape.width, shape.channels.min(3)].map(|side| side as usize);
    let places = [shape.offset(0, 0), shape.offset(height / 2, width / 2)];
    let mut points = Array2::zeros((places.len() * channels, values));
    for (row, (place, channel)) in
        ndarray::indices((places.len(), channels)).into_iter().enumerate()
    {
        points[[row, places[place] + channel]] = 1.0;
    }
    let filters =
        [whitening.apply(&points + &whitening.mean), dewhiten(points.clone()) - &whitening.mean];
    let tiles = filters.iter().flat_map(|rows| rows.outer_iter().map(|row| signed(row, shape)));
    album.add(0, "whitening", &sheet(&Vec::from_iter(tiles), points.nrows() as u32))?;

    let Some(images) =
        images.filter(|_| !matches!(model.layers[0].settings, Settings::PatchRbm(_)))
    else {
        return Ok(());
    };
    let rows = images.floats(&Vec::from_iter(0..images.len().min(MOST_IMAGES)));
    let white = whitening.apply(rows.clone());
    let again = dewhiten(white.clone());
    let tiles = rows
        .outer_iter()
        .map(|row| plain(row, shape))
        .chain(white.outer_iter().map(|row| signed(row, shape)));
    let tiles = tiles.chain(again.outer_iter().map(|row| plain(row, shape)));
    album.add(0, "whitened", &sheet(&Vec::from_iter(tiles), rows.nrows() as u32))
}

/// One channel after another, as in figure 1.1, from black at the least value to white at the largest.
fn covariance(matrix: ArrayView2<f32>, shape: Shape) -> RgbImage {
    let (values, channels) = (shape.values(), shape.channels as usize);
    let order =
        Vec::from_iter((0..channels).flat_map(|channel| (channel..values).step_by(channels)));
    let groups = Vec::from_iter(order.chunks(values.div_ceil(COVARIANCE_SIDE)));
    let means = Array2::from_shape_fn((groups.len(), groups.len()), |(y, x)| {
        let pairs = groups[y].iter().flat_map(|&i| groups[x].iter().map(move |&j| matrix[[i, j]]));
        pairs.sum::<f32>() / (groups[y].len() * groups[x].len()) as f32
    });
    let (low, high) =
        means.fold((0.0, f32::MIN_POSITIVE), |(low, high), &mean| (mean.min(low), mean.max(high)));
    shaded(means.insert_axis(Axis(2)).view(), |mean| 255.0 * (mean - low) / (high - low))
}

/// Each component's variance in squared levels, on a logarithmic scale (figure 2.2).
fn spectrum(variances: ArrayView1<f32>) -> String {
    let powers = variances.mapv(|variance| (variance * 255.0 * 255.0).max(1e-3).log10());
    let (top, count) = (powers[0].floor() + 1.0, powers.len());
    let bottom = powers[count - 1].floor().min(top - 1.0);
    let y = |power: f32| 20.0 + 240.0 * (top - power) / (top - bottom);
    let mut chart = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='560' height='300' font-family='sans-serif' \
         font-size='13' text-anchor='end'>\n<rect width='100%' height='100%' fill='white'/>\n\
         <text x='64' y='278'>1</text><text x='540' y='278'>{count}</text>\n\
         <text x='300' y='290' text-anchor='middle'>variance of each component, in squared levels</text>\n"
    );
    for power in bottom as i32..=top as i32 {
        let y = y(power as f32);
        let _ = writeln!(
            chart,
            "<path d='M60 {y}H540' stroke='gainsboro'/><text x='52' y='{}'>1e{power}</text>",
            y + 4.0
        );
    }
    let x = |place: usize| 60.0 + 480.0 * place as f32 / (count - 1).max(1) as f32;
    let points = Vec::from_iter(
        powers.indexed_iter().map(|(place, &power)| format!("{:.1},{:.1}", x(place), y(power))),
    );
    chart
        + &format!(
            "<polyline points='{}' fill='none' stroke='steelblue' stroke-width='2'/>\n</svg>\n",
            points.join(" ")
        )
}

/// An image whose values run from 0 to 1.
fn plain(row: ArrayView1<f32>, shape: Shape) -> RgbImage {
    shaded(cube(row.to_vec(), shape).view(), |value| 255.0 * value + 0.5)
}

fn signed(row: ArrayView1<f32>, shape: Shape) -> RgbImage {
    tile(cube(row.to_vec(), shape).view())
}
