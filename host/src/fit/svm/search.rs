//! Choosing the cost and gamma by cross-validation, on a sample whose distances are measured once.

use ndarray::{Array1, Array2, Axis, Zip};

use super::smo::{Machine, highest};
use super::{COSTS, Examples, GAMMAS, Settings, kernel};
use crate::fit::Options;
use crate::fit::folds::{Split, splits};
use crate::fit::softmax::{Score, logits_to_errors};
use crate::math::flat_mut;
use crate::math::linalg::par_product;
use crate::math::random::Key;
use crate::progress::Bar;

const START: Settings = Settings { cost: 8.0, gamma: 1.0 };
/// The factors on the cost and on gamma that lead to a neighbour. Good settings tend to lie along
/// a ridge on which one rises as the other falls.
const MOVES: [(f32, f32); 6] =
    [(1.0, 0.5), (1.0, 2.0), (4.0, 1.0), (0.25, 1.0), (4.0, 0.5), (0.25, 2.0)];
const MOST_TRIALS: usize = 24;
/// A move must lower the loss by this share.
const LEAST_GAIN: f64 = 0.002;
/// The violation of the KKT conditions that is let pass while searching.
const TOLERANCE: f32 = 0.02;
/// The sharpness where no label can be held out.
const USUAL_SHARPNESS: f32 = 3.0;

/// Settings, and how they did on held-out labels.
#[derive(Clone, Copy)]
pub struct Found {
    pub settings: Settings,
    /// The factor that makes the machines' outputs the best logits.
    pub sharpness: f32,
    pub accuracy: Option<f64>,
}

struct Trial {
    found: Found,
    /// The cross-entropy, which is less noisy than the accuracy.
    loss: f64,
    /// One row for each class of each split.
    weights: Array2<f32>,
}

/// Moves to a better neighbour until there is none. What `options` fixes stays fixed.
pub fn search(examples: &Examples, images: &[usize], options: Options, key: Key) -> Found {
    let fixed = |cost, gamma| Settings {
        cost: options.cost.unwrap_or(cost),
        gamma: options.gamma.unwrap_or(gamma),
    };
    let start = fixed(START.cost, START.gamma);
    let labels = examples.labels.select(images);
    let splits: Vec<Split> = splits(&labels, key).collect();
    if splits.is_empty() {
        return Found { settings: start, sharpness: USUAL_SHARPNESS, accuracy: None };
    }

    let bar = Bar::new("tuning the head", MOST_TRIALS);
    let zeros = Array2::zeros((splits.len() * labels.names.len(), images.len()));
    let distances = examples.distances(images);
    let validation = Validation { examples, images, distances, splits };
    let (mut best, mut tried) = (validation.trial(start, zeros), vec![start]);
    while tried.len() < MOST_TRIALS {
        bar.advance(1);
        let Settings { cost, gamma } = best.found.settings;
        let mut neighbours =
            MOVES.iter().map(|by| fixed(cost * by.0, gamma * by.1)).filter(|next| {
                COSTS.contains(&next.cost) && GAMMAS.contains(&next.gamma) && !tried.contains(next)
            });
        let Some(next) = neighbours.next() else { break };
        tried.push(next);
        let trial = validation.trial(next, &best.weights * (next.cost / cost).min(1.0));
        if trial.loss < best.loss * (1.0 - LEAST_GAIN) {
            best = trial;
        }
    }
    best.found
}

struct Validation<'a> {
    examples: &'a Examples<'a>,
    images: &'a [usize],
    distances: Array2<f32>,
    /// Of places in `images`.
    splits: Vec<Split>,
}

impl Validation<'_> {
    /// Solves every machine of every split, starting from `weights`.
    fn trial(&self, settings: Settings, mut weights: Array2<f32>) -> Trial {
        let Self { examples, images, splits, .. } = self;
        let classes = examples.labels.names.len();
        let kernel = kernel(self.distances.clone(), settings.gamma);
        let mut outputs = par_product(weights.view(), kernel.view());
        let machines = Zip::indexed(weights.rows_mut()).and(outputs.rows_mut());
        machines.par_for_each(|index, mut weights, mut outputs| {
            let mut signs = vec![0.0; images.len()];
            for &place in &splits[index / classes].kept {
                signs[place] = examples.sign(index % classes, images[place]);
            }
            let machine = Machine { kernel: &kernel, signs, cost: settings.cost };
            let bias = machine.solve(flat_mut(&mut weights), flat_mut(&mut outputs), TOLERANCE);
            outputs += bias;
        });

        let mut answers = Vec::new();
        for (split, outputs) in splits.iter().zip(outputs.axis_chunks_iter(Axis(0), classes)) {
            answers.extend(split.held_out.iter().map(|&place| Answer {
                outputs: outputs.column(place).to_owned(),
                class: examples.labels.classes[images[place]],
            }));
        }
        let right = answers.iter().filter(|a| highest(a.outputs.iter().copied()).0 == a.class);
        let accuracy = Some(right.count() as f64 / answers.len() as f64);
        let sharpness = best_sharpness(&answers);
        let found = Found { settings, sharpness, accuracy };
        Trial { found, loss: loss(&answers, sharpness), weights }
    }
}

/// What the machines say of a held-out image, and its true class.
struct Answer {
    outputs: Array1<f32>,
    class: usize,
}

fn loss(answers: &[Answer], sharpness: f32) -> f64 {
    let mut score = Score::default();
    for Answer { outputs, class } in answers {
        logits_to_errors(flat_mut(&mut (outputs * sharpness)), *class, &mut score);
    }
    score.loss
}

/// From 1/4 to 16, by bisection on the slope of the loss, which is convex.
fn best_sharpness(answers: &[Answer]) -> f32 {
    let (mut low, mut high) = (0.25f32, 16.0);
    for _ in 0..8 {
        let middle = (low * high).sqrt();
        match loss(answers, 1.01 * middle) < loss(answers, middle) {
            true => low = middle,
            false => high = middle,
        }
    }
    (low * high).sqrt()
}
