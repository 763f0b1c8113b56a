//! A linear head for fewer features, which learns from the answers of the head that had them all.

use std::iter::zip;

use ndarray::{Array2, s};
use retinula_kernel::Output;

use super::linear::FINAL_TOLERANCE;
use super::softmax::{Gatherer, Regression, Targets, probabilities};
use crate::Result;
use crate::data::Images;
use crate::math::random::Key;
use crate::network::Affine;
use crate::rtn::Rtn;

/// One image in this many chooses the penalty.
const HELD_OUT_SHARE: usize = 6;
/// The penalties tried fall by this factor each time.
const PENALTY_FACTOR: f32 = 4.0;
const MOST_PENALTIES: i32 = 8;
const SEARCH_TOLERANCE: f64 = 2e-3;

/// A head's probabilities, with one row an image and one column a class.
pub fn class_shares(rtn: &Rtn, images: &Images) -> Result<Array2<f32>> {
    let logits = |output: Output| Vec::from_iter(output.logits());
    let logits = rtn.map(images.bytes.view(), logits)?.concat();
    let shape = (images.len(), logits.len() / images.len());
    Ok(probabilities(Array2::from_shape_vec(shape, logits).expect("whole rows")))
}

/// A head on the features of `rtn` that gives the images about these shares. It is `old`, if that does
/// so better on images that a new one has not seen, as happens when they are few.
pub fn imitate(
    rtn: &Rtn,
    images: &Images,
    shares: &Array2<f32>,
    old: &Affine,
    key: Key,
) -> Result<Affine> {
    let mut gatherer = Gatherer::new(rtn, images.len(), images.len())?;
    gatherer.push(images, 0)?;
    let features = gatherer.finish(key.named("directions"));
    let held_out = s![..;HELD_OUT_SHARE, ..];
    let loss = |head: &Affine| {
        let found = probabilities(features.apply(head));
        let pairs = zip(found.slice(held_out), shares.slice(held_out));
        -pairs.map(|(found, share)| f64::from(share * found.max(1e-12).ln())).sum::<f64>()
    };
    let mut kept = shares.clone();
    kept.slice_mut(held_out).fill(0.0);

    let strongest = features.count() as f32 / images.len() as f32 / PENALTY_FACTOR;
    let (mut least, mut penalty, mut weights) =
        (f64::INFINITY, strongest, features.zero_weights(shares.ncols()));
    for step in 0..MOST_PENALTIES {
        let lower = strongest / PENALTY_FACTOR.powi(step);
        let regression =
            Regression { features: &features, targets: Targets::Shares(&kept), penalty: lower };
        let trial = regression.solve(weights.clone(), SEARCH_TOLERANCE);
        let loss = loss(&features.affine(&trial));
        if loss > 0.998 * least {
            break;
        }
        (least, penalty, weights) = (loss, lower, trial);
    }
    if loss(old) <= least {
        return Ok(old.clone());
    }
    let regression = Regression { features: &features, targets: Targets::Shares(shares), penalty };
    Ok(features.affine(&regression.solve(weights, FINAL_TOLERANCE)))
}
