//! A new head believes its images, and is then measured on their like. So a mistake in them must not pass.

use std::iter::zip;

use ndarray::{Array1, Array2, ArrayView1, Axis};

use crate::data::Images;
use crate::rtn::Rtn;
use crate::{Error, Result, fit};

/// If the whole model raises more alarms than this, beyond its rate, the images are not all normal.
const MOST_ALARMS: f64 = 0.2;
/// Without labels, a class must seem to have this many images, or one in this many of an even share.
const ENOUGH: f32 = 10.0;
/// Of its lead over chance by its own confidence, the whole model must reach this share on the labels.
const LEAST_LEAD: f32 = 0.25;

pub fn normal(whole: &Rtn, images: &Images, rate: Option<f64>) -> Result<()> {
    let alarms = whole.map(images.bytes.view(), |output| output.class() == Some(1))?;
    let share = alarms.iter().filter(|&&is_alarm| is_alarm).count() as f64 / alarms.len() as f64;
    if share <= MOST_ALARMS + rate.unwrap_or(fit::FALSE_ALARMS) {
        return Ok(());
    }
    Err(Error::Setting(format!(
        "the images for --calibrate must be normal, but {:.0}% of them raise an alarm; --classes keeps only some",
        100.0 * share
    )))
}

/// Fails unless each class has images, and any labels suit them. `shares` are the whole model's.
pub fn classes(names: &[String], shares: &Array2<f32>, labels: Option<&[usize]>) -> Result<()> {
    let likeliest = |row: ArrayView1<f32>| {
        (0..row.len()).fold(0, |best, class| if row[class] > row[best] { class } else { best })
    };
    let found = Vec::from_iter(shares.rows().into_iter().map(likeliest));
    let images = found.len() as f32;
    let (counts, least) = match labels {
        Some(labels) => {
            let right = zip(labels, &found).filter(|(label, found)| label == found).count() as f32;
            let sure = zip(shares.rows(), &found).map(|(row, &class)| row[class]).sum::<f32>();
            let chance = images / names.len() as f32;
            if right - chance < LEAST_LEAD * (sure - chance) {
                return Err(Error::Setting(format!(
                    "the labels for --calibrate agree with the model on only {:.0}% of the images; check their order and their classes",
                    100.0 * right / images
                )));
            }
            let mut counts = Array1::zeros(names.len());
            labels.iter().for_each(|&class| counts[class] += 1.0);
            (counts, 1.0)
        }
        None => (shares.sum_axis(Axis(0)), (images / names.len() as f32 / ENOUGH).min(ENOUGH)),
    };
    let rare = Vec::from_iter(zip(names, counts).filter(|&(_, count)| count < least));
    let Some((name, _)) = rare.first() else { return Ok(()) };
    Err(Error::Setting(format!(
        "the images for --calibrate show too little of {} of the {} classes, such as `{name}`, which a smaller model would forget; give more, or leave out --calibrate",
        rare.len(),
        names.len()
    )))
}
