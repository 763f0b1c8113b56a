//! Comparing a model's answers with labels.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::data::{Images, Labels};
use crate::infer::AnyModel;
use crate::network::Detector;
use crate::{Error, Result};

/// How often a head is right, from 0 to 1.
#[derive(Clone, Debug, PartialEq)]
pub struct Evaluation {
    /// The share of images whose predicted class is their label's.
    pub accuracy: f64,
    /// The mean of that share in each class that has images.
    pub balanced_accuracy: f64,
    /// The number of images for each label and predicted class that occur together.
    pub confusion: BTreeMap<(usize, usize), usize>,
    /// Set for a model that detects anomalies.
    pub detection: Option<Detection>,
}

/// How well anomalies are told from normal images. A figure is `None` if the images that it needs are lacking.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Detection {
    /// The chance that an anomaly scores higher than a normal image. A tie counts half.
    pub auc: Option<f64>,
    /// The share of normal images that raise an alarm.
    pub false_alarms: Option<f64>,
    /// The share of anomalies that do.
    pub detected: Option<f64>,
}

impl AnyModel {
    /// The share of images whose predicted class is their label's.
    pub fn accuracy(&self, images: &Images, labels: &Labels) -> Result<f64> {
        Ok(self.evaluate(images, labels)?.accuracy)
    }

    /// Compares the predicted classes with the labels. For anomalies, see [`Labels::against_normal`].
    pub fn evaluate(&self, images: &Images, labels: &Labels) -> Result<Evaluation> {
        let answers = self.predict(images)?.into_iter().map(|found| (found.class, found.score));
        self.mark(&Vec::from_iter(answers), labels)
    }

    /// Fails if some classes are named as normal, and the model detects no anomalies.
    pub fn check_normal(&self, normal: &[String]) -> Result<()> {
        if !normal.is_empty() && self.map_shape().is_none() {
            return Err(Error::Setting("--normal needs a model from `fit --head anomaly`".into()));
        }
        Ok(())
    }

    /// As [`Self::evaluate`], from each image's predicted class and score.
    pub fn mark(&self, answers: &[(usize, f32)], labels: &Labels) -> Result<Evaluation> {
        let labels = Labels { classes: labels.indices_in(&self.classes())?, names: self.classes() };
        let (mut right, mut confusion) = (vec![0.0; labels.names.len()], BTreeMap::new());
        for (&(found, _), &truth) in answers.iter().zip(&labels.classes) {
            right[truth] += f64::from(found == truth);
            *confusion.entry((truth, found)).or_default() += 1;
        }
        let share = |(right, count): (&f64, usize)| (count > 0).then(|| right / count as f64);
        let shares = Vec::from_iter(right.iter().zip(labels.counts()).map(share));
        let detection = self.map_shape().map(|_| {
            let scores = answers.iter().map(|&(_, score)| score);
            let auc = auc(scores.zip(labels.classes.iter().map(|&class| class == 1)).collect());
            Detection { auc, false_alarms: shares[0].map(|share| 1.0 - share), detected: shares[1] }
        });
        let shares = Vec::from_iter(shares.into_iter().flatten());
        Ok(Evaluation {
            accuracy: right.iter().sum::<f64>() / labels.classes.len() as f64,
            balanced_accuracy: shares.iter().sum::<f64>() / shares.len() as f64,
            confusion,
            detection,
        })
    }
}

impl Labels {
    /// The same images with an anomaly head's two classes, given the names of those that are normal.
    /// If none is named, that is the class `normal`.
    pub fn against_normal(&self, normal: &[String]) -> Result<Self> {
        let usual = &Detector::classes()[..1];
        let normal =
            if normal.is_empty() && self.names.contains(&usual[0]) { usual } else { normal };
        if normal.is_empty() {
            let names = self.listed();
            return Err(Error::Setting(format!(
                "name the normal classes with --normal; the data has {names}"
            )));
        }
        let is_normal = self.among(normal)?;
        Ok(Self {
            names: Detector::classes(),
            classes: self.classes.iter().map(|&class| usize::from(!is_normal[class])).collect(),
        })
    }
}

/// A share from 0 to 1, as a percentage with two decimals.
pub(crate) fn percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share)
}

/// From scores, and whether each is an anomaly's.
fn auc(mut scores: Vec<(f32, bool)>) -> Option<f64> {
    scores.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut normal, mut odd, mut wins) = (0.0, 0.0, 0.0);
    for tied in scores.chunk_by(|a, b| a.0 == b.0) {
        let tied_odd = tied.iter().filter(|(_, is_odd)| *is_odd).count() as f64;
        let tied_normal = tied.len() as f64 - tied_odd;
        wins += tied_odd * (normal + tied_normal / 2.0);
        (normal, odd) = (normal + tied_normal, odd + tied_odd);
    }
    (normal * odd > 0.0).then(|| wins / (normal * odd))
}
