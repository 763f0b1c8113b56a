//! The binary batches of CIFAR-10 and CIFAR-100: one or two label bytes, then three colour planes.

use std::path::{Path, PathBuf};

use ndarray::ArrayD;

use super::{Dataset, Labels, Options, Split, Values, check_size};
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

/// Reads a folder of batches, or the folder that holds it. Gives `None` if there are none.
pub fn load_folder(folder: &Path, options: &Options) -> Result<Option<Dataset>> {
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
    files.map(|files| load_files(folder, &files, options)).transpose()
}

/// Reads batches that lie in one folder. `origin` names them all in messages.
pub fn load_files(origin: &Path, files: &[PathBuf], options: &Options) -> Result<Dataset> {
    let (mut pixels, mut numbers) = (Vec::new(), Vec::new());
    let mut names_file = "";
    for path in files {
        check_size(path.display(), path.metadata().map_err(Error::io(path))?.len() as usize, 1)?;
        let bytes = std::fs::read(path).map_err(Error::io(path))?;
        let label_bytes = variant(&bytes).map_err(|problem| Error::data(path, problem))?;
        if options.coarse && label_bytes.len() == 1 {
            return Err(Error::data(
                path,
                "this is CIFAR-10, and only CIFAR-100 has coarse labels",
            ));
        }
        let label = if options.coarse { 0 } else { label_bytes.len() - 1 };
        names_file = label_bytes[label].names_file;
        for record in bytes.chunks_exact(label_bytes.len() + IMAGE) {
            if options.limit.is_none_or(|limit| numbers.len() < limit) {
                let planes = &record[label_bytes.len()..];
                pixels.extend(
                    (0..PLANE).map(|i| [planes[i], planes[PLANE + i], planes[2 * PLANE + i]]),
                );
            }
            numbers.push(i64::from(record[label]));
        }
    }

    let pixels =
        ArrayD::from_shape_vec(vec![pixels.len() / PLANE, 32, 32, 3], pixels.into_flattened());
    let mut dataset =
        Dataset::new(origin, Values::Bytes(pixels.expect("whole images")), numbers.len());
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

/// Tells the two sets apart by the length of their records and the range of their labels.
fn variant(bytes: &[u8]) -> Result<&'static [LabelByte], String> {
    let mut problem = format!(
        "{} bytes are no whole number of CIFAR-10 (3073-byte) or CIFAR-100 (3074-byte) records",
        bytes.len()
    );
    for labels in [CIFAR_10, CIFAR_100] {
        let length = labels.len() + IMAGE;
        if bytes.len().is_multiple_of(length) {
            let is_bad = |record: &[u8]| {
                labels.iter().zip(record).any(|(label, &byte)| byte >= label.classes)
            };
            match bytes.chunks_exact(length).position(is_bad) {
                Some(image) => {
                    problem = format!("image {image} has a label that CIFAR does not have")
                }
                None => return Ok(labels),
            }
        }
    }
    Err(problem)
}
