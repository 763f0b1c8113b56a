//! The linear head.

use ndarray::{Array2, Axis};
use retinula::data::Labels;
use retinula::export::export;
use retinula::fit;
use retinula::infer::AnyModel;

use crate::support::{Folder, SMALL, figures, fitted, trained};

#[test]
fn the_fitted_head_is_the_optimum_of_the_documented_objective() {
    let (images, labels) = figures(500, 0);
    let mut model =
        trained(&images, "[[layer]]\nkind = 'patch-rbm'\nfilters = 4\npool = 4\nepochs = 1");
    let features =
        export(&model.network().unwrap()).unwrap().features(&images).unwrap().bytes.mapv(f64::from);
    fit::fit(
        &mut model,
        &images,
        &labels,
        fit::Options { penalty: Some(0.01), ..Default::default() },
    )
    .unwrap();

    let variances = features.var_axis(Axis(0), 0.0);
    let deviations = (&variances + variances.mean().unwrap()).sqrt();
    let standard = (&features - features.mean_axis(Axis(0)).unwrap()) / &deviations;
    let tensors = &model.head.unwrap().tensors;
    let found = tensors.get("weights", (6, features.ncols())).unwrap().mapv(f64::from) / 255.0
        * &deviations;
    let found_bias = tensors.get("bias", 6).unwrap().mapv(f64::from);

    let truth =
        Array2::from_shape_fn((500, 6), |(image, class)| f64::from(labels.classes[image] == class));
    let evaluate = |weights: &Array2<f64>, bias: &ndarray::Array1<f64>| {
        let odds = (standard.dot(&weights.t()) + bias).exp();
        let probabilities = &odds / odds.sum_axis(Axis(1)).insert_axis(Axis(1));
        let loss = -(probabilities.ln() * &truth).sum() / 500.0 + 0.005 * weights.pow2().sum();
        (loss, (probabilities - &truth) / 500.0)
    };
    let (mut weights, mut bias) = (Array2::zeros(found.dim()), ndarray::Array1::zeros(6));
    for _ in 0..3000 {
        let errors = evaluate(&weights, &bias).1;
        weights = &weights - (errors.t().dot(&standard) + &weights * 0.01) * 0.4;
        bias = bias - errors.sum_axis(Axis(0)) * 0.4;
    }
    let (ours, plain) = (evaluate(&found, &found_bias).0, evaluate(&weights, &bias).0);
    assert!((ours / plain - 1.0).abs() < 1e-3, "{ours} against {plain} by gradient descent");
}

#[test]
fn learned_features_classify_unseen_figures() {
    let ((images, labels), (test, truth)) = (figures(3000, 0), figures(600, 1));
    let network = fitted(&images, &labels, SMALL).network().unwrap();
    let accuracy = AnyModel::Float(network).accuracy(&test, &truth).unwrap();
    assert!(accuracy > 0.75, "{accuracy}");
}

#[test]
fn one_label_a_class_is_enough_and_one_class_is_not() {
    let folder = Folder::with_figures();
    folder.run("train train.npy --recipe small.toml -o model");
    for count in [1, 2, 7] {
        let report = folder.json(&format!(
            "fit model train.npy --labels train.txt --labels-per-class {count} -o fitted"
        ));
        assert_eq!([&report["images"], &report["classes"]], [6 * count, 6]);
    }
    folder.run("fit model train.npy --labels train.txt --limit 6 -o fitted");
    assert_eq!(folder.json("eval fitted train.npy --labels train.txt --limit 6")["accuracy"], 1.0);
    folder.fails(
        "fit model train.npy --labels train.txt --limit 1 -o fitted",
        &["`bars`", "two or more"],
    );
    folder.fails("fit model train.npy -o fitted", &["train.npy", "no labels", "--labels"]);
}

#[test]
fn classes_are_matched_by_name_or_else_by_number() {
    let labels = |names: &str| Labels::from_names(names.split(' ').map(String::from).collect());
    let matched = |data: &str, model: &str| labels(data).indices_in(&labels(model).names).ok();
    assert_eq!(labels("b 10 2 a 1").names, ["1", "2", "10", "a", "b"]);
    assert_eq!(matched("10 1 10", "1 2 10"), Some(vec![2, 0, 2]));
    assert_eq!(matched("1 0", "cat dog"), None);
    assert_eq!(labels("1 0").indices_in(&["shirt".into(), "bag".into()]).ok(), Some(vec![1, 0]));
    assert_eq!(matched("cat fox", "cat dog"), None);
}
