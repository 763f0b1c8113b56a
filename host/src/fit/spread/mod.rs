//! Learning from unlabelled images too. They are placed by their features and joined in a graph, the
//! labels spread over that, and the linear head is fitted on the guesses.

mod graph;
mod neighbours;
mod pick;
mod places;
mod teacher;

use std::collections::HashSet;

use ndarray::{Array1, Array2, Axis, s};
pub use pick::{MAX_PICKS, pick};

use self::graph::Graph;
use self::places::places;
use self::teacher::{Guesses, Teacher};
use super::linear::{FINAL_TOLERANCE, Fitted};
use super::softmax::{Features, Gatherer, Regression, Targets, probabilities};
use crate::data::{Augmentation, Images, Labels};
use crate::math::flat;
use crate::math::random::Key;
use crate::network::Affine;
use crate::progress::{self, Bar};
use crate::rtn::Rtn;
use crate::{Error, Result};

/// The most images times classes.
const MAX_GUESSES: u64 = 1 << 27;
/// The head is fitted in rounds, each this closely.
const TOLERANCES: [f64; 3] = [0.01, 0.01, FINAL_TOLERANCE];
/// The least penalty against the summed loss. Guesses are noisier than labels, and need some.
const LEAST_PRIOR: f32 = 3.0;
/// What the guesses' logits are multiplied by.
const SHARPNESS: f32 = 2.0;
/// The labels together count for at least this share of the number of images.
const LABELS_SHARE: f32 = 0.2;

/// Labelled images, and unlabelled ones that differ from them and from each other.
pub struct Pool<'a> {
    images: &'a Images,
    labels: &'a Labels,
    unlabelled: &'a Images,
    chosen: Vec<usize>,
}

impl<'a> Pool<'a> {
    pub fn new(unlabelled: &'a Images, images: &'a Images, labels: &'a Labels) -> Result<Self> {
        let guesses = (images.len() + unlabelled.len()) as u64 * labels.names.len() as u64;
        Error::check_limit("images times classes, to spread labels over", guesses, MAX_GUESSES)?;
        let chosen = distinct(unlabelled, Some(images));
        Ok(Self { images, labels, unlabelled, chosen })
    }

    /// The number of unlabelled images.
    pub fn len(&self) -> usize {
        self.chosen.len()
    }

    /// A head for all images, and the accuracy of the guesses on held-out labels. `plain` is the head
    /// of the labels alone. Gives `None` if that should be kept.
    pub fn fit(
        &self,
        rtn: &Rtn,
        plain: &Fitted,
        augmentation: Augmentation,
        key: Key,
    ) -> Result<Option<(Affine, Option<f64>)>> {
        let &Self { images, labels, unlabelled, ref chosen } = self;
        if chosen.is_empty() {
            progress::note(
                "every unlabelled image is among the labelled ones, so they add nothing",
            );
            return Ok(None);
        }
        if plain.trials.is_empty() {
            progress::note(
                "with one label a class, none is left to check that the unlabelled images help",
            );
        }
        let (features, labelled_rows, rows) = self.gather(rtn, augmentation, key)?;
        let like = if chosen.len() > images.len() { unlabelled } else { images };
        let graph = Graph::new(
            places(rtn, &features, like, key.named("pairs"))?.view(),
            key.named("cells"),
        );
        let teacher = Teacher { graph: &graph, features: &features, labels };
        let Some(guesses) = teacher.guess(&plain.affine, &plain.trials) else {
            progress::note(
                "the unlabelled images do not help with held-out labels, so they are left out",
            );
            return Ok(None);
        };

        // The weights keep the prior that the labels chose.
        let penalty = (plain.penalty * labelled_rows as f32).max(LEAST_PRIOR) / rows as f32;
        let (bar, mut weights) = (
            Bar::new("fitting the head", TOLERANCES.len()),
            features.zero_weights(labels.names.len()),
        );
        let mut logits = guesses.logits.clone();
        for (round, tolerance) in TOLERANCES.into_iter().enumerate() {
            if round > 0 {
                // The head's own answers, smoothed over the graph, mend guesses that it could not learn.
                let (own, share) =
                    (features.apply(&features.affine(&weights)), guesses.graph_share.powi(2) / 2.0);
                logits = teacher.smoothed(own) * share + &guesses.logits * (1.0 - share);
            }
            let targets = Targets::Shares(&targets(&logits, &guesses, labels));
            weights =
                Regression { features: &features, targets, penalty }.solve(weights, tolerance);
            bar.advance(1);
        }
        Ok(Some((features.affine(&weights), guesses.accuracy)))
    }

    /// The features of all images, labelled first, and the rows of the labelled and of all. The labelled
    /// images get the usual copies, and each of the others one that is changed at random.
    fn gather(
        &self,
        rtn: &Rtn,
        augmentation: Augmentation,
        key: Key,
    ) -> Result<(Features, usize, usize)> {
        let &Self { images, unlabelled, ref chosen, .. } = self;
        let copies = augmentation.copies(images);
        let labelled_rows = images.len() * (1 + copies.len());
        let rows = labelled_rows + chosen.len() * (1 + copies.len().min(1));
        let mut gatherer = Gatherer::new(rtn, images.len() + chosen.len(), rows)?;
        gatherer.push(images, 0)?;
        gatherer.push_chosen(unlabelled, chosen, images.len())?;
        copies.into_iter().try_for_each(|copy| gatherer.push(&copy, 0))?;
        if let Some(moved) = augmentation.moved(unlabelled, chosen, key.named("moves")) {
            gatherer.push(&moved, images.len())?;
        }
        Ok((gatherer.finish(key.named("directions")), labelled_rows, rows))
    }
}

/// Those of `images` that are no copies of one before them, or of one in `known`.
fn distinct<'a>(images: &'a Images, known: Option<&'a Images>) -> Vec<usize> {
    let rows = |images: &'a Images| flat(&images.bytes).chunks_exact(images.shape.values());
    let mut seen: HashSet<&[u8]> = known.into_iter().flat_map(rows).collect();
    rows(images).enumerate().filter(|(_, row)| seen.insert(row)).map(|(image, _)| image).collect()
}

/// How much each image counts as an example of each class. An average image counts once.
fn targets(logits: &Array2<f32>, guesses: &Guesses, labels: &Labels) -> Array2<f32> {
    let mut shares =
        probabilities(logits * SHARPNESS) * guesses.weights.view().insert_axis(Axis(1));
    shares.slice_mut(s![..labels.classes.len(), ..]).fill(0.0);
    let weight = (LABELS_SHARE * shares.nrows() as f32 / labels.classes.len() as f32).max(1.0);
    labels.classes.iter().enumerate().for_each(|(image, &class)| shares[[image, class]] = weight);
    // Where the labels and the guesses disagree on how common a class is, the head takes a middle way.
    let (totals, counts) =
        (shares.sum_axis(Axis(0)), labels.counts().into_iter().map(|count| count as f32));
    let gains = (Array1::from_iter(counts) / &totals).sqrt();
    let mean = gains.dot(&totals) / shares.nrows() as f32;
    shares * (gains / mean)
}
