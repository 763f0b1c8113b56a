//! Training: what it learns, checked by exact enumeration, and how it behaves at the edges.

use ndarray::{Array1, Array2, ArrayView1, Axis, s};
use rand::RngExt;
use rand_distr::StandardNormal;
use retinula::data::Images;
use retinula::model::{Layer, Model};
use retinula::{Error, Shape};

use crate::support::{Folder, SMALL, assert_mentions, figures, noise, stream, trained, try_train};

pub fn tensor(layer: &Layer, name: &str) -> Array2<f64> {
    let array = layer.tensors.0[name].mapv(f64::from);
    let columns = array.shape().last().copied().unwrap_or(1);
    array.to_shape((array.len() / columns, columns)).unwrap().to_owned()
}

pub fn vector(layer: &Layer, name: &str) -> Array1<f64> {
    tensor(layer, name).row(0).to_owned()
}

pub fn states(units: usize) -> impl Iterator<Item = Array1<f64>> {
    (0..1 << units)
        .map(move |bits| Array1::from_shape_fn(units, |unit| f64::from(bits >> unit & 1)))
}

#[test]
fn a_binary_rbm_comes_close_to_the_exact_likelihood_of_its_data() {
    let patterns = [
        [1, 1, 1, 0, 0, 0, 0, 0, 0],
        [0, 0, 0, 1, 1, 1, 0, 0, 0],
        [0, 0, 0, 0, 0, 0, 1, 1, 1],
        [1, 0, 0, 1, 0, 0, 1, 0, 0],
    ];
    let mut stream = stream(0);
    let bytes = Array2::from_shape_fn((2000, 9), |(image, pixel)| {
        255 * (patterns[image % 4][pixel] ^ u8::from(stream.random_bool(0.05)))
    });
    let images = Images { shape: Shape::new(3, 3, 1), bytes };
    let layer = &trained(&images, "[[layer]]\nkind = 'rbm'\nhidden = 8\nepochs = 300").layers[0];

    let (weights, hidden_bias, visible_bias) =
        (tensor(layer, "weights"), vector(layer, "hidden_bias"), vector(layer, "visible_bias"));
    let weight = |v: &Array1<f64>| {
        states(8)
            .map(|h| {
                (h.dot(&weights.dot(&(v - vector(layer, "input_mean"))))
                    + h.dot(&hidden_bias)
                    + v.dot(&visible_bias))
                .exp()
            })
            .sum::<f64>()
    };
    let total: f64 = states(9).map(|v| weight(&v)).sum();
    let rows = images.bytes.mapv(|byte| f64::from(byte / 255));
    let likelihood =
        rows.outer_iter().map(|v| (weight(&v.to_owned()) / total).ln()).sum::<f64>() / 2000.0;
    // The source's own is about -3.17, and independent pixels reach -5.8.
    assert!(likelihood > -3.5, "{likelihood}");
}

#[test]
fn a_gaussian_rbm_puts_its_exact_modes_on_the_clusters_of_its_data() {
    let mut stream = stream(0);
    let centre =
        |cluster: usize, pixel: usize| if (pixel < 4) == (cluster == 0) { 180.0 } else { 70.0 };
    let pixel = |(image, pixel): (usize, usize)| {
        (centre(image % 2, pixel) + 22.0 * stream.sample::<f64, _>(StandardNormal)) as u8
    };
    let images =
        Images { shape: Shape::new(1, 8, 1), bytes: Array2::from_shape_fn((2000, 8), pixel) };
    let layer = &trained(
        &images,
        "[[layer]]\nkind = 'rbm'\nvisible = 'gaussian'\nhidden = 1\nsigma = 0.4\nepochs = 200",
    )
    .layers[0];

    let to_bytes = |units: Array1<f64>| {
        (units * 0.4 / vector(layer, "input_scale")[0] + vector(layer, "input_mean")) * 255.0
    };
    let mut modes: Vec<_> = states(1)
        .map(|h| to_bytes(vector(layer, "visible_bias") + h.dot(&tensor(layer, "weights"))))
        .collect();
    modes.sort_by(|a, b| b[0].total_cmp(&a[0]));
    for (cluster, pixel) in ndarray::indices((2, 8)) {
        assert!((modes[cluster][pixel] - centre(cluster, pixel)).abs() < 6.0, "{modes:?}");
    }
}

/// A patch after contrast normalization and whitening, with nothing folded.
fn whitened(layer: &Layer, patch: ArrayView1<f64>) -> Array1<f64> {
    let normalized = match layer.tensors.has("contrast_floor") {
        true => {
            let (mean, floor) = (patch.mean().unwrap(), vector(layer, "contrast_floor")[0]);
            (&patch - mean) / (patch.var(0.0) + floor).sqrt() + (255.0 * mean - 128.0) / 128.0
        }
        false => patch.to_owned(),
    };
    (normalized - vector(layer, "input_mean")).dot(&tensor(layer, "whitening"))
}

#[test]
fn patch_features_are_those_of_the_plain_unfolded_steps() {
    for (seed, filters) in [1, 7, 16, 17, 33, 49].into_iter().enumerate() {
        let images = noise(20, Shape::new(11, 16, 2), seed as u64);
        let keys = format!(
            "filters = {filters}\nsize = [3, 4]\nstride = 2\npool = [1, 2]\naverage = 2\naverage_stride = 2\ncontrast = {}",
            seed % 2 == 0
        );
        let model = trained(
            &images,
            &format!(
                "[[layer]]\nkind = 'patch-rbm'\nepochs = 1\npatches = 999\nthreshold = 0.3\nbrightness = 1\n{keys}"
            ),
        );
        let (layer, weights) = (&model.layers[0], tensor(&model.layers[0], "weights"));
        let picture = images
            .bytes
            .row(3)
            .mapv(|byte| f64::from(byte) / 255.0)
            .into_shape_with_order((11, 16, 2))
            .unwrap();

        let pooled = ndarray::Array3::from_shape_fn((5, 3, 2 * filters), |(y, x, channel)| {
            let filter = weights.row(channel / 2);
            let response = |x: usize| {
                let patch = picture.slice(s![2 * y..2 * y + 3, 2 * x..2 * x + 4, ..]);
                filter.dot(&whitened(layer, patch.flatten().view())) / filter.dot(&filter).sqrt()
                    * [1.0, -1.0][channel % 2]
            };
            ((response(2 * x).max(response(2 * x + 1)) - 0.3).max(0.0)
                / f64::from(layer.ranges[channel]))
            .sqrt()
        });
        let found = model.network().unwrap().forward(images.floats(&[3]));
        assert_eq!(found.len(), 3 * 2 * 2 * filters);
        for ((y, x, channel), &found) in
            ndarray::indices((3, 2, 2 * filters)).into_iter().zip(&found)
        {
            let expected = pooled
                .slice(s![2 * y..(2 * y + 2).min(5), 2 * x..(2 * x + 2).min(3), channel])
                .mean()
                .unwrap();
            assert!((f64::from(found) - expected).abs() < 2e-3, "{found} against {expected}");
        }
    }
}

#[test]
fn whitening_decorrelates_and_is_folded_into_a_gaussian_rbm_s_weights() {
    let mut images = noise(4000, Shape::new(1, 6, 1), 0);
    images
        .bytes
        .rows_mut()
        .into_iter()
        .for_each(|mut row| (1..6).for_each(|i| row[i] = row[i - 1] / 4 * 3 + row[i] / 4));
    let model = trained(
        &images,
        "[[layer]]\nkind = 'rbm'\nvisible = 'gaussian'\nhidden = 5\nsigma = 0.5\nwhiten = true\nwhiten_floor = 1e-4",
    );
    let (layer, rows) = (&model.layers[0], images.bytes.mapv(|byte| f64::from(byte) / 255.0));
    let white = (rows - vector(layer, "input_mean")).dot(&tensor(layer, "whitening"));
    let covariance = white.t().dot(&white) / 4000.0 - Array2::<f64>::eye(6);
    assert!(covariance.iter().all(|excess| excess.abs() < 0.01), "{covariance}");

    let inputs = white.dot(&tensor(layer, "weights").t()) / 0.5 + vector(layer, "hidden_bias");
    let found = model.network().unwrap().forward(images.bytes.mapv(Images::float));
    assert!(
        inputs
            .iter()
            .zip(&found)
            .all(|(z, &found)| (1.0 / (1.0 + (-z).exp()) - f64::from(found)).abs() < 1e-4)
    );
}

const STACK: &str = "[[layer]]\nkind = 'patch-rbm'\nfilters = 6\npatches = 5000\nepochs = 2\n[[layer]]\nkind = 'rbm'\nhidden = 300\n";

#[test]
fn the_same_seed_gives_the_same_files_on_any_number_of_threads() {
    let folder = Folder::with_figures();
    folder.write("stack.toml", format!("{STACK}epochs = 2"));
    let files = |options: &str| {
        folder.run(&format!("train train.npy --recipe stack.toml -o model {options}"));
        folder.run(&format!("fit model train.npy --labels train.txt -o model {options}"));
        folder.read("model")
    };
    let one = files("--threads 1");
    assert!(one == files("--threads 2") && one == files("--threads 7"));
    folder.run("train train.npy --recipe stack.toml -o model --resume");
    assert!(one == folder.read("model"), "resuming a finished model keeps its head");
    assert!(one != files("--threads 2 --seed 1"));
}

#[test]
fn resuming_with_more_epochs_gives_the_model_of_an_unbroken_run() {
    let folder = Folder::with_figures();
    let train = |recipe: String, options: &str| {
        folder.write("recipe.toml", recipe);
        folder.run(&format!("train train.npy --recipe recipe.toml {options}"));
    };
    train(format!("{STACK}epochs = 2"), "-o whole");
    train(format!("{STACK}epochs = 1"), "-o upper");
    train(format!("{STACK}epochs = 2").replacen("epochs = 2", "epochs = 1", 1), "-o lower");
    for name in ["upper", "lower"] {
        assert!(folder.read(name) != folder.read("whole"));
        train(format!("{STACK}epochs = 2"), &format!("-o {name} --resume"));
        assert!(folder.read(name) == folder.read("whole"), "{name}");
    }

    folder.fails(
        "train test.npy --recipe recipe.toml -o upper --resume",
        &["cannot resume", "other images"],
    );
    folder.fails(
        "train train.npy --recipe recipe.toml -o upper --resume --seed 5",
        &["seed 0, not 5"],
    );
    folder.fails("train train.npy --recipe small.toml -o upper --resume", &["filters = 6, not 12"]);
    assert!(folder.read("upper") == folder.read("whole"));
}

#[test]
fn a_killed_run_goes_on_from_its_checkpoint() {
    let folder = Folder::with_figures();
    let recipe = |epochs: usize| {
        folder.write(
            "recipe.toml",
            format!("[[layer]]\nkind = 'rbm'\nhidden = 200\nepochs = {epochs}"),
        )
    };
    recipe(1_000_000);
    folder.kill_at_checkpoint("train train.npy --recipe recipe.toml -o model -q");
    folder.fails("inspect model.checkpoint", &["unfinished", "--resume"]);

    recipe(
        Model::load_checkpoint(&folder.path("model.checkpoint")).unwrap().layers[0].errors.len()
            + 2,
    );
    let resumed =
        folder.command("train train.npy --recipe recipe.toml -o model --resume").output().unwrap();
    assert!(String::from_utf8_lossy(&resumed.stderr).contains("resuming from model.checkpoint"));
    folder.run("train train.npy --recipe recipe.toml -o whole");
    assert!(
        folder.read("model") == folder.read("whole") && !folder.path("model.checkpoint").exists()
    );
}

#[test]
fn tiny_blank_and_constant_data_train_to_finite_features() {
    let recipes = [
        "kind = 'rbm'\nhidden = 1",
        "kind = 'rbm'\nvisible = 'gaussian'\nhidden = 3",
        "kind = 'rbm'\nvisible = 'gaussian'\nwhiten = true\nhidden = 3",
        "kind = 'rbm'\nvisible = 'gaussian'\nlearn_sigma = true\nhidden = 1",
        "kind = 'rbm'\npersistent = true\ncentering = true\nhidden = 1",
        "kind = 'patch-rbm'\nfilters = 1\npatches = 500",
        "kind = 'cfa'\nfilters = 1\nsize = 3\nwarm_up = 2",
    ];
    for (count, keys) in [1, 9, 13].into_iter().flat_map(|count| recipes.map(|keys| (count, keys)))
    {
        let mut images = noise(count, Shape::new(8, 8, 1), 0);
        images.bytes.column_mut(5).fill(77);
        for blank in [0, 1, count] {
            images.bytes.slice_mut(s![..blank, ..]).fill(0);
            let network = trained(&images, &format!("[[layer]]\nbatch = 10\nepochs = 30\n{keys}"))
                .network()
                .unwrap();
            assert!(
                network
                    .forward(images.bytes.mapv(Images::float))
                    .iter()
                    .all(|feature| feature.is_finite())
            );
            retinula::export::export(&network).unwrap();
        }
    }
}

#[test]
fn the_default_rbm_trains_on_a_fixed_camera_s_frames() {
    let mut frames = noise(300, Shape::new(32, 32, 3), 0);
    let background = frames.bytes.row(0).mapv(|byte| 100 + byte / 2);
    for (index, mut frame) in frames.bytes.rows_mut().into_iter().enumerate() {
        frame.assign(&background);
        frame.slice_mut(s![index * 9..index * 9 + 200]).fill(0);
    }
    let errors = trained(&frames, "[[layer]]\nkind = 'rbm'\nhidden = 500\nepochs = 100")
        .layers
        .remove(0)
        .errors;
    assert!(errors[99] < 0.5 * errors[0], "{errors:?}");
}

#[test]
fn a_hundred_times_the_usual_learning_rate_stops_with_advice_and_writes_nothing() {
    let (images, _) = figures(900, 0);
    for keys in [
        "kind = 'rbm'\nlearning_rate = 3",
        "kind = 'rbm'\nvisible = 'gaussian'\nlearning_rate = 0.3",
        "kind = 'rbm'\nvisible = 'gaussian'\nlearning_rate = 0.3\nlearn_sigma = true",
    ] {
        assert!(
            matches!(
                try_train(&images, &format!("[[layer]]\n{keys}")),
                Err(Error::Diverged { .. })
            ),
            "{keys}"
        );
    }
    let folder = Folder::with_figures();
    folder.write("fast.toml", format!("{SMALL}learning_rate = 100"));
    folder.fails(
        "train train.npy --recipe fast.toml -o model",
        &["diverged", "lower `learning_rate`"],
    );
    assert!(!folder.path("model").exists());

    // Patches bear a hundred times their usual rate. A model that is not finite would not open.
    folder.write(
        "fast.toml",
        format!("{SMALL}learning_rate = 0.3\n[[layer]]\nkind = 'rbm'\nepochs = 2"),
    );
    folder.run("train test.npy --recipe fast.toml -o model");
    let fit = "fit model test.npy --labels test.txt --penalty 0.01 --fine-tune --epochs 1 -o tuned";
    for rate in ["5", "1e30"] {
        folder.fails(&format!("{fit} --learning-rate {rate}"), &["--learning-rate", "at most 2"]);
    }
    assert!(!folder.path("tuned").exists());
}

#[test]
fn a_batch_method_on_more_images_than_memory_holds_is_refused_with_the_size_and_the_online_way() {
    let images = noise(4000, Shape::new(32, 32, 1), 0);
    for method in ["gibbs", "vb"] {
        let keys = format!("inference = '{method}'\nfilters = 4096\nimages = 4000");
        let error = try_train(&images, &format!("[[layer]]\nkind = 'cfa'\n{keys}")).unwrap_err();
        let bytes = (4000u64 * 26 * 26 * 4096 * 4).to_string();
        assert_mentions(&error.to_string(), &[&bytes, "inference = \"online-vb\""]);
    }
}

#[test]
fn scores_are_the_same_after_saving_and_loading_and_alone_as_in_a_batch() {
    let (mut images, folder) = (noise(100, Shape::new(6, 6, 1), 0), Folder::new());
    // Binary units would see a random draw from a grey pixel.
    images.bytes.mapv_inplace(|byte| 255 * (byte / 128));
    let scores = |model: &Model, images: &Images| {
        let found = retinula::boltzmann::score(model, 0, images, None, 0).unwrap();
        let all = [Some(found.free_energy), Some(found.reconstruction_error)];
        Vec::from_iter(all.into_iter().chain([found.pseudo_likelihood]).flatten())
    };
    for keys in ["", "visible = 'gaussian'\nlearn_sigma = true\nwhiten = true"] {
        let model = trained(&images, &format!("[[layer]]\nkind = 'rbm'\nhidden = 20\n{keys}"));
        model.save(&folder.path("model")).unwrap();
        let together = scores(&model, &images);
        assert_eq!(scores(&Model::load(&folder.path("model")).unwrap(), &images), together);
        for image in [0, 63, 64, 99] {
            for (alone, all) in scores(&model, &images.select(&[image])).iter().zip(&together) {
                assert!((alone[0] - all[image]).abs() < 1e-4 * all[image].abs(), "{alone}: {keys}");
            }
        }
    }
}

#[test]
fn a_layer_that_gives_all_images_the_same_features_is_an_error() {
    let (images, _) = figures(100, 0);
    for recipe in [
        format!("{SMALL}threshold = 100"),
        "[[layer]]\nkind = 'rbm'\nlearning_rate = 3\nepochs = 5".into(),
    ] {
        assert_mentions(
            &try_train(&images, &recipe).unwrap_err().to_string(),
            &["`learning_rate`"],
        );
    }
}

#[test]
fn the_default_recipe_sees_brightness_and_a_signal_s_level_and_amplitude() {
    let level: fn(u8, u8) -> u8 = |class, noise| 50 + 60 * class + noise / 8;
    let amplitude = |class, noise| 128 - 16 * (class + 1) + noise / 8 * (class + 1);
    let (picture, signal) = (Shape::new(16, 16, 1), Shape::new(1, 200, 1));
    let folder = Folder::new();
    folder.write("labels.txt", "a\nb\nc\n".repeat(100));
    for (shape, pixel) in [(picture, level), (signal, level), (signal, amplitude)] {
        let mut images = noise(300, shape, 0);
        images
            .bytes
            .indexed_iter_mut()
            .for_each(|((image, _), byte)| *byte = pixel((image % 3) as u8, *byte));
        folder.save("images.npy", images);
        folder.run("train images.npy -o model");
        let accuracy =
            folder.json("fit model images.npy --labels labels.txt -o model")["validation_accuracy"]
                .as_f64();
        assert!(accuracy > Some(0.95), "{accuracy:?} on {shape}");
    }
}

#[test]
fn a_saved_model_is_the_trained_one_and_a_batch_gives_what_single_images_give() {
    let (images, labels) = figures(300, 0);
    let (model, folder) =
        (crate::support::fitted(&images, &labels, &format!("{STACK}epochs = 3")), Folder::new());
    model.save(&folder.path("model")).unwrap();
    assert!(Model::load(&folder.path("model")).unwrap() == model);

    let network = model.network().unwrap();
    for (image, together) in
        network.forward(images.bytes.mapv(Images::float)).axis_iter(Axis(0)).enumerate()
    {
        let alone = network.forward(images.floats(&[image]));
        assert!(alone.iter().zip(together).all(|(a, b)| (a - b).abs() < 1e-3));
    }
}
