//! The linear head: logistic regression, with its penalty chosen on held-out labels.

use ndarray::{Array2, Axis};

use super::folds::{FOLDS, Split, splits};
use super::softmax::{Features, Gatherer, Regression, Score};
use crate::Result;
use crate::data::{self, Augmentation, Images, Labels};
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
const FINAL_TOLERANCE: f64 = 5e-4;
/// The images whose features are computed and laid out at a time.
const PART_IMAGES: usize = 2048;

/// A logistic regression.
pub struct Fitted {
    pub affine: Affine,
    pub penalty: f32,
    pub validation_accuracy: Option<f64>,
    /// If it was asked for, the same regression on the kept images of a split.
    pub trial: Option<Affine>,
}

/// The chip's features of the images, and of their changed copies.
pub fn gather(rtn: &Rtn, images: &Images, augmentation: Augmentation) -> Result<Gatherer> {
    let (copies, count) = (augmentation.copies(images), rtn.feature_shape().values());
    let rows = images.len() * (1 + copies.len());
    data::check_size("the features", rows, count)?;
    let (bar, mut gatherer) =
        (Bar::new("computing features", rows), Gatherer::new(images.len(), count));
    let mut push = |images: &Images| -> Result<()> {
        for part in images.bytes.axis_chunks_iter(Axis(0), PART_IMAGES) {
            gatherer.push(&rtn.features_of(part, &bar)?);
        }
        Ok(())
    };
    push(images)?;
    copies.into_iter().try_for_each(|copy| push(&copy))?;
    Ok(gatherer)
}

pub fn fit(
    gatherer: Gatherer,
    labels: &Labels,
    penalty: Option<f32>,
    trial: Option<&Split>,
    key: Key,
) -> Fitted {
    let bar = Bar::new("fitting the head", MOST_PENALTIES + 1);
    let features = gatherer.finish(labels, key.named("directions"));
    let (Choice { penalty, validation_accuracy }, start) = match penalty {
        Some(penalty) => (Choice { penalty, validation_accuracy: None }, features.zero_weights()),
        None => search(&features, labels, key.named("folds"), &bar),
    };
    let solve = |is_kept: &[bool]| {
        let regression = Regression { features: &features, is_kept, penalty };
        features.affine(&regression.solve(start.clone(), FINAL_TOLERANCE))
    };
    let (affine, trial) =
        (solve(&vec![true; labels.classes.len()]), trial.map(|split| solve(&split.is_kept())));
    Fitted { affine, penalty, validation_accuracy, trial }
}

struct Choice {
    penalty: f32,
    validation_accuracy: Option<f64>,
}

/// A split of the labelled images, and the weights last fitted on it.
struct Fold {
    is_kept: Vec<bool>,
    weights: Array2<f32>,
}

/// Lowers the penalty until the held-out loss stops falling. Gives the best one and its weights.
fn search(features: &Features, labels: &Labels, key: Key, bar: &Bar) -> (Choice, Array2<f32>) {
    let mut folds = folds(features, labels, key);
    let strongest = features.count() as f32 / labels.classes.len() as f32;
    let mut best =
        (Choice { penalty: strongest / 100.0, validation_accuracy: None }, features.zero_weights());
    if folds.is_empty() {
        return best;
    }

    let (mut best_loss, mut first_loss) = (f64::INFINITY, None);
    for step in 0..MOST_PENALTIES {
        let penalty = strongest / PENALTY_FACTOR.powi(step as i32);
        let mut score = Score::default();
        for Fold { is_kept, weights } in &mut folds {
            let regression = Regression { features, is_kept, penalty };
            *weights = regression.solve(std::mem::take(weights), SEARCH_TOLERANCE);
            score += features.held_out_score(is_kept, weights);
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
        let choice = Choice { penalty, validation_accuracy: Some(right as f64 / count as f64) };
        best = (choice, folds[0].weights.clone());
    }
    best
}

fn folds(features: &Features, labels: &Labels, key: Key) -> Vec<Fold> {
    let needed = (ENOUGH_HELD_OUT * FOLDS).div_ceil(labels.classes.len());
    let fold = |split: Split| Fold { is_kept: split.is_kept(), weights: features.zero_weights() };
    splits(labels, key).take(needed).map(fold).collect()
}
