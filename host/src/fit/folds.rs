//! Dealing labelled images into folds, for cross-validation.

use crate::data::Labels;
use crate::math::random::Key;

/// The labelled images are dealt into this many folds.
pub const FOLDS: usize = 5;

/// The images to fit on, and those to test on.
pub struct Split {
    pub kept: Vec<usize>,
    pub held_out: Vec<usize>,
}

impl Split {
    /// For each image, whether it is among the kept.
    pub fn is_kept(&self) -> Vec<bool> {
        let mut is_kept = vec![true; self.kept.len() + self.held_out.len()];
        self.held_out.iter().for_each(|&image| is_kept[image] = false);
        is_kept
    }
}

/// Deals each class's images round the folds from the first, so that small classes stay in balance.
/// An image that is alone in its class is never held out, and an empty fold gives no split.
pub fn splits(labels: &Labels, key: Key) -> impl Iterator<Item = Split> {
    let counts = labels.counts();
    let (mut dealt, mut fold_of) = (vec![0; counts.len()], vec![None; labels.classes.len()]);
    for image in key.shuffled(labels.classes.len()) {
        let class = labels.classes[image];
        fold_of[image] = (counts[class] > 1).then_some(dealt[class] % FOLDS);
        dealt[class] += 1;
    }
    let split = move |fold| {
        let (held_out, kept) = (0..fold_of.len()).partition(|&image| fold_of[image] == Some(fold));
        Split { kept, held_out }
    };
    (0..FOLDS).map(split).filter(|split| !split.held_out.is_empty())
}
