//! Folders of pictures: flat, or with a folder a class, and perhaps split into `train` and `test`.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::labels::natural_key;
use super::picture::{self, Entry};
use super::{Dataset, Options, Parts, Split, sheet};
use crate::{Error, Result};

pub fn load(folder: &Path, options: &Options, parts: &mut Parts) -> Result<Dataset> {
    load_entries(folder, list(folder, options)?, options, parts)
}

/// The pictures of the wanted split, class by class, each with its class if it is in a subfolder.
/// With a list of labels, they are those that it names.
pub fn list(folder: &Path, options: &Options) -> Result<Vec<Entry>> {
    let mut files = Vec::new();
    let walk = WalkDir::new(folder).follow_links(true).min_depth(1).sort_by(|a, b| {
        let stem = |entry: &DirEntry| {
            entry.path().file_stem().unwrap_or_default().to_string_lossy().into_owned()
        };
        (natural_key(&stem(a)), a.file_name()).cmp(&(natural_key(&stem(b)), b.file_name()))
    });
    for entry in walk.into_iter().filter_entry(|entry| !is_clutter(entry)) {
        let entry = match entry {
            // A dangling link matters only if it names a picture, which then fails to open.
            Err(error)
                if error.io_error().is_some_and(|error| error.kind() == ErrorKind::NotFound) =>
            {
                files.extend(
                    error.path().filter(|path| picture::is_picture(path)).map(Path::to_owned),
                );
                continue;
            }
            entry => entry.map_err(|error| Error::data(folder, error))?,
        };
        if entry.file_type().is_file() && picture::is_picture(entry.path()) {
            files.push(entry.into_path());
        }
    }
    let listed =
        |list| sheet::labels::of_files(list, options.label_column.as_deref(), folder, &files);
    let listed = options.labels.as_deref().map(listed).transpose()?;

    // An unpacked archive often wraps its classes in one more folder.
    let mut root = folder.to_owned();
    loop {
        let names: BTreeSet<String> =
            files.iter().filter_map(|file| subfolder(&root, file)).collect();
        let half = options.pick(&root, |split| split_folder(&names, split))?;
        let inner = half.map(|name| root.join(name)).or_else(|| wrapper(&root, &files));
        let Some(inner) = inner else { break };
        files.retain(|file| file.starts_with(&inner));
        root = inner;
    }
    let entries = files.into_iter().map(|file| Entry { class: subfolder(&root, &file), file });
    match options.labels.as_ref().zip(listed) {
        Some((list, classes)) => sheet::labels::assign(entries.collect(), classes, list),
        None => Ok(entries.collect()),
    }
}

/// Reads pictures, up to the limit. That takes from the classes in turn, so that it drops none.
/// A limit on tiles has to wait until the pictures' sizes are known.
pub fn load_entries(
    folder: &Path,
    mut entries: Vec<Entry>,
    options: &Options,
    parts: &mut Parts,
) -> Result<Dataset> {
    if options.wants_own_labels()
        && entries.iter().any(|entry| entry.class.is_some())
        && let Some(loose) = entries.iter().find(|entry| entry.class.is_none())
    {
        return Err(Error::data(
            &loose.file,
            "this picture has no class; move it into a class's folder",
        ));
    }
    if let Some(limit) =
        options.limit.filter(|&limit| limit < entries.len() && options.tile.is_none())
    {
        let mut turns: Vec<_> = ranks_in_class(&entries).into_iter().zip(0..).collect();
        turns.sort_unstable();
        let last = turns[limit];
        let mut turns = ranks_in_class(&entries).into_iter().zip(0..);
        entries.retain(|_| turns.next().is_some_and(|turn| turn < last));
    }
    picture::load(folder, entries, options, parts)
}

/// Each entry's place among those of its class.
pub fn ranks_in_class(entries: &[Entry]) -> Vec<usize> {
    entries.chunk_by(|a, b| a.class == b.class).flat_map(|class| 0..class.len()).collect()
}

/// What operating systems and notebooks leave behind.
fn is_clutter(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy();
    name.starts_with('.') || ["__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"].contains(&&*name)
}

/// The name of the folder directly under `root` that holds `file`.
fn subfolder(root: &Path, file: &Path) -> Option<String> {
    let first = file.strip_prefix(root).ok()?.parent()?.iter().next()?;
    Some(first.to_string_lossy().into_owned())
}

/// The folder of a split, among a root's folders. They are splits if two are named just so, or if each
/// has such a word in its name, as `seg_train` does. A `train` among `car` and `bus` is a class.
fn split_folder(names: &BTreeSet<String>, split: Split) -> Option<&String> {
    let has = |name: &str, word: &str| {
        name.split(|c: char| !c.is_alphabetic()).any(|part| part.eq_ignore_ascii_case(word))
    };
    let halves = [Split::Train, Split::Test].map(Split::words);
    let words = [halves[0], halves[1], &["unlabeled", "unlabelled", "pred", "extra"]].concat();
    let are_splits = names.iter().all(|name| words.iter().any(|word| has(name, word)))
        || halves
            .iter()
            .all(|words| names.iter().any(|name| words.contains(&&*name.to_lowercase())));
    split
        .words()
        .iter()
        .find_map(|word| names.iter().find(|name| has(name, word)))
        .filter(|_| are_splits)
}

/// The one folder under `root`, if all pictures lie in folders of its own.
fn wrapper(root: &Path, files: &[PathBuf]) -> Option<PathBuf> {
    let inner = root.join(subfolder(root, files.first()?)?);
    files.iter().all(|file| subfolder(&inner, file).is_some()).then_some(inner)
}
