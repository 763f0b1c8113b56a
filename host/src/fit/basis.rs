//! What a chip needs to learn classes: the directions in which features vary most within a class,
//! and the mean of each of the head's classes.

use ndarray::{Array2, Axis};
use retinula_kernel::anomaly::MAX_FEATURES;
use retinula_kernel::format::{BasisRecord, Rescale};
use zerocopy::IntoBytes;

use super::directions::{Directions, SAMPLE_ROWS};
use crate::data::Images;
use crate::math::random::Key;
use crate::math::{flat, simd, spread};
use crate::quantize::pack;
use crate::rtn::Rtn;
use crate::{Error, Result, progress};

/// The directions that are kept, and those that are sought, of which the first come out best.
const DIRECTIONS: usize = 24;
const SOUGHT: usize = 64;
/// The least share of a squared difference along a direction that still counts.
const LEAST_SHARE: f32 = 0.01;
const LEAST_IMAGES: usize = 32;
const MOST_IMAGES: usize = 4 * SAMPLE_ROWS;

/// The length of [`basis`] if every class has its mean.
pub fn most_basis_bytes(rtn: &Rtn, images: &Images) -> Result<u64> {
    check_count(images)?;
    let features = rtn.feature_shape().values();
    let classes = if rtn.detects_anomalies() { 0 } else { rtn.model().class_names().count() };
    let count = kept(Directions::count((images.len().min(SAMPLE_ROWS), features), SOUGHT));
    let directions =
        count.next_multiple_of(2) * (size_of::<Rescale>() + features.next_multiple_of(2));
    let means = classes * (features + count * size_of::<i32>());
    Ok((size_of::<BasisRecord>() + directions + means.next_multiple_of(4)) as u64)
}

fn check_count(images: &Images) -> Result<()> {
    match images.len() {
        LEAST_IMAGES.. => Ok(()),
        found => Err(Error::Setting(format!(
            "--learning needs {LEAST_IMAGES} images or more, and there are {found}"
        ))),
    }
}

/// How many of the directions that were found are kept.
fn kept(found: usize) -> usize {
    DIRECTIONS.min(found.div_ceil(2))
}

/// A [`BasisRecord`] and what follows it. The images need no labels: a head gives them its own.
pub fn basis(rtn: &Rtn, images: &Images, seed: u64) -> Result<Vec<u8>> {
    let count = rtn.feature_shape().values();
    Error::check_limit("features of a model that learns", count as u64, MAX_FEATURES as u64)?;
    check_count(images)?;
    let images = images.select(&spread(images.len(), MOST_IMAGES));
    let features = rtn.features(&images)?.bytes;
    let classes = rtn.map(images.bytes.view(), |output| output.class())?;
    let names = Vec::from_iter(rtn.model().class_names().filter(|_| !rtn.detects_anomalies()));
    let classes = Vec::from_iter(
        classes.into_iter().map(|class| class.filter(|_| !names.is_empty()).unwrap_or(0)),
    );

    let (mut means, mut counts) =
        (Array2::<f32>::zeros((names.len().max(1), count)), vec![0; names.len().max(1)]);
    for (row, &class) in features.outer_iter().zip(&classes) {
        counts[class] += 1;
        means.row_mut(class).zip_mut_with(&row, |mean, &byte| {
            *mean += (f32::from(byte) - *mean) / counts[class] as f32
        });
    }
    let (seen, unseen): (Vec<_>, Vec<_>) = (0..names.len()).partition(|&class| counts[class] > 0);
    if let Some(&class) = unseen.first() {
        let (name, count) = (names[class], unseen.len());
        progress::note(format!(
            "no image for --learning looks like {count} of the classes, such as `{name}`; learned ones will take their images"
        ));
    }

    let sample = spread(images.len(), SAMPLE_ROWS);
    let own_means =
        means.select(Axis(0), &Vec::from_iter(sample.iter().map(|&image| classes[image])));
    let deviations = features.select(Axis(0), &sample).mapv(f32::from) - own_means;
    let (rows, rescales) =
        rounded(&Directions::new(deviations.view(), SOUGHT, Key::new(seed).named("basis")));

    let record = BasisRecord {
        features: count as u32,
        directions: rows.len() as u32,
        means: seen.len() as u32,
    };
    let mut bytes = [record.as_bytes(), rescales.as_bytes(), pack(&rows).as_bytes()].concat();
    for class in seen {
        let mean = Vec::from_iter(means.row(class).iter().map(|level| (level + 0.5) as u8));
        bytes.extend(&mean);
        for (row, rescale) in rows.iter().zip(&rescales) {
            let sum =
                row.iter().zip(&mean).map(|(&weight, &byte)| i32::from(weight) * i32::from(byte));
            bytes.extend(rescale.apply_floor(sum.sum()).to_le_bytes());
        }
    }
    Ok(bytes)
}

/// The leading directions as weights. Their coordinates take off so much of a distance that features
/// vary no more along them than along the next.
fn rounded(Directions { basis, variances }: &Directions) -> (Vec<Vec<i8>>, Vec<Rescale>) {
    let count = kept(variances.len());
    let next = variances.get(count).copied().unwrap_or(variances[0]);
    let round = |(direction, &variance): (ndarray::ArrayView1<f32>, &f32)| {
        let step = simd::largest(flat(&direction)) / 127.0;
        let row = Vec::from_iter(direction.iter().map(|value| (value / step).round() as i8));
        let length = row.iter().map(|&weight| f32::from(weight).powi(2)).sum::<f32>().sqrt();
        let share = ((next + 1e-3) / (variance + 1e-3)).clamp(LEAST_SHARE, 1.0);
        let gain = BasisRecord::LEVEL as f32 * (1.0 - share).sqrt() / length;
        (row, Rescale { bias: 0, multiplier: (gain * (1 << Rescale::SHIFT) as f32) as i32 })
    };
    basis.outer_iter().zip(variances).take(count).map(round).unzip()
}
