//! Images as they were read, and as a model takes them.

use std::path::{Path, PathBuf};

use ndarray::{Array2, ArrayD, Axis};
use rayon::prelude::*;
use retinula_kernel::{Shape, resize, resize_padded};
use serde::{Deserialize, Serialize};

use super::array::with_array;
use super::survey::Survey;
use super::tiles::{Corner, Tile};
use super::{Labels, Sizing, ValueRange, Values, check_size};
use crate::math::{flat, flat_mut, simd};
use crate::{Error, Result, progress};

/// The images that a model takes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Input {
    /// Their shape. Others are resized to it.
    pub shape: Shape,
    /// The values of an array that their bytes stand for.
    pub range: ValueRange,
    /// Whether resizing keeps an image's aspect ratio, and fills the rest with zero bytes.
    #[serde(default)]
    pub pad: bool,
}

/// Images or feature maps of one shape, as bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Images {
    /// The shape of each.
    pub shape: Shape,
    /// One row an image, in row-major order.
    pub bytes: Array2<u8>,
}

impl Images {
    /// The number of images.
    pub fn len(&self) -> usize {
        self.bytes.nrows()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The float that a byte stands for in a network.
    #[inline(always)]
    pub fn float(byte: u8) -> f32 {
        f32::from(byte) * (1.0 / 255.0)
    }

    /// These images as rows of floats.
    pub fn floats(&self, images: &[usize]) -> Array2<f32> {
        let mut rows = Array2::zeros((images.len(), self.shape.values()));
        for (row, &image) in flat_mut(&mut rows).chunks_exact_mut(self.shape.values()).zip(images) {
            simd::update(row, flat(&self.bytes.row(image)), |float, byte| {
                *float = Self::float(byte)
            });
        }
        rows
    }

    /// Only these images.
    pub fn select(&self, images: &[usize]) -> Self {
        Self { shape: self.shape, bytes: self.bytes.select(Axis(0), images) }
    }

    /// The images brought to another shape by the kernel's area mean.
    pub(super) fn resized(self, Input { shape, pad, .. }: Input) -> Result<Self> {
        if shape == self.shape {
            return Ok(self);
        }
        check_size("the resized images", self.len(), shape.values())?;
        let mut bytes = Array2::zeros((self.len(), shape.values()));
        let pairs = flat(&self.bytes)
            .par_chunks(self.shape.values())
            .zip(flat_mut(&mut bytes).par_chunks_mut(shape.values()));
        let resize = if pad { resize_padded } else { resize };
        pairs.try_for_each(|(source, target)| resize(source, self.shape, target, shape))?;
        Ok(Self { shape, bytes })
    }
}

/// Images as they were read, and their labels if those were asked for.
#[derive(Clone, Debug)]
pub struct Dataset {
    /// Where they came from.
    pub path: PathBuf,
    /// Of shape (N, height, width, channels), in row-major order. If any picture has 16 bits, all
    /// are floats from 0 to 65535, and their padding is NaN.
    pub values: Values,
    /// One an image.
    pub labels: Option<Labels>,
    /// Each image's file, if they came from pictures.
    pub files: Vec<PathBuf>,
    /// Each image's preview, if they were picked from an array or from tiles.
    pub(super) previews: Vec<PathBuf>,
    /// Where each image came from, if they are tiles or a selection.
    pub(super) tiles: Vec<Tile>,
    /// The number of images at the source, before any limit.
    pub(super) total: usize,
    /// The source's images before these, if they are a part.
    pub(super) first: usize,
    /// The file that has the source's images just as `values` has these, and the byte at which they start.
    pub(super) place: Option<(PathBuf, u64)>,
}

impl Dataset {
    pub(super) fn new(path: &Path, values: Values, total: usize) -> Self {
        Self {
            path: path.to_owned(),
            values,
            labels: None,
            files: Vec::new(),
            previews: Vec::new(),
            tiles: Vec::new(),
            total,
            first: 0,
            place: None,
        }
    }

    /// The number of images.
    pub fn len(&self) -> usize {
        with_array!(&self.values, array => array.shape()[0])
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The shape of each image.
    pub fn shape(&self) -> Shape {
        let side = |axis: usize| with_array!(&self.values, array => array.shape()[axis] as u32);
        Shape::new(side(1), side(2), side(3))
    }

    /// A name for each image: its file, or its source and index. A tile adds `@ROW,COLUMN`.
    pub fn sources(&self) -> Vec<String> {
        let name = |index: usize| match self.files.get(index).or(self.previews.get(index)) {
            Some(file) => file.display().to_string(),
            None => format!("{}#{}", self.path.display(), self.first + index),
        };
        let place = |index: usize| match self.origin(index) {
            Tile { image, corner: Some(Corner { row, column }) } => {
                format!("{}@{row},{column}", name(image))
            }
            Tile { image, .. } => name(image),
        };
        (0..self.len()).map(place).collect()
    }

    /// Whether its images have files by which a list of labels can name them.
    pub(super) fn is_of_files(&self) -> bool {
        !self.files.is_empty() || !self.previews.is_empty()
    }

    /// An image's file, unless it is a tile or came from an array.
    pub(super) fn own_file(&self, image: usize) -> Option<&Path> {
        let Tile { image, corner } = self.origin(image);
        self.files.get(image).filter(|_| corner.is_none()).map(PathBuf::as_path)
    }

    pub(super) fn origin(&self, image: usize) -> Tile {
        self.tiles.get(image).copied().unwrap_or(Tile { image, corner: None })
    }

    /// Only these images.
    pub fn select(&self, images: &[usize]) -> Self {
        let values = match &self.values {
            Values::Bytes(array) => Values::Bytes(rows(array, images)),
            Values::Floats(array) => Values::Floats(rows(array, images)),
            Values::Doubles(array) => Values::Doubles(rows(array, images)),
        };
        let tiles = images.iter().map(|&image| self.origin(image));
        let labels = self.labels.as_ref().map(|labels| labels.select(images));
        Self {
            values,
            labels,
            tiles: tiles.collect(),
            path: self.path.clone(),
            files: self.files.clone(),
            previews: self.previews.clone(),
            total: self.total,
            first: self.first,
            place: None,
        }
    }

    /// Attaches labels for all the source's images, read from `path`.
    pub(super) fn set_labels(&mut self, labels: Labels, path: &Path) -> Result<()> {
        let (found, total) = (labels.classes.len(), self.total);
        if found != total {
            let hint =
                if found == total + 1 { "; name a header `label`, or remove it" } else { "" };
            let source = self.path.display();
            return Err(Error::data(
                path,
                format!("{found} labels for the {total} images of {source}{hint}"),
            ));
        }
        self.labels = Some(labels);
        Ok(())
    }

    /// The input for a new model on these images. `range` overrides the one found from their values.
    pub fn input(&self, sizing: Sizing, range: Option<ValueRange>) -> Result<Input> {
        let found = || Survey::of(&self.values, !self.files.is_empty()).range();
        let range =
            range.map_or_else(found, Ok).map_err(|problem| Error::data(&self.path, problem))?;
        Ok(Input { shape: sizing.target.apply(self.shape())?, range, pad: sizing.pad })
    }

    /// The images as a model takes them. `range` says what their values mean, if not what the
    /// model's training data's did.
    pub fn into_images(self, input: Input, range: Option<ValueRange>) -> Result<Images> {
        let found = || input.range.for_inference(&self.values, !self.files.is_empty());
        let range =
            range.map_or_else(found, Ok).map_err(|problem| Error::data(&self.path, problem))?;
        self.note_resizing(input.shape);
        self.into_bytes(input.shape, range)?.resized(input)
    }

    /// The shape to resize from for a model that takes `wanted`, or `None` if the images cannot be brought
    /// to it. Flat rows of the right length are taken as they are.
    pub(super) fn shape_for(&self, wanted: Shape) -> Option<Shape> {
        let shape = self.shape();
        let is_flat = |shape: Shape| shape.values() == shape.width as usize;
        let is_picture = |shape: Shape| shape.height > 1 && shape.width > 1;
        if shape.values() == wanted.values()
            && (is_flat(shape) || is_flat(wanted) && shape.channels == 1)
        {
            return Some(wanted);
        }
        let converts = shape.channels == wanted.channels || shape.channels * wanted.channels == 3;
        (converts && is_picture(shape) == is_picture(wanted)).then_some(shape)
    }

    pub(super) fn note_resizing(&self, wanted: Shape) {
        if let Some(shape) = self.shape_for(wanted).filter(|&shape| shape != wanted) {
            progress::note_once(format!("resizing the images from {shape} to {wanted}"));
        }
    }

    /// The images as bytes that can be resized to `wanted`.
    pub(super) fn into_bytes(self, wanted: Shape, range: ValueRange) -> Result<Images> {
        let Some(shape) = self.shape_for(wanted) else {
            let (shape, advice) = (self.shape(), "see --shape and --channels");
            let problem =
                format!("the images are {shape}, but the model takes {wanted} ({advice})");
            return Err(Error::data(&self.path, problem));
        };
        let bytes =
            Array2::from_shape_vec((self.len(), shape.values()), range.to_bytes(self.values));
        Ok(Images { shape, bytes: bytes.expect("whole images") })
    }

    /// As [`Self::into_images`], with the labels.
    pub fn into_labelled_images(
        mut self,
        input: Input,
        range: Option<ValueRange>,
    ) -> Result<(Images, Labels)> {
        let labels = self.labels.take().ok_or_else(|| Labels::missing(&self.path))?;
        Ok((self.into_images(input, range)?, labels))
    }

    /// The same images at a size, and pictures as bytes. Of arrays, only bytes can change size.
    pub fn resized(self, sizing: Sizing) -> Result<Self> {
        let shape = sizing.target.apply(self.shape())?;
        let (is_bytes, is_picture) =
            (matches!(self.values, Values::Bytes(_)), !self.files.is_empty());
        if shape == self.shape() && (is_bytes || !is_picture) {
            return Ok(self);
        }
        if !is_bytes && !is_picture {
            return Err(Error::data(
                &self.path,
                "only pictures and arrays of bytes can be resized",
            ));
        }
        let range = if is_bytes { ValueRange::BYTE } else { ValueRange::WORD };
        let (path, total) = (self.path.clone(), self.total);
        let input = Input { shape, range, pad: sizing.pad };
        Ok(Self::new(&path, self.into_images(input, Some(range))?.into(), total))
    }
}

fn rows<T: Clone>(array: &ArrayD<T>, images: &[usize]) -> ArrayD<T> {
    array.select(Axis(0), images).as_standard_layout().into_owned()
}

impl From<Images> for Values {
    fn from(Images { shape, bytes }: Images) -> Self {
        let axes = vec![
            bytes.nrows(),
            shape.height as usize,
            shape.width as usize,
            shape.channels as usize,
        ];
        let bytes: ArrayD<u8> = bytes.into_shape_with_order(axes).expect("whole images");
        Self::Bytes(bytes)
    }
}
