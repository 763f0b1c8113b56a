//! What a model gave up to fit its budget.

use std::fmt;

use indicatif::HumanCount;
use serde::Serialize;

use super::{Plan, narrow};
use crate::network::{Conv, Network, Stage};

/// A figure from fewer images is rough.
const FEW_IMAGES: usize = 100;

/// The changes, and what they cost.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// One for each layer or head that differs.
    pub changes: Vec<Change>,
    /// `None` if there were no images to measure it on.
    pub quality: Option<Quality>,
}

/// How a layer or the head differs.
#[derive(Clone, Debug, Serialize)]
pub struct Change {
    /// The recipe's layer, counted from 1, or `None` for the head.
    pub layer: Option<usize>,
    /// What it has a number of: `filters`, `units` or `prototypes`.
    pub unit: &'static str,
    /// That number before and after, if it fell.
    pub width: Option<[usize; 2]>,
    /// The bits of its weights.
    pub bits: u32,
    /// The passes that it made, if it is now a plain convolution.
    pub dropped_passes: Option<u32>,
}

/// A figure of the whole model and of the smaller one. Higher is better, up to 1.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Quality {
    /// What the figure is.
    pub measure: Measure,
    /// The held-out images that it is of.
    pub images: usize,
    /// The whole model's.
    pub before: f64,
    /// The smaller model's.
    pub after: f64,
}

/// What two models are compared by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Measure {
    /// The share of images whose class is their label's.
    Accuracy,
    /// Without labels, the share whose class is the whole model's.
    Agreement,
    /// The correlation of an anomaly head's scores with the whole model's.
    Scores,
    /// Without a head, the correlation of the distances between images with the whole model's.
    Distances,
}

impl Report {
    pub(super) fn new(network: &Network, plan: &Plan, quality: Option<Quality>) -> Self {
        let (mut layer, mut changes) = (0, Vec::new());
        for (index, (origin, stage)) in network.stages.iter().enumerate() {
            layer += usize::from(origin.is_some());
            let (unit, passes) = match stage {
                Stage::Conv(Conv { coding, .. }) => ("filters", coding.map(|coding| coding.passes)),
                Stage::Anomaly(_) => ("prototypes", None),
                _ => ("units", None),
            };
            let width = narrow::units(stage).map(|whole| [whole, plan.widths[index]]);
            let change = Change {
                layer: (!matches!(stage, Stage::Linear(_) | Stage::Anomaly(_))).then_some(layer),
                unit,
                width: width.filter(|&[whole, kept]| (1..whole).contains(&kept)),
                bits: if plan.coarse.contains(&index) { 4 } else { 8 },
                dropped_passes: passes.filter(|_| plan.is_one_pass),
            };
            if change.width.is_some() || change.bits == 4 || change.dropped_passes.is_some() {
                changes.push(change);
            }
        }
        Self { changes, quality }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Change { layer, unit, width, bits, dropped_passes } in &self.changes {
            let parts = [
                width.map(|[whole, kept]| format!("keeps {kept} of {whole} {unit}")),
                (*bits < 8).then(|| format!("has {bits}-bit weights")),
                dropped_passes.map(|_| "makes one pass and gives no reconstruction error".into()),
            ];
            let name = layer.map_or("the head".into(), |layer| format!("layer {layer}"));
            writeln!(f, "{name} {}", Vec::from_iter(parts.into_iter().flatten()).join(", and "))?;
        }
        let Some(Quality { measure, images, before, after }) = self.quality else {
            return write!(
                f,
                "what that costs is not measured; --calibrate DATA measures it, and lowers it"
            );
        };
        let [before, percent] = [before, after].map(|share| 100.0 * share);
        let caveat = if images < FEW_IMAGES { "only " } else { "" };
        write!(f, "on {caveat}{} held-out images, ", HumanCount(images as u64))?;
        match measure {
            Measure::Accuracy => write!(f, "the accuracy goes from {before:.2}% to {percent:.2}%"),
            Measure::Agreement => write!(f, "it gives the whole model's class for {percent:.2}%"),
            Measure::Scores => {
                write!(f, "its scores correlate with the whole model's at {after:.3}")
            }
            Measure::Distances => {
                write!(f, "its features' distances correlate with the whole model's at {after:.3}")
            }
        }
    }
}
