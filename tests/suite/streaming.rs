//! Reading in parts through a temporary file, against loading whole.

use std::path::Path;

use image::{ImageBuffer, Luma, RgbImage};
use ndarray::ArrayD;
use rand::RngExt;
use retinula::data::{
    self, Images, Input, Labels, Options, Sizing, Source, Target, ValueRange, Values,
};
use retinula::export::export;
use retinula::recipe::{Recipe, Size};
use retinula::{Shape, train};

use crate::arrays::{gzip, idx, zip};
use crate::pictures::png;
use crate::random_models::Builder;
use crate::support::{Folder, SMALL, assert_mentions, figures, noise, npy_bytes, stream, trained};

fn random_bytes(count: usize, seed: u64) -> Vec<u8> {
    noise(1, Shape::new(1, count as u32, 1), seed).bytes.into_iter().collect()
}

fn is_on_disk(source: &dyn Source) -> bool {
    source.held().is_none()
}

pub fn all(source: &dyn Source) -> Images {
    source.fetch(&Vec::from_iter(0..source.len())).unwrap()
}

#[track_caller]
fn assert_streams_as_it_loads(folder: &Folder, name: &str, options: &Options) {
    let path = folder.path(name);
    let dataset = data::load(&path, options).unwrap();
    let input = dataset.input(options.sizing, None).unwrap();
    let (sources, labels) = (dataset.sources(), dataset.labels.clone());
    let images = dataset.into_images(input, Some(input.range)).unwrap();
    let mut stream = stream(0);
    let batch: Vec<_> = (0..30).map(|_| stream.random_range(0..images.len())).collect();
    for part_bytes in [1, 500, 7000, data::PART_BYTES] {
        let case = format!("{name} in parts of {part_bytes} with {options:?}");
        let (source, found) = data::stream(&path, options, None, part_bytes).unwrap();
        assert_eq!((found, source.len()), (input, images.len()), "{case}");
        assert!(all(&*source) == images, "{case}");
        assert!(source.fetch(&batch).unwrap() == images.select(&batch), "{case}");
        assert_eq!(source.checksum().unwrap(), crc32fast::hash(images.bytes.as_slice().unwrap()));
        assert_eq!(is_on_disk(&*source), images.bytes.len() > 4 * part_bytes, "{case}");
        let found = inputs(&path, options, input, part_bytes).unwrap();
        assert!(found.bytes == images.bytes.as_slice().unwrap(), "{case}");
        assert_eq!((&found.sources, &found.labels), (&sources, &labels), "{case}");
    }
}

/// All that a model would be run on.
#[derive(Debug, Default)]
struct Inputs {
    bytes: Vec<u8>,
    sources: Vec<String>,
    labels: Option<Labels>,
}

fn inputs(
    path: &Path,
    options: &Options,
    input: Input,
    part_bytes: usize,
) -> retinula::Result<Inputs> {
    let (mut all, options) = (Inputs::default(), Options { sourced: true, ..options.clone() });
    all.labels = data::each_input(path, &options, (input, None), part_bytes, |part| {
        all.bytes.truncate(part.first * input.shape.values());
        all.bytes.extend(part.images.bytes);
        all.sources.truncate(part.first);
        all.sources.extend(part.sources);
        Ok(())
    })?;
    Ok(all)
}

#[cfg(target_os = "linux")]
#[test]
fn every_command_that_streams_works_in_less_memory_than_its_data_takes() {
    let (folder, shape, (distinct, copies)) = (Folder::new(), Shape::new(16, 16, 3), (1000, 360));
    let (images, count) = (noise(distinct, shape, 0), distinct * copies);
    let pixels = images.bytes.as_slice().unwrap().repeat(copies);
    folder.write("large.npy", npy_bytes("|u1", false, &[count, 16, 16, 3], &pixels));
    folder.write("large.txt", "a\nb\n".repeat(count / 2));
    folder.write("small.txt", "a\nb\n".repeat(distinct / 2));
    folder.save("small.npy", images);
    // No copy of such an array is needed.
    let cache = folder.write("not-a-folder", "");
    let capped = |arguments: &str| {
        let mut command = folder.capped(arguments, "ulimit -d 240000");
        let output =
            command.args(["--threads", "2"]).env("RETINULA_CACHE", &cache).output().unwrap();
        String::from_utf8(output.stdout).ok().filter(|_| output.status.success())
    };

    let patches = "kind = 'patch-rbm'\nfilters = 4\npatches = 60000";
    for layer in [patches, "kind = 'rbm'\nvisible = 'gaussian'\nhidden = 16\nbatch = 250"] {
        folder.write("recipe.toml", format!("[[layer]]\nepochs = 1\n{layer}"));
        capped("train large.npy --recipe recipe.toml -o streamed").unwrap();
        folder.run("train large.npy --recipe recipe.toml -o held --memory 1G");
        assert!(folder.read("streamed") == folder.read("held"), "{layer}");
    }
    assert!(capped("train large.npy --recipe recipe.toml -o held --memory 1G").is_none());

    folder.run("fit streamed small.npy --labels small.txt -o model");
    folder.run("export model -o model.rtn");
    let small = folder.run("eval model.rtn small.npy --labels small.txt");
    let large = capped("eval model.rtn large.npy --labels large.txt").unwrap();
    assert_eq!(large, small.replace("1000 images", "360000 images"));
    let (first, all) =
        (folder.run("predict model small.npy"), capped("predict model large.npy").unwrap());
    assert_eq!(all.lines().count(), count);
    assert_eq!(all.lines().last(), first.replace("small.npy#", "large.npy#359").lines().last());
    assert_mentions(&capped("features model.rtn large.npy -o features.npy").unwrap(), &["360000"]);
}

#[test]
fn a_models_inputs_get_the_range_and_the_errors_of_the_whole_data_and_not_of_its_start() {
    let (folder, shape) = (Folder::new(), Shape::new(4, 5, 1));
    let (unit, options) =
        (Input { shape, range: ValueRange::UNIT, pad: false }, Options::default());
    // A first image of zeros and ones passes for booleans.
    let bytes = [vec![1; 20], random_bytes(200, 0)].concat();
    let path = folder.write("late.npy", npy_bytes("|u1", false, &[11, 4, 5], &bytes));
    assert_eq!(inputs(&path, &options, unit, 1).unwrap().bytes, bytes);

    let floats = (0..220).map(|at| if at < 100 { 0.5f32 } else { 200.0 });
    let floats = Vec::from_iter(floats.flat_map(f32::to_le_bytes));
    let path = folder.write("floats.npy", npy_bytes("<f4", false, &[11, 4, 5], &floats));
    assert_mentions(&inputs(&path, &options, unit, 1).unwrap_err().to_string(), &["--range"]);
}

#[test]
fn features_of_many_parts_are_those_of_the_images_and_a_late_error_leaves_no_file() {
    let (folder, shape) = (Folder::new(), Shape::new(40, 40, 1));
    let (rtn, images) = (Builder::new(shape, 0).dense(9).build(), noise(3000, shape, 0));
    let expected = rtn.features(&images).unwrap().bytes.mapv(|byte| f64::from(Images::float(byte)));
    folder.write("model.rtn", rtn.bytes());
    folder.save("images.npy", images);
    assert_eq!(folder.json("features model.rtn images.npy -o found.npy")["images"], 3000);
    assert!(folder.load("found.npy").values.to_doubles().iter().eq(&expected));

    folder.write("cut.npy", &folder.read("images.npy")[..4_700_000]);
    folder.fails("features model.rtn cut.npy -o none.npy", &["cut.npy"]);
    assert!(!folder.path("none.npy").exists());
    folder.write("head.rtn", Builder::new(shape, 0).dense(9).linear(3).build().bytes());
    assert!(folder.fails("predict head.rtn cut.npy", &["cut.npy"]).stdout.is_empty());
}

#[test]
fn every_kind_of_data_streams_to_the_images_that_it_loads_as() {
    let (folder, shape, bytes) = (Folder::new(), [23, 8, 6], random_bytes(23 * 48, 0));
    // Later images reach further, so the first part's range will not do.
    let growing =
        bytes.iter().zip(0u16..).map(|(&byte, index)| (f32::from(byte) - 99.0) * f32::from(index));
    let floats: Vec<u8> = growing.flat_map(f32::to_le_bytes).collect();
    let bits: Vec<u8> = bytes.iter().map(|byte| byte & 1).collect();
    folder.write("bytes.npy", npy_bytes("|u1", false, &shape, &bytes));
    folder.write("bits.npy", npy_bytes("|b1", false, &shape, &bits));
    folder.write("floats.npy", npy_bytes("<f4", false, &shape, &floats));
    folder.write("fortran.npz", zip(&[("x.npy", npy_bytes("<f4", true, &shape, &floats))]));
    folder.write("idx/train-images-idx3-ubyte.gz", gzip(&idx(&[23, 8, 6], &bytes)));
    let classes = Vec::from_iter((0..23).map(|image| (image * image % 3) as u8));
    folder.write("idx/train-labels-idx1-ubyte", idx(&[23], &classes));
    folder.write("labels.txt", String::from_iter(classes.iter().map(|class| format!("{class}\n"))));
    let rows = bytes.chunks(48).zip(&classes).map(|(row, class)| format!("{class},{row:?}\n"));
    folder.write(
        "rows.csv",
        format!("label{}\n{}", ",p".repeat(48), String::from_iter(rows).replace(['[', ']'], "")),
    );
    folder.write("list.txt", "3.png,a\n4.png,b\n9.png,a\n10.png,1\n0.png,0\n");
    folder.write("plain-idx", idx(&[23, 8, 6], &bytes));
    for batch in 1..=2 {
        let records = (0..5)
            .map(|seed| [vec![seed as u8 % 3], random_bytes(3072, seed + 5 * batch)].concat());
        folder
            .write(&format!("cifar/data_batch_{batch}.bin"), records.collect::<Vec<_>>().concat());
    }
    for index in 0..12 {
        let (width, height) = (5 + index, 17 - index);
        let pixels = random_bytes(3 * (width * height) as usize, index.into());
        let name = format!("{}/{index}.png", index % 2);
        folder.write(
            &format!("pictures/{name}"),
            png(RgbImage::from_raw(width, height, pixels).unwrap()),
        );
        let band = |x: u32, y: u32| Luma([(30_000 + index * x * y) as u16]);
        folder.write(&format!("deep/{name}"), png(ImageBuffer::from_fn(width, height, band)));
    }
    let whole = folder.read("pictures/1/11.png");
    folder.write("pictures/1/cut.png", &whole[..whole.len() / 2]);

    let own = Sizing { target: Target::AtMost(usize::MAX), pad: false };
    let plain = Options { sizing: own, skip_damaged: true, ..Options::default() };
    let padded =
        Options { sizing: Sizing { target: Target::Size(9, 14), pad: true }, ..plain.clone() };
    let tile = Some(Size::Both(4, 3));
    for options in [
        Options { limit: Some(7), ..plain.clone() },
        Options { tile, ..plain.clone() },
        Options { tile, limit: Some(9), ..padded.clone() },
        plain,
        padded,
    ] {
        for name in [
            "bytes.npy",
            "bits.npy",
            "floats.npy",
            "fortran.npz",
            "idx",
            "plain-idx",
            "cifar",
            "pictures",
            "deep",
        ] {
            assert_streams_as_it_loads(&folder, name, &options);
        }
        for (name, labels) in [
            ("floats.npy", Some("labels.txt")),
            ("rows.csv", Some("labels.txt")),
            ("deep", Some("list.txt")),
            ("rows.csv", None),
            ("idx", None),
            ("cifar", None),
            ("pictures", None),
        ] {
            let labels = labels.map(|name| folder.path(name));
            let shape = (name == "rows.csv").then(|| Shape::new(8, 6, 1));
            let labelled = Options { labelled: true, labels, shape, ..options.clone() };
            // Training takes the pictures that a list leaves out too.
            if name != "deep" {
                assert_streams_as_it_loads(&folder, name, &labelled);
            }
            assert_streams_as_it_loads(
                &folder,
                name,
                &Options { classes: vec!["1".into()], ..labelled },
            );
        }
    }
}

#[test]
fn the_range_of_millions_of_images_follows_their_end_as_well_as_their_start() {
    let (folder, count) = (Folder::new(), 2_300_000);
    let mut values = ArrayD::from_shape_fn(vec![count, 1], |at| -(at[0] as f32));
    values[[count - 1, 0]] = 1e9;
    folder.save("ramp.npy", Values::Floats(values));
    let (_, input) =
        data::stream(&folder.path("ramp.npy"), &Options::default(), None, 1 << 20).unwrap();
    // The ordinary values end 1% from each end, and the range reaches a quarter of their span further.
    let ValueRange { low, high } = input.range;
    assert_eq!(low, 2.0 - count as f32);
    assert!((high / count as f32 - (0.98 / 4.0 - 0.01)).abs() < 1e-4, "{high}");
    assert_eq!(input, folder.load("ramp.npy").input(Sizing::default(), None).unwrap());
}

#[test]
fn a_flaw_in_a_late_part_is_reported_at_its_place() {
    let mut floats = [0.5f32; 40];
    floats[9 * 4 + 2] = f32::NAN;
    let mut damaged = gzip(&idx(&[9, 2, 2], &[7; 36]));
    let checksum = damaged.len() - 8;
    damaged[checksum] ^= 1;
    let folder = Folder::new();
    for (file, said) in [
        (
            npy_bytes("<f4", false, &[10, 4], &floats.map(f32::to_le_bytes).concat()),
            "image 9 holds NaN",
        ),
        (npy_bytes("|u1", true, &[10, 4], &[7; 39]), "too short"),
        (damaged, "checksum"),
        // This is past the limit of a whole load.
        (idx(&[u32::MAX, 10, 10], &[7; 350]), "too short"),
    ] {
        let result = data::stream(&folder.write("bad", file), &Options::default(), None, 1);
        assert_mentions(&result.err().unwrap().to_string(), &["bad", said]);
    }
}

#[test]
fn spooled_images_give_the_same_model_and_features() {
    let (folder, (images, _)) = (Folder::new(), figures(60, 1));
    folder.save("images.npy", images.clone());
    let (spool, input) =
        data::stream(&folder.path("images.npy"), &Options::default(), None, 5000).unwrap();
    let text = format!("{SMALL}[[layer]]\nkind = 'rbm'\nhidden = 9\nepochs = 1");
    let recipe = Recipe::parse(&text, "recipe").unwrap();
    let model = train::train(&*spool, input, &recipe, Default::default()).unwrap();
    assert!(is_on_disk(&*spool) && model == trained(&images, &text));

    let rtn = export(&model.network().unwrap()).unwrap();
    for part_bytes in [1, 7 * 784] {
        let features = rtn.spool_features(&*spool, part_bytes, 4 * part_bytes).unwrap();
        assert_eq!(is_on_disk(&*features), part_bytes == 1);
        assert_eq!(all(&*features), rtn.features(&images).unwrap());
    }
}
