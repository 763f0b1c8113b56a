//! NumPy's `.npy` arrays and `.npz` archives.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;
use std::sync::mpsc;

use ndarray_npy::npy::header::{self, Header};
use zerocopy::IntoBytes;
use zip::ZipArchive;

use super::array::{Layout, Values, with_array};
use super::{Dataset, Images, Labels, Options, Parts, Split};
use crate::{Error, Result, files, math};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";

/// The usual names of images and of labels in an archive, without the split.
const IMAGE_KEYS: [&str; 5] = ["x", "images", "data", "frames", "arr_0"];
const LABEL_KEYS: [&str; 5] = ["y", "labels", "targets", "target", "arr_1"];

fn layout(reader: &mut impl Read, path: &Path) -> Result<Layout> {
    let header = Header::from_reader(reader);
    let header = header
        .map_err(|error| Error::data(path, format!("cannot read the NumPy header: {error}")))?;
    let descriptor = header.type_descriptor.as_string().map_or("", String::as_str);
    let mut letters = descriptor.chars();
    let (Some(order), Some(kind), Ok(bytes)) =
        (letters.next(), letters.next(), letters.as_str().parse())
    else {
        let found = &header.type_descriptor;
        return Err(Error::data(
            path,
            format!(
                "the array's type is {found}; expected plain numbers, not Python objects or records"
            ),
        ));
    };
    Ok(Layout {
        kind,
        bytes,
        is_big_endian: order == '>',
        is_fortran: header.layout.is_fortran(),
        shape: header.shape,
    })
}

/// Reads labels, which may be numbers or strings.
pub(super) fn read_labels(mut reader: impl Read, path: &Path) -> Result<Labels> {
    let layout = layout(&mut reader, path)?;
    if !matches!(layout.kind, 'U' | 'S') {
        return Labels::from_values(&layout.read(reader, path)?, path);
    }
    let length = layout.bytes.max(1);
    let shape = [&layout.shape[..], &[length]].concat();
    let bytes = if layout.kind == 'U' { 4 } else { 1 };
    let letters =
        Layout { kind: 'u', bytes, is_fortran: false, shape, ..layout }.read(reader, path)?;
    let letters = letters.to_doubles();
    let name = |codes: &[f64]| {
        codes
            .iter()
            .filter_map(|&code| char::from_u32(code as u32))
            .filter(|&c| c != '\0')
            .collect()
    };
    Ok(Labels::from_names(math::flat(&letters).chunks(length).map(name).collect()))
}

pub(super) fn load(path: &Path, options: &Options, parts: &mut Parts) -> Result<Dataset> {
    Layout::read_file(path, |mut reader| layout(&mut reader, path), options, parts)
}

pub(super) fn load_archive(path: &Path, options: &Options, parts: &mut Parts) -> Result<Dataset> {
    let file = BufReader::new(File::open(path).map_err(Error::io(path))?);
    let mut archive = ZipArchive::new(file).map_err(|error| Error::data(path, error))?;
    let names =
        archive.file_names().filter_map(|name| Some(name.ok()?.strip_suffix(".npy")?.to_owned()));
    let keys: Vec<String> = names.collect();
    let find = |stems: &[&str], split: Option<Split>| {
        let forms = |stem: &&str| match split {
            Some(split) => split
                .words()
                .iter()
                .flat_map(|word| [format!("{stem}_{word}"), format!("{word}_{stem}")])
                .collect(),
            None => vec![(*stem).to_owned()],
        };
        stems
            .iter()
            .flat_map(forms)
            .find_map(|form| keys.iter().find(|key| key.eq_ignore_ascii_case(&form)))
    };
    let pair = |split| Some((find(&IMAGE_KEYS, split)?, find(&LABEL_KEYS, split)));
    let only = keys.first().filter(|_| keys.len() == 1).map(|key| (key, None));
    let Some((images, labels)) =
        options.pick(path, |split| pair(Some(split)))?.or(pair(None)).or(only)
    else {
        let expected = "expected x_train and x_test, x, images, or a single array";
        return Err(Error::data(
            path,
            match keys.is_empty() {
                true => "this zip archive holds no NumPy arrays; unpack it first".to_owned(),
                false => format!("the archive holds {}; {expected}", keys.join(", ")),
            },
        ));
    };

    let place = path.join(images);
    let mut entry =
        archive.by_name(&format!("{images}.npy")).map_err(|error| Error::data(&place, error))?;
    let mut dataset =
        layout(&mut entry, &place)?.read_images(entry, None, &place, options, parts)?;
    if let Some(labels) = labels.filter(|_| options.wants_own_labels()) {
        let place = path.join(labels);
        let entry = archive
            .by_name(&format!("{labels}.npy"))
            .map_err(|error| Error::data(&place, error))?;
        dataset.set_labels(read_labels(entry, &place)?, &place)?;
    }
    Ok(dataset)
}

/// Writes the header of a row-major array of a type such as `<f4`. Its bytes are to follow.
fn write_header(file: &mut dyn Write, descriptor: &str, shape: &[usize]) -> std::io::Result<()> {
    let type_descriptor = format!("'{descriptor}'").parse().map_err(std::io::Error::other)?;
    let header =
        Header { type_descriptor, layout: header::Layout::Standard, shape: shape.to_vec() };
    header.write(file).map_err(std::io::Error::other)
}

/// Writes a row-major array, replacing any file at `path` only once the new one is whole.
pub fn save(path: &Path, values: &Values) -> Result<()> {
    let descriptor = match values {
        Values::Bytes(_) => "|u1",
        Values::Floats(_) => "<f4",
        Values::Doubles(_) => "<f8",
    };
    let (shape, bytes) =
        with_array!(values, array => (array.shape(), math::flat(array).as_bytes()));
    files::write_with(path, |file| {
        write_header(file, descriptor, shape)
            .and_then(|()| file.write_all(bytes))
            .map_err(Error::io(path))
    })
}

/// Takes the rows of a matrix of floats, which another thread writes.
pub struct Rows(mpsc::SyncSender<Option<Values>>);

impl Rows {
    /// Adds some rows. Bytes stand for their [`Images::float`].
    pub fn push(&self, rows: Values) -> Result<()> {
        self.send(Some(rows))
    }

    /// Lets as many new rows take the place of those so far.
    pub fn restart(&self) -> Result<()> {
        self.send(None)
    }

    /// If the writer has stopped, its own error is the one that is reported.
    fn send(&self, message: Option<Values>) -> Result<()> {
        self.0.send(message).map_err(|_| Error::Setting(String::new()))
    }
}

/// As [`save`], for a matrix whose rows come a few at a time. Gives their number.
pub fn write_rows(
    path: &Path,
    columns: usize,
    fill: impl FnOnce(&Rows) -> Result<()>,
) -> Result<usize> {
    let mut count = 0;
    files::write_with(path, |file| {
        let (sender, parts) = mpsc::sync_channel(4);
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| write_floats(file, columns, parts));
            let filled = fill(&Rows(sender));
            count = writer.join().expect("no panic in writing").map_err(Error::io(path))?;
            filled
        })
    })?;
    Ok(count)
}

/// The header of any matrix takes the same 128 bytes, so it can be written again with the count.
fn write_floats(
    file: &mut BufWriter<&File>,
    columns: usize,
    parts: mpsc::Receiver<Option<Values>>,
) -> io::Result<usize> {
    let (mut values, mut floats) = (0, Vec::new());
    let start = |file: &mut BufWriter<&File>, rows| {
        file.rewind().and_then(|()| write_header(file, "<f4", &[rows, columns]))
    };
    start(file, 0)?;
    for part in parts {
        match &part {
            None => start(file, 0).map(|()| values = 0)?,
            Some(Values::Floats(rows)) => file.write_all(math::flat(rows).as_bytes())?,
            Some(Values::Bytes(rows)) => {
                math::flat(rows).chunks(1 << 16).try_for_each(|bytes| {
                    floats.resize(bytes.len(), 0.0);
                    math::simd::update(&mut floats, bytes, |float, byte| {
                        *float = Images::float(byte)
                    });
                    file.write_all(floats.as_bytes())
                })?
            }
            Some(Values::Doubles(_)) => return Err(io::ErrorKind::InvalidInput.into()),
        }
        values += part.map_or(0, |part| with_array!(&part, rows => rows.len()));
    }
    start(file, values / columns).map(|()| values / columns)
}
