use ndarray::{ArrayD, Axis};
use rand::RngExt;

use super::*;
use crate::tensors::Tensors;
use crate::train::cd::random_weights;

fn schedule(visible: Visible, hidden: usize) -> Schedule {
    Schedule {
        visible,
        hidden,
        sigma: 1.0,
        learns_sigma: false,
        batch: 1,
        epochs: 1,
        steps: 1,
        persistent: false,
        samples_hidden: false,
        centering: true,
        learning_rate: 1.0,
        half_life: None,
        momentum: 0.0,
        weight_decay: 0.0,
        sparsity: 0.0,
    }
}

fn random(rows: usize, columns: usize, deviation: f32, seed: u64) -> Array2<f32> {
    random_weights(rows, columns, deviation, Key::new(seed))
}

fn parameters(hidden: usize, visible: usize, deviation: f32) -> Tensors {
    let vector = |length, seed| random(1, length, 0.5, seed).remove_axis(Axis(0));
    let mut tensors = Tensors::default();
    tensors.set("weights", random(hidden, visible, deviation, 1));
    tensors.set("hidden_bias", vector(hidden, 2));
    tensors.set("visible_bias", vector(visible, 3));
    tensors.set("hidden_centre", vector(hidden, 4).mapv(simd::logistic));
    tensors
}

/// The tensors after a step at each of these rates, and the last step's error.
fn stepped(
    schedule: &Schedule,
    centre: f32,
    mut tensors: Tensors,
    rows: &Array2<f32>,
    rates: &[f32],
) -> (Tensors, f64) {
    let mut rbm =
        Rbm::take(schedule, Team::ALONE, &vec![centre; rows.ncols()], None, &mut tensors).unwrap();
    rbm.round(Key::new(0));
    let errors = Vec::from_iter(rates.iter().zip(1..).map(|(&rate, seed)| {
        rbm.step(rows, rows.nrows(), rate, Key::new(seed));
        rbm.take_error()
    }));
    rbm.store(&mut tensors);
    (tensors, errors[rates.len() - 1])
}

fn matrix(tensors: &Tensors, name: &str) -> Array2<f64> {
    let array = tensors.0[name].mapv(f64::from);
    let columns = array.shape()[array.ndim() - 1];
    array.to_shape((array.len() / columns, columns)).unwrap().to_owned()
}

fn states(units: usize) -> Array2<f64> {
    Array2::from_shape_fn((1 << units, units), |(bits, unit)| (bits >> unit & 1) as f64)
}

/// The exact mean log-likelihood of centred rows, from all hidden states.
fn likelihood(visible: Visible, centre: f64, tensors: &Tensors, rows: &Array2<f32>) -> f64 {
    let [weights, hidden_bias, visible_bias, hidden_centre] =
        ["weights", "hidden_bias", "visible_bias", "hidden_centre"]
            .map(|name| matrix(tensors, name));
    let hidden = states(weights.nrows()) - hidden_centre;
    let (inputs, own) = (hidden.dot(&weights) + visible_bias, hidden.dot(&hidden_bias.t()));
    let joint = |values: &Array2<f64>| (inputs.dot(&values.t()) + &own).exp().sum_axis(Axis(0));
    let rows = rows.mapv(f64::from);
    if visible == Visible::Binary {
        return joint(&rows).ln().mean().unwrap()
            - joint(&(states(rows.ncols()) - centre)).sum().ln();
    }
    let sigma = matrix(tensors, "sigma");
    let values = rows / &sigma;
    let total = (inputs.pow2().sum_axis(Axis(1)) / 2.0 + own.column(0)).exp().sum();
    (joint(&values).ln() - values.pow2().sum_axis(Axis(1)) / 2.0).mean().unwrap()
        - total.ln()
        - sigma.ln().sum()
}

#[test]
fn long_and_persistent_chains_follow_the_exact_likelihood_s_finite_differences() {
    for (visible, persistent) in
        [Visible::Binary, Visible::Gaussian].into_iter().flat_map(|v| [(v, false), (v, true)])
    {
        let is_binary = visible == Visible::Binary;
        let steps = if persistent { 1 } else { 20 };
        let schedule =
            Schedule { steps, persistent, learns_sigma: !is_binary, ..schedule(visible, 3) };
        let (mut start, centre) = (parameters(3, 4, 0.8), if is_binary { 0.3 } else { 0.0 });
        let patterns =
            random(5, 4, 1.0, 5).mapv(|x| if is_binary { f32::from(x > 0.0) - centre } else { x });
        if !is_binary {
            start.set("sigma", ndarray::arr1(&[0.6, 0.8, 1.0, 1.5]));
        }

        // Persistent chains settle while the rate is zero.
        let rates = [vec![0.0; if persistent { 20 } else { 0 }], vec![0.01]].concat();
        let rows = patterns.select(Axis(0), &[0, 1, 2, 3, 4].repeat(6000));
        let (end, _) = stepped(&schedule, centre, start.clone(), &rows, &rates);
        for name in start.0.keys().filter(|name| *name != "hidden_centre") {
            let is_logarithmic = name == "sigma";
            let plain =
                |array: &ArrayD<f32>| if is_logarithmic { array.ln() } else { array.clone() };
            for (place, &found) in
                ((plain(&end.0[name]) - plain(&start.0[name])) / 0.01).indexed_iter()
            {
                let moved = |by: f32| {
                    let mut moved = start.clone();
                    let value = &mut moved.0.get_mut(name).unwrap()[&place];
                    *value = if is_logarithmic { *value * by.exp() } else { *value + by };
                    likelihood(visible, centre.into(), &moved, &patterns)
                };
                let expected = (moved(0.01) - moved(-0.01)) / 0.02;
                assert!(
                    (f64::from(found) - expected).abs() < 0.03,
                    "{visible:?} {name}: {found} against {expected}"
                );
            }
        }
    }
}

#[test]
fn a_step_is_the_textbook_rule_across_panels_and_bands() {
    // Learning from the hidden states has the same mean as from their probabilities.
    for (visible, hidden, values, samples_hidden) in [
        (Visible::Binary, 70, 101, false),
        (Visible::Gaussian, 133, 13, false),
        (Visible::Gaussian, 1, 1, false),
        (Visible::Binary, 40, 33, true),
    ] {
        let (is_binary, batch) = (visible == Visible::Binary, 9999);
        let schedule = Schedule {
            momentum: 0.8,
            weight_decay: 0.5,
            sparsity: 0.2,
            samples_hidden,
            ..schedule(visible, hidden)
        };
        let centre = if is_binary { 0.3 } else { 0.0 };
        let rows = random(3, values, 1.0, 5)
            .mapv(simd::logistic)
            .select(Axis(0), &[0, 1, 2].repeat(batch / 3))
            - centre;
        let mut start = parameters(hidden, values, 0.15);
        start.set("velocity.weights", Array2::from_elem((hidden, values), 0.25));
        let (end, error) = stepped(&schedule, centre, start.clone(), &rows, &[0.5]);

        let [weights, hidden_bias, visible_bias, hidden_centre] =
            ["weights", "hidden_bias", "visible_bias", "hidden_centre"]
                .map(|name| matrix(&start, name));
        let (mut stream, data) = (Key::new(9).stream(), rows.mapv(f64::from));
        let mut draw = |means: &Array2<f64>| means.mapv(|mean| f64::from(stream.random_bool(mean)));
        let squash = |inputs: Array2<f64>| ((-inputs).exp() + 1.0).recip();
        let up = |rows: &Array2<f64>| squash(rows.dot(&weights.t()) + &hidden_bias);
        let hidden = up(&data);
        let inputs = (draw(&hidden) - &hidden_centre).dot(&weights) + &visible_bias;
        let means = if is_binary { squash(inputs) } else { inputs };
        let down = if is_binary { draw(&means) } else { means.clone() } - f64::from(centre);
        let again = up(&down);
        let gradient =
            (&hidden - &hidden_centre).t().dot(&data) - (&again - &hidden_centre).t().dot(&down);
        let change = (gradient / batch as f64 - &weights * 0.5) * 0.5 + 0.25;
        let mean = |rows: Array2<f64>| rows.mean_axis(Axis(0)).unwrap();

        assert!((error / (means - f64::from(centre) - &data).pow2().sum() - 1.0).abs() < 0.02);
        for (name, expected) in [
            ("weights", &weights + &change),
            ("velocity.weights", change * 0.8),
            ("hidden_bias", &hidden_bias + mean(&hidden - again + (0.2 - &hidden) * 10.0) * 0.5),
            ("visible_bias", &visible_bias + mean(&data - down) * 0.5),
        ] {
            let worst =
                (matrix(&end, name) - expected).fold(0.0, |worst, error| error.abs().max(worst));
            assert!(worst < 0.03, "{visible:?} {name} is off by {worst}");
        }
    }
}

#[test]
fn moving_the_centres_leaves_the_distribution_as_it_is() {
    let (schedule, mut tensors) = (schedule(Visible::Binary, 5), parameters(5, 6, 1.0));
    let rows = random(7, 6, 1.0, 5).mapv(|x| f32::from(x > 0.0) - 0.3);
    let (before, centres) =
        (likelihood(Visible::Binary, 0.3, &tensors, &rows), matrix(&tensors, "hidden_centre"));
    let mut rbm = Rbm::take(&schedule, Team::ALONE, &[0.3; 6], None, &mut tensors).unwrap();
    rbm.round(Key::new(0));
    rbm.watch(&rows, 7, Key::new(1));
    rbm.recentre();
    rbm.store(&mut tensors);
    assert!((matrix(&tensors, "hidden_centre") - centres).abs().sum() > 0.3);
    assert!((likelihood(Visible::Binary, 0.3, &tensors, &rows) - before).abs() < 1e-5);
}
