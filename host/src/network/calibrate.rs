//! Choosing the response that each unbounded channel maps to its largest byte.

use ndarray::{Array2, Axis};
use rayon::prelude::*;

use super::{Conv, Curve, Network, Stage};
use crate::data::Images;
use crate::math;

/// The most images that calibration looks at.
const IMAGES: usize = 2000;
/// One image in this many may be an outlier, and at least one may.
const OUTLIER_SHARE: usize = 100;
/// How far a range may reach past the peaks of the ordinary images.
const HEADROOM: f32 = 1.5;

impl Network {
    /// Sets the ranges to suit `images`, and changes later weights so that the logits stay the same.
    pub fn calibrate(&mut self, images: &Images) {
        let sample = math::spread(images.len(), IMAGES);
        for index in 0..self.stages.len() {
            let batch = self.batch();
            let (below, rest) = self.stages.split_at_mut(index);
            let [(_, Stage::Conv(conv)), above @ ..] = rest else { continue };
            let reader = above
                .iter_mut()
                .map(|(_, stage)| stage)
                .find(|stage| !matches!(stage, Stage::Average(_)));
            // No change of weights can make up for rescaling what goes into contrast normalization
            // or an SVM.
            let is_fixed = matches!(&reader, Some(Stage::Conv(next)) if next.patches.contrast.is_some())
                || matches!(&reader, Some(Stage::Svm(_)));
            if conv.curve == Curve::Logistic || is_fixed {
                continue;
            }
            let peaks = sample.par_chunks(batch).map(|part| {
                let rows =
                    below.iter().fold(images.floats(part), |rows, (_, stage)| stage.forward(rows));
                image_peaks(conv, rows)
            });
            let peaks: Vec<Array2<f32>> = peaks.collect();
            let growth = conv.ranges.iter().enumerate().map(|(channel, old)| {
                let peaks = peaks.iter().flat_map(|part| part.column(channel));
                robust_range(peaks.copied().collect()).map_or(1.0, |range| range / old)
            });
            let growth: Vec<f32> = growth.collect();
            conv.ranges.iter_mut().zip(&growth).for_each(|(range, growth)| *range *= growth);
            if let Some(reader) = reader {
                reader.undo_division(
                    &growth.iter().map(|&growth| conv.curve.at(growth)).collect::<Vec<_>>(),
                );
            }
        }
    }

    /// The ranges of all convolutions, in order.
    pub fn ranges(&self) -> Vec<f32> {
        let ranges = self.stages.iter().map(|(_, stage)| match stage {
            Stage::Conv(conv) => &conv.ranges[..],
            _ => &[],
        });
        ranges.flatten().copied().collect()
    }
}

impl Stage {
    fn undo_division(&mut self, factors: &[f32]) {
        match self {
            Self::Conv(conv) => conv.affine.undo_division(factors),
            Self::Dense(dense) | Self::Linear(dense) => dense.affine.undo_division(factors),
            Self::Average(_) | Self::Svm(_) => {}
        }
    }
}

/// Each channel's largest response anywhere in each image.
fn image_peaks(conv: &Conv, rows: Array2<f32>) -> Array2<f32> {
    let shape = (rows.nrows(), conv.output.pixels(), conv.ranges.len());
    let peaks = conv.peaks(rows.view()).into_shape_with_order(shape).expect("whole maps");
    peaks.fold_axis(Axis(1), 0.0, |&most, &peak| peak.max(most))
}

/// The largest peak, unless that is far above all but the top few. `None` if the channel never fires.
fn robust_range(mut peaks: Vec<f32>) -> Option<f32> {
    peaks.sort_by(|a, b| b.total_cmp(a));
    let ordinary = peaks.get(peaks.len().div_ceil(OUTLIER_SHARE)).filter(|&&peak| peak > 0.0);
    let range = ordinary.map_or(*peaks.first()?, |ordinary| peaks[0].min(HEADROOM * ordinary));
    (range > 1e-6).then_some(range)
}
