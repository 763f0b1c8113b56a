//! Reading many picture files, and bringing them to one shape.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use ndarray::ArrayD;
use rayon::prelude::*;
use retinula_kernel::Shape;

use super::decode::{self, Header, Upright};
use super::tiles::{Corner, Grid, Tile};
use super::{Dataset, Labels, Options, Parts, Target, Values, check_size, picked};
use crate::progress::{self, Bar};
use crate::{Error, Result};

/// The last five cannot be decoded. They count, so that they are reported and not silently left out.
const EXTENSIONS: &str =
    "png jpg jpeg jpe jfif bmp gif tif tiff webp pbm pgm ppm pnm heic heif avif jxl jp2";

/// The most bytes that pictures take while they are decoded side by side.
const GROUP_BYTES: usize = 512 << 20;
/// About what an image's name takes.
const NAME_BYTES: usize = 128;

/// A picture to read.
pub struct Entry {
    pub file: PathBuf,
    pub class: Option<String>,
}

/// An entry whose header has been read.
struct Picture {
    entry: Entry,
    header: Header,
    /// The number of images to take from it.
    images: usize,
}

pub fn is_picture(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    EXTENSIONS.split(' ').any(|known| extension.eq_ignore_ascii_case(known))
}

/// Reads pictures on all threads. Each is cut and resized as it is read, so few are held at their own size.
pub fn load(
    origin: &Path,
    entries: Vec<Entry>,
    options: &Options,
    parts: &mut Parts,
) -> Result<Dataset> {
    if entries.iter().any(picked::is_preview) {
        return picked::load(origin, entries, options);
    }
    let count = entries.len();
    let headers: Vec<_> = entries.par_iter().map(|entry| decode::header(&entry.file)).collect();
    let mut pictures = Vec::with_capacity(count);
    for (entry, header) in entries.into_iter().zip(headers) {
        let header = sift(header, &entry, options)?;
        pictures.extend(header.map(|header| Picture { entry, header, images: 1 }));
    }
    if pictures.is_empty() {
        return Err(Error::data(
            origin,
            "there are no images (PNG, JPEG, BMP, GIF, TIFF, WebP or PNM)",
        ));
    }
    let mut damaged = count - pictures.len();
    let is_deep = pictures.iter().any(|picture| picture.header.is_deep);
    let grid = options.tile.map(|size| Grid::new(size, median_shape(&pictures))).transpose()?;
    let shape = common_shape(&pictures, grid, options.sizing.target)?;
    if let Some(grid) = grid {
        count_tiles(origin, &mut pictures, grid, options.limit)?;
    }

    let reader = Reader { origin, options, grid, shape, damaged: &mut damaged };
    let last = match is_deep {
        true => reader.read(&pictures, Upright::into_words, Values::Floats, parts)?,
        false => reader.read(&pictures, Upright::into_bytes, Values::Bytes, parts)?,
    };
    if damaged > 0 {
        progress::note(format!("skipped {damaged} damaged of {count} pictures"));
    }
    Ok(last)
}

struct Reader<'a> {
    origin: &'a Path,
    options: &'a Options,
    grid: Option<Grid>,
    shape: Shape,
    damaged: &'a mut usize,
}

enum Decoded<T> {
    Resized(Vec<T>),
    Uncut(Upright, Grid),
}

impl Reader<'_> {
    fn read<T: Default + Send>(
        self,
        pictures: &[Picture],
        resize: fn(Upright, Shape, bool) -> Result<Vec<T>, String>,
        wrap: fn(ArrayD<T>) -> Values,
        parts: &mut Parts,
    ) -> Result<Dataset> {
        let Self { origin, options, grid, shape, damaged } = self;
        let resize = |upright| resize(upright, shape, options.sizing.pad);
        let image_bytes = shape.values() * size_of::<T>();
        let total = pictures.iter().map(|picture| picture.images).sum();
        let step = parts.images(image_bytes + NAME_BYTES).min(total);
        check_size(format!("{} at {shape}", origin.display()), step, image_bytes)?;
        let new_part =
            || Part { values: Vec::with_capacity(step * shape.values()), ..Part::default() };
        let finish = |part: Part<T>| Dataset { total, ..part.into_dataset(origin, shape, wrap) };

        let (bar, mut part) = (Bar::new("reading pictures", pictures.len()), new_part());
        for group in groups(pictures, image_bytes, parts.bytes) {
            let decoded = group.par_iter().map(|picture| {
                bar.advance(1);
                let upright = Upright::read(&picture.entry.file)?;
                match grid {
                    Some(grid) => Ok(Decoded::Uncut(upright, grid)),
                    None => resize(upright).map(Decoded::Resized),
                }
            });
            for (decoded, Picture { entry, header, images }) in
                decoded.collect::<Vec<_>>().into_iter().zip(group)
            {
                let mut push = |values, corner| {
                    if part.files.len() == step {
                        (parts.take)(finish(std::mem::replace(&mut part, new_part())))?;
                    }
                    part.push(values, entry, corner, options);
                    Ok::<_, Error>(())
                };
                match sift(decoded, entry, options)? {
                    None => *damaged += 1,
                    Some(Decoded::Resized(values)) => push(values, None)?,
                    Some(Decoded::Uncut(upright, grid)) => {
                        for corner in grid.corners(header.shape).take(*images) {
                            let values = resize(upright.tile(grid, corner));
                            push(
                                values.map_err(|problem| Error::data(&entry.file, problem))?,
                                Some(corner),
                            )?;
                        }
                    }
                }
            }
        }
        Ok(finish(part))
    }
}

/// Runs of pictures that take about `bytes` to decode and resize, or more if threads would else be idle.
fn groups(
    mut pictures: &[Picture],
    image_bytes: usize,
    bytes: usize,
) -> impl Iterator<Item = &[Picture]> {
    std::iter::from_fn(move || {
        let mut sum = 0;
        let fitting =
            pictures.iter().enumerate().take_while(|&(before, Picture { header, .. })| {
                sum += (header.shape.values() << usize::from(header.is_deep))
                    + image_bytes
                    + NAME_BYTES;
                sum <= GROUP_BYTES && (sum <= bytes || before < 2 * rayon::current_num_threads())
            });
        pictures.split_off(..fitting.count().max(1))
    })
}

/// The images read since the last part was handed over.
#[derive(Default)]
struct Part<T> {
    values: Vec<T>,
    files: Vec<PathBuf>,
    tiles: Vec<Tile>,
    classes: Vec<String>,
}

impl<T> Part<T> {
    fn push(&mut self, values: Vec<T>, entry: &Entry, corner: Option<Corner>, options: &Options) {
        self.values.extend(values);
        self.tiles.extend(corner.map(|_| Tile { image: self.files.len(), corner }));
        self.files.push(entry.file.clone());
        self.classes.extend(entry.class.as_ref().filter(|_| options.wants_labels()).cloned());
    }

    fn into_dataset(self, origin: &Path, shape: Shape, wrap: fn(ArrayD<T>) -> Values) -> Dataset {
        let count = self.files.len();
        let axes =
            vec![count, shape.height as usize, shape.width as usize, shape.channels as usize];
        let values = wrap(ArrayD::from_shape_vec(axes, self.values).expect("whole images"));
        let mut dataset = Dataset::new(origin, values, count);
        dataset.labels = (self.classes.len() == count).then(|| Labels::from_names(self.classes));
        (dataset.files, dataset.tiles) = (self.files, self.tiles);
        dataset
    }
}

/// Gives a damaged picture's error, or `None` if such pictures are to be left out.
fn sift<T>(result: Result<T, String>, entry: &Entry, options: &Options) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(problem) if options.skip_damaged => {
            progress::note(format!("skipping {}: {problem}", entry.file.display()));
            Ok(None)
        }
        Err(problem) => Err(Error::data(
            &entry.file,
            format!("{problem} (--skip-damaged leaves such files out)"),
        )),
    }
}

/// Sets how many tiles each picture gives, and drops those that give none. A limit takes one tile of each
/// class in turn.
fn count_tiles(
    origin: &Path,
    pictures: &mut Vec<Picture>,
    grid: Grid,
    limit: Option<usize>,
) -> Result<()> {
    let (count, typical) = (pictures.len(), median_shape(pictures));
    pictures.retain(|picture| grid.count(picture.header.shape) > 0);
    if pictures.is_empty() {
        return Err(grid.misfit(origin, typical));
    } else if pictures.len() < count {
        let small = count - pictures.len();
        progress::note(format!(
            "skipped {small} of {count} pictures, in which no tile of {grid} fits"
        ));
    }

    pictures.iter_mut().for_each(|picture| picture.images = 0);
    let mut classes: VecDeque<_> =
        pictures.chunk_by_mut(|a, b| a.entry.class == b.entry.class).collect();
    for _ in 0..limit.unwrap_or(usize::MAX) {
        let Some(class) = classes.pop_front() else { break };
        class[0].images += 1;
        let is_used_up = class[0].images == grid.count(class[0].header.shape);
        classes.extend(Some(&mut class[usize::from(is_used_up)..]).filter(|rest| !rest.is_empty()));
    }
    pictures.retain(|picture| picture.images > 0);
    Ok(())
}

/// The median height and width, and the most channels.
fn median_shape(pictures: &[Picture]) -> Shape {
    let sides =
        |side: fn(Shape) -> u32| pictures.iter().map(move |picture| side(picture.header.shape));
    let median = |side| *sides(side).collect::<Vec<_>>().select_nth_unstable(pictures.len() / 2).1;
    let channels = sides(|shape| shape.channels).max().unwrap_or(1);
    Shape::new(median(|shape| shape.height), median(|shape| shape.width), channels)
}

fn common_shape(pictures: &[Picture], grid: Option<Grid>, target: Target) -> Result<Shape> {
    let cut = |shape: Shape| {
        grid.map_or(shape, |Grid { height, width }| Shape { height, width, ..shape })
    };
    let size = |shape: Shape| format!("{}x{}", shape.height, shape.width);
    let own_size = |picture: &Picture| size(cut(picture.header.shape));
    let (first, expected) = (&pictures[0].entry.file, own_size(&pictures[0]));
    let odd = pictures.iter().find(|picture| own_size(picture) != expected);
    if let (Some(odd), Target::Keep) = (odd, target) {
        let (found, first) = (own_size(odd), first.display());
        let problem =
            format!("this picture is {found} but {first} is {expected}; mixed sizes need --size");
        return Err(Error::data(&odd.entry.file, problem));
    }
    let shape = target.apply(cut(median_shape(pictures)))?;
    if !matches!(shape.channels, 1 | 3) {
        return Err(Error::data(
            first,
            format!("a picture has 1 or 3 channels, but the model takes {shape}"),
        ));
    }
    if matches!(target, Target::AtMost(_)) && (odd.is_some() || size(shape) != expected) {
        progress::note(format!(
            "resizing the pictures to {}; --size chooses another size",
            size(shape)
        ));
    }
    Ok(shape)
}
