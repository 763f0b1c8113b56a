//! `cfa` layers as users meet them: training, resuming, coding, features and pictures.

use std::collections::BTreeSet;

use ndarray::{Array2, Axis, s};
use retinula::Shape;
use retinula::data::Images;
use retinula::export::export;
use retinula::infer::AnyModel;
use retinula::model::Model;

use crate::support::{CFA, Folder, figures, fitted, noise, trained};

const METHODS: [&str; 3] = ["online-vb", "vb", "gibbs"];

fn train(folder: &Folder, recipe: &str, options: &str) -> serde_json::Value {
    folder.write("recipe.toml", recipe);
    folder.json(&format!("train train.npy --recipe recipe.toml {options}"))
}

#[test]
fn each_method_reconstructs_held_out_images_better_than_its_start() {
    let folder = Folder::with_figures();
    for method in METHODS {
        let recipe = format!(
            "[[layer]]\nkind = 'cfa'\nfilters = 8\ncontrast = false\ninference = '{method}'\nwarm_up = 0\nimages = 128\nepochs = 12"
        );
        let report = train(&folder, &recipe, "-o model --held-out test.npy --held-out-limit 64");
        let curve = report["held_out"].as_array().unwrap();
        let column =
            |key: &str| Vec::from_iter(curve.iter().filter_map(|point| point[key].as_f64()));
        let errors = column("rmse");
        assert!(errors.len() == 13 && errors[12] < 0.95 * errors[0], "{method}: {errors:?}");
        assert!(
            column("seconds").is_sorted() && (method != "vb" || column("objective").is_sorted())
        );
    }
    folder.fails("train train.npy -o model --held-out test.npy", &["`cfa`"]);
}

#[test]
fn the_papers_two_layers_train_from_the_fixed_keys_and_both_files_give_the_filters_used() {
    let folder = Folder::with_figures();
    let layer = |filters, size, pool| {
        format!(
            "[[layer]]\nkind = 'cfa'\nfilters = {filters}\nsize = {size}\npool = {pool}\ninference = 'online-vb'\npasses = 1\n"
        )
    };
    train(&folder, &(layer(24, 7, 3) + &layer(64, 6, 2)), "-o model");
    folder.run("export model -o model.rtn");
    let summary = folder.json("inspect model");
    assert_eq!(summary, folder.json("inspect model.rtn"));
    let [lower, upper] =
        [0, 1].map(|layer| summary["layers"][layer]["filters_used"].as_u64().unwrap());
    assert!((8..=24).contains(&lower) && (4..64).contains(&upper), "{lower} and {upper}");
    assert_eq!(
        [&summary["layers"][0]["output"]["channels"], &summary["features"]],
        [2 * lower, 2 * upper]
    );
}

#[test]
fn learned_filters_classify_better_than_random_ones() {
    let ((images, labels), (test, truth)) = (figures(240, 0), figures(900, 1));
    let accuracy = |keys: &str| {
        let model = fitted(
            &images,
            &labels,
            &format!(
                "[[layer]]\nkind = 'cfa'\nfilters = 12\nthreshold = 1.5\n{keys}\n[features]\ngrids = [1, 2]"
            ),
        );
        AnyModel::Integer(export(&model.network().unwrap()).unwrap())
            .accuracy(&test, &truth)
            .unwrap()
    };
    let (learned, random) = (accuracy(""), accuracy("start = 'noise'\nwarm_up = 0\nepochs = 0"));
    assert!(learned > 0.8 && learned > random + 0.03, "{learned} against {random}");
}

#[test]
fn threads_and_resuming_do_not_change_a_model() {
    let folder = Folder::with_figures();
    for method in METHODS {
        let recipe = format!("{CFA}inference = '{method}'\n{CFA}size = 2\npool = 1");
        let longer = recipe.replacen("epochs = 2", "epochs = 4", 1);
        train(&folder, &longer, "-o whole --threads 1");
        train(&folder, &recipe, "-o resumed --threads 3");
        assert!(folder.read("whole") != folder.read("resumed"));
        for _ in 0..2 {
            train(&folder, &longer, "-o resumed --resume --threads 3");
            assert!(folder.read("whole") == folder.read("resumed"), "{method}");
        }
    }
}

#[test]
fn a_killed_run_of_each_method_goes_on_from_its_checkpoint() {
    let folder = Folder::with_figures();
    let top = "[[layer]]\nkind = 'cfa'\nfilters = 6\nsize = 3\nimages = 70\nwarm_up = 4\n";
    for keys in [
        "joint = true\ncrop = 5",
        "inference = 'vb'\ncrop = [4, 6]",
        "inference = 'gibbs'\nburn_in = 2",
    ] {
        let recipe = |epochs: usize| format!("{CFA}passes = 2\n{top}{keys}\nepochs = {epochs}");
        folder.write("recipe.toml", recipe(1_000_000));
        let mut run =
            folder.command("train train.npy --recipe recipe.toml -o model -q").spawn().unwrap();
        let done = loop {
            std::thread::sleep(std::time::Duration::from_millis(20));
            assert!(run.try_wait().unwrap().is_none());
            let checkpoint = Model::load_checkpoint(&folder.path("model.checkpoint"));
            if let Some(layer) = checkpoint.ok().and_then(|model| model.layers.into_iter().nth(1)) {
                break layer.errors.len();
            }
        };
        run.kill().unwrap();
        run.wait().unwrap();
        let latest = Model::load_checkpoint(&folder.path("model.checkpoint")).unwrap();
        let recipe = recipe(latest.layers[1].errors.len().max(done) + 3);
        train(&folder, &recipe, "-o model --resume");
        train(&folder, &recipe, "-o whole");
        assert!(folder.read("model") == folder.read("whole"), "{keys}");
    }
}

#[test]
fn a_joint_layer_moves_the_filters_below_it_and_keeps_their_number() {
    let folder = Folder::with_figures();
    let recipe = |epochs| {
        format!(
            "{CFA}passes = 2\n[[layer]]\nkind = 'cfa'\nsize = 3\nimages = 64\njoint = true\nepochs = {epochs}"
        )
    };
    train(&folder, &recipe(1), "-o resumed");
    train(&folder, &recipe(3), "-o resumed --resume");
    train(&folder, &recipe(3), "-o whole");
    assert!(folder.read("resumed") == folder.read("whole"));

    let (images, _) = figures(200, 0);
    let [apart, joint] = [false, true]
        .map(|joint| trained(&images, &format!("{CFA}{CFA}size = 3\njoint = {joint}")));
    let lower = |model: &Model, name: &str| model.layers[0].tensors.0[name].clone();
    assert_eq!(lower(&apart, "used"), lower(&joint, "used"));
    assert_eq!([lower(&apart, "steps").sum(), lower(&joint, "steps").sum()], [6.0, 12.0]);
    let moved = (lower(&apart, "filters") - lower(&joint, "filters")).pow2().sum_axis(Axis(1));
    assert!(moved.iter().all(|&moved| moved < 0.5) && moved.sum() > 0.01, "{moved}");
}

#[test]
fn gibbs_keeps_its_likeliest_sample_and_counts_those_after_the_burn_in() {
    let recipe = "[[layer]]\nkind = 'cfa'\nfilters = 9\ninference = 'gibbs'\nburn_in = 3\npriors.c = 1e5\npriors.d = 1e4\nepochs = ";
    let (images, _) = figures(20, 0);
    let layer = trained(&images, &format!("{recipe}150")).layers.remove(0);
    let (counts, likelihoods) = (&layer.tensors.0["counts"], &layer.tensors.0["objectives"]);
    assert!(
        counts.len() == 10 && counts.sum() == 147.0 && counts[layer.tensors.rows("used")] > 0.0
    );
    let best = (3..150).max_by(|&a, &b| likelihoods[a].total_cmp(&likelihoods[b])).unwrap();
    let stopped = trained(&images, &format!("{recipe}{}", best + 1)).layers.remove(0);
    assert!(best < 149 && stopped.tensors.0["filters"] == layer.tensors.0["filters"]);
}

#[test]
fn later_passes_reconstruct_better_and_explain_away() {
    let (images, _) = figures(100, 0);
    let found = [1, 3, 10, 60].map(|passes| {
        let recipe =
            format!("{CFA}pool = 1\nactivation = 'relu'\ncontrast = false\nthreshold = 0.5\nreconstruct = true\npasses = {passes}");
        let model = AnyModel::Float(trained(&images, &recipe).network().unwrap());
        let AnyModel::Float(network) = &model else { unreachable!() };
        let features = export(network).unwrap().features(&images).unwrap().bytes;
        let active = features.iter().filter(|&&byte| byte > 0).count();
        (model.reconstruction_errors(&images).unwrap().mean().unwrap(), active)
    });
    assert!(
        found.windows(2).all(|pair| pair[1].0 < pair[0].0 && pair[1].1 < pair[0].1),
        "{found:?}"
    );
    assert!(found[3].0 < found[0].0 / 2.0 && found[3].1 < found[0].1 / 2, "{found:?}");
}

#[test]
fn unfamiliar_images_have_a_larger_reconstruction_error() {
    let folder = Folder::with_figures();
    folder.save("noise.npy", noise(20, Shape::new(28, 28, 1), 0));
    train(&folder, &format!("{CFA}passes = 5"), "-o model");
    folder.run("export model -o model.rtn");
    let [usual, odd] = ["test.npy", "noise.npy"].map(|data| {
        folder.run(&format!("features model.rtn {data} -o features.npy --errors errors.npy"));
        let file = folder.read("errors.npy");
        let errors =
            file[file.len() - 80..].as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
        errors.sum::<f32>()
    });
    assert!(usual > 0.0 && odd > 1.5 * usual, "{usual} and {odd}");
    train(&folder, CFA, "-o model");
    folder.fails(
        "features model test.npy -o features.npy --errors errors.npy",
        &["reconstruct = true"],
    );
}

#[test]
fn signed_pooling_keeps_the_weight_of_largest_magnitude() {
    let (images, _) = figures(40, 0);
    let [single, pooled] = [1, 2].map(|pool| {
        let network = trained(&images, &format!("{CFA}activation = 'largest'\npool = {pool}"))
            .network()
            .unwrap();
        let (shape, range) = (network.output(), network.ranges()[0]);
        let weights = (network.features(images.bytes.mapv(Images::float)) - 128.0 / 255.0) * range;
        weights
            .into_shape_with_order(
                [40, shape.height, shape.width, shape.channels].map(|side| side as usize),
            )
            .unwrap()
    });
    assert!(pooled.iter().any(|&weight| weight < -0.1));
    for ((image, y, x, filter), found) in pooled.indexed_iter() {
        let block = single.slice(s![image, 2 * y..2 * y + 2, 2 * x..2 * x + 2, filter]);
        let largest = block.iter().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap();
        assert!((found - largest).abs() < 1e-4);
    }
}

#[test]
fn a_pyramid_has_the_maxima_of_21_regions_of_each_layer() {
    let (images, _) = figures(30, 0);
    let (lower, upper) =
        (format!("{CFA}size = 5\npool = 2\n"), format!("{CFA}size = 5\npool = 2\n"));
    let features = |recipe: &str| {
        export(&trained(&images, recipe).network().unwrap()).unwrap().features(&images).unwrap()
    };
    let mut expected = Array2::<u8>::zeros((30, 0));
    for Images { shape, bytes } in [features(&lower), features(&format!("{lower}{upper}"))] {
        let maps = bytes
            .into_shape_with_order((
                30,
                shape.height as usize,
                shape.width as usize,
                shape.channels as usize,
            ))
            .unwrap();
        for side in [1, 2, 4].map(|count| shape.height as usize / count) {
            for region in maps.exact_chunks((30, side, side, shape.channels as usize)) {
                let most = region.fold_axis(Axis(1), 0, |&a, &b| b.max(a)).fold_axis(
                    Axis(1),
                    0,
                    |&a, &b| b.max(a),
                );
                expected.append(Axis(1), most.view()).unwrap();
            }
        }
    }
    assert_eq!(features(&format!("{lower}{upper}[features]\ngrids = [1, 2, 4]")).bytes, expected);
}

#[test]
fn blank_tiny_and_one_dimensional_data_train_to_finite_features() {
    let blank =
        |shape: Shape, byte| Images { shape, bytes: Array2::from_elem((3, shape.values()), byte) };
    let mut mixed = noise(5, Shape::new(9, 12, 3), 0);
    mixed.bytes.slice_mut(s![..3, ..]).fill(0);
    let sets = [
        blank(Shape::new(9, 9, 1), 0),
        blank(Shape::new(9, 9, 1), 255),
        noise(1, Shape::new(9, 9, 1), 0),
        noise(4, Shape::new(1, 30, 5), 0),
        noise(4, Shape::new(30, 1, 1), 0),
        mixed,
    ];
    for (images, method) in sets.iter().flat_map(|images| METHODS.map(|method| (images, method))) {
        let folder = Folder::new();
        trained(images, &format!("{CFA}inference = '{method}'\npasses = 2"))
            .save(&folder.path("model"))
            .unwrap();
        let network = Model::load(&folder.path("model")).unwrap().network().unwrap();
        assert!(
            network
                .features(images.bytes.mapv(Images::float))
                .iter()
                .all(|value| value.is_finite())
        );
        export(&network).unwrap();
    }
}

#[test]
fn pictures_show_each_layer_and_the_lowest_reconstruction_looks_like_its_image() {
    let folder = Folder::with_figures();
    train(
        &folder,
        &["pool = 2", "size = 3\npool = 2\ninference = 'gibbs'", "size = 2\npool = 1"]
            .map(|keys| format!("{CFA}contrast = false\n{keys}\n"))
            .concat(),
        "-o model",
    );
    folder.run("inspect model --pictures out --data test.npy --filters out/first.png");
    let picture =
        |name: &str| image::open(folder.path(&format!("out/{name}.png"))).unwrap().into_luma8();
    assert_eq!(picture("first"), picture("layer1-filters"));
    for (layer, least) in [(1, 0.7), (2, 0.15), (3, 0.0)] {
        for name in ["filters", "weights"] {
            let shades = BTreeSet::from_iter(picture(&format!("layer{layer}-{name}")).into_raw());
            assert!(shades.len() > 4, "layer {layer}, {name}");
        }
        let usage = picture(&format!("layer{layer}-usage"));
        assert!(usage.width() == 4 * 10 && usage.contains(&255));
        let sheet = picture(&format!("layer{layer}-reconstructions"));
        let [image, rebuilt] = [4, 64].map(|top| {
            Array2::from_shape_fn((56, 56), |(y, x)| {
                f32::from(sheet[(x as u32 + 4, y as u32 + top)][0]) - 128.0
            })
        });
        let cosine = (&image * &rebuilt).sum() / (image.pow2().sum() * rebuilt.pow2().sum()).sqrt();
        assert!(cosine > least, "layer {layer}: {cosine}");
    }
    assert!(
        String::from_utf8(folder.read("out/layer2-counts.svg")).unwrap().contains("in 1 samples")
    );
}
