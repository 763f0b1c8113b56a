//! The linear head: logistic regression, with its penalty chosen on held-out labels.

use ndarray::Array2;

use super::folds::{FOLDS, Split, splits};
use super::softmax::{Features, Gatherer, Regression, Score, Targets};
use crate::Result;
use crate::data::{Augmentation, Images, Labels};
use crate::math::random::Key;
use crate::network::Affine;
use crate::progress::Bar;
use crate::rtn::Rtn;

/// Folds take turns at being held out until this many images have been.
const ENOUGH_HELD_OUT: usize = 2000;
/// The penalties tried fall by this factor each time.
const PENALTY_FACTOR: f32 = 3.0;
const MOST_PENALTIES: usize = 12;
/// How closely the optimum is approached while choosing the penalty, and at the end.
const SEARCH_TOLERANCE: f64 = 3e-3;
pub const FINAL_TOLERANCE: f64 = 5e-4;

/// A logistic regression.
pub struct Fitted {
    pub affine: Affine,
    pub penalty: f32,
    pub validation_accuracy: Option<f64>,
    /// As many as were asked for and there are: the same regression on the kept images of a split.
    pub trials: Vec<(Split, Affine)>,
}

/// The chip's features of the images, and of their changed copies.
pub fn gather<'a>(
    rtn: &'a Rtn,
    images: &Images,
    augmentation: Augmentation,
) -> Result<Gatherer<'a>> {
    let copies = augmentation.copies(images);
    let mut gatherer = Gatherer::new(rtn, images.len(), images.len() * (1 + copies.len()))?;
    gatherer.push(images, 0)?;
    copies.into_iter().try_for_each(|copy| gatherer.push(&copy, 0))?;
    Ok(gatherer)
}

pub fn fit(
    gatherer: Gatherer,
    labels: &Labels,
    penalty: Option<f32>,
    trials: usize,
    key: Key,
) -> Fitted {
    let features = gatherer.finish(key.named("directions"));
    let bar = Bar::new("fitting the head", MOST_PENALTIES + 1);
    let needed = (ENOUGH_HELD_OUT * FOLDS).div_ceil(labels.classes.len());
    let splits = Vec::from_iter(splits(labels, key.named("folds")).take(needed));
    let Choice { penalty, validation_accuracy, starts } = match penalty {
        Some(penalty) => Choice { penalty, validation_accuracy: None, starts: Vec::new() },
        None => search(&features, labels, &splits, &bar),
    };
    let solve = |is_kept: &[bool], fold: usize| {
        let start =
            starts.get(fold).cloned().unwrap_or_else(|| features.zero_weights(labels.names.len()));
        let regression =
            Regression { features: &features, targets: Targets::Labels(labels, is_kept), penalty };
        features.affine(&regression.solve(start, FINAL_TOLERANCE))
    };
    let trial = |(fold, split): (usize, Split)| {
        let affine = solve(&split.is_kept(), fold);
        (split, affine)
    };
    let trials = splits.into_iter().enumerate().take(trials).map(trial).collect();
    Fitted {
        affine: solve(&vec![true; labels.classes.len()], 0),
        penalty,
        validation_accuracy,
        trials,
    }
}

struct Choice {
    penalty: f32,
    validation_accuracy: Option<f64>,
    /// The weights that each split had with it.
    starts: Vec<Array2<f32>>,
}

/// Lowers the penalty until the held-out loss stops falling.
fn search(features: &Features, labels: &Labels, splits: &[Split], bar: &Bar) -> Choice {
    let strongest = features.count() as f32 / labels.classes.len() as f32;
    let mut best =
        Choice { penalty: strongest / 100.0, validation_accuracy: None, starts: Vec::new() };
    if splits.is_empty() {
        return best;
    }

    let mut starts = vec![features.zero_weights(labels.names.len()); splits.len()];
    let (mut best_loss, mut first_loss) = (f64::INFINITY, None);
    for step in 0..MOST_PENALTIES {
        let penalty = strongest / PENALTY_FACTOR.powi(step as i32);
        let mut score = Score::default();
        for (split, weights) in splits.iter().zip(&mut starts) {
            let is_kept = split.is_kept();
            let regression =
                Regression { features, targets: Targets::Labels(labels, &is_kept), penalty };
            *weights = regression.solve(std::mem::take(weights), SEARCH_TOLERANCE);
            let is_held_out = Vec::from_iter(is_kept.iter().map(|is_kept| !is_kept));
            score += features.score(Targets::Labels(labels, &is_held_out), weights);
        }
        let Score { loss, right, count } = score;
        bar.advance(1);
        // A weak signal gains little at first, while the penalty is still far too strong for it.
        let has_taken_off = best_loss < 0.9 * *first_loss.get_or_insert(loss);
        if loss > best_loss * if has_taken_off { 0.995 } else { 1.02 } {
            break;
        } else if loss >= best_loss {
            continue;
        }
        best_loss = loss;
        let validation_accuracy = Some(right as f64 / count as f64);
        best = Choice { penalty, validation_accuracy, starts: starts.clone() };
    }
    best
}
