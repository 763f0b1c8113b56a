//! The folder that `pick` writes for a person to sort, and reading it back.
//!
//! Picture files are copied. Any other images go into one array, beside a preview of each. The images
//! are then read from that array, and their classes from where the previews were put.

use std::path::{Path, PathBuf};

use super::array::with_array;
use super::picture::Entry;
use super::{ChannelOrder, Dataset, Images, Labels, Options, Values, npy};
use crate::math::flat;
use crate::{Error, Result, files, picture};

pub(super) const ARRAY: &str = "picked.npy";
/// A preview's name starts with its image's place from 1, and ends with its checksum and this.
const ENDING: &str = ".preview.png";
/// The most bytes of a source's name that a file's name keeps. File systems take 255.
const MOST_NAME: usize = 200;

/// Writes these of a data set's images, which `images` has as a model takes them. Gives the files' names.
pub fn write(
    dataset: &Dataset,
    images: &Images,
    picked: &[usize],
    folder: &Path,
) -> Result<Vec<String>> {
    let (chosen, digits) = (dataset.select(picked), picked.len().to_string().len());
    if chosen.own_file(0).is_none() {
        npy::save(&folder.join(ARRAY), &chosen.values)?;
    }
    let write = |(place, source): (usize, String)| {
        let source = Path::new(&source).file_name().unwrap_or_default().to_string_lossy();
        let start = source.ceil_char_boundary(source.len().saturating_sub(MOST_NAME));
        let name = format!("{:0digits$}-{}", place + 1, &source[start..]);
        let Some(file) = chosen.own_file(place) else {
            let name = name + &ending(&chosen, place);
            return picture::save_preview(images, picked[place], &folder.join(&name))
                .map(|()| name);
        };
        files::write(&folder.join(&name), &std::fs::read(file).map_err(Error::io(file))?)
            .map(|()| name)
    };
    chosen.sources().into_iter().enumerate().map(write).collect()
}

fn ending(dataset: &Dataset, image: usize) -> String {
    let checksum = with_array!(&dataset.values, array => {
        crc32fast::hash(bytemuck::cast_slice(flat(&array.index_axis(ndarray::Axis(0), image))))
    });
    format!(".{checksum:08x}{ENDING}")
}

pub(super) fn is_preview(entry: &Entry) -> bool {
    entry.file.to_string_lossy().ends_with(ENDING)
}

/// The images that these previews stand for. The array may lie in any folder above the first.
pub(super) fn load(origin: &Path, entries: Vec<Entry>, options: &Options) -> Result<Dataset> {
    let first = &entries.iter().find(|entry| is_preview(entry)).expect("a preview").file;
    let whole = std::path::absolute(first).map_err(Error::io(first))?;
    let array = whole.ancestors().map(|folder| folder.join(ARRAY)).find(|array| array.is_file());
    let array = array.ok_or_else(|| {
        Error::data(first, format!("this is a preview, but no folder above it has its {ARRAY}"))
    })?;
    let all =
        super::load(&array, &Options { channels: Some(ChannelOrder::Last), ..Options::default() })?;

    let mut is_used = vec![false; all.len()];
    let mut image = |file: &PathBuf| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let image =
            name.split_once('-').and_then(|(place, _)| place.parse::<usize>().ok()?.checked_sub(1));
        let image =
            image.filter(|&image| image < all.len() && name.ends_with(&ending(&all, image)));
        let problem = format!(
            "only previews of the images in {ARRAY} may lie beside it, each once and under its name"
        );
        image
            .filter(|&image| !std::mem::replace(&mut is_used[image], true))
            .ok_or_else(|| Error::data(file, problem))
    };
    let (previews, classes): (Vec<_>, Vec<_>) =
        entries.into_iter().map(|entry| (entry.file, entry.class)).unzip();
    let images = previews.iter().map(&mut image).collect::<Result<Vec<_>>>()?;
    let mut dataset = Dataset::new(origin, all.select(&images).values, images.len());
    let classes: Option<Vec<String>> = classes.into_iter().collect();
    dataset.labels = classes.filter(|_| options.wants_labels()).map(Labels::from_names);
    dataset.previews = previews;
    Ok(dataset)
}
