//! Reading images and labels, and bringing them to the bytes that a model takes.
//!
//! [`load`] gives a [`Dataset`] with the values as they were stored. [`Dataset::into_images`] turns
//! that into [`Images`]: bytes of one shape, which is all that the later steps see. [`stream()`] does
//! both a part at a time, for data that need not fit in memory, and gives a [`Source`].

mod array;
mod augment;
mod cifar;
mod dataset;
mod decode;
pub mod download;
mod folder;
mod idx;
mod labels;
mod memory;
pub mod named;
pub mod npy;
mod parts;
pub mod picked;
mod picture;
pub(crate) mod pools;
mod range;
pub mod shapes;
pub mod sheet;
mod sizing;
mod source;
mod spool;
mod stream;
mod survey;
mod tiles;

use std::path::{Path, PathBuf};

pub use array::{ChannelOrder, Layout, Values};
pub use augment::Augmentation;
pub use dataset::{Dataset, Images, Input};
pub use labels::Labels;
pub use memory::Array;
pub use range::ValueRange;
use retinula_kernel::Shape;
pub use sizing::{Sizing, Target};
pub use source::Source;
pub(crate) use spool::Spooler;
pub(crate) use stream::HELD_PARTS;
pub use stream::{PART_BYTES, Part, each_input, each_input_in_turn, stream};
use walkdir::WalkDir;

use crate::recipe::Size;
use crate::{Error, Result, progress};

/// The most bytes of images, or of features, that are held at once.
pub const MAX_BYTES: u64 = 16 << 30;

/// A half of a data set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Split {
    /// The half to learn from.
    #[default]
    Train,
    /// The half to measure on.
    Test,
}

/// How to read data.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The half that the user asked for.
    pub split: Option<Split>,
    /// The half to read otherwise, if the data has it.
    pub default_split: Split,
    /// Whether the data's own labels are read.
    pub labelled: bool,
    /// A file of labels, to use in place of the data's own.
    pub labels: Option<PathBuf>,
    /// The column of labels in a table: a name, a number from 1, `first`, `last` or `none`.
    pub label_column: Option<String>,
    /// Whether CIFAR-100 gives its 20 coarse labels, not its 100 fine ones.
    pub coarse: bool,
    /// If there are any, only images of these classes are kept.
    pub classes: Vec<String>,
    /// The most images to read.
    pub limit: Option<usize>,
    /// The size of the tiles that each image is cut into, before any resizing.
    pub tile: Option<Size>,
    /// The size for pictures.
    pub sizing: Sizing,
    /// Where an array's channels are. If unset, its shape decides.
    pub channels: Option<ChannelOrder>,
    /// The image that each row of an array holds.
    pub shape: Option<Shape>,
    /// Whether damaged pictures are counted and left out, and not an error.
    pub skip_damaged: bool,
    /// The most bytes of images that [`stream()`] keeps in memory. If unset, it is a few parts.
    pub memory: Option<usize>,
    /// Whether each [`Part`] names its images.
    pub sourced: bool,
    /// If set, this is the data, and the path only names it in messages.
    pub array: Option<std::sync::Arc<dyn Array>>,
}

/// Where a reader hands the images that it has read, whenever they fill a part. It returns the last
/// part, so a whole load is the case of one part.
struct Parts<'a> {
    bytes: usize,
    take: &'a mut dyn FnMut(Dataset) -> Result<()>,
}

impl Parts<'_> {
    /// The number of images in a part.
    fn images(&self, image_bytes: usize) -> usize {
        (self.bytes / image_bytes).max(1)
    }
}

/// Reads a file, a folder, or a data set by name. A name is downloaded if it is not in the cache.
pub fn load(data: &Path, options: &Options) -> Result<Dataset> {
    if !options.classes.is_empty() {
        let all = load(data, &options.for_all_classes())?;
        let labels = all.labels.as_ref().ok_or_else(|| Labels::missing(&all.path))?;
        return Ok(all.select(&labels.of_classes(&options.classes, options.limit, &all.path)?));
    }
    let take = &mut |_| unreachable!("a full part of this size passes MAX_BYTES");
    let mut dataset = read(data, options, &mut Parts { bytes: usize::MAX, take })?;
    if let Some(path) = options.labels.as_ref().filter(|_| !dataset.is_of_files()) {
        dataset.set_labels(Labels::read(path, options.list_column(data))?, path)?;
    }
    let count = dataset.len();
    dataset.labels.iter_mut().for_each(|labels| labels.classes.truncate(count));
    tiles::Cutter::new(options).cut(dataset)
}

/// Downloads the data, if it is the name of a set that is not in the cache.
pub fn fetch(data: &Path) -> Result<()> {
    named::find(data).filter(|_| !data.exists()).map_or(Ok(()), |set| set.fetch().map(drop))
}

/// Whether reading `data` may read the existing `file`, whose path is canonical.
pub(crate) fn includes(data: &Path, file: &Path) -> bool {
    let set = named::find(data).filter(|_| !data.exists()).and_then(|set| set.folder().ok());
    let Ok(place) = std::fs::canonicalize(set.as_deref().unwrap_or(data)) else { return false };
    let is_of_set = |path: &Path| {
        cifar::is_file(path) || array::first_bytes(path).is_ok_and(|start| idx::is_idx(&start))
    };
    let may_be_data =
        || picture::is_picture(file) || file.ends_with(picked::ARRAY) || is_of_set(file);
    // A folder may reach it through links.
    let is_inside = || {
        let mut entries = WalkDir::new(&place).follow_links(true).into_iter().flatten();
        entries.any(|entry| entry.path().canonicalize().is_ok_and(|path| path == file))
    };
    let is_beside = || place.parent() == file.parent() && is_of_set(&place) && is_of_set(file);
    place == file || if place.is_dir() { may_be_data() && is_inside() } else { is_beside() }
}

fn read(data: &Path, options: &Options, parts: &mut Parts) -> Result<Dataset> {
    if let Some(array) = &options.array {
        return memory::load(&**array, data, options, parts);
    }
    let last = match named::find(data) {
        Some(set) if !data.exists() => set.load(options, parts)?,
        _ => load_path(data, options, parts)?,
    };
    if last.is_empty() {
        return Err(Error::data(data, "there are no images"));
    }
    Ok(last)
}

fn load_path(path: &Path, options: &Options, parts: &mut Parts) -> Result<Dataset> {
    if !path.exists() {
        let names = named::SETS.iter().map(|set| set.name).collect::<Vec<_>>().join(", ");
        return Err(Error::data(path, format!("no such file, folder or data set ({names})")));
    }
    if path.is_dir() {
        let known = idx::load_folder(path, options, parts).transpose();
        let known = known.or_else(|| cifar::load_folder(path, options, parts).transpose());
        return known.unwrap_or_else(|| folder::load(path, options, parts));
    }

    let start = array::first_bytes(path)?;
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    if start.starts_with(npy::MAGIC) {
        npy::load(path, options, parts)
    } else if ["xlsx", "xls", "ods"].iter().any(|known| extension == *known) {
        Err(Error::data(path, "save this spreadsheet as CSV"))
    } else if sheet::is_sheet(path) {
        sheet::images::load(path, options, parts)
    } else if start.starts_with(b"PK") {
        npy::load_archive(path, options, parts)
    } else if extension == "bin" {
        cifar::load_files(path, &[path.to_owned()], options, parts)
    } else if idx::is_idx(&start) {
        idx::load(path, options, parts)
    } else if picture::is_picture(path) {
        let entries = vec![picture::Entry { file: path.to_owned(), class: None }];
        picture::load(path, entries, options, parts)
    } else {
        let known =
            "expected .npy, .npz, .csv, IDX, a CIFAR binary batch (.bin), a picture, or a folder";
        Err(Error::data(path, format!("unknown kind of file; {known}. Unpack an archive first")))
    }
}

impl Options {
    /// How to read what some classes are to be chosen from.
    fn for_all_classes(&self) -> Self {
        Self { labelled: true, limit: None, classes: Vec::new(), ..self.clone() }
    }

    /// Whether a reader should look for the data's own labels.
    fn wants_own_labels(&self) -> bool {
        self.labelled && self.labels.is_none()
    }

    /// The column of labels in a list of them. If the data is a table too, the option is for that.
    fn list_column(&self, data: &Path) -> Option<&str> {
        self.label_column.as_deref().filter(|_| !sheet::is_sheet(data))
    }

    /// Whether pictures keep the class of their folder, or of their line in a list.
    fn wants_labels(&self) -> bool {
        self.labelled || self.labels.is_some()
    }

    /// Picks the half to read from those that `find` finds. `None` if it finds neither.
    fn pick<T>(&self, path: &Path, find: impl Fn(Split) -> Option<T>) -> Result<Option<T>> {
        let wanted = self.split.unwrap_or(self.default_split);
        let other = if wanted == Split::Train { Split::Test } else { Split::Train };
        match (find(wanted), find(other)) {
            (None, Some(_)) if self.split.is_some() => {
                Err(Error::data(path, format!("there is no {wanted} split, only {other}")))
            }
            (None, Some(found)) => {
                progress::note_once(format!(
                    "{} has no {wanted} split; reading {other}",
                    path.display()
                ));
                Ok(Some(found))
            }
            (found, _) => Ok(found),
        }
    }
}

impl Split {
    /// What people call this half, the usual word first.
    fn words(self) -> &'static [&'static str] {
        match self {
            Self::Train => &["train", "training"],
            Self::Test => &["test", "testing", "val", "valid", "validation"],
        }
    }
}

impl std::fmt::Display for Split {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.words()[0])
    }
}

/// Refuses `count` items of `bytes` each if together they pass [`MAX_BYTES`].
pub(crate) fn check_size(what: impl std::fmt::Display, count: usize, bytes: usize) -> Result<()> {
    Error::check_limit(
        format!("bytes in {what}"),
        (count as u64).saturating_mul(bytes as u64),
        MAX_BYTES,
    )
}
