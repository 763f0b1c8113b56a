//! `fit --unlabelled` and `pick`.

use std::collections::BTreeSet;

use ndarray::{Array2, Axis, concatenate};
use rand::RngExt;
use retinula::Shape;
use retinula::data::{Images, Labels, Values};
use retinula::export::export;
use retinula::fit::{self, Options};
use retinula::infer::AnyModel;
use retinula::model::Model;

use crate::support::{Folder, noise, stream, trained};

const PIXELS: &str = "[[layer]]\nkind = 'pixels'";
const SHAPE: Shape = Shape::new(1, 96, 1);

/// Each class is a bump that slides along a stretch of its own. A few labels leave most places
/// unseen, and only the unlabelled images join them up. `shares` says how common each class is.
fn tracks(count: usize, shares: &[usize], seed: u64) -> (Images, Labels) {
    let mut stream = stream(seed);
    let deck =
        Vec::from_iter(shares.iter().enumerate().flat_map(|(class, &share)| vec![class; share]));
    let classes = Vec::from_iter((0..count).map(|image| deck[image % deck.len()]));
    let mut bytes = Array2::zeros((count, SHAPE.values()));
    for (mut row, &class) in bytes.outer_iter_mut().zip(&classes) {
        let centre = 24.0 * class as f32 + stream.random_range(4.0..20.0);
        for (place, byte) in row.iter_mut().enumerate() {
            let bump = 200.0 * (-(place as f32 - centre).powi(2) / 2.0).exp();
            *byte = (bump + stream.random_range(0.0..20.0)) as u8;
        }
    }
    let names = (0..shares.len()).map(|class| class.to_string()).collect();
    (Images { shape: SHAPE, bytes }, Labels { names, classes })
}

fn error(
    model: &Model,
    known: &(Images, Labels),
    unlabelled: Option<&Images>,
    test: &(Images, Labels),
) -> f64 {
    let mut model = model.clone();
    fit::fit(&mut model, &known.0, &known.1, Options { unlabelled, ..Default::default() }).unwrap();
    let chip = AnyModel::Integer(export(&model.network().unwrap()).unwrap());
    1.0 - chip.accuracy(&test.0, &test.1).unwrap()
}

#[test]
fn labels_spread_despite_unbalanced_classes_and_images_of_no_class() {
    let (test, model) = (tracks(600, &[1, 1, 1], 1), trained(&noise(20, SHAPE, 0), PIXELS));
    let foreign =
        concatenate![Axis(0), tracks(2000, &[1, 1, 1, 4], 2).0.bytes, noise(500, SHAPE, 2).bytes];
    let pools = [
        tracks(900, &[1, 1, 1], 2).0,
        tracks(3000, &[20, 4, 1], 2).0,
        Images { shape: SHAPE, bytes: foreign },
    ];
    for known in [tracks(3, &[1, 1, 1], 3), tracks(6, &[1, 1, 1], 4), tracks(14, &[1, 5, 1], 5)] {
        let alone = error(&model, &known, None, &test);
        for pool in &pools {
            let spread = error(&model, &known, Some(pool), &test);
            assert!(
                alone > 0.15 && spread < alone / 2.0,
                "{alone} alone, and {spread} with {}",
                pool.len()
            );
        }
    }
}

#[test]
fn unlabelled_images_that_mislead_or_say_nothing_do_no_harm() {
    // The class is the level of a few values, which the bumps that make the clusters have no part in.
    let levels = |count, seed| {
        let (mut images, mut stream) = (tracks(count, &[1, 1, 1], seed).0, stream(!seed));
        let classes = Vec::from_iter((0..count).map(|_| stream.random_range(0..2)));
        for (mut row, &class) in images.bytes.outer_iter_mut().zip(&classes) {
            row.iter_mut().skip(90).for_each(|byte| *byte += 12 * class as u8);
        }
        (images, Labels { names: vec!["low".into(), "high".into()], classes })
    };
    let (known, test, model) =
        (levels(150, 0), levels(2000, 1), trained(&noise(20, SHAPE, 0), PIXELS));
    let alone = error(&model, &known, None, &test);
    assert!((0.005..0.2).contains(&alone), "{alone}");
    let flat = Images { shape: SHAPE, bytes: Array2::zeros((3000, SHAPE.values())) };
    for pool in
        [levels(3000, 2).0, noise(3000, SHAPE, 0), noise(1, SHAPE, 0), flat, known.0.clone()]
    {
        let spread = error(&model, &known, Some(&pool), &test);
        assert!(spread < alone + 0.01, "{alone} alone, and {spread} with {}", pool.len());
    }
}

/// Saves images as pictures, in folders that `folder_of` names by their class.
fn write_pictures(
    folder: &Folder,
    (images, labels): &(Images, Labels),
    folder_of: impl Fn(usize) -> String,
) {
    for (image, &class) in labels.classes.iter().enumerate() {
        let path = folder.path(&format!("{}/{image}.png", folder_of(class)));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        image::save_buffer(
            path,
            images.bytes.row(image).as_slice().unwrap(),
            28,
            28,
            image::ColorType::L8,
        )
        .unwrap();
    }
}

#[test]
fn the_result_depends_neither_on_labels_among_the_unlabelled_nor_on_the_threads() {
    let folder = Folder::with_figures();
    folder.run("train train.npy --recipe small.toml -o features");
    let pool = crate::support::figures(300, 3);
    let mut sorted = Vec::from_iter(0..300);
    sorted.sort_by_key(|&image| pool.1.classes[image]);
    folder.save("pool.npy", pool.0.select(&sorted));
    write_pictures(&folder, &pool, |class| format!("pool/{class}"));

    let fit = "fit features train.npy --labels train.txt --labels-per-class 5 --shift 1";
    let report = folder.json(&format!("{fit} --unlabelled pool.npy -o a --threads 1"));
    assert_eq!([&report["images"], &report["unlabelled"]], [30, 300]);
    folder.run(&format!("{fit} --unlabelled pool -o b --threads 3"));
    folder.run(&format!("{fit} -o plain"));
    assert!(folder.read("a") == folder.read("b") && folder.read("a") != folder.read("plain"));
    assert_eq!(folder.json("inspect a"), folder.json("inspect plain"));

    assert_eq!(folder.json(&format!("{fit} --unlabelled train.npy -o a"))["unlabelled"], 870);
    folder.fails(&format!("{fit} --unlabelled pool.npy -o pool.npy"), &["is an input"]);
    folder.fails(
        &format!("{fit} --unlabelled pool.npy -o a --fine-tune"),
        &["--fine-tune", "--unlabelled"],
    );
    folder
        .fails("fit features train.npy --unlabelled pool.npy --head svm -o a", &["--head linear"]);
}

#[test]
fn picked_images_cover_every_class_and_teach_more_than_random_ones() {
    let (pool, test) = (tracks(2000, &[5, 3, 1, 1], 0), tracks(1000, &[5, 3, 1, 1], 1));
    let model = trained(&pool.0, PIXELS);
    let rtn = export(&model.network().unwrap()).unwrap();
    let error_of = |images: &[usize]| {
        let known = (pool.0.select(images), pool.1.select(images));
        assert_eq!(known.1.without_empty_classes().names.len(), 4);
        error(&model, &known, None, &test)
    };
    let (mut picked, mut random) = (0.0, 0.0);
    for seed in 0..3 {
        let images = fit::pick(&rtn, &pool.0, 24, seed).unwrap();
        assert_eq!(BTreeSet::from_iter(&images).len(), 24);
        picked += error_of(&images) / 3.0;
        random += error_of(&Vec::from_iter((0..24).map(|place| 100 * seed as usize + place))) / 3.0;
    }
    assert!(picked < 0.7 * random, "{picked} against {random}");
}

#[test]
fn frames_of_an_empty_scene_do_not_take_most_of_the_picks() {
    let (mut pool, mut stream) = (tracks(3000, &[1, 1, 1], 0).0, stream(0));
    pool.bytes.slice_mut(ndarray::s![300.., ..]).mapv_inplace(|_| stream.random_range(0..20));
    let rtn = export(&trained(&pool, PIXELS).network().unwrap()).unwrap();
    let empty = fit::pick(&rtn, &pool, 30, 0).unwrap().into_iter().filter(|&image| image >= 300);
    assert!((1..15).contains(&empty.count()));
}

#[test]
fn whatever_is_picked_can_be_sorted_into_folders_and_reads_back_as_it_was() {
    let (folder, pool) = (Folder::new(), crate::support::figures(60, 3));
    write_pictures(&folder, &pool, |class| format!("frames/day {}", class % 2));
    folder.save("twice.npy", pool.0.select(&Vec::from_iter((0..120).map(|image| image % 60))));
    let signals = tracks(60, &[1, 1], 0).0.bytes.mapv(|level| f32::from(level) / 50.0 - 1.0);
    folder.save(
        "signals.npy",
        Values::Floats(signals.into_shape_with_order(vec![60, 1, 48, 2]).unwrap()),
    );
    folder.write("pixels.toml", PIXELS);

    let kinds = [("frames", ""), ("frames", " --tile 14"), ("signals.npy", ""), ("twice.npy", "")];
    for (out, (data, options)) in kinds.into_iter().enumerate() {
        let size = if options.is_empty() { "" } else { " --size 7" };
        folder.run(&format!("train {data}{options}{size} --recipe pixels.toml -o model"));
        let report = folder.json(&format!("pick model {data}{options} -n 12 -o {out}"));
        let mut kept = Vec::new();
        for (place, entry) in report["picked"].as_array().unwrap().iter().enumerate() {
            let file = entry["file"].as_str().unwrap();
            if place > 0 {
                folder.write(&file.replace('/', ["/a/", "/b/"][place / 6]), folder.read(file));
                kept.push(entry["index"].as_u64().unwrap() as usize);
            }
            std::fs::remove_file(folder.path(file)).unwrap();
        }
        let fitted = folder.json(&format!("fit model {out} --unlabelled {data}{options} -o model"));
        assert_eq!([&fitted["images"], &fitted["classes"]], [11, 2]);
        let [all, sorted] = [data, &out.to_string()].map(|data| {
            folder.run(&format!("features model {data}{options} -o found.npy"));
            folder.load("found.npy").values.to_doubles()
        });
        assert_eq!(all.select(Axis(0), &kept), sorted, "{data}{options}");
    }
    // One class's folder gives the real images too, under their previews' names.
    assert_eq!(folder.load("3/b").shape(), pool.0.shape);
    let preview = folder.load("3/b").sources().remove(0);
    let name = preview.rsplit('/').next().unwrap();
    for intruder in [format!("3/a/{name}"), "3/a/01-mine.png".into()] {
        folder.write(&intruder, std::fs::read(&preview).unwrap());
        folder.fails("fit model 3 -o model", &[intruder.rsplit('/').next().unwrap(), "picked.npy"]);
        std::fs::remove_file(folder.path(&intruder)).unwrap();
    }
    folder.write(&format!("elsewhere/{name}"), std::fs::read(&preview).unwrap());
    folder.fails("predict model elsewhere", &["is a preview", "picked.npy"]);
    folder.fails("pick model frames -n 12 -o 0", &["0 is in the way"]);
    folder.fails("pick model twice.npy -n 61 -o c", &["61", "only 60"]);
    assert!(!folder.path("c").exists());
    assert_eq!(
        folder.json("pick model twice.npy -n 60 -o c")["picked"].as_array().unwrap().len(),
        60
    );
}

#[test]
fn classes_keeps_only_those_images_under_their_own_names() {
    let folder = Folder::with_figures();
    folder
        .run("train train.npy --labels train.txt --classes disc,ring --recipe small.toml -o model");
    let report = folder.json("fit model train.npy --labels train.txt --classes ring,disc -o model");
    assert_eq!([&report["images"], &report["classes"]], [300, 2]);
    let lines =
        folder.run("predict model test.npy --labels test.txt --classes ring,bars --limit 3");
    let sources = Vec::from_iter(lines.lines().map(|line| line.split('\t').next().unwrap()));
    assert_eq!(sources, ["test.npy#0", "test.npy#3", "test.npy#6"]);
    folder.fails(
        "predict model test.npy --labels test.txt --classes rung",
        &["`rung`", "bars, cross"],
    );
    folder.fails("predict model test.npy --classes ring", &["no labels"]);
}
