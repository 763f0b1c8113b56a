//! Decoding picture files to what a viewer shows, and bringing them to one shape.

use std::path::{Path, PathBuf};

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageReader};
use ndarray::Array2;
use rayon::prelude::*;
use retinula_kernel::Shape;

use super::{Dataset, Images, Labels, Options, Sizing, check_size};
use crate::progress::{self, Bar};
use crate::{Error, Result, math};

/// The last five cannot be decoded. They count, so that they are reported and not silently left out.
const EXTENSIONS: &str =
    "png jpg jpeg jpe jfif bmp gif tif tiff webp pbm pgm ppm pnm heic heif avif jxl jp2";
/// The most pixels in one file.
const MAX_PIXELS: u64 = 1 << 27;

/// A picture to read.
pub struct Entry {
    pub file: PathBuf,
    pub class: Option<String>,
}

pub fn is_picture(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    EXTENSIONS.split(' ').any(|known| extension.eq_ignore_ascii_case(known))
}

/// Reads pictures on all threads. Each is resized as it is read, so large ones take no more memory.
pub fn load(origin: &Path, mut entries: Vec<Entry>, options: &Options) -> Result<Dataset> {
    let count = entries.len();
    let shapes =
        entries.par_iter().map(|entry| open(&entry.file).map(|(_, shape, _)| shape)).collect();
    let shapes = sift(shapes, &mut entries, options)?;
    if entries.is_empty() {
        return Err(Error::data(
            origin,
            "there are no images (PNG, JPEG, BMP, GIF, TIFF, WebP or PNM)",
        ));
    }
    let shape = common_shape(&entries, &shapes, options.sizing)?;
    check_size(format!("{} at {shape}", origin.display()), entries.len(), shape.values())?;

    let bar = Bar::new("reading pictures", entries.len());
    let mut bytes = Array2::zeros((entries.len(), shape.values()));
    let rows = math::flat_mut(&mut bytes).par_chunks_mut(shape.values()).zip(&entries).enumerate();
    let rows = rows.map(|(index, (row, entry))| {
        bar.advance(1);
        decode(&entry.file, row, shape).map(|()| index)
    });
    let kept = sift(rows.collect(), &mut entries, options)?;
    let mut images = Images { shape, bytes };
    if kept.len() < count {
        progress::note(format!("skipped {} damaged of {count} pictures", count - kept.len()));
        images = images.select(&kept);
    }

    let mut dataset = Dataset::new(origin, images.into(), entries.len());
    let classes: Vec<_>;
    (dataset.files, classes) = entries.into_iter().map(|entry| (entry.file, entry.class)).unzip();
    let classes = classes.into_iter().collect::<Option<_>>().filter(|_| options.wants_own_labels());
    dataset.labels = classes.map(Labels::from_names);
    Ok(dataset)
}

/// Gives the first entry's error, or drops the entries that failed if that was asked for.
fn sift<T>(
    results: Vec<Result<T, String>>,
    entries: &mut Vec<Entry>,
    options: &Options,
) -> Result<Vec<T>> {
    let mut kept = Vec::new();
    for (result, entry) in results.into_iter().zip(std::mem::take(entries)) {
        match result {
            Ok(value) => {
                kept.push(value);
                entries.push(entry);
            }
            Err(problem) if options.skip_damaged => {
                progress::note(format!("skipping {}: {problem}", entry.file.display()))
            }
            Err(problem) => {
                return Err(Error::data(
                    &entry.file,
                    format!("{problem} (--skip-damaged leaves such files out)"),
                ));
            }
        }
    }
    Ok(kept)
}

fn common_shape(entries: &[Entry], shapes: &[Shape], sizing: Sizing) -> Result<Shape> {
    let size = |shape: &Shape| format!("{}x{}", shape.height, shape.width);
    let odd = shapes
        .iter()
        .position(|shape| (shape.height, shape.width) != (shapes[0].height, shapes[0].width));
    if let (Some(odd), Sizing::Keep) = (odd, sizing) {
        let (found, expected, first) =
            (size(&shapes[odd]), size(&shapes[0]), entries[0].file.display());
        let problem =
            format!("this picture is {found} but {first} is {expected}; mixed sizes need --size");
        return Err(Error::data(&entries[odd].file, problem));
    }
    let median = |side: fn(&Shape) -> u32| {
        *shapes.iter().map(side).collect::<Vec<_>>().select_nth_unstable(shapes.len() / 2).1
    };
    let channels = shapes.iter().map(|shape| shape.channels).max().unwrap_or(1);
    let shape = sizing.apply(Shape::new(
        median(|shape| shape.height),
        median(|shape| shape.width),
        channels,
    ))?;
    if !matches!(shape.channels, 1 | 3) {
        return Err(Error::data(
            &entries[0].file,
            format!("a picture has 1 or 3 channels, but the model takes {shape}"),
        ));
    }
    if matches!(sizing, Sizing::AtMost(_)) && (odd.is_some() || size(&shape) != size(&shapes[0])) {
        progress::note(format!(
            "resizing the pictures to {}; --size chooses another size",
            size(&shape)
        ));
    }
    Ok(shape)
}

/// Reads a file's header. The contents decide its format, not the name.
fn open(path: &Path) -> Result<(impl ImageDecoder, Shape, Orientation), String> {
    let reader = ImageReader::open(path).and_then(ImageReader::with_guessed_format);
    let mut decoder = reader.map_err(unreadable)?.into_decoder().map_err(unreadable)?;
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let (width, height) = decoder.dimensions();
    if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        return Err(format!(
            "the picture is {height}x{width}, but must have from 1 to {MAX_PIXELS} pixels"
        ));
    }
    let channels = if decoder.color_type().has_color() { 3 } else { 1 };
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let shape = match orientation {
        Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => {
            Shape::new(width, height, channels)
        }
        _ => Shape::new(height, width, channels),
    };
    Ok((decoder, shape, orientation))
}

fn decode(path: &Path, target: &mut [u8], to: Shape) -> Result<(), String> {
    let (decoder, from, orientation) = open(path)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(unreadable)?;
    image.apply_orientation(orientation);
    let pixels = match (image.color().has_color(), image.color().has_alpha()) {
        (false, false) => image.into_luma8().into_raw(),
        (true, false) => image.into_rgb8().into_raw(),
        (false, true) => flatten(&image.into_luma_alpha8(), 1),
        (true, true) => flatten(&image.into_rgba8(), 3),
    };
    retinula_kernel::resize(&pixels, from, target, to).map_err(unreadable)
}

/// Lays a picture with an alpha channel on white, or on black if it would vanish on white.
fn flatten(pixels: &[u8], channels: usize) -> Vec<u8> {
    let on = |background: u32| -> Vec<u8> {
        let blended = pixels.chunks_exact(channels + 1).flat_map(|pixel| {
            let alpha = u32::from(pixel[channels]);
            let blend = move |&value| {
                ((u32::from(value) * alpha + background * (255 - alpha) + 127) / 255) as u8
            };
            pixel[..channels].iter().map(blend)
        });
        blended.collect()
    };
    let on_white = on(255);
    let has_light_strokes = pixels.chunks_exact(channels + 1).any(|pixel| pixel[channels] > 0);
    if has_light_strokes && on_white.iter().all(|&value| value >= 224) { on(0) } else { on_white }
}

fn unreadable(error: impl std::fmt::Display) -> String {
    format!("cannot read this picture: {}", error.to_string().trim_end())
}
