use ndarray::{Array1, Axis, s};

use super::*;

/// Samples a matrix with one row an example as its parts are sampled: each padded, with its own key.
fn sampled(
    probabilities: &Array2<f32>,
    parts: Vec<Range<usize>>,
    is_band: bool,
    key: Key,
) -> Array2<f32> {
    let mut states = probabilities.clone();
    for (index, units) in parts.into_iter().enumerate() {
        let mut part = states.slice_mut(s![.., units]);
        if is_band {
            part.swap_axes(0, 1);
        }
        let mut padded = Array2::zeros((part.nrows(), part.ncols().next_multiple_of(COLUMNS)));
        padded.slice_mut(s![.., ..part.ncols()]).assign(&part);
        sample(flat_mut(&mut padded), key.at(index));
        let drawn = padded.slice(s![.., ..part.ncols()]);
        part.assign(&drawn);
    }
    states
}

#[test]
fn a_step_is_the_textbook_rule_in_floats() {
    for (visible, hidden, values, batch) in [
        (Visible::Binary, 70, 101, 7),
        (Visible::Gaussian, 133, 13, 18),
        (Visible::Gaussian, 1, 1, 1),
    ] {
        let schedule = Schedule {
            visible,
            hidden,
            sigma: 1.0,
            batch,
            epochs: 1,
            learning_rate: 0.5,
            momentum: 0.8,
            weight_decay: 0.1,
            sparsity: 0.2,
        };
        let (key, mut stream) = (Key::new(1), Key::new(2).stream());
        let centre = if visible == Visible::Binary { 0.3 } else { 0.0 };
        let data =
            Array2::from_shape_simple_fn((batch, values), || stream.random::<f32>() - centre);
        let mut start = Parameters::random(&schedule, &Array1::from_elem(values, 0.3), key);
        let mut velocity = Parameters::zeros(hidden, values);
        start.weights *= 10.0;
        velocity.weights.fill(0.01);
        let mut rbm = Rbm::new(&schedule, &vec![centre; values], &start, &velocity);

        let Parameters { weights, hidden_bias, visible_bias } = &start;
        let squash = |z: f32| 1.0 / (1.0 + (-z).exp());
        let up = |rows: &Array2<f32>| (rows.dot(&weights.t()) + hidden_bias).mapv(squash);
        let hidden = up(&data);
        let states = sampled(
            &hidden,
            rbm.panels.iter().map(|panel| panel.units.clone()).collect(),
            false,
            key.at(0),
        );
        let mut down = states.dot(weights) + visible_bias;
        if visible == Visible::Binary {
            down.mapv_inplace(squash);
        }
        let error = (&data + centre - &down).pow2().sum();
        if visible == Visible::Binary {
            down = sampled(
                &down,
                rbm.bands.iter().map(|band| band.units.clone()).collect(),
                true,
                key.at(1),
            );
        }
        down -= centre;
        let again = up(&down);
        let mean = |rows: Array2<f32>| rows.mean_axis(Axis(0)).unwrap();
        let step = (hidden.t().dot(&data) - again.t().dot(&down)) * 0.5 / batch as f32 + 0.01;
        let weights = weights + &step;
        let pull = (0.2 - mean(hidden.clone())) * SPARSITY_COST;
        let hidden_bias = hidden_bias + (mean(hidden - again) + pull) * 0.5;
        let visible_bias = visible_bias + mean(&data - down) * 0.5;

        let found_error = rbm.step(&rbm.batch(&data), key) as f32;
        let found = rbm.now();
        let differences = (found.weights - &weights)
            .into_iter()
            .chain(rbm.velocity().weights - step * 0.8 + weights * 0.05)
            .chain(found.hidden_bias - hidden_bias)
            .chain(found.visible_bias - visible_bias)
            .chain([found_error / error - 1.0]);
        assert!(differences.fold(0.0, |most, difference| difference.abs().max(most)) < 1e-3);
    }
}
