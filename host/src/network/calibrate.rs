//! Choosing the response that each unbounded channel maps to its largest byte.

use std::ops::Range;

use ndarray::{Array2, Axis};
use rayon::prelude::*;

use super::{Conv, Curve, Network, Stage, run};
use crate::data::Images;
use crate::math::{self, flat, simd};

/// The most images that calibration looks at.
const IMAGES: usize = 2000;
/// One image in this many may be an outlier, and at least one may.
const OUTLIER_SHARE: usize = 100;
/// How far a range may reach past the peaks of the ordinary images.
const HEADROOM: f32 = 1.5;

impl Network {
    /// Sets the ranges to suit `images`, and changes later weights so that the logits stay the same.
    /// Where no change of weights could do that, the ranges stay.
    pub fn calibrate(&mut self, images: &Images) {
        (0..self.stages.len()).for_each(|index| self.calibrate_stage(index, images));
    }

    /// [`Self::calibrate`] for one stage.
    pub(crate) fn calibrate_stage(&mut self, index: usize, images: &Images) {
        let sample = math::spread(images.len(), IMAGES);
        let batch = self.batch();
        let (below, rest) = self.stages.split_at_mut(index);
        let [(_, Stage::Conv(conv)), above @ ..] = rest else { return };
        // A layer in training has nothing above it that would have to make up for new ranges.
        let is_free =
            above.iter().all(|(_, stage)| matches!(stage, Stage::Average(_) | Stage::Signed(_)));
        let mut readers = above.iter_mut().map(|(_, stage)| stage);
        let reader =
            readers.find(|stage| !matches!(stage, Stage::Average(_))).and_then(Stage::linear_map);
        if conv.curve == Curve::Logistic || reader.is_none() && !is_free {
            return;
        }
        let peaks = sample.par_chunks(batch).map(|part| {
            image_peaks(conv, run(below.iter().map(|(_, stage)| stage), images.floats(part)))
        });
        let peaks: Vec<Array2<f32>> = peaks.collect();
        let range = |channels: Range<usize>| {
            let images = peaks.iter().flat_map(|part| part.rows());
            robust_range(
                images.map(|peaks| simd::largest(&flat(&peaks)[channels.clone()])).collect(),
            )
        };
        let shared = range(0..conv.ranges.len());
        let growth = conv.ranges.iter().enumerate().map(|(channel, old)| {
            let range = if conv.shares_range { shared } else { range(channel..channel + 1) };
            range.map_or(1.0, |range| range / old)
        });
        let growth: Vec<f32> = growth.collect();
        conv.ranges.iter_mut().zip(&growth).for_each(|(range, growth)| *range *= growth);
        if let Some(reader) = reader {
            reader.undo_division(
                &growth.iter().map(|&growth| conv.curve.at(growth)).collect::<Vec<_>>(),
            );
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
