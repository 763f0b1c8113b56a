//! The linear head: logistic regression, with its penalty chosen on held-out labels.

use ndarray::Array2;
use retinula_kernel::Shape;

use super::softmax::{Features, Regression};
use super::{Head, Report};
use crate::Result;
use crate::data::{Images, Labels};
use crate::math::random::Key;
use crate::network::{Affine, Dense, Stage};
use crate::progress::Bar;
use crate::tensors::Tensors;

/// The labelled images are dealt into this many folds.
const FOLDS: usize = 5;
/// Folds take turns at being held out until this many images have been.
const ENOUGH_HELD_OUT: usize = 2000;
/// The penalties tried fall by this factor each time.
const PENALTY_FACTOR: f32 = 3.0;
const MOST_PENALTIES: usize = 12;
/// How closely the optimum is approached while choosing the penalty, and at the end.
const SEARCH_TOLERANCE: f64 = 3e-3;
const FINAL_TOLERANCE: f64 = 5e-4;

pub fn fit(
    features: &Images,
    labels: &Labels,
    penalty: Option<f32>,
    key: Key,
) -> (Tensors, Report) {
    let bar = Bar::new("fitting the head", MOST_PENALTIES + 1);
    let features = Features::new(features, labels, key.named("directions"));
    let (report, start) = match penalty {
        Some(penalty) => (Report { penalty, validation_accuracy: None }, features.zero_weights()),
        None => search(&features, labels, key.named("folds"), &bar),
    };
    let all: Vec<usize> = (0..labels.classes.len()).collect();
    let regression = Regression { features: &features, rows: &all, penalty: report.penalty };
    let Affine { weights, centre, bias } =
        features.affine(&regression.solve(start, FINAL_TOLERANCE));

    let mut tensors = Tensors::default();
    tensors.set("weights", weights);
    tensors.set("centre", centre);
    tensors.set("bias", bias);
    (tensors, report)
}

pub fn stage(head: &Head, input: Shape) -> Result<Stage> {
    let (classes, features) = (head.classes.len(), input.values());
    let affine = Affine {
        weights: head.tensors.get("weights", (classes, features))?.to_owned(),
        centre: head.tensors.get("centre", features)?.to_owned(),
        bias: head.tensors.get("bias", classes)?.to_owned(),
    };
    Ok(Stage::Linear(Dense { input, affine }))
}

/// A split of the labelled images, and the weights last fitted on it.
struct Fold {
    kept: Vec<usize>,
    held_out: Vec<usize>,
    weights: Array2<f32>,
}

/// Lowers the penalty until the held-out loss stops falling. Gives the best one and its weights.
fn search(features: &Features, labels: &Labels, key: Key, bar: &Bar) -> (Report, Array2<f32>) {
    let mut folds = folds(features, labels, key);
    let strongest = features.count() as f32 / labels.classes.len() as f32;
    let mut best =
        (Report { penalty: strongest / 100.0, validation_accuracy: None }, features.zero_weights());
    let held_out = folds.iter().map(|fold| fold.held_out.len()).sum::<usize>() as f64;
    if folds.is_empty() {
        return best;
    }

    let (mut best_loss, mut first_loss) = (f64::INFINITY, None);
    for step in 0..MOST_PENALTIES {
        let penalty = strongest / PENALTY_FACTOR.powi(step as i32);
        let (mut loss, mut right) = (0.0, 0);
        for Fold { kept, held_out, weights } in &mut folds {
            let regression = Regression { features, rows: kept, penalty };
            *weights = regression.solve(std::mem::take(weights), SEARCH_TOLERANCE);
            let score = features.score(held_out, weights);
            loss += score.loss;
            right += score.right;
        }
        bar.advance(1);
        // A weak signal gains little at first, while the penalty is still far too strong for it.
        let has_taken_off = best_loss < 0.9 * *first_loss.get_or_insert(loss);
        if loss > best_loss * if has_taken_off { 0.995 } else { 1.02 } {
            break;
        } else if loss >= best_loss {
            continue;
        }
        best_loss = loss;
        let report = Report { penalty, validation_accuracy: Some(right as f64 / held_out) };
        best = (report, folds[0].weights.clone());
    }
    best
}

/// Deals each class's images round the folds from the first, so that small classes stay in balance.
/// An image that is alone in its class is never held out.
fn folds(features: &Features, labels: &Labels, key: Key) -> Vec<Fold> {
    let counts = labels.counts();
    let (mut dealt, mut fold_of) = (vec![0; counts.len()], vec![None; labels.classes.len()]);
    for image in key.shuffled(labels.classes.len()) {
        let class = labels.classes[image];
        fold_of[image] = (counts[class] > 1).then_some(dealt[class] % FOLDS);
        dealt[class] += 1;
    }
    let fold = |fold| {
        let (held_out, kept) = (0..fold_of.len()).partition(|&image| fold_of[image] == Some(fold));
        Fold { kept, held_out, weights: features.zero_weights() }
    };
    let needed = (ENOUGH_HELD_OUT * FOLDS).div_ceil(fold_of.len()).min(FOLDS);
    (0..needed).map(fold).filter(|fold| !fold.held_out.is_empty()).collect()
}
