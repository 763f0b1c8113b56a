//! IDX files, in which MNIST and its relatives come.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::array::{self, Layout, Values};
use super::{Dataset, Labels, Options, Parts, Split};
use crate::{Error, Result};

/// The kind and size of a number, by the third byte of the file.
fn element(code: u8) -> Option<(char, usize)> {
    Some(match code {
        0x08 => ('u', 1),
        0x09 => ('i', 1),
        0x0B => ('i', 2),
        0x0C => ('i', 4),
        0x0D => ('f', 4),
        0x0E => ('f', 8),
        _ => return None,
    })
}

pub fn is_idx(start: &[u8]) -> bool {
    matches!(start, &[0, 0, code, 1..=4, ..] if element(code).is_some())
}

fn layout(reader: &mut impl Read, path: &Path) -> Result<Layout> {
    let mut word = || {
        let mut bytes = [0; 4];
        let read = reader.read_exact(&mut bytes).map(|()| bytes);
        read.map_err(|error| Error::data(path, format!("cannot read the IDX header: {error}")))
    };
    let start = word()?;
    let element = element(start[2]).filter(|_| is_idx(&start));
    let (kind, bytes) = element.ok_or_else(|| Error::data(path, "not an IDX file"))?;
    let shape =
        (0..start[3]).map(|_| Ok(u32::from_be_bytes(word()?) as usize)).collect::<Result<_>>()?;
    Ok(Layout { kind, bytes, is_big_endian: true, is_fortran: false, shape })
}

/// Reads a whole array.
pub fn read(path: &Path) -> Result<Values> {
    let mut reader = array::open(path)?;
    layout(&mut reader, path)?.read(reader, path)
}

/// Reads a file of images, and the labels beside it if they are named as MNIST's are.
pub fn load(path: &Path, options: &Options, parts: &mut Parts) -> Result<Dataset> {
    let mut dataset =
        Layout::read_file(path, |mut reader| layout(&mut reader, path), options, parts)?;
    if options.wants_own_labels()
        && let Some((prefix, _)) = name(path).rsplit_once("images")
        && let Some(labels) = find(path.with_file_name(".").as_path(), &format!("{prefix}labels"))
    {
        dataset.set_labels(Labels::read(&labels, None)?, &labels)?;
    }
    Ok(dataset)
}

/// Reads a folder laid out as MNIST's is, or gives `None` if it is not.
pub fn load_folder(folder: &Path, options: &Options, parts: &mut Parts) -> Result<Option<Dataset>> {
    let images = options.pick(folder, |split| match split {
        Split::Train => find(folder, "train-images"),
        Split::Test => find(folder, "t10k-images").or_else(|| find(folder, "test-images")),
    })?;
    images.map(|images| load(&images, options, parts)).transpose()
}

/// The first file named `stem`, then `-idx` or `.idx`, then anything.
fn find(folder: &Path, stem: &str) -> Option<PathBuf> {
    let paths = std::fs::read_dir(folder).ok()?.filter_map(|entry| Some(entry.ok()?.path()));
    let is_match = |path: &PathBuf| {
        let rest = name(path).strip_prefix(stem).unwrap_or_default();
        (rest.starts_with("-idx") || rest.starts_with(".idx")) && path.is_file()
    };
    paths.filter(is_match).min()
}

fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}
