//! Placing images on a sphere, so that those of one class tend to be near each other.
//!
//! What differs between an image and its nearest neighbour, or its own shifted copy, says little of
//! its class. So the features' principal components are shrunk in the ways that such pairs differ.

use ndarray::{Array1, Array2, ArrayView2, Axis, s};

use super::neighbours;
use crate::Result;
use crate::data::{Augmentation, Images};
use crate::fit::softmax::Features;
use crate::math::linalg::{eigen, par_product, product};
use crate::math::random::Key;
use crate::math::{spread, unit_rows};
use crate::network::Affine;
use crate::progress::Bar;
use crate::rtn::Rtn;

const DIMENSIONS: usize = 96;
/// The images whose neighbours are sought, and those that are shifted.
const PAIRED_IMAGES: usize = 16_384;
const SHIFTED_IMAGES: usize = 512;
/// How much the differences of neighbours count, against those of shifts.
const NEIGHBOURS_WEIGHT: f32 = 3.0;

/// How to place images, given how pairs differ.
struct Placing {
    /// What is added to the variances of the differences, as a share of their mean.
    floor: f32,
    /// Each direction is then divided by its variance to this power. At a half, all would count the same.
    whitening: f32,
}

/// For finding the neighbours that make the pairs, and at the end.
const ROUGH: Placing = Placing { floor: 0.3, whitening: 0.25 };
const FINE: Placing = Placing { floor: 0.1, whitening: 0.125 };

/// One row of unit length for each image in `features`. `images` are like those.
pub fn places(rtn: &Rtn, features: &Features, images: &Images, key: Key) -> Result<Array2<f32>> {
    let (principal, variances) = features.principal();
    let shifts = scatter(shift_differences(rtn, &principal, images)?.view());
    let sample = features.apply_to_sample(&principal, PAIRED_IMAGES);
    let rough = unit_rows(par_product(sample.view(), ROUGH.map(&shifts, &variances).t()));
    let partners = neighbours::search(rough.view(), key).into_iter().enumerate();
    let partners = partners.map(|(own, found)| {
        found.iter().map(|(other, _)| other).find(|&other| other != own).unwrap_or(own)
    });
    let pairs = scatter((sample.select(Axis(0), &Vec::from_iter(partners)) - sample).view());

    let map = FINE.map(&(pairs * NEIGHBOURS_WEIGHT + shifts), &variances);
    let (weights, bias) =
        (par_product(map.view(), principal.weights.view()), Array1::zeros(map.nrows()));
    Ok(unit_rows(features.apply(&Affine { weights, bias, ..principal })))
}

impl Placing {
    /// The map from principal components with these variances.
    fn map(&self, scatter: &Array2<f32>, variances: &Array1<f32>) -> Array2<f32> {
        let (differences, directions) = eigen(scatter.view());
        let floor = (self.floor * differences.mean().unwrap_or(0.0)).max(1e-6);
        let steady = directions
            * differences.mapv(|own| (own.max(0.0) / floor + 1.0).powf(-0.5)).insert_axis(Axis(1));
        let (variances, rotation) = eigen(product((&steady * variances).view(), steady.t()).view());
        let (count, least) = (DIMENSIONS.min(variances.len()), (1e-6 * variances[0]).max(1e-20));
        let gains = variances.slice(s![..count]).mapv(|own| own.max(least).powf(-self.whitening));
        product(rotation.slice(s![..count, ..]), steady.view()) * gains.insert_axis(Axis(1))
    }
}

/// The sum of the rows' outer products, scaled to a trace of 1 unless it is zero.
fn scatter(rows: ArrayView2<f32>) -> Array2<f32> {
    let sum = par_product(rows.t(), rows);
    &sum / sum.diag().sum().max(1e-12)
}

/// What shifts by one pixel change in some images' components. A model without sliding filters may be
/// of data in which a shift means much, and gets none.
fn shift_differences(rtn: &Rtn, principal: &Affine, images: &Images) -> Result<Array2<f32>> {
    let (mut differences, shift) =
        (Array2::zeros((1, principal.bias.len())), Augmentation { flip: false, shift: 1 });
    let slides = rtn.model().layers().any(|layer| matches!(layer.origin, "patch-rbm" | "cfa"));
    if !slides || shift.check(images.shape).is_err() {
        return Ok(differences);
    }
    let sample = images.select(&spread(images.len(), SHIFTED_IMAGES));
    let bar = Bar::new("shifting images", 5 * sample.len());
    let components = |images: &Images| -> Result<_> {
        let features = rtn.features_of(images.bytes.view(), &bar)?.mapv(Images::float);
        Ok(par_product(features.view(), principal.weights.t()))
    };
    let still = components(&sample)?;
    for copy in shift.copies(&sample) {
        differences.append(Axis(0), (components(&copy)? - &still).view()).expect("equal rows");
    }
    Ok(differences)
}
