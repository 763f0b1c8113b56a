//! Pictures of what a model has learned.

pub(crate) mod bank;
mod factor;
pub mod rbm;
pub(crate) mod rebuilt;

use std::io::Cursor;
use std::path::{Path, PathBuf};

use image::{ImageFormat, Rgb, RgbImage};
use ndarray::{Array3, ArrayView3};
use retinula_kernel::Shape;

use crate::data::Images;
use crate::layers::Settings;
use crate::model::Model;
use crate::network::{Network, Stage};
use crate::{Error, Result, files, math};

/// The most images that [`save_layers`] shows.
pub const MOST_IMAGES: usize = 8;
/// The most filters in one picture.
const MOST_FILTERS: usize = 400;
/// The most pixels in all tiles of a sheet of samples.
const MOST_PIXELS: u64 = 1 << 28;
/// The least side of one filter's tile, in pixels.
const TILE_SIDE: usize = 56;
/// A signal is drawn as a band of this height.
const LEAST_HEIGHT: usize = 14;
const GAP: u32 = 4;
/// The height of a signal's curve in a preview, and the most channels that get one.
const CURVE_HEIGHT: usize = 128;
const MOST_CURVES: usize = 16;

/// Saves pictures of the model's lowest layers in `folder`, and gives their paths.
pub fn save_layers(model: &Model, images: Option<&Images>, folder: &Path) -> Result<Vec<PathBuf>> {
    let mut album = Album { folder, paths: Vec::new() };
    match model.layers[0].settings {
        Settings::Cfa(_) => factor::add_layers(model, images, &mut album)?,
        _ => rbm::add_layers(model, images, &mut album)?,
    }
    if album.paths.is_empty() {
        return Err(Error::Setting(
            "a `pixels` layer that does not whiten has nothing to show".into(),
        ));
    }
    Ok(album.paths)
}

/// Saves the first layer's filters as a PNG, with whitening folded in: as they meet the pixels.
pub fn save_filters(network: &Network, path: &Path) -> Result<()> {
    save(&filter_sheet(network)?, path)
}

/// Saves an image for a person to look at. A signal is drawn as a curve for each channel.
pub fn save_preview(images: &Images, image: usize, path: &Path) -> Result<()> {
    let (shape, bytes) = (images.shape, images.bytes.row(image));
    if shape.height > 1 && shape.width > 1 {
        return save(
            &shaded(cube(bytes.mapv(f32::from).to_vec(), shape).view(), |level| level),
            path,
        );
    }
    let (length, channels) = (shape.pixels(), shape.channels as usize);
    let (width, curves) =
        (length.clamp(2 * CURVE_HEIGHT, 16 * CURVE_HEIGHT), channels.min(MOST_CURVES));
    let plot = RgbImage::from_fn(width as u32, (curves * CURVE_HEIGHT) as u32, |x, y| {
        let (x, y) = (x as usize, y as usize);
        // A column spans its samples and the next one, which joins it to its neighbour.
        let samples = x * length / width..=((x + 1) * length / width).min(length - 1);
        let rows = samples.map(|sample| {
            usize::from(!bytes[sample * channels + y / CURVE_HEIGHT]) * CURVE_HEIGHT / 256
        });
        let is_inked = rows.clone().any(|row| row <= y % CURVE_HEIGHT)
            && rows.clone().any(|row| row >= y % CURVE_HEIGHT);
        Rgb([if is_inked { 0 } else { 255 }; 3])
    });
    save(&plot, path)
}

/// Fails if this many images are too large for one sheet.
pub(crate) fn check_sheet(count: usize, shape: Shape) -> Result<()> {
    let ([down, across], planes) =
        layout(shape.height as usize, shape.width as usize, shape.channels as usize);
    Error::check_limit(
        "pixels in the sheet",
        count as u64 * (shape.pixels() * planes * down * across) as u64,
        MOST_PIXELS,
    )
}

/// A folder of pictures that are named by their layer.
struct Album<'a> {
    folder: &'a Path,
    paths: Vec<PathBuf>,
}

impl Album<'_> {
    fn add(&mut self, layer: usize, name: &str, picture: &RgbImage) -> Result<()> {
        save(picture, self.path(layer, name, "png"))
    }

    fn add_chart(&mut self, layer: usize, name: &str, svg: &str) -> Result<()> {
        files::write(self.path(layer, name, "svg"), svg.as_bytes())
    }

    fn path(&mut self, layer: usize, name: &str, extension: &str) -> &Path {
        self.paths.push(self.folder.join(format!("layer{}-{name}.{extension}", layer + 1)));
        &self.paths[self.paths.len() - 1]
    }
}

/// Up to [`MOST_FILTERS`] of the first layer's filters, spread evenly over all.
fn filter_sheet(network: &Network) -> Result<RgbImage> {
    let first = network.stages.iter().find_map(|(_, stage)| match stage {
        Stage::Conv(conv) => {
            Some((&conv.affine.weights, conv.patches.window.patch(conv.patches.input)))
        }
        Stage::Dense(dense) => Some((&dense.affine.weights, dense.input)),
        _ => None,
    });
    let (weights, shape) = first.ok_or(Error::Setting("the model has no filters".into()))?;
    let filters = math::spread(weights.nrows(), MOST_FILTERS).into_iter();
    let tiles = filters.map(|filter| tile(cube(weights.row(filter).to_vec(), shape).view()));
    Ok(wide_sheet(&Vec::from_iter(tiles)))
}

pub(crate) fn cube(values: Vec<f32>, shape: Shape) -> Array3<f32> {
    let sides = [shape.height, shape.width, shape.channels].map(|side| side as usize);
    Array3::from_shape_vec(sides, values).expect("a whole map")
}

fn save(picture: &RgbImage, path: &Path) -> Result<()> {
    files::write(path, &png(picture))
}

/// The bytes of a picture's file. It must have some pixels.
pub(crate) fn png(picture: &RgbImage) -> Vec<u8> {
    let mut png = Cursor::new(Vec::new());
    picture.write_to(&mut png, ImageFormat::Png).expect("some pixels, written to memory");
    png.into_inner()
}

/// A [`sheet`] that is about two and a half times as wide as it is high.
fn wide_sheet(tiles: &[RgbImage]) -> RgbImage {
    let aspect = (tiles[0].height() + GAP) as f32 / (tiles[0].width() + GAP) as f32;
    let columns = (2.5 * tiles.len() as f32 * aspect).sqrt().round() as u32;
    sheet(tiles, columns.clamp(1, tiles.len() as u32))
}

/// Tiles of one size, row by row.
fn sheet(tiles: &[RgbImage], columns: u32) -> RgbImage {
    let (width, height) = (tiles[0].width() + GAP, tiles[0].height() + GAP);
    let rows = (tiles.len() as u32).div_ceil(columns);
    let mut sheet = RgbImage::from_pixel(columns * width + GAP, rows * height + GAP, Rgb([255; 3]));
    for (index, tile) in (0..).zip(tiles) {
        let (x, y) = (GAP + index % columns * width, GAP + index / columns * height);
        image::imageops::replace(&mut sheet, tile, x.into(), y.into());
    }
    sheet
}

/// A map on a scale of its own, with zero at mid-grey.
fn tile(map: ArrayView3<f32>) -> RgbImage {
    shaded(signed_levels(map).view(), |level| level)
}

/// The levels that [`tile`] draws.
pub(crate) fn signed_levels(map: ArrayView3<f32>) -> Array3<f32> {
    let largest = map.fold(f32::MIN_POSITIVE, |largest, value| value.abs().max(largest));
    map.mapv(|value| 128.0 + 127.0 * (value / largest))
}

/// How much a map is enlarged each way, and how many pictures stand side by side for its channels.
fn layout(height: usize, width: usize, channels: usize) -> ([usize; 2], usize) {
    let zoom = TILE_SIDE.div_ceil(height.max(width));
    ([zoom.max(LEAST_HEIGHT / height), zoom], if channels == 3 { 1 } else { channels })
}

/// A map, enlarged if it is small. Channels other than RGB stand side by side.
fn shaded(map: ArrayView3<f32>, shade: impl Fn(f32) -> f32) -> RgbImage {
    let (height, width, channels) = map.dim();
    let ([down, across], planes) = layout(height, width, channels);
    RgbImage::from_fn((width * planes * across) as u32, (height * down) as u32, |x, y| {
        let (y, x) = (y as usize / down, x as usize / across);
        let shown = if channels == 3 { [0, 1, 2] } else { [x / width; 3] };
        Rgb(shown.map(|channel| shade(map[[y, x % width, channel]]) as u8))
    })
}
