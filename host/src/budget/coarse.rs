//! Rounding weights to 4 bits.
//!
//! Given images, each weight is rounded so as to make up for what those before it have put wrong on
//! them (Lybrand and Saab 2021). That keeps far more than rounding to nearest, as inputs are correlated.

use std::iter::zip;

use ndarray::{Array2, ArrayViewMut1, Axis};
use rand::RngExt;
use rayon::prelude::*;

use super::narrow::below;
use crate::data::Images;
use crate::math::random::Key;
use crate::math::{flat, simd, spread, transposed};
use crate::network::{Conv, Network, Stage};

/// The largest level.
const TOP: f32 = 7.0;
/// The shares of a row's largest weight that are tried for that level.
const CLIPS: [f32; 4] = [1.0, 0.8, 0.65, 0.5];
/// The least and the most inputs that are looked at, and the products of a trial that choose between.
const SAMPLES: [usize; 2] = [256, 4000];
const PRODUCTS: usize = 1 << 31;
/// The most values in those inputs.
const VALUES: usize = 1 << 26;
/// The share of the mean variance that each input is taken to have alone. It keeps a weight on an input
/// that the images hardly move from straying.
const NOISE: f32 = 0.02;

/// Moves each row of a stage's weights onto levels of its own, on which export will find them.
pub fn round(network: &mut Network, stage: usize, images: Option<&Images>) {
    let inputs = images.map(|images| transposed(&inputs(network, stage, images)));
    let variances = inputs.as_ref().map(|inputs| inputs.map_axis(Axis(1), |row| row.dot(&row)));
    let noise =
        variances.as_ref().and_then(|variances| variances.mean()).map_or(1.0, |mean| NOISE * mean);
    let noise = noise.max(f32::MIN_POSITIVE);
    let Some(map) = network.stages[stage].1.map_mut() else { return };
    map.weights.outer_iter_mut().into_par_iter().for_each(|mut row: ArrayViewMut1<f32>| {
        let largest = row.fold(0.0f32, |most, weight| most.max(weight.abs()));
        let trial = |clip: f32| {
            let (step, mut error) = ((clip * largest / TOP).max(f32::MIN_POSITIVE), 0.0);
            let mut missed = vec![0.0; inputs.as_ref().map_or(0, Array2::ncols)];
            let round = |(column, &weight): (usize, &f32)| {
                let input = inputs.as_ref().zip(variances.as_ref());
                let input =
                    input.map(|(inputs, variances)| (inputs.row(column), variances[column]));
                // Zeros may lie outside a window, and the largest weight marks the top level.
                let is_free = weight != 0.0 && weight.abs() < largest;
                let pull = input.filter(|_| is_free).map_or(0.0, |(input, variance)| {
                    simd::sum_pairs(flat(&input), &missed, |a, b| a * b) / (variance + noise)
                });
                let level = step * ((weight + pull) / step).round().clamp(-TOP, TOP);
                if let Some((input, _)) = input.filter(|_| weight != 0.0) {
                    simd::update(&mut missed, flat(&input), |miss, x| {
                        *miss += (weight - level) * x
                    });
                }
                error += noise * (weight - level).powi(2);
                level
            };
            let levels = Vec::from_iter(row.iter().enumerate().map(round));
            (error + simd::sum_pairs(&missed, &missed, |a, b| a * b), levels)
        };
        let (_, levels) =
            CLIPS.map(trial).into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).expect("a trial");
        zip(&mut row, levels).for_each(|(weight, level)| *weight = level);
    });
}

/// Rows that the stage's weights meet, less their centre.
fn inputs(network: &Network, stage: usize, images: &Images) -> Array2<f32> {
    let (lower, stage) = (below(network, stage), &network.stages[stage].1);
    let map = stage.map().expect("a stage with weights");
    let wanted = (PRODUCTS / map.weights.len()).clamp(SAMPLES[0], SAMPLES[1]);
    let wanted = wanted.min(VALUES.div_ceil(map.centre.len()));
    let chosen = spread(images.len(), wanted);
    let rows = chosen.par_chunks(lower.batch()).flat_map_iter(|part| {
        let maps = lower.forward(images.floats(part)).mapv(|value| (255.0 * value + 0.5) as u8);
        let Stage::Conv(Conv { patches, .. }) = stage else {
            return Vec::from_iter(maps.iter().copied().map(Images::float));
        };
        let (input, window) = (patches.input, patches.window);
        let mut stream = Key::new(0).named("coarse").at(part[0]).stream();
        let corners = (0..part.len() * (wanted / chosen.len())).map(|sample| {
            let y = stream.random_range(0..=input.height - window.height) as usize;
            let x = stream.random_range(0..=input.width - window.width) as usize;
            sample % part.len() * input.values() + input.offset(y, x)
        });
        patches.gather(flat(&maps), &Vec::from_iter(corners)).into_raw_vec_and_offset().0
    });
    let rows: Vec<f32> = rows.collect();
    let shape = (rows.len() / map.centre.len(), map.centre.len());
    Array2::from_shape_vec(shape, rows).expect("whole rows") - &map.centre
}
