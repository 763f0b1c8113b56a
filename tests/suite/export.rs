//! Quantization: the integer model stays close to the float one, whatever the weights and data.

use ndarray::{Array2, s};
use retinula::data::{Images, Labels};
use retinula::export::export;
use retinula::infer::AnyModel;
use retinula::network::{Affine, Network, Stage};
use retinula::{Shape, fit};

use crate::support::{CFA, Folder, SMALL, figures, fitted, input, noise, trained};

/// The mean and the largest difference between float and integer features, in bytes.
fn feature_error(network: &Network, images: &Images) -> (f32, f32) {
    let floats =
        network.features(images.bytes.mapv(Images::float)).mapv(|feature| 255.0 * feature.min(1.0));
    let errors =
        (floats - export(network).unwrap().features(images).unwrap().bytes.mapv(f32::from)).abs();
    (errors.mean().unwrap(), errors.fold(0.0, |most, error| error.max(most)))
}

/// The share of images on which the integer model of `exported` picks the float model's class.
fn agreement(float: &Network, exported: &Network, images: &Images) -> f64 {
    let classes = AnyModel::Float(float.clone())
        .predict(images)
        .unwrap()
        .iter()
        .map(|found| found.class)
        .collect();
    let labels = Labels { names: float.classes.clone(), classes };
    AnyModel::Integer(export(exported).unwrap()).accuracy(images, &labels).unwrap()
}

#[test]
fn integer_features_stay_close_to_float_ones_for_every_kind_of_layer() {
    let (images, _) = figures(300, 0);
    let rbm = "[[layer]]\nkind = 'rbm'\nhidden = 40\nepochs = 30\n";
    let recipes = [
        (SMALL.to_owned(), 0.5, 10.0),
        (format!("{SMALL}contrast = false\nactivation = 'relu'"), 0.5, 4.0),
        (format!("{SMALL}activation = 'logistic'\nsize = [3, 6]\nstride = 2"), 0.5, 6.0),
        (format!("{SMALL}activation = 'relu'\n{SMALL}size = 3"), 1.5, 25.0),
        (CFA.to_owned(), 1.0, 30.0),
        (format!("{CFA}activation = 'relu'\ncontrast = false\npasses = 10"), 1.0, 8.0),
        (format!("{CFA}passes = 3\naverage = 3"), 1.0, 12.0),
        (
            format!(
                "{CFA}activation = 'relu'\n{CFA}size = 2\ncontrast = false\n[features]\ngrids = [1, 2]\npooling = 'mean'"), 1.0, // An image past the lower layer's range saturates only in integers.
60.0,
        ),
        (format!("{CFA}activation = 'largest'\nreconstruct = true"), 1.0, 255.0),
        ("[[layer]]\nkind = 'cfa'\nfilters = 260\nstart = 'noise'\nwarm_up = 0\nepochs = 0\nsize = 22\nactivation = 'relu'\npasses = 40".to_owned(), 0.5, 25.0),
        (rbm.to_owned(), 0.5, 4.0),
        (format!("{rbm}visible = 'gaussian'\n{rbm}"), 1.0, 12.0),
        (format!("{rbm}visible = 'gaussian'\nwhiten = true"), 1.0, 8.0),
    ];
    for (recipe, typical, worst) in recipes {
        let found = feature_error(&trained(&images, &recipe).network().unwrap(), &images);
        assert!(found.0 < typical && found.1 < worst, "{found:?} for {recipe}");
    }
}

#[test]
fn one_glaring_image_among_dim_ones_does_not_spoil_calibration() {
    let (mut images, labels) = figures(600, 0);
    images.bytes.mapv_inplace(|byte| byte / 12);
    let dim = images.clone();
    images
        .bytes
        .row_mut(0)
        .assign(&noise(1, images.shape, 0).bytes.row(0).mapv(|byte| 255 * (byte & 1)));
    let recipe = format!("{SMALL}contrast = false\nactivation = 'relu'");
    let network = fitted(&dim, &labels, &recipe).network().unwrap();

    for count in [600, 20] {
        let mut recalibrated = network.clone();
        recalibrated.calibrate(&images.select(&(0..count).collect::<Vec<_>>()));
        let growth =
            recalibrated.ranges().into_iter().zip(network.ranges()).map(|(new, old)| new / old);
        assert!(growth.fold(0.0, f32::max) < 1.6);
        assert!(agreement(&network, &recalibrated, &dim) > 0.98);
    }
}

#[test]
fn calibrating_on_other_data_leaves_the_float_logits_as_they_were() {
    let (images, labels) = figures(200, 0);
    for upper in
        ["", &format!("{SMALL}size = 2\ncontrast = false"), "[[layer]]\nkind = 'rbm'\nepochs = 5"]
    {
        let mut network = fitted(&images, &labels, &format!("{SMALL}contrast = false\n{upper}"))
            .network()
            .unwrap();
        let (ranges, before) =
            (network.ranges(), network.forward(images.bytes.mapv(Images::float)));
        network.calibrate(&noise(30, images.shape, 0));
        assert!(network.ranges()[0] > 1.1 * ranges[0]);
        let change = network.forward(images.bytes.mapv(Images::float)) - before;
        assert!(change.iter().all(|change| change.abs() < 0.02), "{upper}");
    }
}

#[test]
fn a_huge_filter_and_an_empty_one_do_not_spoil_the_others() {
    let (images, labels) = figures(600, 0);
    let mut model = trained(&images, SMALL);
    fit::fit(&mut model, &images, &labels, Default::default()).unwrap();
    let mut network = model.network().unwrap();
    let Stage::Conv(conv) = &mut network.stages[0].1 else { panic!("a convolution comes first") };
    conv.affine.weights.row_mut(0).mapv_inplace(|weight| 1000.0 * weight);
    conv.affine.bias[0] *= 1000.0;
    conv.ranges[..2].iter_mut().for_each(|range| *range *= 1000.0);
    conv.affine.weights.row_mut(1).fill(0.0);
    assert!(feature_error(&network, &images).0 < 0.5);
    assert!(agreement(&network, &network, &images) > 0.98);
}

#[test]
fn a_fan_in_whose_sums_would_pass_32_bits_still_gives_the_float_logits() {
    let shape = Shape::new(500, 500, 1);
    let mut weights = Array2::from_elem((3, shape.values()), 1e-4);
    weights.row_mut(1).fill(-1e-4);
    weights.slice_mut(s![2, ..]).fill(0.0);
    let affine = Affine {
        weights,
        centre: ndarray::Array1::zeros(shape.values()),
        bias: ndarray::arr1(&[-24.0, 24.0, 0.5]),
    };
    let mut network = Network::new(input(shape));
    network.push("linear", vec![Stage::Linear(affine)]);
    network.classes = ["a", "b", "c"].map(String::from).to_vec();

    let images = Images {
        shape,
        bytes: Array2::from_shape_fn((3, shape.values()), |(image, _)| [255, 0, 245][image]),
    };
    let found = AnyModel::Integer(export(&network).unwrap()).predict(&images).unwrap();
    assert_eq!(found.iter().map(|found| found.class).collect::<Vec<_>>(), [0, 1, 2]);
}

#[test]
fn counts_around_256_filters_and_a_thousand_and_one_classes_survive_export() {
    let images = noise(1001, Shape::new(6, 6, 1), 0);
    for filters in [255, 256, 257] {
        let keys = format!("filters = {filters}\nsize = 5\npool = 2\naverage = 1\nepochs = 1");
        let network =
            trained(&images, &format!("[[layer]]\nkind = 'patch-rbm'\npatches = 999\n{keys}"));
        let network = network.network().unwrap();
        assert_eq!(network.output().channels, 2 * filters);
        assert!(feature_error(&network, &images).0 < 1.0);
    }

    // Each image is a class, whose logit falls with the squared distance from that image.
    let weights = images.bytes.mapv(Images::float);
    let bias = weights.pow2().sum_axis(ndarray::Axis(1)) / -2.0;
    let mut network = Network::new(input(images.shape));
    let centre = ndarray::Array1::zeros(36);
    network.push("linear", vec![Stage::Linear(Affine { weights, centre, bias })]);
    network.classes = (0..1001).map(|class| class.to_string()).collect();
    let found = AnyModel::Integer(export(&network).unwrap()).predict(&images).unwrap();
    assert!(found.iter().map(|found| found.class).eq(0..1001));
}

#[test]
fn export_prints_the_cost_and_leaves_a_model_within_its_budget_as_it_is() {
    let folder = Folder::with_figures();
    folder.write("plain.toml", "[[layer]]\nkind = 'patch-rbm'\nfilters = 24\nsize = 7\npool = 3\ncontrast = false\nactivation = 'relu'\nepochs = 1");
    folder.run("train train.npy --recipe plain.toml -o model");
    crate::support::assert_mentions(
        &folder.run("export model -o a.rtn"),
        &["flash", "RAM", "518,616 MACs"],
    );
    let summary = folder.json(
        "export model -o b.rtn --target cortex-m0 --flash 64KiB --ram 2K --calibrate train.npy",
    );
    assert_eq!(summary["features"], 7 * 7 * 24);
    assert_eq!(summary["flash_bytes"], folder.read("b.rtn").len());
}
