//! The folder that `pick` writes for a person to sort, and reading it back.
//!
//! Picture files are copied. Any other images go into one array, beside a numbered preview of each.
//! The images are then read from that array, and their classes from where the previews were put.

use std::path::{Path, PathBuf};

use super::{ChannelOrder, Dataset, Images, Labels, Options, folder, npy};
use crate::{Error, Result, files, picture};

const ARRAY: &str = "picked.npy";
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
        let source =
            Path::new(&source).file_name().unwrap_or_default().to_string_lossy().into_owned();
        let start = source.ceil_char_boundary(source.len().saturating_sub(MOST_NAME));
        let name = format!("{:0digits$}-{}", place + 1, &source[start..]);
        match chosen.own_file(place) {
            Some(file) => {
                files::write(&folder.join(&name), &std::fs::read(file).map_err(Error::io(file))?)
                    .map(|()| name)
            }
            None => {
                let name = name + ".png";
                picture::save_preview(images, picked[place], &folder.join(&name)).map(|()| name)
            }
        }
    };
    chosen.sources().into_iter().enumerate().map(write).collect()
}

/// Whether a folder holds such an array.
pub(super) fn is_here(folder: &Path) -> bool {
    folder.join(ARRAY).is_file()
}

/// The images whose previews are still there.
pub(super) fn load(folder: &Path, options: &Options) -> Result<Dataset> {
    let all = super::load(
        &folder.join(ARRAY),
        &Options { channels: Some(ChannelOrder::Last), ..Options::default() },
    )?;
    let entries = folder::limited(folder::list(folder, options)?, options)?;
    let place = |file: &PathBuf| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let place =
            name.split_once('-').and_then(|(place, _)| place.parse::<usize>().ok()?.checked_sub(1));
        let problem =
            format!("this is no preview of an image in {ARRAY}; keep the names that `pick` gave");
        place.filter(|&place| place < all.len()).ok_or_else(|| Error::data(file, problem))
    };
    let mut dataset =
        all.select(&entries.iter().map(|entry| place(&entry.file)).collect::<Result<Vec<_>>>()?);
    let classes: Option<Vec<String>> = entries.into_iter().map(|entry| entry.class).collect();
    dataset.labels = classes.filter(|_| options.wants_own_labels()).map(Labels::from_names);
    Ok(dataset)
}
