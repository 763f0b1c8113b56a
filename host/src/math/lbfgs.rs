//! Limited-memory BFGS for smooth convex functions of a matrix.

use std::collections::VecDeque;

use ndarray::Array2;

use super::simd;

/// The number of past steps that shape the next one.
const MEMORY: usize = 16;
const MAX_ITERATIONS: usize = 1000;

/// The function to minimize.
pub trait Problem {
    /// The value and the gradient.
    fn evaluate(&self, point: &Array2<f32>) -> (f64, Array2<f32>);

    /// Multiplies by a guess at the inverse Hessian. Its overall scale does not matter.
    fn precondition(&self, gradient: &Array2<f32>) -> Array2<f32>;
}

struct Past {
    step: Array2<f32>,
    gradient_change: Array2<f32>,
    /// That change, preconditioned.
    scaled_change: Array2<f32>,
    curvature: f32,
}

/// Goes downhill from `point` until five steps together gain less than `tolerance` of the value.
pub fn minimize(problem: &impl Problem, mut point: Array2<f32>, tolerance: f64) -> Array2<f32> {
    let (mut value, mut gradient) = problem.evaluate(&point);
    let (mut values, mut scaled) = (vec![value], problem.precondition(&gradient));
    let mut history = VecDeque::new();
    while values.len() <= MAX_ITERATIONS {
        crate::workers::check();
        let direction = direction(&gradient, &scaled, &history);
        let slope = f64::from(dot(&direction, &gradient));
        let trials = (0..12).map(|shortenings| 0.3f32.powi(shortenings));
        let accepted = trials.take_while(|_| slope < 0.0).find_map(|length| {
            let step = &direction * length;
            let (next, next_gradient) = problem.evaluate(&(&point + &step));
            (next <= value + 1e-4 * f64::from(length) * slope).then_some((
                step,
                next,
                next_gradient,
            ))
        });
        // No step helps once rounding errors are all that is left of the slope.
        let Some((step, next, next_gradient)) = accepted else { break };

        point += &step;
        let gradient_change = &next_gradient - &gradient;
        let next_scaled = problem.precondition(&next_gradient);
        let curvature = dot(&step, &gradient_change);
        if curvature > f32::MIN_POSITIVE {
            history.truncate(MEMORY - 1);
            history.push_front(Past {
                step,
                gradient_change,
                scaled_change: &next_scaled - &scaled,
                curvature,
            });
        }
        (value, gradient, scaled) = (next, next_gradient, next_scaled);
        values.push(value);
        if values.iter().nth_back(5).is_some_and(|earlier| earlier - value <= tolerance * value) {
            break;
        }
    }
    point
}

/// The two-loop recursion (Nocedal 1980), from the gradient and the same preconditioned. The history
/// runs from the newest step to the oldest.
fn direction(
    gradient: &Array2<f32>,
    scaled: &Array2<f32>,
    history: &VecDeque<Past>,
) -> Array2<f32> {
    let (mut rest, mut direction) = (-gradient, -scaled);
    let mut shares = Vec::new();
    for past in history {
        let share = dot(&past.step, &rest) / past.curvature;
        add(&mut rest, -share, &past.gradient_change);
        add(&mut direction, -share, &past.scaled_change);
        shares.push(share);
    }
    if let Some(Past { gradient_change, scaled_change, curvature, .. }) = history.front() {
        direction *= curvature / dot(gradient_change, scaled_change);
    }
    for (past, share) in history.iter().zip(shares).rev() {
        let excess = dot(&past.gradient_change, &direction) / past.curvature;
        add(&mut direction, share - excess, &past.step);
    }
    direction
}

fn add(sum: &mut Array2<f32>, factor: f32, term: &Array2<f32>) {
    simd::update(super::flat_mut(sum), super::flat(term), move |sum, term| *sum += factor * term);
}

fn dot(a: &Array2<f32>, b: &Array2<f32>) -> f32 {
    simd::sum_pairs(super::flat(a), super::flat(b), |a, b| a * b)
}
