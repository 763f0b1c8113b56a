//! Images to rank units on where there are no real ones.
//!
//! Overlapping blots have edges at all scales, as most pictures do, and so show which filters fire together.
//! An RBM's units see whole images, so its own chains then turn the blots into what it knows.

use std::f32::consts::PI;
use std::iter::zip;

use ndarray::{Array2, Axis};
use rand::RngExt;
use rayon::prelude::*;
use retinula_kernel::Shape;

use crate::data::Images;
use crate::math::linalg::par_product;
use crate::math::random::Key;
use crate::math::{flat_mut, simd};
use crate::network::{Dense, Network, Stage};

/// The least and the most images, and the values in all that choose between.
const IMAGES: [usize; 2] = [64, 2000];
const VALUES: usize = 1 << 23;
const MOST_BLOTS: usize = 42;
/// The Gibbs steps of an RBM.
const STEPS: usize = 20;

pub fn stand_ins(network: &Network) -> Images {
    let (shape, key) = (network.input.shape, Key::new(0).named("stand-ins"));
    let mut values =
        Array2::zeros(((VALUES / shape.values()).clamp(IMAGES[0], IMAGES[1]), shape.values()));
    let images = values.axis_iter_mut(Axis(0)).into_par_iter().enumerate();
    images.for_each(|(index, mut image)| {
        paint(flat_mut(&mut image), shape, 1 + index % MOST_BLOTS, key.at(index))
    });
    if let Some((_, Stage::Dense(dense))) = network.stages.first() {
        values = dream(dense, values, key.named("chains"));
    }
    Images { shape, bytes: values.mapv(|value| (255.0 * value) as u8) }
}

/// Ever smaller ellipses with soft edges, each of one colour and a little noise.
fn paint(image: &mut [f32], shape: Shape, blots: usize, key: Key) {
    let mut stream = key.stream();
    for blot in 0..blots {
        let ([top, left, level], radius): ([f32; 3], _) =
            (stream.random(), 0.5 / (1.0 + blot as f32).sqrt());
        let (sine, cosine) = stream.random_range(0.0..PI).sin_cos();
        let (thinness, softness) = (stream.random_range(0.15..1.0), stream.random_range(0.1..0.6));
        let colour =
            Vec::from_iter((0..shape.channels).map(|_| level + stream.random_range(-0.12..0.12)));
        for (pixel, at) in image.chunks_exact_mut(colour.len()).zip(0..) {
            // A signal's only row goes through every blot.
            let from = |place: u32, side: u32, centre| {
                if side > 1 { (place as f32 + 0.5) / side as f32 - centre } else { 0.0 }
            };
            let (y, x) = (
                from(at / shape.width, shape.height, top),
                from(at % shape.width, shape.width, left),
            );
            let distance =
                (y * cosine + x * sine).hypot((x * cosine - y * sine) / thinness) / radius;
            let cover = ((1.0 - distance) / softness).min(1.0);
            for (value, colour) in zip(pixel, &colour).filter(|_| cover > 0.0) {
                *value += cover * (colour + stream.random_range(-0.03..0.03) - *value);
            }
        }
    }
}

/// The means of the visible units after some steps of Gibbs sampling, if the layer has those.
fn dream(Dense { affine, visible, .. }: &Dense, mut images: Array2<f32>, key: Key) -> Array2<f32> {
    let Some(visible) = visible else { return images };
    let mut stream = key.stream();
    for _ in 0..STEPS {
        let inputs =
            par_product((images - &affine.centre).view(), affine.weights.t()) + &affine.bias;
        let states = inputs.mapv(|input| f32::from(stream.random::<f32>() < simd::logistic(input)));
        let down = par_product(states.view(), affine.weights.view());
        images = match &visible.variance {
            Some(variance) => down * variance + &visible.bias,
            None => (down + &visible.bias).mapv(simd::logistic),
        };
    }
    images
}
