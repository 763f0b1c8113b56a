//! The linear head and the SVM head.

use ndarray::{Array2, Axis};
use retinula::data::{Images, Labels};
use retinula::export::export;
use retinula::fit::{self, HeadKind};
use retinula::infer::AnyModel;
use retinula::model::Model;
use retinula::{Error, Shape};

use crate::support::{Folder, SMALL, figures, fitted, noise, trained};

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

/// A layer with few features.
const TINY: &str =
    "[[layer]]\nkind = 'patch-rbm'\nfilters = 4\npool = 4\npatches = 5000\nepochs = 1";

fn svm() -> fit::Options<'static> {
    fit::Options { head: HeadKind::Svm, ..Default::default() }
}

fn numbered(classes: impl Iterator<Item = usize>) -> Labels {
    Labels::from_names(classes.map(|class| class.to_string()).collect())
}

fn accuracy(model: &Model, images: &Images, labels: &Labels) -> f64 {
    AnyModel::Float(model.network().unwrap()).accuracy(images, labels).unwrap()
}

#[test]
fn the_svm_meets_the_kkt_conditions_of_the_documented_problem() {
    // More images than the first round takes.
    let (images, labels) = figures(4500, 0);
    let mut model = trained(&images, TINY);
    let features = export(&model.network().unwrap()).unwrap().features(&images).unwrap();
    let features = features.bytes.mapv(f64::from);
    let options = fit::Options { cost: Some(2.0), gamma: Some(1.5), ..svm() };
    fit::fit(&mut model, &images, &labels, options).unwrap();
    let tensors = model.head.unwrap().tensors;
    let count = tensors.0["support"].shape()[0];
    let support = tensors.get("support", (count, features.ncols())).unwrap().mapv(f64::from);
    let weights = tensors.get("weights", (6, count)).unwrap().mapv(f64::from);
    let bias = tensors.get("bias", 6).unwrap().mapv(f64::from);
    assert!(weights.sum_axis(Axis(1)).iter().all(|sum| sum.abs() < 1e-3));

    let variances = features.var_axis(Axis(0), 0.0);
    let floored = &variances + variances.mean().unwrap();
    let deviations = (&floored * 2.0 * (&variances / &floored).sum()).sqrt();
    let (points, centres) = (&features / &deviations, &support / &deviations);
    let [ours, theirs] = [&points, &centres].map(|rows| rows.pow2().sum_axis(Axis(1)));
    let distances = points.dot(&centres.t()) * -2.0 + ours.insert_axis(Axis(1)) + theirs;
    let outputs = (distances * -1.5).exp().dot(&weights.t()) + bias;

    let mut next = 0;
    for (image, outputs) in outputs.outer_iter().enumerate() {
        let supports = next < count && support.row(next) == features.row(image);
        for (class, output) in outputs.iter().enumerate() {
            let sign = if labels.classes[image] == class { 1.0 } else { -1.0 };
            let alpha = if supports { sign * weights[[class, next]] } else { 0.0 };
            assert!((0.0..=2.0).contains(&alpha));
            // The tolerance, and as much again for the rounding of the scaled features.
            assert!(alpha == 2.0 || sign * output > 0.98, "{alpha} at {output}");
            assert!(alpha == 0.0 || sign * output < 1.02, "{alpha} at {output}");
        }
        next += usize::from(supports);
    }
    assert_eq!(next, count);
}

#[test]
fn the_svm_learns_a_chequerboard_that_the_linear_head_cannot() {
    let board = |count, seed| {
        let images = noise(count, Shape::new(1, 2, 1), seed);
        let squares = images.bytes.outer_iter().map(|at| usize::from(at[0] / 64 + at[1] / 64) % 2);
        let labels = numbered(squares);
        (images, labels)
    };
    let ((images, labels), (test, truth)) = (board(1000, 0), board(500, 1));
    let mut model =
        trained(&images, "[[layer]]\nkind = 'rbm'\nvisible = 'gaussian'\nhidden = 4\nepochs = 20");
    let mut reached = |options| {
        fit::fit(&mut model, &images, &labels, options).unwrap();
        accuracy(&model, &test, &truth)
    };
    let [linear, wide, tuned] =
        [Default::default(), fit::Options { gamma: Some(0.01), ..svm() }, svm()].map(&mut reached);
    assert!(linear < 0.65 && wide < 0.65 && tuned > 0.75, "{linear}, {wide}, {tuned}");
}

#[test]
fn the_svm_takes_few_labels_rare_classes_duplicates_and_constant_features() {
    let (images, labels) = figures(300, 0);
    let mut model = trained(&images, TINY);
    let mut reached = |images: Images, labels: Labels| {
        fit::fit(&mut model, &images, &labels, svm()).unwrap();
        accuracy(&model, &images, &labels)
    };
    for count in [1, 2] {
        let drawn = labels.draw(count, 0);
        assert_eq!(reached(images.select(&drawn), labels.select(&drawn)), 1.0);
    }
    let copies = |image: fn(usize) -> usize| images.select(&Vec::from_iter((0..100).map(image)));
    let rare = || numbered((0..100).map(|image| usize::from(image == 99)));
    assert_eq!(reached(copies(|image| image / 99), rare()), 1.0);
    assert_eq!(reached(copies(|_| 0), rare()), 0.99);
}

#[test]
fn an_svm_model_works_on_the_host_with_any_thread_count_and_is_not_exported() {
    let folder = Folder::with_figures();
    folder.run("train train.npy --recipe small.toml -o model");
    let fit = "fit model train.npy --labels train.txt --head svm";
    let report = folder.json(&format!("{fit} --threads 1 -o svm"));
    folder.run(&format!("{fit} --threads 3 -o again"));
    assert!(folder.read("svm") == folder.read("again"));

    let number = |value: &serde_json::Value| value.as_f64().unwrap();
    let accuracy = number(&folder.json("eval svm test.npy --labels test.txt")["accuracy"]);
    assert!(accuracy > 0.7 && (number(&report["validation_accuracy"]) - accuracy).abs() < 0.08);
    let predictions = folder.run("predict svm test.npy");
    let scores = predictions.lines().map(|line| line.rsplit('\t').next().unwrap());
    let mean = scores.map(|score| score.parse::<f64>().unwrap()).sum::<f64>() / 300.0;
    assert!((mean - accuracy).abs() < 0.08, "a mean score of {mean} at an accuracy of {accuracy}");

    folder.run("features svm test.npy -o with.npy");
    folder.run("features model test.npy -o without.npy");
    assert!(folder.read("with.npy") == folder.read("without.npy"));
    let (with, without) = (folder.json("inspect svm"), folder.json("inspect model"));
    assert!(["layers", "macs", "features"].iter().all(|key| with[key] == without[key]));
    assert_eq!(number(&with["head"]["support_vectors"]), number(&report["support_vectors"]));

    folder.fails("export svm -o svm.rtn", &["only on the host", "fit --head linear"]);
    let network = Model::load(&folder.path("svm")).unwrap().network().unwrap();
    assert!(matches!(export(&network), Err(Error::Setting(_))));

    let fixed = folder.json(&format!("{fit} --cost 3 --gamma 0.75 -o svm"));
    assert_eq!([&fixed["cost"], &fixed["gamma"]], [3.0, 0.75]);
    folder.fails(&format!("{fit} --cost 0 -o svm"), &["--cost", "0.01 to 1000"]);
    folder.fails(&format!("{fit} --penalty 1 -o svm"), &["--head linear"]);
}

#[test]
fn a_damaged_or_oversized_svm_is_an_error() {
    let (images, labels) = figures(60, 0);
    let mut model = trained(&images, TINY);
    fit::fit(&mut model, &images, &labels, svm()).unwrap();
    for (name, tensor) in &model.head.as_ref().unwrap().tensors.0 {
        let empty = ndarray::ArrayD::zeros(vec![0, 3]);
        for damaged in [None, Some(empty), Some(tensor.mapv(|_| f32::MAX))] {
            let mut model = model.clone();
            let tensors = &mut model.head.as_mut().unwrap().tensors.0;
            tensors.remove(name);
            tensors.extend(damaged.map(|tensor| (name.clone(), tensor)));
            assert!(matches!(model.network(), Err(Error::Model(_))), "{name}");
        }
    }
    let refusal = fit::fit(&mut model, &images.select(&[0; 1001]), &numbered(0..1001), svm());
    assert!(matches!(refusal, Err(Error::Limit { limit: 1000, .. })));
}

#[test]
fn balanced_accuracy_counts_each_class_that_occurs_alike() {
    let folder = Folder::with_figures();
    folder.run("train train.npy --recipe small.toml -o model");
    folder.run("fit model train.npy --labels train.txt --limit 6 -o model");
    let (images, labels) = figures(900, 1);
    let [first, second] = [0, 1].map(|image| &*labels.names[labels.classes[image]]);
    // Three of three are right in one class, and one of two in the other.
    folder.save("few.npy", images.select(&[0, 0, 0, 1, 0]));
    folder.write("few.txt", [first, first, first, second, second].join("\n"));
    let eval = "eval model few.npy --labels few.txt";
    assert_eq!(folder.json(eval)["balanced_accuracy"], 0.75);
    assert_eq!(folder.run(eval), "accuracy 80.00% on 5 images, balanced accuracy 75.00%\n");
    assert!(!folder.run(&format!("{eval} --limit 4")).contains("balanced"));
}
