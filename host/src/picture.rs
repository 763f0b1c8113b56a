//! Pictures of what a model has learned.

use std::io::Cursor;
use std::path::Path;

use image::{ImageFormat, Rgb, RgbImage};
use ndarray::{ArrayView1, ArrayView2};
use retinula_kernel::Shape;

use crate::network::{Network, Stage};
use crate::{Error, Result, files};

/// The most filters in one picture.
const MOST_FILTERS: usize = 400;
/// The least side of one filter's tile, in pixels.
const TILE_SIDE: u32 = 56;
const GAP: u32 = 4;

/// Saves the first layer's filters as a PNG, with whitening folded in: as they meet the pixels.
/// Each has its own scale, with zero at mid-grey. Channels other than RGB stand side by side.
pub fn save_filters(network: &Network, path: &Path) -> Result<()> {
    let (weights, shape) = match network.stages.first() {
        Some((_, Stage::Conv(conv))) => {
            (&conv.affine.weights, conv.patches.window.patch(conv.patches.input))
        }
        Some((_, Stage::Dense(dense))) => (&dense.affine.weights, dense.input),
        _ => return Err(Error::Setting("the model's first layer has no filters".into())),
    };
    let mut png = Cursor::new(Vec::new());
    sheet(weights.view(), shape)
        .write_to(&mut png, ImageFormat::Png)
        .map_err(|error| Error::data(path, error))?;
    files::write(path, png.get_ref())
}

fn sheet(filters: ArrayView2<f32>, shape: Shape) -> RgbImage {
    let tiles: Vec<_> =
        filters.outer_iter().take(MOST_FILTERS).map(|filter| tile(filter, shape)).collect();
    let (width, height) = (tiles[0].width() + GAP, tiles[0].height() + GAP);
    let count = tiles.len() as u32;
    let columns =
        ((2.5 * count as f32 * height as f32 / width as f32).sqrt().round() as u32).clamp(1, count);
    let mut sheet = RgbImage::from_pixel(
        columns * width + GAP,
        count.div_ceil(columns) * height + GAP,
        Rgb([255; 3]),
    );
    for (index, tile) in (0..).zip(&tiles) {
        let (x, y) = (GAP + index % columns * width, GAP + index / columns * height);
        image::imageops::replace(&mut sheet, tile, x.into(), y.into());
    }
    sheet
}

fn tile(filter: ArrayView1<f32>, shape: Shape) -> RgbImage {
    let largest = filter.fold(f32::MIN_POSITIVE, |largest, weight| weight.abs().max(largest));
    let zoom = TILE_SIDE.div_ceil(shape.height.max(shape.width));
    let planes = if shape.channels == 3 { 1 } else { shape.channels };
    RgbImage::from_fn(shape.width * planes * zoom, shape.height * zoom, |x, y| {
        let (plane, x) = (x / zoom / shape.width, x / zoom % shape.width);
        let pixel = shape.offset((y / zoom) as usize, x as usize);
        let channels = if shape.channels == 3 { [0, 1, 2] } else { [plane as usize; 3] };
        Rgb(channels.map(|channel| (128.0 + 127.0 * filter[pixel + channel] / largest) as u8))
    })
}
