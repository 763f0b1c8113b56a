//! The methods of Krizhevsky 2009 beyond one plain RBM: deleted components, merged windows and fine-tuning.

use ndarray::{Array2, Axis, s};
use retinula::Shape;
use retinula::data::{Augmentation, Images, Labels};
use retinula::export::export;
use retinula::fit::{self, Tuning};
use retinula::infer::AnyModel;
use retinula::model::Model;

use crate::support::{Folder, assert_mentions, figures, noise, trained};
use crate::training::{tensor, vector};

const WINDOWS: &str = "[[layer]]\nkind = 'rbm'\nvisible = 'gaussian'\nstart = 'windows'\n";

/// Six values that vary strongly along two directions, and a little along the others.
fn two_directions() -> Images {
    let mut images = noise(3000, Shape::new(1, 6, 1), 0);
    for mut row in images.bytes.rows_mut() {
        let strong = [row[0] / 2, row[1] / 4];
        row.indexed_iter_mut()
            .for_each(|(i, byte)| *byte = strong[0] + strong[1] * u8::from(i < 3) + *byte % 8);
    }
    images
}

#[test]
fn deleted_components_are_the_weakest_and_leave_no_trace_whitened_or_not() {
    let images = two_directions();
    let rows = images.bytes.mapv(|byte| f64::from(byte) / 255.0);
    for whiten in [true, false] {
        let keys = format!(
            "visible = 'gaussian'\nhidden = 5\ndelete = 4\nwhiten = {whiten}\nwhiten_floor = 1e-6"
        );
        let model = trained(&images, &format!("[[layer]]\nkind = 'rbm'\n{keys}"));
        let layer = &model.layers[0];
        let centred = &rows - vector(layer, "input_mean");
        let covariance = centred.t().dot(&centred) / 3000.0;
        assert!((tensor(layer, "covariance") - &covariance).iter().all(|error| error.abs() < 1e-6));
        assert!((vector(layer, "spectrum").sum() - covariance.diag().sum()).abs() < 1e-6);

        // Only the two halves' levels are left, with a mean variance of 1.
        let kept = centred.dot(&tensor(layer, "whitening"));
        let (left, right) = (kept.slice(s![.., ..3]), kept.slice(s![.., 3..]));
        assert!(
            [left, right].iter().all(|half| half.std_axis(Axis(1), 0.0).mean().unwrap() < 0.02)
        );
        assert!((kept.pow2().mean().unwrap() - 1.0).abs() < 1e-3);
        let correlation = left.column(0).dot(&right.column(0)) / 3000.0;
        assert!(if whiten { correlation.abs() < 0.02 } else { correlation > 0.8 }, "{correlation}");

        let machine = retinula::boltzmann::Machine::of(layer, images.shape).unwrap();
        let again =
            machine.inputs(machine.values(images.bytes.mapv(Images::float))).mapv(f64::from);
        assert!((again - &rows).pow2().mean().unwrap().sqrt() < 2.5 / 255.0);
    }
}

#[test]
fn a_pixels_layer_gives_its_input_or_that_whitened() {
    let images = two_directions();
    let features = |keys| {
        let model = trained(&images, &format!("[[layer]]\nkind = 'pixels'\n{keys}"));
        export(&model.network().unwrap()).unwrap().features(&images).unwrap().bytes
    };
    assert_eq!(features(""), images.bytes);
    let white = (features("whiten = true\nwhiten_floor = 1e-6").mapv(f64::from) - 128.0) / 32.0;
    assert!(
        (white.t().dot(&white) / 3000.0 - Array2::<f64>::eye(6))
            .iter()
            .all(|error| error.abs() < 0.1)
    );
}

/// The first and last row and column in which each unit has weights, on 32×32×3 images.
fn extents(model: &Model) -> Vec<[usize; 4]> {
    let weights = tensor(&model.layers[0], "weights");
    let extent = |unit: ndarray::ArrayView1<f64>| {
        let places = unit
            .indexed_iter()
            .filter(|(_, weight)| **weight != 0.0)
            .map(|(i, _)| (i / 96, i % 96 / 3));
        places.fold([99, 0, 99, 0], |[a, b, c, d], (y, x)| [a.min(y), b.max(y), c.min(x), d.max(x)])
    };
    weights.rows().into_iter().map(extent).collect()
}

#[test]
fn twenty_six_rbms_merge_into_one_that_keeps_to_its_windows_or_not() {
    let images = noise(200, Shape::new(32, 32, 3), 0);
    let train =
        |keys: &str| trained(&images, &format!("{WINDOWS}hidden = 52\nmerge_after = 2\n{keys}"));
    let (merged, kept, free) =
        (train("epochs = 2"), train("epochs = 4\nkeep_windows = true"), train("epochs = 4"));
    let grid = |starts: &'static [usize]| {
        starts.iter().flat_map(move |&y| starts.iter().map(move |&x| [y, y + 7, x, x + 7]))
    };
    let windows = grid(&[0, 8, 16, 24]).chain(grid(&[4, 12, 20])).chain([[0, 31, 0, 31]]);
    let expected = Vec::from_iter(windows.flat_map(|window| [window; 2]));
    assert_eq!([extents(&merged), extents(&kept)], [expected.clone(), expected]);
    assert_eq!(extents(&free), [[0, 31, 0, 31]; 52]);
    assert!(tensor(&kept.layers[0], "weights") != tensor(&merged.layers[0], "weights"));

    // The subsampled RBM's weights are each spread over 4×4 pixels.
    let coarse = tensor(&merged.layers[0], "weights")
        .row(51)
        .to_owned()
        .into_shape_with_order((32, 32, 3))
        .unwrap();
    assert!(
        coarse
            .indexed_iter()
            .all(|((y, x, channel), &weight)| weight == coarse[[y / 4 * 4, x / 4 * 4, channel]])
    );

    let [sparse, dense] = [&kept, &free].map(|model| export(&model.network().unwrap()).unwrap());
    let weights = 50 * 192 + 2 * 3072;
    assert_eq!(sparse.model().layers().map(|layer| layer.macs).sum::<u64>(), weights);
    assert!(sparse.bytes().len() < weights as usize + 2500 && dense.bytes().len() > 52 * 3072);
    let floats = kept.network().unwrap().forward(images.bytes.mapv(Images::float));
    let gaps = sparse.features(&images).unwrap().bytes.mapv(f32::from) - floats * 255.0;
    assert!(gaps.iter().all(|gap| gap.abs() < 2.5));
}

#[test]
fn the_merge_keeps_what_each_window_s_units_respond_to() {
    // One window's corner is bright in half of the images.
    let mut images = noise(1000, Shape::new(8, 8, 1), 0);
    images.bytes.indexed_iter_mut().for_each(|((image, i), byte)| {
        *byte = *byte / 8 + 200 * u8::from(image % 2 == 0 && i / 8 >= 6 && i % 8 < 2);
    });
    let model = trained(
        &images,
        &format!("{WINDOWS}window = 4\nhidden = 6\nmerge_after = 100\nepochs = 100"),
    );
    let features = model.network().unwrap().forward(images.floats(&[0, 1]));
    let changes = (&features.row(0) - &features.row(1)).abs();
    assert!(changes[2] > 0.9 && [0, 1, 3, 4].iter().all(|&unit| changes[unit] < 0.2), "{changes}");
}

#[test]
fn every_kind_of_training_resumes_to_the_same_file_on_any_number_of_threads() {
    let folder = Folder::with_figures();
    for keys in [
        "persistent = true\ncentering = true\nhalf_life = 2\nbatch = 13\nbinarize = true",
        "visible = 'gaussian'\nlearn_sigma = true\nsteps = 2\nflip = true\nshift = 2\ndelete = 20",
        "start = 'windows'\nmerge_after = 2\nkeep_windows = true\ncentering = true\npersistent = true",
        "start = 'windows'\nmerge_after = 3",
        "start = 'windows'",
    ] {
        let train = |epochs: u32, options: &str| {
            folder.write(
                "recipe.toml",
                format!(
                    "size = 16\n[[layer]]\nkind = 'rbm'\nhidden = 90\nepochs = {epochs}\n{keys}"
                ),
            );
            folder.run(&format!("train train.npy --recipe recipe.toml {options}"));
        };
        train(4, "-o whole --threads 1");
        train(2, "-o parts --threads 3");
        train(3, "-o parts --resume --threads 2");
        train(4, "-o parts --resume --threads 5");
        assert!(folder.read("parts") == folder.read("whole"), "{keys}");
    }
}

#[test]
fn a_run_that_is_killed_before_the_merge_goes_on_from_its_checkpoint() {
    let folder = Folder::with_figures();
    let recipe = |epochs: usize| {
        folder.write(
            "recipe.toml",
            format!("{WINDOWS}hidden = 52\nmerge_after = 100000\nepochs = {epochs}"),
        )
    };
    recipe(100_000);
    folder.kill_at_checkpoint("train train.npy --recipe recipe.toml -o model -q");
    recipe(
        Model::load_checkpoint(&folder.path("model.checkpoint")).unwrap().layers[0].errors.len()
            + 1,
    );
    folder.run("train train.npy --recipe recipe.toml -o model --resume");
    folder.run("train train.npy --recipe recipe.toml -o whole");
    assert!(folder.read("model") == folder.read("whole"));
}

fn tuned(model: &Model, (images, labels): &(Images, Labels), tuning: Option<Tuning>) -> Model {
    let mut model = model.clone();
    fit::fit(&mut model, images, labels, fit::Options { tuning, ..Default::default() }).unwrap();
    model
}

#[test]
fn fine_tuning_starts_from_the_regression_and_improves_on_it_in_floats_and_integers() {
    let (data, (test, truth)) = (figures(3000, 0), figures(600, 1));
    let model = trained(&data.0, &"[[layer]]\nkind = 'rbm'\nhidden = 60\n".repeat(2));
    let logits = |model: &Model| model.network().unwrap().forward(test.bytes.mapv(Images::float));
    let accuracy = |model: &Model| {
        let network = model.network().unwrap();
        let [integer, float] =
            [AnyModel::Integer(export(&network).unwrap()), AnyModel::Float(network)]
                .map(|model| model.accuracy(&test, &truth).unwrap());
        assert!((integer - float).abs() < 0.02);
        float
    };
    let (plain, some) =
        (tuned(&model, &data, None), Tuning { epochs: Some(30), ..Tuning::default() });
    assert_eq!(
        logits(&tuned(&model, &data, Some(Tuning { epochs: Some(0), ..some }))),
        logits(&plain)
    );

    for (tuning, changed) in [
        (some, [true, true]),
        (Tuning { layers: Some(1), ..some }, [false, true]),
        (Tuning { random_start: true, ..some }, [true, true]),
    ] {
        let better = tuned(&model, &data, Some(tuning));
        assert!(
            accuracy(&better) > accuracy(&plain) + 0.02,
            "{tuning:?}: {} against {}",
            accuracy(&better),
            accuracy(&plain)
        );
        let has =
            |layer| better.head.as_ref().unwrap().tensors.has(&format!("layer{layer}.weights"));
        assert!([0, 1].map(has) == changed && better.layers == model.layers);
        assert!(tuned(&better, &data, None) == plain, "a new fit starts from the RBMs");
    }
}

#[test]
fn the_search_for_epochs_learns_from_a_random_start_on_few_inputs() {
    // The class is whether two values lie on the same side of the middle, which no linear head can tell.
    let data = |seed| {
        let images = noise(2000, Shape::new(1, 3, 1), seed);
        let classes =
            images.bytes.outer_iter().map(|row| usize::from((row[0] ^ row[1]) >> 7)).collect();
        (images, Labels { names: vec!["same".into(), "other".into()], classes })
    };
    let ((images, labels), (test, truth)) = (data(0), data(1));
    let mut model = trained(&images, "[[layer]]\nkind = 'rbm'\nhidden = 16\nepochs = 0");
    let tuning = Some(Tuning { random_start: true, ..Tuning::default() });
    let report =
        fit::fit(&mut model, &images, &labels, fit::Options { tuning, ..Default::default() })
            .unwrap();
    let accuracy = AnyModel::Float(model.network().unwrap()).accuracy(&test, &truth).unwrap();
    assert!(
        accuracy > 0.9 && (report.validation_accuracy.unwrap() - accuracy).abs() < 0.04,
        "{accuracy}, {report:?}"
    );
}

#[test]
fn fine_tuning_keeps_windows_and_gives_the_same_file_on_any_number_of_threads() {
    let folder = Folder::with_figures();
    folder.write("recipe.toml", format!("{WINDOWS}hidden = 150\nkeep_windows = true\nepochs = 20"));
    folder.run("train train.npy --recipe recipe.toml -o model");
    let fit = "fit model train.npy --labels train.txt --fine-tune";
    let reports = [1, 3].map(|threads| {
        folder.json(&format!("{fit} --limit 200 --flip -o tuned{threads} --threads {threads}"))
    });
    assert!(folder.read("tuned1") == folder.read("tuned3") && reports[0]["epochs"].is_u64());
    folder.run(&format!("{fit} --epochs 2 --shift 1 -o tuned"));
    let model = Model::load(&folder.path("tuned")).unwrap();
    let (before, after) =
        (&model.layers[0].tensors.0["weights"], &model.head.unwrap().tensors.0["layer0.weights"]);
    assert!(before.iter().zip(after).all(|(before, after)| (*before == 0.0) == (*after == 0.0)));

    folder.fails(&format!("{fit} --tune-layers 2 -o x"), &["--tune-layers", "from 1 to the 1"]);
    folder.fails(&format!("{fit} --head svm -o x"), &["needs --head linear"]);
    folder.fails("export tuned --generative -o x", &["fine-tuned"]);
    folder.run("train train.npy --recipe small.toml -o model");
    folder.fails(&format!("{fit} -o x"), &["ends with an `rbm` layer"]);
}

#[test]
fn flips_and_shifts_teach_a_head_what_its_images_do_not_show() {
    // A bright pixel in row 2 or 6, always in column 1.
    let dots = |column: usize, down: usize| {
        let mut images = noise(60, Shape::new(9, 9, 1), (column + 9 * down) as u64);
        images.bytes.indexed_iter_mut().for_each(|((image, i), byte)| {
            *byte = if i == (2 + image % 2 * 4 + down) * 9 + column { 255 } else { *byte / 2 };
        });
        images
    };
    let labels = Labels { names: vec!["a".into(), "b".into()], classes: [0, 1].repeat(30) };
    for (augmentation, test) in [
        (Augmentation { flip: true, shift: 0 }, dots(7, 0)),
        (Augmentation { flip: false, shift: 1 }, dots(1, 1)),
    ] {
        let [plain, augmented] = [Augmentation::default(), augmentation].map(|augmentation| {
            let mut model = trained(&dots(1, 0), "[[layer]]\nkind = 'pixels'");
            fit::fit(
                &mut model,
                &dots(1, 0),
                &labels,
                fit::Options { augmentation, ..Default::default() },
            )
            .unwrap();
            AnyModel::Float(model.network().unwrap()).accuracy(&test, &labels).unwrap()
        });
        assert!(plain < 0.7 && augmented > 0.9, "{plain}, {augmented}");
    }
}

#[test]
fn faint_objects_are_refused_by_binary_units_with_advice_that_works() {
    let mut images = noise(400, Shape::new(8, 8, 1), 0);
    images.bytes.indexed_iter_mut().for_each(|((image, i), byte)| {
        *byte = 120 + *byte / 64 + 20 * u8::from(i / 4 == image % 2)
    });
    let labels = Labels { names: vec!["a".into(), "b".into()], classes: [0, 1].repeat(200) };
    let fitted = |keys: &str| {
        let mut model = trained(&images, &format!("[[layer]]\nkind = 'rbm'\n{keys}"));
        fit::fit(&mut model, &images, &labels, Default::default())
    };
    assert_mentions(
        &fitted("").unwrap_err().to_string(),
        &["vary by only", "visible = \"gaussian\""],
    );
    for keys in ["", "persistent = true", "start = 'windows'", "shift = 1\nwhiten = true"] {
        assert_eq!(
            fitted(&format!("visible = 'gaussian'\n{keys}")).unwrap().validation_accuracy,
            Some(1.0),
            "{keys}"
        );
    }
}

#[test]
fn the_confusion_matrix_counts_the_predictions() {
    let folder = Folder::with_figures();
    folder.run("train train.npy --recipe small.toml -o model");
    folder.run("fit model train.npy --labels train.txt -o model");
    let report = folder.json("eval model test.npy --labels test.txt --confusion");
    let place = |name: &str| {
        report["classes"].as_array().unwrap().iter().position(|class| class == name).unwrap()
    };
    let mut expected = vec![vec![0; 6]; 6];
    let labels = String::from_utf8(folder.read("test.txt")).unwrap();
    for (label, line) in labels.lines().zip(folder.run("predict model test.npy").lines()) {
        expected[place(label)][place(line.split('\t').nth(1).unwrap())] += 1;
    }
    assert_eq!(report["confusion"], serde_json::json!(expected));
    let table = folder.run("eval model test.npy --labels test.txt --confusion");
    let cells = Vec::from_iter(table.lines().last().unwrap().split_whitespace());
    assert_eq!(
        cells[1..],
        [vec!["triangle".to_owned()], expected[5].iter().map(i32::to_string).collect()].concat()
    );
}

#[test]
fn inspect_draws_the_whitening_and_the_upper_units() {
    let folder = Folder::with_figures();
    let lower = "size = 12\n[[layer]]\nkind = 'rbm'\nvisible = 'gaussian'\nwhiten = true\nhidden = 20\nepochs = 3\n";
    folder.write("recipe.toml", format!("{lower}[[layer]]\nkind = 'rbm'\nhidden = 5\nepochs = 3"));
    folder.run("train train.npy --recipe recipe.toml -o model");
    folder.run("inspect model --pictures . --data test.npy");
    let open =
        |name: &str| image::open(folder.path(&format!("layer{name}.png"))).unwrap().into_luma8();
    assert_eq!(open("2-units").dimensions(), (13 * 64 + 4, 5 * 64 + 4));
    let covariance = open("1-covariance");
    assert!(
        covariance.width() == 144
            && covariance.enumerate_pixels().all(|(x, y, value)| *value == covariance[(y, x)])
    );
    // With no component deleted, the dewhitened images are the originals.
    let sheet = open("1-whitened");
    let gap = |x, y| sheet[(x, y)][0].abs_diff(sheet[(x, y + 128)][0]);
    assert!((0..sheet.width()).all(|x| (4..64).all(|y| gap(x, y) <= 1)));
    // A whitening filter peaks at its own pixel.
    assert_eq!(open("1-whitening")[(6, 6)][0], 255);
    assert_mentions(
        &String::from_utf8(folder.read("layer1-spectrum.svg")).unwrap(),
        &["polyline", ">144<"],
    );
}
