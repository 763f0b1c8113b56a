//! Generated, labelled images, for the demo and for tests.

use std::f32::consts::{PI, TAU};
use std::path::Path;

use ndarray::Array2;
use rand::RngExt;
use rayon::prelude::*;
use retinula_kernel::Shape;

use super::{Dataset, Images, Labels};
use crate::math::flat_mut;
use crate::math::random::Key;

const SIDE: usize = 28;

/// A point's signed distance from a figure of radius 1.
type Distance = fn(f32, f32) -> f32;

const FIGURES: [(&str, Distance); 6] = [
    ("bars", |x, y| (x.abs() - 0.9).max((y.abs() - 0.5).abs() - 0.18)),
    ("cross", |x, y| (x.abs().max(y.abs()) - 1.0).max(x.abs().min(y.abs()) - 0.22)),
    ("disc", |x, y| x.hypot(y) - 0.85),
    ("ring", |x, y| (x.hypot(y) - 0.75).abs() - 0.2),
    ("square", |x, y| x.abs().max(y.abs()) - 0.75),
    ("triangle", |x, y| y.max((PI / 6.0).cos() * x.abs() - 0.5 * y) - 0.55),
];

/// `count` grey 28×28 pictures of six figures, each turned, scaled, moved, lit and noisy in its own way.
pub fn generate(count: usize, seed: u64) -> Dataset {
    let mut bytes = Array2::zeros((count, SIDE * SIDE));
    flat_mut(&mut bytes).par_chunks_mut(SIDE * SIDE).enumerate().for_each(|(index, pixels)| {
        draw(FIGURES[index % FIGURES.len()].1, Key::new(seed).named("shapes").at(index), pixels);
    });
    let images = Images { shape: Shape::new(SIDE as u32, SIDE as u32, 1), bytes };
    let mut dataset = Dataset::new(Path::new("shapes"), images.into(), count);
    let names = FIGURES.iter().map(|(name, _)| (*name).to_owned()).collect();
    dataset.labels =
        Some(Labels { names, classes: (0..count).map(|index| index % FIGURES.len()).collect() });
    dataset
}

fn draw(distance: Distance, key: Key, pixels: &mut [u8]) {
    let mut stream = key.stream();
    let mut between = |low: f32, high: f32| stream.random_range(low..high);
    let (sin, cos) = between(0.0, TAU).sin_cos();
    let (radius, centre_x, centre_y) =
        (between(6.0, 10.0), between(10.5, 16.5), between(10.5, 16.5));
    let (ground, contrast) = (between(20.0, 100.0), between(60.0, 140.0));
    for (index, pixel) in pixels.iter_mut().enumerate() {
        let (x, y) = ((index % SIDE) as f32 - centre_x, (index / SIDE) as f32 - centre_y);
        let outside = radius * distance((cos * x + sin * y) / radius, (cos * y - sin * x) / radius);
        *pixel = (ground + contrast * (0.5 - outside).clamp(0.0, 1.0) + between(-15.0, 15.0)) as u8;
    }
}
