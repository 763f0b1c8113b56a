//! Decoding one picture file to what a viewer shows.

use std::fmt::Display;
use std::path::Path;

use image::imageops::FilterType;
use image::metadata::Orientation::{self, Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};
use retinula_kernel::{Area, Shape, resize, resize_padded};

use super::tiles::{Corner, Grid};

/// The most pixels in one file.
const MAX_PIXELS: u64 = 1 << 27;

/// What a file's header says of the upright picture.
#[derive(Clone, Copy)]
pub struct Header {
    pub shape: Shape,
    /// Whether it has more than 8 bits a value.
    pub is_deep: bool,
    is_jpeg: bool,
    orientation: Orientation,
}

pub fn header(path: &Path) -> Result<Header, String> {
    open(path).map(|(_, header)| header)
}

/// A picture, turned upright and without transparency.
pub struct Upright {
    image: DynamicImage,
    shape: Shape,
}

impl Upright {
    pub fn read(path: &Path) -> Result<Self, String> {
        let (decoder, header) = open(path)?;
        if header.is_jpeg && !jpeg_is_whole(&std::fs::read(path).map_err(unreadable)?) {
            return Err(unreadable("the file is cut short"));
        }
        let mut image = DynamicImage::from_decoder(decoder).map_err(unreadable)?;
        image.apply_orientation(header.orientation);
        // Flattening triples the memory, and many large pictures have an alpha channel that they do not use.
        let is_opaque = !image.color().has_alpha()
            || image
                .as_rgba8()
                .is_some_and(|image| image.pixels().all(|pixel| pixel[3] == u8::MAX));
        Ok(Self { image: if is_opaque { image } else { flatten(image) }, shape: header.shape })
    }

    pub fn tile(&self, Grid { height, width }: Grid, corner: Corner) -> Self {
        let image = self.image.crop_imm(corner.column, corner.row, width, height);
        Self { image, shape: Shape { height, width, ..self.shape } }
    }

    /// The picture as bytes of this shape.
    pub fn into_bytes(self, to: Shape, pad: bool) -> Result<Vec<u8>, String> {
        let pixels = match self.shape.channels {
            1 => self.image.into_luma8().into_raw(),
            _ => self.image.into_rgb8().into_raw(),
        };
        if self.shape == to && pixels.len() == to.values() {
            return Ok(pixels);
        }
        let mut target = vec![0; to.values()];
        let resize = if pad { resize_padded } else { resize };
        resize(&pixels, self.shape, &mut target, to).map(|()| target).map_err(unreadable)
    }

    /// The picture as values from 0 to 65535, so that a narrow band of them loses nothing. Padding is
    /// NaN, which has no say in the value range and becomes the byte 0.
    pub fn into_words(self, to: Shape, pad: bool) -> Result<Vec<f32>, String> {
        let image: DynamicImage = match to.channels {
            1 => self.image.into_luma16().into(),
            _ => self.image.into_rgb16().into(),
        };
        let whole = Area { rows: 0..to.height, columns: 0..to.width };
        let Area { rows, columns } = if pad { Area::fitted(self.shape, to) } else { whole };
        let image =
            image.resize_exact(columns.len() as u32, rows.len() as u32, FilterType::Triangle);
        let mut target = vec![f32::NAN; to.values()];
        let lines = image.as_bytes().as_chunks().0.chunks(columns.len() * to.channels as usize);
        for (y, line) in rows.zip(lines) {
            let values = &mut target[to.offset(y as usize, columns.start as usize)..];
            values
                .iter_mut()
                .zip(line)
                .for_each(|(value, &word)| *value = u16::from_ne_bytes(word).into());
        }
        Ok(target)
    }
}

/// The contents decide the format, not the name.
fn open(path: &Path) -> Result<(impl ImageDecoder, Header), String> {
    let reader =
        ImageReader::open(path).and_then(ImageReader::with_guessed_format).map_err(unreadable)?;
    let is_jpeg = reader.format() == Some(ImageFormat::Jpeg);
    let mut decoder = reader.into_decoder().map_err(unreadable)?;
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let ((width, height), colour) = (decoder.dimensions(), decoder.color_type());
    if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        return Err(format!(
            "the picture is {height}x{width}, but must have from 1 to {MAX_PIXELS} pixels"
        ));
    }
    let channels = if colour.has_color() { 3 } else { 1 };
    let shape = match orientation {
        Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => {
            Shape::new(width, height, channels)
        }
        _ => Shape::new(height, width, channels),
    };
    let is_deep = colour.bytes_per_pixel() > colour.channel_count();
    Ok((decoder, Header { shape, is_deep, is_jpeg, orientation }))
}

/// Whether an end marker follows the first scan. The decoder would fill in what is missing with grey.
fn jpeg_is_whole(file: &[u8]) -> bool {
    // Segments are stepped over, since one may hold a thumbnail with an end marker of its own.
    let mut rest = &file[2.min(file.len())..];
    while let [0xFF, 0xC0..=0xD9 | 0xDB..=0xFE, high, low, ..] = *rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    rest.windows(2).any(|marker| marker == [0xFF, 0xD9])
}

/// Lays a picture on white, or on black if what it shows is nearly white.
fn flatten(image: DynamicImage) -> DynamicImage {
    let mut image = image.into_rgba16();
    let (light, cover) = image.pixels().fold((0, 0), |(light, cover), pixel| {
        let [red, green, blue, alpha] = pixel.0.map(u64::from);
        (light + (red + green + blue) / 3 * alpha, cover + alpha)
    });
    let background = if light > cover * 224 * 257 { 0 } else { 65535 };
    for pixel in image.pixels_mut() {
        let alpha = u32::from(pixel[3]);
        pixel.0 = pixel.0.map(|value| {
            ((u32::from(value) * alpha + background * (65535 - alpha)) / 65535) as u16
        });
    }
    image.into()
}

fn unreadable(error: impl Display) -> String {
    format!("cannot read this picture: {}", error.to_string().trim_end())
}
