//! IDX, CIFAR and NumPy files, label files, and the ranges of their values.

use std::io::{Cursor, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use ndarray::{ArrayD, IxDyn};
use retinula::Shape;
use retinula::data::{Dataset, Options, Split, Values};

use crate::support::{Folder, figures, npy_bytes};

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn zip(entries: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in entries {
        zip.start_file(*name, zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

pub fn idx(shape: &[u32], data: &[u8]) -> Vec<u8> {
    let sides = shape.iter().flat_map(|side| side.to_be_bytes());
    [0, 0, 8, shape.len() as u8].into_iter().chain(sides).chain(data.iter().copied()).collect()
}

pub fn values(dataset: &Dataset) -> Vec<f64> {
    dataset.values.to_doubles().into_iter().collect()
}

pub fn classes(dataset: &Dataset) -> Vec<&str> {
    let labels = dataset.labels.as_ref().unwrap();
    labels.classes.iter().map(|&class| &*labels.names[class]).collect()
}

fn split(split: Split) -> Options {
    Options { split: Some(split), ..Options::default() }
}

#[test]
fn idx_folders_are_read_plain_or_compressed_with_their_labels_and_splits() {
    let folder = Folder::new();
    folder.write(
        "set/train-images-idx3-ubyte.gz",
        gzip(&idx(&[2, 2, 3], &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12])),
    );
    folder.write("set/train-labels-idx1-ubyte", idx(&[2], &[7, 3]));
    folder.write("set/t10k-images.idx3-ubyte", idx(&[1, 2, 3], &[9; 6]));
    folder.write("set/t10k-labels.idx1-ubyte", idx(&[1], &[3]));

    for name in ["set", "set/train-images-idx3-ubyte.gz"] {
        let train = folder.load_labelled(name, Options::default()).unwrap();
        assert_eq!((train.shape(), classes(&train)), (Shape::new(2, 3, 1), vec!["7", "3"]));
        assert_eq!(values(&train), (1..=12).map(f64::from).collect::<Vec<_>>());
    }
    assert_eq!(classes(&folder.load_labelled("set", split(Split::Test)).unwrap()), ["3"]);
    assert_eq!(
        classes(
            &folder.load_labelled("set", Options { limit: Some(1), ..Options::default() }).unwrap()
        ),
        ["7"]
    );
}

#[test]
fn cifar_planes_become_pixels_with_fine_or_coarse_names() {
    let record = |labels: &[u8]| [labels, &[10; 1024], &[20; 1024], &[30; 1023], &[31]].concat();
    let folder = Folder::new();
    folder.write("ten/cifar-10-batches-bin/data_batch_1.bin", record(&[1]));
    folder.write("ten/cifar-10-batches-bin/data_batch_2.bin", record(&[0]));
    folder.write("ten/cifar-10-batches-bin/batches.meta.txt", "plane\r\ncar\r\n\r\n");
    folder.write("hundred/test.bin", [record(&[1, 99]), record(&[0, 42])].concat());
    folder.write("hundred/coarse_label_names.txt", "fish\ntrees\n");

    let ten = folder.load_labelled("ten", Options::default()).unwrap();
    assert_eq!((ten.shape(), classes(&ten)), (Shape::new(32, 32, 3), vec!["car", "plane"]));
    assert_eq!(values(&ten)[3066..3075], [10.0, 20.0, 30.0, 10.0, 20.0, 31.0, 10.0, 20.0, 30.0]);
    assert_eq!(
        classes(&folder.load_labelled("hundred/test.bin", Options::default()).unwrap()),
        ["99", "42"]
    );
    assert_eq!(
        classes(
            &folder
                .load_labelled("hundred", Options { coarse: true, ..split(Split::Test) })
                .unwrap()
        ),
        ["trees", "fish"]
    );

    folder.write("cut.bin", &record(&[1])[..3000]);
    folder.write("bad.bin", [record(&[1]), record(&[10])].concat());
    folder.fails("data convert cut.bin -o out.npy", &["cut.bin", "3000 bytes"]);
    folder.fails("data convert bad.bin -o out.npy", &["image 1 has a label"]);
    folder.fails("data convert hundred --split train -o out.npy", &["no train split"]);
}

#[test]
fn npy_files_of_every_type_and_order_hold_the_same_values() {
    let expected =
        ArrayD::from_shape_fn(IxDyn(&[2, 3, 5]), |at| (at[0] * 15 + at[1] * 5 + at[2]) as u8);
    type Encode = fn(u8) -> Vec<u8>;
    let encodings: [(&str, Encode); 9] = [
        ("|u1", |value| vec![value]),
        ("|i1", |value| vec![value]),
        (">u2", |value| u16::from(value).to_be_bytes().into()),
        ("<i4", |value| i32::from(value).to_le_bytes().into()),
        ("<i8", |value| i64::from(value).to_le_bytes().into()),
        ("<f2", |value| half::f16::from(value).to_le_bytes().into()),
        (">f4", |value| f32::from(value).to_be_bytes().into()),
        ("<f8", |value| f64::from(value).to_le_bytes().into()),
        (">f8", |value| f64::from(value).to_be_bytes().into()),
    ];
    let folder = Folder::new();
    for ((descriptor, encode), is_fortran) in
        encodings.into_iter().flat_map(|encoding| [(encoding, false), (encoding, true)])
    {
        let stored = if is_fortran { expected.t() } else { expected.view() };
        let data: Vec<u8> = stored.iter().flat_map(|&value| encode(value)).collect();
        folder.write("in.npy", npy_bytes(descriptor, is_fortran, &[2, 3, 5], &data));
        for (limit, count) in [(9, 30), (1, 15)] {
            folder.run(&format!("data convert in.npy -o out.npy --limit {limit}"));
            let found = folder.load("out.npy");
            assert_eq!(
                (found.shape(), values(&found)),
                (Shape::new(3, 5, 1), (0..count).map(f64::from).collect()),
                "{descriptor}"
            );
        }
    }
    folder.write("bool.npy", npy_bytes("|b1", false, &[1, 3], &[1, 0, 1]));
    assert_eq!(
        (folder.load("bool.npy").shape(), values(&folder.load("bool.npy"))),
        (Shape::new(1, 3, 1), vec![1.0, 0.0, 1.0])
    );
}

#[test]
fn channels_first_is_recognized_or_asked_about() {
    let folder = Folder::new();
    folder.write(
        "first.npy",
        npy_bytes("|u1", false, &[1, 3, 32, 32], &[[1; 1024], [2; 1024], [3; 1024]].concat()),
    );
    let first = folder.load("first.npy");
    assert_eq!(
        (first.shape(), &values(&first)[..4]),
        (Shape::new(32, 32, 3), &[1.0, 2.0, 3.0, 1.0][..])
    );

    folder.write("signal.npy", npy_bytes("|u1", false, &[1, 1, 50, 6], &[0; 300]));
    folder.fails("data convert signal.npy -o out.npy", &["--channels"]);
    assert_eq!(
        folder.json("data convert signal.npy -o out.npy --channels last")["shape"]["channels"],
        6
    );
    assert_eq!(
        folder.json("data convert signal.npy -o out.npy --shape 10x10x3")["shape"]["height"],
        10
    );
    folder.fails("data convert signal.npy -o out.npy --shape 10x10", &["cannot be 10x10x1"]);
}

#[test]
fn keras_archives_are_read_with_their_splits() {
    let array = |shape: &[usize], data: &[u8]| npy_bytes("|u1", false, shape, data);
    let folder = Folder::new();
    let entries = [
        ("x_test.npy", array(&[1, 2, 2], &[9; 4])),
        ("x_train.npy", array(&[2, 2, 2], &[5; 8])),
        ("y_train.npy", array(&[2, 1], &[4, 6])),
        ("y_test.npy", array(&[1], &[6])),
    ];
    folder.write("keras.npz", zip(&entries));
    assert_eq!(
        classes(&folder.load_labelled("keras.npz", Options::default()).unwrap()),
        ["4", "6"]
    );
    let test = folder.load_labelled("keras.npz", split(Split::Test)).unwrap();
    assert_eq!((values(&test), classes(&test)), (vec![9.0; 4], vec!["6"]));

    folder.write("one.npz", zip(&[("anything.npy", array(&[3, 4], &[0; 12]))]));
    assert_eq!(folder.load("one.npz").len(), 3);
    folder
        .write("odd.npz", zip(&[("a.npy", array(&[1, 1], &[0])), ("b.npy", array(&[1, 1], &[0]))]));
    folder.fails("data convert odd.npz -o out.npy", &["holds a, b", "x_train"]);
}

#[test]
fn labels_are_read_from_arrays_and_from_text_as_people_save_it() {
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>();
    let files = [
        npy_bytes("<f4", false, &[3], &[2f32, 0.0, 1.0].map(f32::to_le_bytes).concat()),
        npy_bytes("|b1", false, &[3, 3], &[0, 0, 1, 1, 0, 0, 0, 1, 0]),
        npy_bytes(
            "<U2",
            false,
            &[3],
            &['2', '\0', '0', '\0', '1', '\0'].map(|c| u32::from(c).to_le_bytes()).concat(),
        ),
        gzip(&idx(&[3], &[2, 0, 1])),
        "\u{FEFF}2\r\n 0 \r\n\"1\"\r\n\r\n".into(),
        "2.000000000000000000e+00\n0.0\n1".into(),
        utf16("\u{FEFF}2\r\n0\r\n1\r\n"),
        "Label\r2\r0\r1".into(),
        "ImageId,Label\n1,2\n2,0\n3,1\n".into(),
        "My labels;\n;class\n0;2,0\n1;0,0\n2;1,0\n".into(),
    ];
    let folder = Folder::new();
    folder.write("images.npy", npy_bytes("|u1", false, &[3, 1], &[0; 3]));
    for file in files {
        let options = Options { labels: Some(folder.write("labels", file)), ..Options::default() };
        assert_eq!(classes(&folder.load_labelled("images.npy", options).unwrap()), ["2", "0", "1"]);
    }
    for (text, said) in [
        ("1\n2", "2 labels for the 3 images"),
        ("kind of thing\n1\n2\n3", "header"),
        ("1\n\n2", "2 labels for the 3 images"),
        ("a,1\nb,2\nc,3", "line 1: expected 0 for `a`"),
        ("id,label\n1,a\n3,b\n2,c", "line 3: expected 2 for `3`"),
        ("id,label\n1,a\n2,\n3,c", "line 3: there is no label"),
        ("a.png 1\nb.png 2\nc.png 3", "without a file name"),
        (&(0..30).map(|i| format!("{i}.5\n")).collect::<String>(), "30 different fractions"),
    ] {
        folder.write("labels", text);
        folder.fails("data convert images.npy --labels labels -o out.npy", &["labels", said]);
    }
}

#[test]
fn bad_arrays_are_errors_that_name_the_place() {
    let mut floats = [0.5f32; 24];
    floats[12 + 4 + 2] = f32::NAN;
    let mut damaged = gzip(&idx(&[1, 2, 2], &[1; 4]));
    let checksum = damaged.len() - 8;
    damaged[checksum] ^= 1;
    let cases = [
        (
            npy_bytes("<f4", false, &[2, 3, 4], &floats.map(f32::to_le_bytes).concat()),
            "image 1 holds NaN at row 1, column 2",
        ),
        (npy_bytes("|u1", false, &[0, 3, 4], &[]), "no images"),
        (npy_bytes("|u1", false, &[2, 0], &[]), "from 1 to"),
        (npy_bytes("|u1", false, &[2, 3, 4], &[0; 23]), "too short"),
        (npy_bytes("|u1", false, &[9], &[0; 9]), "expected (N, values)"),
        (npy_bytes("<c8", false, &[1, 1], &[0; 8]), "c8"),
        (npy_bytes("|O", false, &[1, 1], &[0; 8]), "Python objects"),
        (npy_bytes("<f8", false, &[1 << 40, 28, 28], &[]), "the limit is"),
        (idx(&[u32::MAX, 1000, 1000], &[]), "the limit is"),
        (idx(&[10_000_000, 28, 28], &[0; 100]), "too short"),
        (damaged, "checksum"),
        (Vec::new(), "unknown kind of file"),
    ];
    let folder = Folder::new();
    for (file, said) in cases {
        folder.write("bad", file);
        folder.fails("data convert bad -o copy.npy", &["bad", said]);
        // Data that streams has no limit.
        folder.fails("train bad -o model", &["bad", &said.replace("the limit is", "too short")]);
    }
    folder.fails("train mnsit -o model", &["mnsit", "no such file", "fashion-mnist"]);
}

#[test]
fn the_same_images_on_other_scales_train_equally_well() {
    let folder = Folder::with_figures();
    let accuracy = |scale: f32, shift: f32| {
        for (name, count, seed) in [("train", 900, 1), ("test", 300, 2)] {
            let floats = Values::from(figures(count, seed).0)
                .to_doubles()
                .mapv(|byte| byte as f32 * scale + shift);
            folder.save(&format!("{name}.floats"), Values::Floats(floats));
        }
        folder.run("train train.floats --recipe small.toml -o model");
        folder.run("fit model train.floats --labels train.txt -o model");
        folder.run("export model -o model.rtn");
        folder.json("eval model.rtn test.floats --labels test.txt")["accuracy"].as_f64().unwrap()
    };
    let (bytes, signed, unit) =
        (accuracy(1.0, 0.0), accuracy(200.0 / 255.0, -100.0), accuracy(1.0 / 255.0, 0.0));
    assert!(
        bytes > 0.6 && (signed - bytes).abs() < 0.04 && unit == bytes,
        "{bytes} {signed} {unit}"
    );

    // Bytes are pictures to a model that was trained on 0 to 1. Floats on another scale are refused.
    assert_eq!(folder.json("eval model.rtn test.npy --labels test.txt")["accuracy"], unit);
    folder.save("large.npy", Values::Doubles(folder.load("test.npy").values.to_doubles()));
    folder.fails("eval model.rtn large.npy --labels test.txt", &["from 0 to 1", "--range"]);
    assert_eq!(
        folder.json("eval model.rtn large.npy --labels test.txt --range 0,255")["accuracy"],
        unit
    );
    folder.run("train train.npy --recipe small.toml -o bytes");
    let bytes = folder.load("test.npy").values.to_doubles();
    for other in [&bytes / 255.0, (&bytes - 73.0) / 90.0, &bytes * 16.0] {
        folder.save("other.npy", Values::Doubles(other));
        folder.fails("features bytes other.npy -o out.npy", &["from 0 to 255", "--range"]);
    }
    folder.save("other.npy", Values::Bytes(bytes.mapv(|byte| u8::from(byte > 128.0))));
    folder.fails("features bytes other.npy -o out.npy", &["from 0 to 1,", "--range"]);
}

#[test]
fn values_that_one_range_would_flatten_are_refused_for_training() {
    let folder = Folder::new();
    let values = |shape: &[usize], scale: fn(&IxDyn) -> f64| {
        Values::Doubles(ArrayD::from_shape_fn(shape, |at| scale(&at) * (at[0] * 7 % 11) as f64))
    };
    folder.save("columns.npy", values(&[40, 6], |at| if at[1] == 0 { 900.0 } else { 1.0 }));
    folder.save("channels.npy", values(&[40, 1, 50, 3], |at| if at[3] == 2 { 1.0 } else { 900.0 }));
    folder.fails("train columns.npy -o model", &["5 of the 6 columns", "--range"]);
    folder.fails("train channels.npy -o model", &["channel 2", "--range"]);
    folder.run("train columns.npy -o model --range 0,10");

    // A quiet sample among loud ones is no other scale.
    folder.save(
        "signals.npy",
        values(&[40, 300], |at| if at[0] < 2 { 1e-4 } else { (at[1] as f64).sin() }),
    );
    folder.run("train signals.npy -o model");
    folder.run("features model signals.npy --limit 2 -o out.npy");
}
