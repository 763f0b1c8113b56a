//! The binary batches of CIFAR-10 and CIFAR-100: one or two label bytes, then three colour planes.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use ndarray::ArrayD;

use super::{Dataset, Labels, Options, Parts, Split, Values, check_size};
use crate::{Error, Result};

const PLANE: usize = 32 * 32;
const IMAGE: usize = 3 * PLANE;

/// One of the label bytes before an image.
struct LabelByte {
    classes: u8,
    names_file: &'static str,
}

const CIFAR_10: &[LabelByte] = &[LabelByte { classes: 10, names_file: "batches.meta.txt" }];
const CIFAR_100: &[LabelByte] = &[
    LabelByte { classes: 20, names_file: "coarse_label_names.txt" },
    LabelByte { classes: 100, names_file: "fine_label_names.txt" },
];

/// Whether a file is named as a batch or a list of class names is.
pub fn is_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.ends_with(".bin")
        && ["data_batch", "test", "train"].iter().any(|start| name.starts_with(start))
        || CIFAR_10.iter().chain(CIFAR_100).any(|label| label.names_file == name)
}

/// Reads a folder of batches, or the folder that holds it. Gives `None` if there are none.
pub fn load_folder(folder: &Path, options: &Options, parts: &mut Parts) -> Result<Option<Dataset>> {
    let files = options.pick(folder, |split| {
        let names = match split {
            Split::Train => {
                (1..=5).map(|i| format!("data_batch_{i}.bin")).chain(["train.bin".into()]).collect()
            }
            Split::Test => vec!["test_batch.bin".to_owned(), "test.bin".to_owned()],
        };
        ["", "cifar-10-batches-bin", "cifar-100-binary"].into_iter().find_map(|inner| {
            let paths = names.iter().map(|name| folder.join(inner).join(name));
            Some(paths.filter(|path| path.is_file()).collect::<Vec<_>>())
                .filter(|files| !files.is_empty())
        })
    })?;
    files.map(|files| load_files(folder, &files, options, parts)).transpose()
}

/// Reads batches that lie in one folder. `origin` names them all in messages.
pub fn load_files(
    origin: &Path,
    files: &[PathBuf],
    options: &Options,
    parts: &mut Parts,
) -> Result<Dataset> {
    let (mut pixels, mut numbers, mut total) = (Vec::new(), Vec::new(), 0);
    let length = |path: &PathBuf| Ok(path.metadata().map_err(Error::io(path))?.len() as usize);
    let (lengths, mut names_file) = (files.iter().map(length).collect::<Result<Vec<_>>>()?, "");
    for (path, &length) in files.iter().zip(&lengths) {
        check_size(path.display(), length.min(parts.bytes), 1)?;
        let label_bytes = variant(path, length)?;
        if options.coarse && label_bytes.len() == 1 {
            return Err(Error::data(
                path,
                "this is CIFAR-10, and only CIFAR-100 has coarse labels",
            ));
        }
        let label = if options.coarse { 0 } else { label_bytes.len() - 1 };
        names_file = label_bytes[label].names_file;
        for record in records(path, length, label_bytes)? {
            let record = record?;
            if options.limit.is_none_or(|limit| total < limit) {
                if pixels.len() / PLANE == parts.images(IMAGE) {
                    let all = lengths.iter().map(|length| length / record.len()).sum();
                    (parts.take)(part(origin, std::mem::take(&mut pixels), all))?;
                }
                let planes = &record[label_bytes.len()..];
                pixels.extend(
                    (0..PLANE).map(|i| [planes[i], planes[PLANE + i], planes[2 * PLANE + i]]),
                );
            }
            numbers.extend(options.wants_own_labels().then_some(i64::from(record[label])));
            total += 1;
        }
    }

    let mut dataset = part(origin, pixels, total);
    if options.wants_own_labels() {
        let mut labels = Labels::from_numbers(&numbers);
        let path = files[0].with_file_name(names_file);
        if path.is_file() {
            let names = std::fs::read_to_string(&path).map_err(Error::io(&path))?;
            labels.rename(
                &names.lines().map(str::trim).filter(|name| !name.is_empty()).collect::<Vec<_>>(),
                &path,
            )?;
        }
        dataset.set_labels(labels, origin)?;
    }
    Ok(dataset)
}

fn part(origin: &Path, pixels: Vec<[u8; 3]>, total: usize) -> Dataset {
    let pixels =
        ArrayD::from_shape_vec(vec![pixels.len() / PLANE, 32, 32, 3], pixels.into_flattened());
    Dataset::new(origin, Values::Bytes(pixels.expect("whole images")), total)
}

/// The records of a file of `length` bytes.
fn records(
    path: &Path,
    length: usize,
    labels: &[LabelByte],
) -> Result<impl Iterator<Item = Result<Vec<u8>>>> {
    let mut file = BufReader::with_capacity(1 << 16, File::open(path).map_err(Error::io(path))?);
    let size = labels.len() + IMAGE;
    Ok((0..length / size).map(move |_| {
        let mut record = vec![0; size];
        file.read_exact(&mut record).map(|()| record).map_err(Error::io(path))
    }))
}

/// Tells the two sets apart by the length of their records and the range of their labels.
fn variant(path: &Path, length: usize) -> Result<&'static [LabelByte]> {
    let mut problem = format!(
        "{length} bytes are no whole number of CIFAR-10 (3073-byte) or CIFAR-100 (3074-byte) records"
    );
    'sets: for labels in [CIFAR_10, CIFAR_100] {
        if length.is_multiple_of(labels.len() + IMAGE) {
            for (image, record) in records(path, length, labels)?.enumerate() {
                if labels.iter().zip(record?).any(|(label, byte)| byte >= label.classes) {
                    problem = format!("image {image} has a label that CIFAR does not have");
                    continue 'sets;
                }
            }
            return Ok(labels);
        }
    }
    Err(Error::data(path, problem))
}
