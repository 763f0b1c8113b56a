//! Reading many picture files, and bringing them to one shape.

use std::path::{Path, PathBuf};

use ndarray::ArrayD;
use rayon::prelude::*;
use retinula_kernel::Shape;

use super::{Dataset, Labels, Options, Target, Values, check_size, decode};
use crate::progress::{self, Bar};
use crate::{Error, Result};

/// The last five cannot be decoded. They count, so that they are reported and not silently left out.
const EXTENSIONS: &str =
    "png jpg jpeg jpe jfif bmp gif tif tiff webp pbm pgm ppm pnm heic heif avif jxl jp2";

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
    let headers = entries.par_iter().map(|entry| decode::header(&entry.file)).collect();
    let headers = sift(headers, &mut entries, options)?;
    if entries.is_empty() {
        return Err(Error::data(
            origin,
            "there are no images (PNG, JPEG, BMP, GIF, TIFF, WebP or PNM)",
        ));
    }
    let shapes: Vec<Shape> = headers.iter().map(|header| header.shape).collect();
    let shape = common_shape(&entries, &shapes, options.sizing.target)?;
    let values = match headers.iter().any(|header| header.is_deep) {
        true => Values::Floats(read_all(origin, &mut entries, shape, decode::words, options)?),
        false => Values::Bytes(read_all(origin, &mut entries, shape, decode::bytes, options)?),
    };
    if entries.len() < count {
        progress::note(format!("skipped {} damaged of {count} pictures", count - entries.len()));
    }

    let mut dataset = Dataset::new(origin, values, entries.len());
    let classes: Vec<_>;
    (dataset.files, classes) = entries.into_iter().map(|entry| (entry.file, entry.class)).unzip();
    let classes = classes.into_iter().collect::<Option<_>>().filter(|_| options.wants_own_labels());
    dataset.labels = classes.map(Labels::from_names);
    Ok(dataset)
}

fn read_all<T: Copy + Default + Send>(
    origin: &Path,
    entries: &mut Vec<Entry>,
    shape: Shape,
    read: fn(&Path, &mut [T], Shape, bool) -> Result<(), String>,
    options: &Options,
) -> Result<ArrayD<T>> {
    let size = shape.values();
    check_size(format!("{} at {shape}", origin.display()), entries.len(), size * size_of::<T>())?;
    let bar = Bar::new("reading pictures", entries.len());
    let mut values = vec![T::default(); entries.len() * size];
    let results =
        values.par_chunks_mut(size).zip(&*entries).enumerate().map(|(index, (row, entry))| {
            bar.advance(1);
            read(&entry.file, row, shape, options.sizing.pad).map(|()| index)
        });
    for (place, index) in sift(results.collect(), entries, options)?.into_iter().enumerate() {
        values.copy_within(index * size..(index + 1) * size, place * size);
    }
    values.truncate(entries.len() * size);
    let axes =
        vec![entries.len(), shape.height as usize, shape.width as usize, shape.channels as usize];
    Ok(ArrayD::from_shape_vec(axes, values).expect("whole images"))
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

fn common_shape(entries: &[Entry], shapes: &[Shape], target: Target) -> Result<Shape> {
    let size = |shape: &Shape| format!("{}x{}", shape.height, shape.width);
    let odd = shapes
        .iter()
        .position(|shape| (shape.height, shape.width) != (shapes[0].height, shapes[0].width));
    if let (Some(odd), Target::Keep) = (odd, target) {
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
    let shape = target.apply(Shape::new(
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
    if matches!(target, Target::AtMost(_)) && (odd.is_some() || size(&shape) != size(&shapes[0])) {
        progress::note(format!(
            "resizing the pictures to {}; --size chooses another size",
            size(&shape)
        ));
    }
    Ok(shape)
}
