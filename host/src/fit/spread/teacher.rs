//! Guessing every image's class from three kinds of evidence, each trusted as far as it has proved
//! right on held-out labels.

use std::cmp::Ordering;

use ndarray::{Array1, Array2, Axis};

use super::graph::Graph;
use crate::data::Labels;
use crate::fit::folds::Split;
use crate::fit::softmax::{Features, Score, logits_to_errors, probabilities};
use crate::math::{flat_mut, simd};
use crate::network::Affine;
use crate::progress::Bar;

/// The chance of each further step when labels spread, and when a head's answers are smoothed.
const FAR: f32 = 0.99;
const NEAR: f32 = 0.8;
/// What counts as none of a label, as a share of what typically arrives, and none of a probability.
const LABEL_FLOOR: f32 = 0.002;
const PROBABILITY_FLOOR: f32 = 0.01;
/// An image that less of the labels reach than this share of the held-out ones counts for less.
const REMOTE: f32 = 0.2;
/// A class is clearly rare or common if its shares among all images and among the labels differ by this
/// factor. The head counts the former, with its logits times the second.
const CLEARLY: f32 = 1.5;
const COUNTING_SHARPNESS: f32 = 3.0;

/// The kinds of evidence: the logarithms of the labels that reach an image, of a head's answer, and of
/// its mean answer nearby.
const LABELS: usize = 0;
const HEAD: usize = 1;
const KINDS: usize = 3;
/// The trust in each before any held-out label is seen, and the precision of that belief.
const PRIOR_TRUST: [f32; KINDS] = [1.0, 0.2, 0.5];
const PRIOR_PRECISION: f32 = 2.0;
/// The nats by which two more kinds lower the held-out loss by chance in one case of twenty.
const CHANCE_GAIN: f64 = 3.0;

/// For each kind, one row an image and one column a class.
type Evidence = [Array2<f32>; KINDS];

/// Guesses for all images. The labelled ones come first.
pub struct Guesses {
    /// One row an image, and one column a class.
    pub logits: Array2<f32>,
    /// From 1 down to 0 for an image that is far from every class.
    pub weights: Array1<f32>,
    /// How often such guesses were right for held-out labels.
    pub accuracy: Option<f64>,
    /// How much of the trust is in the graph, from 0 to 1.
    pub graph_share: f32,
}

pub struct Teacher<'a> {
    pub graph: &'a Graph,
    pub features: &'a Features,
    pub labels: &'a Labels,
}

/// The evidence on images whose labels had no part in it, and those labels.
struct Tested {
    evidence: Evidence,
    truths: Vec<usize>,
}

impl Teacher<'_> {
    /// `head` is fitted on all labels, and each of `trials` on its split's kept ones. Gives `None` if
    /// the held-out labels show that the graph has nothing to add.
    pub fn guess(&self, head: &Affine, trials: &[(Split, Affine)]) -> Option<Guesses> {
        let (bar, classes) =
            (Bar::new("spreading the labels", trials.len() + 1), self.labels.names.len());
        let mut tested = Tested {
            evidence: [(); KINDS].map(|()| Array2::zeros((0, classes))),
            truths: Vec::new(),
        };
        for (Split { kept, held_out }, head) in trials {
            for (tested, all) in tested.evidence.iter_mut().zip(self.evidence(kept, head)) {
                tested.append(Axis(0), all.select(Axis(0), held_out).view()).expect("equal rows");
            }
            tested.truths.extend(self.labels.select(held_out).classes);
            bar.advance(1);
        }
        let mut all = self.evidence(&Vec::from_iter(0..self.labels.classes.len()), head);

        let arrived = all[LABELS].sum_axis(Axis(1));
        let usual = if trials.is_empty() { &all } else { &tested.evidence };
        let mut usual = usual[LABELS].sum_axis(Axis(1)).to_vec();
        usual.sort_unstable_by(f32::total_cmp);
        let [remote, typical] =
            [REMOTE, 0.5].map(|share| usual[(share * usual.len() as f32) as usize]);
        let floor = LABEL_FLOOR * typical.max(1e-3 * arrived.mean()?) / classes as f32;
        for evidence in [&mut all, &mut tested.evidence] {
            evidence[LABELS].par_mapv_inplace(|amount| (amount / floor).ln_1p());
        }

        let trust = tested.trust(&[0, 1, 2]);
        let [joint, labels, head] =
            [trust, [1.0, 0.0, 0.0], tested.trust(&[HEAD])].map(|trust| tested.score(trust));
        let needed_gain = match labels.right.cmp(&head.right) {
            Ordering::Less => CHANCE_GAIN,
            Ordering::Equal => 0.0,
            Ordering::Greater => f64::NEG_INFINITY,
        };
        let is_useless = head.loss - joint.loss < needed_gain;
        (!is_useless).then(|| Guesses {
            logits: weigh(&all, trust),
            weights: arrived.mapv(|amount| ((amount + floor) / (remote + floor)).min(1.0)),
            accuracy: (joint.count > 0).then(|| joint.right as f64 / joint.count as f64),
            graph_share: 1.0 - trust[HEAD] / trust.iter().sum::<f32>().max(1e-6),
        })
    }

    /// The logarithm of a head's mean probabilities around each image.
    pub fn smoothed(&self, logits: Array2<f32>) -> Array2<f32> {
        let mut nearby = self.graph.diffuse(probabilities(logits), NEAR);
        simd::change(flat_mut(&mut nearby), |share| simd::ln(share.max(0.0) + PROBABILITY_FLOOR));
        nearby
    }

    /// From these labelled images alone. The labels that arrive are not yet a logarithm.
    fn evidence(&self, known: &[usize], head: &Affine) -> Evidence {
        let (logits, counts) = (self.features.apply(head), self.labels.select(known).counts());
        // Each class sends out the same amount, or one with many labels would flood the others. But one
        // that the head finds to be clearly rare would flood the common ones, and sends less.
        let found = probabilities(&logits * COUNTING_SHARPNESS).mean_axis(Axis(0)).expect("images");
        let amount = |class: usize| {
            let ratio = found[class] * known.len() as f32 / counts[class] as f32;
            (ratio / ratio.clamp(CLEARLY.recip(), CLEARLY)).powi(2) / counts[class] as f32
        };
        let mut sources = Array2::zeros(logits.dim());
        for &image in known {
            let class = self.labels.classes[image];
            sources[[image, class]] = amount(class) / self.graph.degrees[image];
        }
        let arrived = self.graph.diffuse(sources, FAR).mapv_into(|amount| amount.max(0.0));
        [arrived, logits.clone(), self.smoothed(logits)]
    }
}

impl Tested {
    /// The likeliest trust in these kinds, none below zero, by damped Newton steps on one at a time.
    fn trust(&self, kinds: &[usize]) -> [f32; KINDS] {
        let mut trust = [0.0; KINDS];
        kinds.iter().for_each(|&kind| trust[kind] = PRIOR_TRUST[kind]);
        for &kind in kinds.iter().cycle().take(30 * kinds.len()) {
            let (mut slope, mut curvature) =
                (PRIOR_PRECISION * (trust[kind] - PRIOR_TRUST[kind]), PRIOR_PRECISION);
            let shares = probabilities(weigh(&self.evidence, trust));
            let rows = shares.outer_iter().zip(self.evidence[kind].outer_iter());
            for ((shares, values), &truth) in rows.zip(&self.truths) {
                let mean = shares.dot(&values);
                slope += mean - values[truth];
                curvature += shares
                    .iter()
                    .zip(values)
                    .map(|(share, value)| share * (value - mean).powi(2))
                    .sum::<f32>();
            }
            trust[kind] = (trust[kind] - (slope / curvature).clamp(-0.2, 0.2)).max(0.0);
        }
        trust
    }

    fn score(&self, trust: [f32; KINDS]) -> Score {
        let mut score = Score::default();
        for (mut logits, &truth) in weigh(&self.evidence, trust).outer_iter_mut().zip(&self.truths)
        {
            logits_to_errors(flat_mut(&mut logits), truth, &mut score);
        }
        score
    }
}

fn weigh(evidence: &Evidence, trust: [f32; KINDS]) -> Array2<f32> {
    let mut sum = Array2::zeros(evidence[LABELS].dim());
    evidence.iter().zip(trust).for_each(|(kind, trust)| sum.scaled_add(trust, kind));
    sum
}
