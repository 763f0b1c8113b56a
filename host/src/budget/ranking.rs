//! The order in which a stage's units are worth keeping.
//!
//! A channel matters as much as it varies, times the squared weights that read it. What the kept
//! channels can predict of it is not lost, so each next unit is the one that predicts most of the rest.

use std::iter::zip;

use ndarray::{Array1, Array2, Axis};
use rayon::prelude::*;

use super::narrow::{self, below};
use crate::data::Images;
use crate::math::linalg::{par_product, product, solve};
use crate::math::spread;
use crate::network::{Network, Stage};

/// The most channels whose covariances are taken. The others are ranked by their own variance.
const POOL: usize = 1024;
/// The most images and pixels that are looked at, and the most values that those may have.
const IMAGES: usize = 4000;
const PIXELS: usize = 40_000;
const VALUES: usize = 1 << 26;
/// The share of the mean variance that each channel is taken to have alone, as noise.
const NOISE: f32 = 1e-3;
/// What an anomaly head is taken to lose with one prototype in place of countless ones.
const PROTOTYPE_LOSS: f32 = 0.3;

pub struct Ranking {
    /// The most useful unit first.
    order: Vec<usize>,
    /// The share of what matters that is lost with the first 1, 2, 3… units.
    losses: Vec<f32>,
    pool: Option<Pool>,
}

/// The channels that matter most.
struct Pool {
    channels: Vec<usize>,
    covariance: Array2<f32>,
    /// The channels that a unit has.
    signs: usize,
    /// The stage that takes the channels as they are, if there is one.
    reader: Option<usize>,
}

impl Ranking {
    /// Gives `None` if the stage has no units to drop.
    pub fn new(network: &Network, stage: usize, images: &Images) -> Option<Self> {
        let units = narrow::units(&network.stages[stage].1)?;
        if let Stage::Anomaly(_) = network.stages[stage].1 {
            let loss = |count: usize| PROTOTYPE_LOSS / (count as f32).sqrt();
            let losses = (1..=units).map(|count| loss(count) - loss(units)).collect();
            return Some(Self { order: (0..units).collect(), losses, pool: None });
        }
        let end = reader(network, stage);
        let lower = below(network, end);
        let signs = lower.output().channels as usize / units;
        let weights = sensitivities(network, stage, [units, signs]);
        let samples = centred_pixels(&lower, images);
        let own = samples.pow2().mean_axis(Axis(0)).expect("a pixel") * &weights;
        let mut gains =
            Vec::from_iter(own.exact_chunks(signs).into_iter().map(|own| own.sum()).enumerate());
        gains.sort_by(|a, b| b.1.total_cmp(&a.1));

        let pooled = &mut gains[..units.min(POOL / signs)];
        let channels = Vec::from_iter(pooled.iter().flat_map(|g| g.0 * signs..(g.0 + 1) * signs));
        let samples = samples.select(Axis(1), &channels).as_standard_layout().into_owned();
        let mut covariance = par_product(samples.t(), samples.view()) / samples.nrows() as f32;
        let noise = (NOISE * covariance.diag().mean().unwrap_or(0.0)).max(1e-12);
        covariance.diag_mut().mapv_inplace(|variance| variance + noise);
        let found = greedy(covariance.clone(), &weights.select(Axis(0), &channels), signs);
        let found = Vec::from_iter(found.into_iter().map(|(place, gain)| (pooled[place].0, gain)));
        pooled.copy_from_slice(&found);
        let pool = Some(Pool {
            channels,
            covariance,
            signs,
            reader: (end < network.stages.len()).then_some(end),
        });
        let total = gains.iter().map(|gain| gain.1).sum::<f32>().max(f32::MIN_POSITIVE);
        let mut losses = vec![0.0; units];
        (1..units).rev().for_each(|at| losses[at - 1] = losses[at] + gains[at].1 / total);
        Some(Self { order: gains.into_iter().map(|gain| gain.0).collect(), losses, pool })
    }

    /// Whether the stage can lose units and leave the later ones as they are: nothing reads them, or all
    /// that does is mended by [`Self::make_up_for`].
    pub fn needs_no_refit(network: &Network, stage: usize) -> bool {
        let own = &network.stages[stage].1;
        let is_pooled = own.output().channels as usize <= POOL;
        let reader = network.stages.get(reader(network, stage));
        !narrow::is_coded(own) && reader.is_none_or(|(_, reader)| is_pooled && reader.is_linear())
    }

    pub fn units(&self) -> usize {
        self.order.len()
    }

    pub fn loss(&self, width: usize) -> f32 {
        self.losses[width - 1]
    }

    /// The fewest units that lose no more than this.
    pub fn width_for(&self, loss: f32) -> usize {
        1 + self.losses.partition_point(|&own| own > loss)
    }

    /// Whether each unit is among the first.
    pub fn kept(&self, width: usize) -> Vec<bool> {
        let mut kept = vec![false; self.units()];
        self.order[..width].iter().for_each(|&unit| kept[unit] = true);
        kept
    }

    /// Lets the next stage, if it is linear, read the dropped channels from what the kept ones predict of them.
    pub fn make_up_for(&self, kept: &[bool], network: &mut Network) {
        let Some(Pool { channels, covariance, signs, reader: Some(reader) }) = &self.pool else {
            return;
        };
        let Some(map) = network.stages[*reader].1.linear_map() else { return };
        let (ours, lost): (Vec<_>, Vec<_>) =
            (0..channels.len()).partition(|&at| kept[channels[at] / signs]);
        if lost.is_empty() {
            return;
        }
        let rows = covariance.select(Axis(0), &ours);
        let shares = solve(rows.select(Axis(1), &ours).view(), rows.select(Axis(1), &lost).view());

        let shape = (map.weights.len() / (kept.len() * signs), kept.len() * signs);
        map.weights = map.weights.as_standard_layout().into_owned();
        let mut pixels = map.weights.view_mut().into_shape_with_order(shape).expect("whole pixels");
        let lost = pixels.select(Axis(1), &Vec::from_iter(lost.iter().map(|&at| channels[at])));
        let moved = product(lost.as_standard_layout().view(), shares.t());
        zip(ours, moved.columns())
            .for_each(|(at, moved)| pixels.column_mut(channels[at]).scaled_add(1.0, &moved));
    }
}

/// The first stage after this one that does more than to pool or join its channels.
fn reader(network: &Network, stage: usize) -> usize {
    let later = network.stages[stage + 1..].iter();
    stage
        + 1
        + later
            .take_while(|(_, later)| matches!(later, Stage::Average(_) | Stage::Signed(_)))
            .count()
}

/// Each channel's share of the squared weights of the stages that read it, or an equal one if none does.
fn sensitivities(network: &Network, stage: usize, [units, signs]: [usize; 2]) -> Array1<f32> {
    let mut shares = Array1::from_elem(units * signs, 1e-3 / (units * signs) as f32);
    for ((_, reader), sources) in zip(&network.stages, narrow::sources(network)) {
        let Some(map) = reader.map() else { continue };
        let squares = map.weights.pow2().sum_axis(Axis(0));
        let total = squares.sum().max(f32::MIN_POSITIVE);
        for (square, source) in zip(squares, sources.iter().cycle()) {
            if let Some(source) = source.filter(|source| source.stage == stage) {
                shares[source.unit * signs + source.sign] += square / total;
            }
        }
    }
    shares
}

/// Some pixels of the network's output, one a row, less their mean.
fn centred_pixels(network: &Network, images: &Images) -> Array2<f32> {
    let (pixels, channels) = (network.output().pixels(), network.output().channels as usize);
    let wanted = PIXELS.min(VALUES / channels).max(2);
    let chosen = spread(images.len(), IMAGES.min(wanted));
    let each = (wanted / chosen.len()).min(pixels);
    let rows = chosen.par_chunks(network.batch()).flat_map_iter(|part| {
        let (maps, mut rows) = (network.forward(images.floats(part)), Vec::new());
        for (map, image) in zip(maps.rows(), part) {
            for pixel in spread(pixels, each) {
                let start = (pixel + image) % pixels * channels;
                rows.extend(
                    map.slice(ndarray::s![start..start + channels]).iter().map(|x| x.min(1.0)),
                );
            }
        }
        rows
    });
    let rows = Array2::from_shape_vec((chosen.len() * each, channels), rows.collect())
        .expect("whole rows");
    &rows - &rows.mean_axis(Axis(0)).expect("an image")
}

/// The units in order, each with the weighted variance that it explains beyond those before it.
fn greedy(mut left: Array2<f32>, weights: &Array1<f32>, signs: usize) -> Vec<(usize, f32)> {
    let explained = |left: &Array2<f32>, channel: usize| {
        left.row(channel).pow2().dot(weights) / left[[channel, channel]].max(f32::MIN_POSITIVE)
    };
    let (mut open, mut order) = (Vec::from_iter(0..weights.len() / signs), Vec::new());
    while !open.is_empty() {
        let channels = |unit: usize| unit * signs..(unit + 1) * signs;
        let gain =
            |&unit: &usize| channels(unit).map(|channel| explained(&left, channel)).sum::<f32>();
        let gains: Vec<f32> = open.par_iter().with_min_len(64).map(gain).collect();
        let best =
            (0..open.len()).fold(0, |best, at| if gains[at] > gains[best] { at } else { best });
        let (unit, mut gain) = (open.remove(best), 0.0);
        for channel in channels(unit) {
            gain += explained(&left, channel);
            let (row, variance) = (left.row(channel).to_owned(), left[[channel, channel]]);
            zip(left.rows_mut(), &row)
                .for_each(|(mut other, shared)| other.scaled_add(-shared / variance, &row));
        }
        order.push((unit, gain));
    }
    order
}
