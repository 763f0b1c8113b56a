//! Giving a smaller model its head, and comparing it with the whole one on images that the head has not seen.

use std::iter::zip;

use ndarray::{Array1, Array2};

use super::{Job, Measure, Plan, Quality, checks, coarse};
use crate::data::Images;
use crate::export::export_with;
use crate::math::random::Key;
use crate::math::spread;
use crate::network::{Network, Stage};
use crate::rtn::Rtn;
use crate::{Error, Result, export, fit};

const LEAST_IMAGES: usize = 20;
/// One image in this many is held out, up to a count.
const HELD_OUT_SHARE: usize = 5;
const MOST_HELD_OUT: usize = 5000;
/// The images that a head learns from, while plans are compared and at the end.
const SAMPLE: usize = 6000;
const MOST_IMAGES: usize = 60_000;
/// The images whose features are held at once.
const CHUNK: usize = 256;

pub struct Judge<'a> {
    job: &'a Job<'a>,
    /// The images to learn from, and a few of them.
    kept: Images,
    pub sample: Images,
    held_out: Images,
    /// For a linear head: how much each kept image counts as an example of each class.
    shares: Array2<f32>,
    /// For a linear head: each held-out image's label, or else the whole model's class.
    classes: Vec<usize>,
    measure: Measure,
    /// What [`Self::readings`] gives for the whole model.
    whole: Array1<f64>,
}

impl<'a> Judge<'a> {
    pub fn new(job: &'a Job, whole: &Rtn, images: &Images) -> Result<Self> {
        if images.len() < LEAST_IMAGES {
            let found = images.len();
            return Err(Error::Setting(format!(
                "fitting a budget needs {LEAST_IMAGES} images or more for --calibrate, and there are {found}"
            )));
        }
        let head = job.network.stages.last().map(|(_, stage)| stage);
        let order = Key::new(job.seed).named("held out").shuffled(images.len());
        let (held_out, kept) = order.split_at(MOST_HELD_OUT.min(images.len() / HELD_OUT_SHARE));
        let mut kept = kept[..kept.len().min(MOST_IMAGES)].to_vec();
        if let Some(Stage::Anomaly(_)) = head {
            // Its threshold depends on which frames are neighbours.
            kept.sort_unstable();
        }
        let labels = job.labels.filter(|_| matches!(head, Some(Stage::Linear(_))));
        let labels = labels.map(|labels| labels.indices_in(&job.network.classes)).transpose()?;
        let mut judge = Self {
            job,
            sample: images
                .select(&Vec::from_iter(spread(kept.len(), SAMPLE).into_iter().map(|at| kept[at]))),
            kept: images.select(&kept),
            held_out: images.select(held_out),
            shares: Array2::zeros((0, 0)),
            classes: Vec::new(),
            measure: match head {
                Some(Stage::Linear(_)) if labels.is_some() => Measure::Accuracy,
                Some(Stage::Linear(_)) => Measure::Agreement,
                Some(Stage::Anomaly(_)) => Measure::Scores,
                _ => Measure::Distances,
            },
            whole: Array1::zeros(0),
        };
        match judge.measure {
            Measure::Accuracy | Measure::Agreement => {
                judge.shares = fit::class_shares(whole, &judge.kept)?;
                judge.classes =
                    whole.map(judge.held_out.bytes.view(), |output| output.class().unwrap_or(0))?;
                let own = labels.as_ref().map(|all| Vec::from_iter(kept.iter().map(|&at| all[at])));
                checks::classes(&job.network.classes, &judge.shares, own.as_deref())?;
            }
            Measure::Scores => {
                checks::normal(whole, &judge.sample, job.false_alarms)?;
                judge.held_out = with_oddities(&judge.held_out);
            }
            Measure::Distances => {}
        }
        if let Some(labels) = labels {
            judge.shares *= 0.5;
            kept.iter()
                .enumerate()
                .for_each(|(row, &image)| judge.shares[[row, labels[image]]] += 0.5);
            judge.classes = held_out.iter().map(|&image| labels[image]).collect();
        }
        judge.whole = judge.readings(whole)?;
        Ok(judge)
    }

    /// Exports a plan's network with a new head, which has learned from the sample or, if `is_final`, from all.
    pub fn complete(&self, mut network: Network, plan: &Plan, is_final: bool) -> Result<Rtn> {
        let (last, key) = (network.stages.len() - 1, Key::new(self.job.seed).named("budget"));
        let images = if is_final { &self.kept } else { &self.sample };
        let options = export::Options { coarse: plan.coarse.clone(), ..export::Options::default() };
        let features = export_with(&network.without_head(), &options)?;
        match &mut network.stages[last].1 {
            Stage::Linear(head) => {
                let shares =
                    self.shares.select(ndarray::Axis(0), &spread(self.kept.len(), images.len()));
                *head = fit::imitate(&features, images, &shares, head, key)?;
                if plan.coarse.contains(&last) {
                    coarse::round(&mut network, last, Some(&self.sample));
                }
            }
            Stage::Anomaly(detector) => {
                let prototypes = Some(plan.widths[last].min(fit::most_prototypes(images.len())));
                let false_alarms = self.job.false_alarms;
                let options = fit::Options { prototypes, false_alarms, ..fit::Options::default() };
                *detector = fit::detector(&features, images, options, key)?;
            }
            _ => {}
        }
        self.job.export(&network, plan)
    }

    /// The plan as [`Self::complete`] carries it out in the end: few images give few prototypes.
    pub fn feasible(&self, mut plan: Plan) -> Plan {
        if let (Measure::Scores, Some(prototypes)) = (self.measure, plan.widths.last_mut()) {
            *prototypes = fit::most_prototypes(self.kept.len()).min(*prototypes);
        }
        plan
    }

    /// What plans are chosen by. Counting right answers alone would be too coarse for that.
    pub fn merit(&self, rtn: &Rtn) -> Result<f64> {
        let after = self.quality(rtn)?.after;
        if self.classes.is_empty() {
            return Ok(after);
        }
        let shares = fit::class_shares(rtn, &self.held_out)?;
        let right =
            zip(shares.rows(), &self.classes).map(|(shares, &class)| f64::from(shares[class]));
        Ok(after + right.sum::<f64>() / self.classes.len() as f64 / 4.0)
    }

    pub fn quality(&self, rtn: &Rtn) -> Result<Quality> {
        let figure = |readings: &Array1<f64>| match self.measure {
            Measure::Accuracy | Measure::Agreement => readings.mean().unwrap_or(0.0),
            Measure::Scores | Measure::Distances => correlation(readings, &self.whole),
        };
        let (before, after) = (figure(&self.whole), figure(&self.readings(rtn)?));
        Ok(Quality { measure: self.measure, images: self.held_out.len(), before, after })
    }

    /// For each held-out image: 1 if its class is right, its score, or its distance from the next.
    fn readings(&self, rtn: &Rtn) -> Result<Array1<f64>> {
        let rows = self.held_out.bytes.view();
        Ok(match self.measure {
            Measure::Accuracy | Measure::Agreement => {
                let found = rtn.map(rows, |output| output.class())?;
                zip(found, &self.classes)
                    .map(|(found, &class)| f64::from(found == Some(class)))
                    .collect()
            }
            Measure::Scores => rtn
                .map(rows, |output| output.anomaly().map_or(0.0, |found| found.score.into()))?
                .into(),
            Measure::Distances => {
                let mut distances = Vec::new();
                for chunk in Vec::from_iter(0..self.held_out.len()).chunks(CHUNK) {
                    let features = rtn.features(&self.held_out.select(chunk))?.bytes;
                    distances.extend((1..chunk.len()).map(|image| {
                        let pairs = zip(features.row(image - 1), features.row(image));
                        pairs.map(|(&a, &b)| f64::from(a.abs_diff(b)).powi(2)).sum::<f64>().sqrt()
                    }));
                }
                distances.into()
            }
        })
    }
}

/// Normal images alone would not show what a model notices. In every other, a band comes from elsewhere.
fn with_oddities(images: &Images) -> Images {
    let (mut changed, length) = (images.clone(), images.shape.values());
    for image in (1..images.len()).step_by(2) {
        let (channels, band) = (images.shape.channels as usize, image / 2 % 4);
        let start = |quarter: usize| quarter * images.shape.pixels() / 4 * channels;
        for at in start(band)..start(band + 1) {
            let turned = length - channels - at / channels * channels + at % channels;
            changed.bytes[[image, at]] =
                images.bytes[[image - 1, (turned + start(band % 2)) % length]];
        }
    }
    changed
}

fn correlation(a: &Array1<f64>, b: &Array1<f64>) -> f64 {
    let [a, b] = [a, b].map(|values| values - values.mean().unwrap_or(0.0));
    a.dot(&b) / (a.dot(&a) * b.dot(&b)).sqrt().max(f64::MIN_POSITIVE)
}
