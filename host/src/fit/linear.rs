//! The linear head: logistic regression, with its penalty chosen on held-out labels.

use ndarray::Array2;
use retinula_kernel::Shape;

use super::folds::{FOLDS, Split, splits};
use super::softmax::{Features, Regression};
use super::{Chosen, Head, Report};
use crate::Result;
use crate::data::{Images, Labels};
use crate::math::random::Key;
use crate::network::{Affine, Dense, Stage};
use crate::progress::Bar;
use crate::tensors::Tensors;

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
    let (Choice { penalty, validation_accuracy }, start) = match penalty {
        Some(penalty) => (Choice { penalty, validation_accuracy: None }, features.zero_weights()),
        None => search(&features, labels, key.named("folds"), &bar),
    };
    let all: Vec<usize> = (0..labels.classes.len()).collect();
    let regression = Regression { features: &features, rows: &all, penalty };
    let Affine { weights, centre, bias } =
        features.affine(&regression.solve(start, FINAL_TOLERANCE));

    let mut tensors = Tensors::default();
    tensors.set("weights", weights);
    tensors.set("centre", centre);
    tensors.set("bias", bias);
    (tensors, Report { chosen: Chosen::Linear { penalty }, validation_accuracy })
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

struct Choice {
    penalty: f32,
    validation_accuracy: Option<f64>,
}

/// A split of the labelled images, and the weights last fitted on it.
struct Fold {
    split: Split,
    weights: Array2<f32>,
}

/// Lowers the penalty until the held-out loss stops falling. Gives the best one and its weights.
fn search(features: &Features, labels: &Labels, key: Key, bar: &Bar) -> (Choice, Array2<f32>) {
    let mut folds = folds(features, labels, key);
    let strongest = features.count() as f32 / labels.classes.len() as f32;
    let mut best =
        (Choice { penalty: strongest / 100.0, validation_accuracy: None }, features.zero_weights());
    let held_out = folds.iter().map(|fold| fold.split.held_out.len()).sum::<usize>() as f64;
    if folds.is_empty() {
        return best;
    }

    let (mut best_loss, mut first_loss) = (f64::INFINITY, None);
    for step in 0..MOST_PENALTIES {
        let penalty = strongest / PENALTY_FACTOR.powi(step as i32);
        let (mut loss, mut right) = (0.0, 0);
        for Fold { split: Split { kept, held_out }, weights } in &mut folds {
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
        let choice = Choice { penalty, validation_accuracy: Some(right as f64 / held_out) };
        best = (choice, folds[0].weights.clone());
    }
    best
}

fn folds(features: &Features, labels: &Labels, key: Key) -> Vec<Fold> {
    let needed = (ENOUGH_HELD_OUT * FOLDS).div_ceil(labels.classes.len());
    let fold = |split| Fold { split, weights: features.zero_weights() };
    splits(labels, key).take(needed).map(fold).collect()
}
