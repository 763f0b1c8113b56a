//! The Gibbs sampler (section IV-A).
//!
//! Precisions of weights and taps, and the filters' chances, are drawn just before they are used and
//! not kept. Neither are the weights of a filter that is off, whose conditional is their prior.

use ndarray::{Array2, Axis};
use rand::{Rng, RngExt};
use rand_distr::{Beta, Gamma, StandardNormal};
use rayon::prelude::*;

use super::convolve::Bank;
use super::group::{Quadratic, mean_over_images, sum_over_groups, update_filters};
use super::{Dictionary, Group, Priors};
use crate::math::random::Key;
use crate::math::{draws, flat, simd};

/// Under a prior with a tiny shape, a precision can round to zero.
const LEAST_PRECISION: f32 = 1e-12;

/// Draws every variable once, and gives the log-likelihood of the images at the result.
pub fn step(dictionary: &mut Dictionary, groups: &mut [Group], key: Key) -> f64 {
    let mut stream = key.named("dictionary").stream();
    let log_odds: Vec<f32> = (0..dictionary.len())
        .map(|filter| {
            let [on, off] = dictionary.chance(filter);
            let chance: f64 = stream.sample(Beta::new(on, off).expect("parameters above zero"));
            (chance / (1.0 - chance)).ln() as f32
        })
        .collect();

    let bank = Bank::new(dictionary.filters.view());
    let first = dictionary.own_images(dictionary.images).start / simd::lanes();
    groups.par_iter_mut().enumerate().for_each(|(index, group)| {
        let mut stream = key.at(first + index).stream();
        group.draw_weights(dictionary, &bank, &mut stream);
        for (filter, &log_odds) in log_odds.iter().enumerate() {
            group.draw_switches(dictionary, filter, log_odds, &mut stream);
        }
        group.draw_noise(dictionary, &mut stream);
    });

    let (shape, rates) = dictionary.tap_precisions(dictionary.filters.pow2());
    let prior = rates.mapv(|rate| gamma(&mut stream, shape, rate));
    update_filters(
        dictionary,
        groups,
        |dictionary, filter, Quadratic { mut gradient, curvature }| {
            let mut values = dictionary.filters.row_mut(filter);
            let channels = gradient.ncols();
            for (tap, value) in values.iter_mut().enumerate() {
                let (pixel, channel) = (tap / channels, tap % channels);
                let precision = curvature[[pixel, pixel]] + prior[tap];
                let change = (gradient[[pixel, channel]] - prior[tap] * *value) / precision
                    + stream.sample::<f32, _>(StandardNormal) / precision.sqrt();
                gradient.column_mut(channel).scaled_add(-change, &curvature.row(pixel));
                *value += change;
            }
        },
    );

    dictionary.usage = mean_over_images(dictionary, groups, |group| group.switches.clone());
    dictionary.energy = mean_over_images(dictionary, groups, Group::energies)
        * dictionary.filters.pow2().sum_axis(Axis(1));
    sum_over_groups(groups, dictionary.ranks, |group| group.log_likelihood(dictionary))
}

impl Group {
    fn draw_weights(&mut self, dictionary: &Dictionary, bank: &Bank, stream: &mut impl Rng) {
        let Priors { e, f, .. } = dictionary.priors;
        let lengths = dictionary.filters.pow2().sum_axis(Axis(1));
        let noise = &self.switches * &self.precision;
        let data = Array2::from_shape_fn(noise.dim(), |(slot, lane)| {
            lengths.get(slot).map_or(0.0, |length| length * noise[[slot, lane]])
        });
        let (noise, data, switches) = (flat(&noise), flat(&data), flat(&self.switches));
        dictionary.geometry.sweep(
            bank,
            &mut self.weights,
            &mut self.residual,
            #[inline(always)]
            |weights, gains, offsets| {
                draws::gammas(stream, e + 0.5, gains, offsets);
                draws::normals(stream, offsets);
                let inputs = weights.iter().zip(noise).zip(data.iter().zip(switches));
                for ((gain, offset), ((weight, noise), (data, switch))) in
                    gains.iter_mut().zip(offsets).zip(inputs)
                {
                    let prior = (*gain / (f + weight * weight / 2.0)).max(LEAST_PRECISION);
                    let variance = (data + prior).recip();
                    *gain = noise * variance;
                    *offset = switch * (*offset * variance.sqrt() - prior * variance * weight);
                }
            },
        );
    }

    fn draw_switches(
        &mut self,
        dictionary: &Dictionary,
        filter: usize,
        log_odds: f32,
        stream: &mut impl Rng,
    ) {
        let Priors { e, f, .. } = dictionary.priors;
        let mut plane = self.plane(filter);
        let switches = self.switches.row(filter);
        let off: Vec<usize> = (0..self.count).filter(|&lane| switches[lane] == 0.0).collect();
        let (lanes, positions) = (switches.len(), dictionary.geometry.corners.len());
        let [mut precisions, mut weights] =
            [(); 2].map(|()| vec![0.0; (positions * off.len()).next_multiple_of(2)]);
        draws::gammas(stream, e, &mut precisions, &mut weights);
        draws::normals(stream, &mut weights);
        simd::update(&mut weights, &precisions, move |weight, draw| {
            *weight /= (draw / f).max(LEAST_PRECISION).sqrt();
        });
        for (plane, weights) in plane.chunks_exact_mut(lanes).zip(weights.chunks(off.len().max(1)))
        {
            off.iter().zip(weights).for_each(|(&lane, &weight)| plane[lane] = weight);
        }
        self.switch(dictionary, filter, &plane, |_, gain| {
            let uniform: f64 = stream.random();
            f64::from(log_odds + gain) > (uniform / (1.0 - uniform)).ln()
        });
    }

    fn draw_noise(&mut self, dictionary: &Dictionary, stream: &mut impl Rng) {
        let Priors { c, d, .. } = dictionary.priors;
        let shape = c + dictionary.geometry.input.values() as f32 / 2.0;
        self.precision = self.squared_errors().mapv(|error| gamma(stream, shape, d + error / 2.0));
    }

    fn log_likelihood(&self, dictionary: &Dictionary) -> f64 {
        let (errors, values) = (self.squared_errors(), dictionary.geometry.input.values() as f64);
        let of_lane = |lane| {
            let (precision, error) = (f64::from(self.precision[lane]), f64::from(errors[lane]));
            (values * (precision / std::f64::consts::TAU).ln() - precision * error) / 2.0
        };
        (0..self.count).map(of_lane).sum()
    }
}

fn gamma(stream: &mut impl Rng, shape: f32, rate: f32) -> f32 {
    let draw: f32 = stream.sample(Gamma::new(shape, 1.0).expect("a shape above zero"));
    (draw / rate).max(LEAST_PRECISION)
}
