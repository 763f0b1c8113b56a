//! The SVM head: for each class, a Gaussian-kernel machine that tells it from all the others.
//!
//! `search` chooses the settings on a sample, and `rounds` then fits all images, a working set at a
//! time. Both hand kernel matrices to `smo`, which solves one machine.

mod rounds;
mod search;
mod smo;

use std::ops::RangeInclusive;

use ndarray::{Array2, Axis, arr0, s};
use rayon::prelude::*;
use retinula_kernel::Shape;

use super::standard::Standard;
use super::{Chosen, Head, Options, Report};
use crate::data::{Images, Labels};
use crate::math::random::Key;
use crate::math::{flat, flat_mut, split};
use crate::network::{Metric, Stage, Svm};
use crate::tensors::Tensors;
use crate::{Error, Result};

const MAX_IMAGES: u64 = 100_000;
const MAX_CLASSES: u64 = 1000;
/// Limits on the images times the classes, and on the images times the features.
const MAX_WEIGHTS: u64 = 20_000_000;
const MAX_VALUES: u64 = 1_000_000_000;
/// Past this cost, 32-bit weights are too coarse to meet the tolerance.
const COSTS: RangeInclusive<f32> = 0.01..=1000.0;
const GAMMAS: RangeInclusive<f32> = 0.001..=1000.0;
/// About how many images choose the settings.
const SAMPLE: usize = 4000;
/// The most images in a working set. Their kernel matrix takes 1 GiB.
const WORKING_IMAGES: usize = 16384;
/// The images whose distances one task measures.
const TASK_IMAGES: usize = 128;

/// What is chosen before fitting.
#[derive(Clone, Copy, PartialEq)]
struct Settings {
    /// The weight of the summed hinge loss, C.
    cost: f32,
    gamma: f32,
}

/// Labelled features, and how to measure distances between them.
struct Examples<'a> {
    bytes: &'a Array2<u8>,
    labels: &'a Labels,
    metric: Metric,
}

/// Refuses settings out of range and sizes past the limits.
pub fn check(labels: &Labels, features: Shape, options: Options) -> Result<()> {
    for (name, value, range) in [("cost", options.cost, COSTS), ("gamma", options.gamma, GAMMAS)] {
        if let Some(value) = value.filter(|value| !range.contains(value)) {
            let (low, high) = range.into_inner();
            return Err(Error::Setting(format!("--{name} is {value}; expected {low} to {high}")));
        }
    }
    let (images, classes) = (labels.classes.len() as u64, labels.names.len() as u64);
    let check =
        |what, found, limit| Error::check_limit(format!("{what} for the SVM head"), found, limit);
    check("images", images, MAX_IMAGES)?;
    check("classes", classes, MAX_CLASSES)?;
    check("images times classes", images * classes, MAX_WEIGHTS)?;
    check("images times features", images * features.values() as u64, MAX_VALUES)
}

pub fn fit(
    features: &Images,
    labels: &Labels,
    options: Options,
    key: Key,
) -> Result<(Tensors, Report)> {
    let bytes = &features.bytes;
    let Standard { mean, deviation, gain } = Standard::new(bytes.view());
    // With the mean squared distance between two images at 1, a good gamma is near 1.
    let spread = (2.0 * (deviation * &gain).pow2().sum()).sqrt();
    let gain = if spread > 0.0 { gain / spread } else { gain };
    let examples = Examples { bytes, labels, metric: Metric::new(mean.clone(), &gain) };

    let sample = sample(labels, key.named("sample"));
    let found = search::search(&examples, &sample, options, key.named("folds"));
    let (weights, bias) =
        rounds::solve(&examples, found.settings, sample, WORKING_IMAGES, key.named("order"))?;
    let support = used_columns(&weights);

    let Settings { cost, gamma } = found.settings;
    let mut tensors = Tensors::default();
    tensors.set("support", bytes.select(Axis(0), &support).mapv(f32::from));
    tensors.set("centre", mean);
    tensors.set("gain", gain);
    tensors.set("gamma", arr0(gamma));
    tensors.set("weights", weights.select(Axis(1), &support));
    tensors.set("bias", bias);
    tensors.set("sharpness", arr0(found.sharpness));
    let chosen = Chosen::Svm { cost, gamma, support_vectors: support.len() };
    Ok((tensors, Report { chosen, validation_accuracy: found.accuracy, feature_seconds: None }))
}

pub fn stage(head: &Head, input: Shape) -> Result<Stage> {
    let (tensors, classes, features) = (&head.tensors, head.classes.len(), input.values());
    let count = tensors.0.get("support").and_then(|support| support.shape().first());
    let count = count.map_or(1, |&count| count.max(1));
    let support = tensors.get("support", (count, features))?;
    let centre = tensors.get("centre", features)?;
    let gain = tensors.get("gain", features)?;
    let (gamma, sharpness) = (tensors.get("gamma", ())?, tensors.get("sharpness", ())?);
    let weights = tensors.get("weights", (classes, count))?;
    let bias = tensors.get("bias", classes)?;
    // Within these bounds no sum can overflow.
    for (name, values, range) in [
        ("support", flat(&support), 0.0..=255.0),
        ("centre", flat(&centre), 0.0..=255.0),
        ("gain", flat(&gain), 0.0..=1e6),
        ("gamma", flat(&gamma), GAMMAS),
        ("weights", flat(&weights), -COSTS.end()..=*COSTS.end()),
        ("bias", flat(&bias), -1e9..=1e9),
        ("sharpness", flat(&sharpness), 0.0..=1e6),
    ] {
        if let Some(value) = values.iter().find(|&value| !range.contains(value)) {
            return Err(Error::Model(format!("`{name}` holds {value}, expected {range:?}")));
        }
    }
    Ok(Stage::Svm(Svm::new(
        &Metric::new(centre.to_owned(), &gain.to_owned()),
        support.mapv(|value| value as u8).view(),
        &Vec::from_iter(0..count),
        gamma[()],
        &weights * sharpness[()],
        &bias * sharpness[()],
    )))
}

impl Examples<'_> {
    /// What the machine of `class` should say of an image: 1 or -1.
    fn sign(&self, class: usize, image: usize) -> f32 {
        if self.labels.classes[image] == class { 1.0 } else { -1.0 }
    }

    /// The squared distances between these images.
    fn distances(&self, images: &[usize]) -> Array2<f32> {
        let points = self.metric.points(self.bytes.view(), images);
        let mut distances = Array2::zeros((images.len(), images.len()));
        let parts = split(images.len(), TASK_IMAGES);
        let bands = distances.axis_chunks_iter_mut(Axis(0), TASK_IMAGES).into_par_iter();
        bands.zip(&parts).with_max_len(1).for_each(|(band, part)| {
            points.measure(
                self.bytes.view(),
                &images[part.clone()],
                band.slice_move(s![.., ..part.end]),
            );
        });
        for part in parts {
            let (mut above, band) =
                distances.multi_slice_mut((s![..part.start, part.clone()], s![part.clone(), ..]));
            let tiles = above.axis_chunks_iter_mut(Axis(0), 16).into_par_iter();
            let mirrored = band.slice(s![.., ..part.start]);
            tiles.zip(mirrored.axis_chunks_iter(Axis(1), 16)).for_each(|(mut tile, mirrored)| {
                tile.assign(&mirrored.t());
            });
        }
        distances
    }
}

/// The same share of each class, rounded up.
fn sample(labels: &Labels, key: Key) -> Vec<usize> {
    let (counts, total) = (labels.counts(), labels.classes.len());
    let mut drawn = vec![0; counts.len()];
    let mut images = key.shuffled(total);
    images.retain(|&image| {
        let class = labels.classes[image];
        drawn[class] += 1;
        drawn[class] <= (counts[class] * SAMPLE).div_ceil(total)
    });
    images
}

/// Turns squared distances into the kernel matrix, on all threads.
fn kernel(mut distances: Array2<f32>, gamma: f32) -> Array2<f32> {
    let values = flat_mut(&mut distances);
    values.par_chunks_mut(1 << 16).for_each(|values| Svm::gaussian(values, gamma));
    distances
}

/// The columns that are not all zeros.
fn used_columns(weights: &Array2<f32>) -> Vec<usize> {
    (0..weights.ncols()).filter(|&image| weights.column(image).iter().any(|&w| w != 0.0)).collect()
}
