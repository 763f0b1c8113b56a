//! Small pictures of images and filters, of bounded size. A signal is drawn as curves.

use base64::prelude::{BASE64_STANDARD, Engine};
use image::{Rgb, RgbImage};
use maud::{Html, html};
use ndarray::{Array3, ArrayView1, ArrayView3, Axis, s};
use retinula_kernel::Shape;

use crate::data::Images;
use crate::{math, picture};

/// The most pixels a side of a tile, and the most channels that it shows if they are not RGB.
const SIDE: usize = 96;
const CHANNELS: usize = 4;
/// The most stretches of a signal's curve. Each is drawn by its lowest and its highest sample.
const STRETCHES: usize = 100;

/// A map of levels from 0 to 255.
pub fn levels(map: ArrayView3<f32>, alt: &str) -> Html {
    let map = match map.dim() {
        (1, 1, _) => map.permuted_axes([0, 2, 1]),
        (_, 1, _) => map.permuted_axes([1, 0, 2]),
        _ => map,
    };
    let map = map.slice(s![.., .., ..map.dim().2.min(CHANNELS)]);
    if map.dim().0 > 1 {
        return picture(&planes(reduced(map).view()), alt);
    }
    let samples = map.index_axis_move(Axis(0), 0);
    let width = (samples.nrows() - 1).max(1);
    html! {
        svg.tile.signal viewBox={ "0 -16 " (width) " 287" } preserveAspectRatio="none"
            role="img" aria-label=(alt) {
            @for channel in samples.columns() { polyline points=(curve(channel)) {} }
        }
    }
}

/// One of some images.
pub fn image(images: &Images, index: usize, alt: &str) -> Html {
    levels(
        picture::cube(images.bytes.row(index).mapv(f32::from).to_vec(), images.shape).view(),
        alt,
    )
}

/// A picture as it is. One that is very long is stretched.
pub fn picture(picture: &RgbImage, alt: &str) -> Html {
    let aspect = (picture.width() as f32 / picture.height() as f32).clamp(0.5, 4.0);
    let source = BASE64_STANDARD.encode(picture::png(picture));
    html! {
        img.tile alt=(alt) style={ "aspect-ratio:" (format!("{aspect:.2}")) }
            src={ "data:image/png;base64," (source) };
    }
}

/// Whether tiles of this shape are curves.
pub fn is_signal(shape: Shape) -> bool {
    shape.height == 1 || shape.width == 1
}

/// What a reader has to know of tiles of this shape, as a sentence to append.
pub fn legend(shape: Shape) -> String {
    match shape.channels as usize {
        all if all > CHANNELS && shape.pixels() > 1 => {
            format!(" Each picture has the first {CHANNELS} of {all} channels.")
        }
        _ => String::new(),
    }
}

/// The means of blocks, if the map is too large.
fn reduced(map: ArrayView3<f32>) -> Array3<f32> {
    let (height, width, channels) = map.dim();
    let side = if matches!(channels, 1 | 3) { SIDE } else { SIDE / 2 };
    let size = height.max(width).div_ceil(side);
    let [rows, columns] =
        [height, width].map(|all| math::split(all, size.min(all.div_ceil(side / 4))));
    Array3::from_shape_fn((rows.len(), columns.len(), channels), |(y, x, channel)| {
        map.slice(s![rows[y].clone(), columns[x].clone(), channel]).mean().expect("some pixels")
    })
}

/// Grey, RGB, or two channels a row with a line between them.
fn planes(map: ArrayView3<f32>) -> RgbImage {
    let (height, width, channels) = map.dim();
    let planes = if channels == 3 { 1 } else { channels };
    let size = [(width + 1) * planes.min(2) - 1, (height + 1) * planes.div_ceil(2) - 1];
    RgbImage::from_fn(size[0] as u32, size[1] as u32, |x, y| {
        let (x, y) = (x as usize, y as usize);
        let plane = y / (height + 1) * 2 + x / (width + 1);
        let level = |channel| map.get([y % (height + 1), x % (width + 1), channel]);
        let shown = if channels == 3 { [0, 1, 2] } else { [plane; 3] };
        Rgb(shown.map(|channel| level(channel).map_or(0, |&level| level as u8)))
    })
}

fn curve(samples: ArrayView1<f32>) -> String {
    let order = |a: &usize, b: &usize| samples[*a].total_cmp(&samples[*b]);
    let stretches = math::split(samples.len(), samples.len().div_ceil(STRETCHES)).into_iter();
    let extremes =
        stretches.flat_map(|stretch| [stretch.clone().min_by(order), stretch.max_by(order)]);
    let places = std::collections::BTreeSet::from_iter(extremes.flatten());
    String::from_iter(places.into_iter().map(|x| format!("{x},{} ", !(samples[x] as u8))))
}
