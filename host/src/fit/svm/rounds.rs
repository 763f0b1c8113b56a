//! Fitting all machines on all images, without their whole kernel matrix.
//!
//! Each round solves the machines on one working set, whose kernel matrix they share, and then
//! brings the other images' outputs up to date. The number of images doubles from round to round,
//! so that most are first met by machines that are already good. Those far outside every margin are
//! set aside, and checked again at the end.

use ndarray::{Array1, Array2, Axis, Zip};
use rayon::prelude::*;

use super::smo::{Biases, Machine, highest};
use super::{Examples, Settings, TASK_IMAGES, kernel, used_columns};
use crate::math::flat_mut;
use crate::math::random::Key;
use crate::network::Svm;
use crate::progress::Bar;
use crate::{Error, Result};

/// No image of the result violates the KKT conditions by more than this, in units of the margin.
const TOLERANCE: f32 = 0.01;
/// A working set is solved more closely, so that the next round's small changes do not undo it.
const WORKING_TOLERANCE: f32 = TOLERANCE / 4.0;
/// Images this close to a violation join the working set if there is room.
const NEAR: f32 = 0.03;
/// Images this far from a violation are set aside.
const FAR: f32 = 0.2;
const MOST_ROUNDS: usize = 200;

/// The weights, with one row a class and one column an image, and the biases. The first round takes
/// the `active` images, which must include each class. A working set has about `room` images at most.
pub fn solve(
    examples: &Examples,
    settings: Settings,
    mut active: Vec<usize>,
    room: usize,
    key: Key,
) -> Result<(Array2<f32>, Array1<f32>)> {
    let (classes, count) = (examples.labels.names.len(), examples.labels.classes.len());
    let zeros = Array2::zeros((classes, count));
    let bias = Array1::zeros(classes);
    let mut state = State { examples, settings, weights: zeros.clone(), outputs: zeros, bias };
    let (mut unseen, mut aside) = (key.shuffled(count), Vec::new());
    active.sort_unstable();
    unseen.retain(|image| active.binary_search(image).is_err());
    let bar = Bar::new("fitting the head", count);
    let mut settled = 0;

    for _ in 0..MOST_ROUNDS {
        let mut violations = state.violations(&active);
        if unseen.is_empty() && worst(&violations) <= TOLERANCE {
            state.recompute(&aside);
            active.append(&mut aside);
            violations = state.violations(&active);
            if worst(&violations) <= TOLERANCE {
                return Ok((state.weights, state.bias));
            }
        }
        let violators = violations.iter().filter(|found| found.size > TOLERANCE).count();
        let now = count - unseen.len() - violators;
        bar.advance(now.saturating_sub(settled));
        settled = settled.max(now);

        let is_far = |found: &mut Violation| found.size < -FAR && !state.supports(found.image);
        aside.extend(violations.extract_if(.., is_far).map(|found| found.image));
        active = violations.iter().map(|found| found.image).collect();

        let mut working = most_useful(violations, room);
        working.extend(state.extremes(&active));
        working.sort_unstable();
        working.dedup();
        let changes = state.improve(&working);
        let others = active.iter().copied().filter(|image| working.binary_search(image).is_err());
        state.add_outputs(&others.collect::<Vec<_>>(), &changes);

        let fresh = unseen.split_off(unseen.len().saturating_sub(count - unseen.len()));
        state.recompute(&fresh);
        active.extend(fresh);
    }
    Err(Error::Setting(format!(
        "the SVM did not converge in {MOST_ROUNDS} rounds; try a --cost below {}",
        settings.cost
    )))
}

/// An image's largest violation in any machine.
struct Violation {
    image: usize,
    size: f32,
}

fn worst(violations: &[Violation]) -> f32 {
    violations.iter().map(|found| found.size).fold(0.0, f32::max)
}

/// Gives half the room to the worst violators, and the rest to the images nearest to a margin.
fn most_useful(mut violations: Vec<Violation>, room: usize) -> Vec<usize> {
    violations.retain(|found| found.size > -NEAR);
    if violations.len() > room {
        violations.sort_by(|a, b| b.size.total_cmp(&a.size));
        violations[room / 2..].sort_by(|a, b| a.size.abs().total_cmp(&b.size.abs()));
    }
    violations.iter().take(room).map(|found| found.image).collect()
}

/// The machines so far. The arrays have one row a class and one column an image.
struct State<'a> {
    examples: &'a Examples<'a>,
    settings: Settings,
    weights: Array2<f32>,
    /// The weighted sums of kernel values. They go stale for an image that is set aside.
    outputs: Array2<f32>,
    bias: Array1<f32>,
}

impl State<'_> {
    fn supports(&self, image: usize) -> bool {
        self.weights.column(image).iter().any(|&weight| weight != 0.0)
    }

    fn biases(&self, class: usize, image: usize) -> Biases {
        let (weight, output) = (self.weights[[class, image]], self.outputs[[class, image]]);
        Biases::new(self.examples.sign(class, image), self.settings.cost, weight, output)
    }

    fn violations(&self, images: &[usize]) -> Vec<Violation> {
        let violation = |&image: &usize| {
            let sizes = self.bias.indexed_iter();
            let sizes = sizes.map(|(class, &bias)| self.biases(class, image).violation(bias));
            Violation { image, size: sizes.fold(f32::MIN, f32::max) }
        };
        images.par_iter().map(violation).collect()
    }

    /// Each machine's most violating pair, with which a round is sure to make progress.
    fn extremes(&self, images: &[usize]) -> Vec<usize> {
        let pair = |class| {
            let biases = images.iter().map(|&image| self.biases(class, image));
            [highest(biases.clone().map(|b| b.least)), highest(biases.map(|b| -b.most))]
        };
        (0..self.bias.len()).flat_map(pair).map(|(place, _)| images[place]).collect()
    }

    /// Solves each machine for the weights of these images. Gives the changes of all weights.
    fn improve(&mut self, images: &[usize]) -> Array2<f32> {
        let Self { examples, settings: Settings { cost, gamma }, .. } = *self;
        let kernel = kernel(examples.distances(images), gamma);
        let before = self.weights.clone();
        let machines = Zip::indexed(self.weights.rows_mut()).and(self.outputs.rows_mut());
        self.bias = machines.par_map_collect(|class, mut all_weights, mut all_outputs| {
            let signs = images.iter().map(|&image| examples.sign(class, image)).collect();
            let mut weights = all_weights.select(Axis(0), images);
            let mut outputs = all_outputs.select(Axis(0), images);
            let machine = Machine { kernel: &kernel, signs, cost };
            let bias =
                machine.solve(flat_mut(&mut weights), flat_mut(&mut outputs), WORKING_TOLERANCE);
            for (place, &image) in images.iter().enumerate() {
                (all_weights[image], all_outputs[image]) = (weights[place], outputs[place]);
            }
            bias
        });
        &self.weights - before
    }

    fn recompute(&mut self, images: &[usize]) {
        images.iter().for_each(|&image| self.outputs.column_mut(image).fill(0.0));
        self.add_outputs(images, &self.weights.clone());
    }

    /// Adds what `weights` contribute to the outputs of these images.
    fn add_outputs(&mut self, images: &[usize], weights: &Array2<f32>) {
        let (Examples { bytes, metric, .. }, used) = (self.examples, used_columns(weights));
        if images.is_empty() || used.is_empty() {
            return;
        }
        let (weights, bias) = (weights.select(Axis(1), &used), Array1::zeros(self.bias.len()));
        let svm = Svm::new(metric, bytes.view(), &used, self.settings.gamma, weights, bias);
        let parts: Vec<_> = images
            .par_chunks(TASK_IMAGES)
            .map(|images| svm.outputs(bytes.view(), images))
            .collect();
        for (&image, sums) in images.iter().zip(parts.iter().flat_map(|part| part.outer_iter())) {
            self.outputs.column_mut(image).scaled_add(1.0, &sums);
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::RngExt;

    use super::*;
    use crate::data::Labels;
    use crate::network::Metric;

    #[test]
    fn a_working_set_too_small_for_the_support_vectors_still_meets_the_kkt_conditions() {
        let mut stream = Key::new(0).stream();
        let bytes = Array2::<u8>::from_shape_simple_fn((900, 3), || stream.random());
        let classes =
            (0..900).map(|i| if i < 60 { i % 3 } else { usize::from(bytes[[i, 0]] / 86) });
        let labels = Labels::from_names(classes.map(|class| class.to_string()).collect());
        let metric = Metric::new(Array1::from_elem(3, 128.0), &Array1::from_elem(3, 0.01));
        let examples = Examples { bytes: &bytes, labels: &labels, metric };
        let settings = Settings { cost: 4.0, gamma: 1.0 };
        let (weights, bias) =
            solve(&examples, settings, (0..30).collect(), 100, Key::new(1)).unwrap();
        assert!(used_columns(&weights).len() > 200);

        let points = bytes.mapv(|byte| f32::from(byte) * 0.01);
        for (image, point) in points.outer_iter().enumerate() {
            let kernel = (-(&points - &point).pow2().sum_axis(Axis(1))).exp();
            for (class, output) in (weights.dot(&kernel) + &bias).into_iter().enumerate() {
                let sign = examples.sign(class, image);
                let (alpha, margin) = (sign * weights[[class, image]], sign * output);
                // The plain distances are not rounded to the metric's grid.
                assert!(alpha == 4.0 || margin > 0.985, "{alpha} at {margin}");
                assert!(alpha == 0.0 || margin < 1.015, "{alpha} at {margin}");
            }
        }
    }
}
