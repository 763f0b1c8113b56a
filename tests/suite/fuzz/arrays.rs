//! IDX and CIFAR files.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rand::RngExt;
use retinula::Shape;
use retinula::data::{self, ChannelOrder, Dataset, Options, Values};
use retinula::recipe::Size;

use super::mutate::{awkward, mutate, one_in, pick};
use super::{Outcome, fuzz};
use crate::arrays::idx;
use crate::support::{Folder, Stream};

/// A file that stays open, since making one anew would take most of a run's time.
struct Slot(File, PathBuf);

impl Slot {
    fn new(folder: &Folder, name: &str) -> Self {
        Self(File::create(folder.path(name)).unwrap(), folder.path(name))
    }

    fn fill(&self, bytes: &[u8]) -> &Path {
        self.0.write_all_at(bytes, 0).and_then(|()| self.0.set_len(bytes.len() as u64)).unwrap();
        &self.1
    }
}

/// Mostly the defaults.
fn options(stream: &mut Stream) -> Options {
    let mut small = |most| one_in(8, stream).then(|| stream.random_range(1..=most));
    Options {
        labelled: small(1).is_some(),
        coarse: small(1).is_some(),
        limit: small(3).map(|limit| limit as usize),
        tile: small(3).map(|side| Size::Square(side * side * side)),
        channels: small(2)
            .map(|order| [ChannelOrder::First, ChannelOrder::Last][order as usize % 2]),
        shape: small(3).map(|width| Shape::new(2, width, 1)),
        memory: Some(1 << 20),
        ..Options::default()
    }
}

/// Loads a file. Some are also brought to a model's bytes, whole and in parts, which must agree.
fn read(path: &Path, options: &Options, stream: &mut Stream) -> Option<Dataset> {
    let dataset = data::load(path, options).ok()?;
    assert!(!dataset.is_empty() && dataset.shape().is_valid());
    assert!(dataset.labels.iter().all(|labels| labels.classes.len() == dataset.len()));
    if one_in(32, stream) {
        let whole = dataset
            .input(options.sizing, None)
            .and_then(|input| dataset.clone().into_images(input, Some(input.range)));
        let parts = data::stream(path, options, None, stream.random_range(1..50));
        assert_eq!(whole.ok(), parts.ok().map(|(source, _)| crate::streaming::all(&*source)));
    }
    Some(dataset)
}

/// A gzip file of one stored block, with its checksum.
fn gzip(bytes: &[u8]) -> Vec<u8> {
    let (length, checksum) = (bytes.len() as u16, crc32fast::hash(bytes));
    let header = [0x1F, 0x8B, 8, 0, 0, 0, 0, 0, 0, 3, 1];
    let lengths = [length, !length].map(u16::to_le_bytes);
    let end = [checksum, length.into()].map(u32::to_le_bytes);
    [&header, lengths.as_flattened(), bytes, end.as_flattened()].concat()
}

/// An array of this shape and of any type, with a change to most.
fn damaged_idx(shape: &mut [u32], stream: &mut Stream) -> Vec<u8> {
    let &(code, size) = pick(&[(8, 1), (8, 1), (9, 1), (11, 2), (12, 4), (13, 4), (14, 8)], stream);
    let mut values = vec![0; size * shape.iter().product::<u32>() as usize];
    stream.fill(&mut values[..]);
    for side in &mut *shape {
        *side = if one_in(8, stream) { awkward(*side, stream) } else { *side };
    }
    let mut file = idx(shape, &values);
    file[2] = code;
    if stream.random() {
        mutate(&mut file, 4 + 4 * shape.len(), stream);
    }
    file
}

#[test]
fn a_damaged_idx_file_is_refused_or_gives_its_own_bytes() {
    let folder = Folder::new();
    let [images, labels] = ["images-idx3", "labels-idx1"].map(|name| Slot::new(&folder, name));
    fuzz("IDX", 20_000, move |stream| {
        let (options, mut shape) = (options(stream), [0; 4].map(|_| stream.random_range(1..=5)));
        if options.labelled {
            labels.fill(&damaged_idx(
                &mut [shape[0], 1 + shape[1] % 2][..stream.random_range(1..=2)],
                stream,
            ));
        }
        let file = damaged_idx(&mut shape[..stream.random_range(2..=4)], stream);
        let (mut stored, mut is_whole) = (file.clone(), true);
        if one_in(32, stream) {
            (stored, is_whole) = (gzip(&file), stream.random());
        }
        if !is_whole {
            mutate(&mut stored, 15, stream);
        }
        let Some(dataset) = read(images.fill(&stored), &options, stream) else {
            return Outcome::Refused;
        };
        // The order of the values depends on the options, but their sum does not.
        if let (Values::Bytes(found), None, true) = (&dataset.values, options.tile, is_whole) {
            let expected = &file[4 + 4 * usize::from(file[3])..][..found.len()];
            let sum = |sum, &byte: &u8| sum + u64::from(byte);
            assert_eq!(found.iter().fold(0, sum), expected.iter().fold(0, sum));
        }
        Outcome::Used
    });
}

#[test]
fn a_damaged_cifar_file_is_refused_or_gives_its_own_bytes() {
    let folder = Folder::new();
    let names = ["batches.meta.txt", "coarse_label_names.txt", "fine_label_names.txt"];
    let (names, batch) = (names.map(|name| Slot::new(&folder, name)), Slot::new(&folder, "a.bin"));
    let mut pixels = [0; 2 * 3074];
    crate::support::stream(0).fill(&mut pixels[..]);
    let list = String::from_iter((0..20).map(|class| format!("name {class}\n")));
    fuzz("CIFAR", 20_000, move |stream| {
        let (options, size) = (options(stream), stream.random_range(3073..=3074));
        let mut file = pixels[..size * *pick(&[1, 1, 1, 2], stream)].to_vec();
        for record in file.chunks_mut(size) {
            record[..2].fill_with(|| stream.random_range(0..24));
        }
        mutate(&mut file, 4, stream);
        if options.labelled {
            let mut text = list.clone().into_bytes();
            mutate(&mut text, usize::MAX, stream);
            names[if size == 3073 { 0 } else { 2 - usize::from(options.coarse) }].fill(&text);
        }
        let Some(dataset) = read(batch.fill(&file), &options, stream) else {
            return Outcome::Refused;
        };
        if let (Values::Bytes(found), None) = (&dataset.values, options.tile) {
            let size = if file.len().is_multiple_of(3073) { 3073 } else { 3074 };
            let place = [dataset.len(), 32, 32, 3].map(|side| stream.random_range(0..side));
            let [image, y, x, channel] = place;
            assert_eq!(found[place], file[(image + 1) * size - 3072 + 1024 * channel + 32 * y + x]);
        }
        Outcome::Used
    });
}
