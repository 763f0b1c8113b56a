//! `kind = "patch-rbm"`: a Gaussian RBM trained on whitened patches and applied at every position.

use std::ops::Range;

use ndarray::{Array1, Array2, arr0};
use rand::RngExt;
use retinula_kernel::{Pooling, Shape, Window};
use serde::{Deserialize, Serialize};

use super::{Kind, MAX_WEIGHTS, Settings, require, require_positive, score_in_parts, sliding};
use crate::boltzmann::Machine;
use crate::data::pools::{Pool, Pools};
use crate::data::{Images, Source};
use crate::math::random::Key;
use crate::math::unit_rows;
use crate::model::Layer;
use crate::network::{Average, Conv, Curve, Patches, Stage};
use crate::recipe::Size;
use crate::tensors::Tensors;
use crate::train::cd::{self, Examples, Learner, Schedule, Stretch, Visible};
use crate::train::whitening::{self, Components, Whitening};
use crate::train::{Division, Session, Team};
use crate::{Error, Result, math};

/// The patches from which the contrast and the covariance are taken.
const STATISTICS_PATCHES: usize = 100_000;
/// Of data that is more than one pool, about this many patches come from each.
const POOL_PATCHES: usize = 50_000;
/// What the default's pooled map and input frame may take together: what a micro:bit has room for.
const DEFAULT_RAM: usize = 12_400;

/// The most values in the default's patch.
const DEFAULT_DEPTH: u32 = 512;

/// The keys of a `patch-rbm` layer. `docs/rbm.md` explains each.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct PatchRbm {
    pub filters: u32,
    pub size: Size,
    pub stride: u32,
    pub pool: Size,
    pub contrast: bool,
    pub contrast_floor: f32,
    pub brightness: f32,
    pub whiten_floor: f32,
    pub activation: Activation,
    pub threshold: f32,
    pub average: Option<Size>,
    pub average_stride: Option<u32>,
    pub sigma: f32,
    pub learn_sigma: bool,
    pub start: Start,
    pub patches: u32,
    pub batch: u32,
    pub epochs: u32,
    pub steps: u32,
    pub persistent: bool,
    pub centering: bool,
    pub learning_rate: f32,
    pub half_life: Option<f32>,
    pub momentum: f32,
    pub weight_decay: f32,
    pub sparsity: f32,
}

/// Where the filters start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Start {
    /// Small and random.
    Random,
    /// As whitened patches of the data, at unit length.
    Patches,
}

/// What follows the max-pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Activation {
    /// Two outputs a filter: the square roots of its thresholded response of each sign.
    SignedRoot,
    /// One output a filter: its thresholded response.
    Relu,
    /// One output a filter: the probability of the RBM's hidden unit.
    Logistic,
}

impl Default for PatchRbm {
    fn default() -> Self {
        Self {
            filters: 40,
            size: Size::Square(5),
            stride: 1,
            pool: Size::Square(2),
            contrast: true,
            contrast_floor: 0.1,
            brightness: 1.0,
            whiten_floor: 0.1,
            activation: Activation::SignedRoot,
            threshold: 0.5,
            average: None,
            average_stride: None,
            sigma: 0.45,
            learn_sigma: false,
            start: Start::Random,
            patches: 200_000,
            batch: 128,
            epochs: 10,
            steps: 1,
            persistent: false,
            centering: false,
            learning_rate: 0.003,
            half_life: None,
            momentum: 0.9,
            weight_decay: 0.0,
            sparsity: 0.02,
        }
    }
}

impl PatchRbm {
    /// Settings whose pooled map is about 12 blocks a side, or 48 long for a signal, whatever the
    /// input's size. `None` if the input is too small for a filter to slide, or has too many channels.
    pub(crate) fn default_for(input: Shape) -> Option<Self> {
        let is_signal = input.height == 1 || input.width == 1;
        let longest = input.height.max(input.width);
        if longest < if is_signal { 32 } else { 6 } {
            return None;
        }
        let (most_blocks, stride, side) = match is_signal {
            true => (48, longest.div_ceil(512), (longest / 16).clamp(7, 15)),
            false => (144, (input.pixels().isqrt() as u32).div_ceil(48), (longest / 4).clamp(3, 5)),
        };
        let side = side + (stride - 1).min(16) * if is_signal { 4 } else { 2 };
        // With many channels, a smaller window keeps whitening quick.
        let sizes = (1..=side).rev().map(|side| (side.min(input.height), side.min(input.width)));
        let (height, width) = sizes
            .into_iter()
            .find(|(height, width)| height * width * input.channels <= DEFAULT_DEPTH)?;
        // A signal's level and amplitude usually matter, as a picture's lighting does not.
        let mut settings = Self {
            size: Size::Both(height, width),
            stride,
            contrast: !is_signal,
            ..Self::default()
        };

        let positions = settings.window(input).positions(input)?;
        let (pool, blocks) = (1..).find_map(|side: u32| {
            let pool =
                Pooling { height: side.min(positions.height), width: side.min(positions.width) };
            let blocks = pool.blocks(positions)?.pixels();
            (blocks <= most_blocks).then_some((Size::Both(pool.height, pool.width), blocks))
        })?;
        let room = DEFAULT_RAM.saturating_sub(input.values()) / (2 * blocks);
        settings.filters = (room as u32 / 8 * 8).clamp(40, 48);
        settings.pool = pool;
        Some(settings)
    }

    pub(crate) fn window(&self, input: Shape) -> Window {
        let (height, width) = self.size.on(input);
        Window { height, width, stride: self.stride }
    }

    fn pooling(&self, input: Shape) -> Pooling {
        let (height, width) = self.pool.on(input);
        Pooling { height, width }
    }

    fn signs(&self) -> u32 {
        if self.activation == Activation::SignedRoot { 2 } else { 1 }
    }

    /// The shape after the max-pool.
    fn pooled(&self, input: Shape) -> Result<Shape> {
        let blocks = sliding::blocks(input, self.window(input), self.pooling(input))?;
        Ok(Shape { channels: self.filters * self.signs(), ..blocks })
    }

    fn average(&self, pooled: Shape) -> Result<Option<Average>> {
        let size = self.average.unwrap_or(Size::Square(1));
        sliding::average(size, self.average_stride.unwrap_or(1), pooled)
    }

    pub(crate) fn schedule(&self) -> Schedule {
        Schedule {
            visible: Visible::Gaussian,
            hidden: self.filters as usize,
            batch: self.batch as usize,
            epochs: self.epochs,
            learning_rate: self.learning_rate,
            momentum: self.momentum,
            weight_decay: self.weight_decay,
            sparsity: self.sparsity,
            sigma: self.sigma,
            learns_sigma: self.learn_sigma,
            steps: self.steps,
            persistent: self.persistent,
            samples_hidden: false,
            centering: self.centering,
            half_life: self.half_life,
        }
    }

    fn raw_patches(&self, input: Shape) -> Patches {
        Patches { input, window: self.window(input), contrast: None }
    }

    fn patches(&self, tensors: &Tensors, input: Shape) -> Result<Patches> {
        let raw = self.raw_patches(input);
        Ok(if self.contrast {
            raw.normalized(tensors.get("contrast_floor", ())?[()], self.brightness)
        } else {
            raw
        })
    }
}

impl Kind for PatchRbm {
    fn complete(&mut self, input: Shape, _images: usize) {
        let side = if self.activation == Activation::SignedRoot { 3 } else { 1 };
        let average = *self.average.get_or_insert(Size::Square(side));
        self.average_stride.get_or_insert(sliding::default_average_stride(average, input));
    }

    fn check(&self, input: Shape) -> Result<Shape> {
        require("filters", self.filters, 1..=1 << 20, "from 1 to 1048576")?;
        require("stride", self.stride, 1.., "at least 1")?;
        require("patches", self.patches, 1.., "at least 1")?;
        require("threshold", self.threshold, -100.0..=100.0, "from -100 to 100")?;
        require("brightness", self.brightness, 0.0..=1.0, "from 0 to 1")?;
        require_positive("contrast_floor", self.contrast_floor)?;
        require_positive("whiten_floor", self.whiten_floor)?;
        self.schedule().check()?;
        let pooled = self.pooled(input)?;
        let depth = self.window(input).patch(input).values() as u64;
        Error::check_limit("values in a patch", depth, whitening::MAX_VALUES)?;
        Error::check_limit("weights", depth * u64::from(self.filters), MAX_WEIGHTS)?;
        Ok(self.average(pooled)?.map_or(pooled, |average| average.output))
    }

    fn train(&self, inputs: &dyn Source, session: &mut Session) -> Result<()> {
        let (patches, pools) = (self.raw_patches(inputs.shape()), Pools::new(inputs, 1));
        let (whitening, key) =
            (Whitening::none(patches.depth()), session.key().named("statistics"));
        let mut sampler = Sampler { settings: self, pools, patches, whitening };
        if session.is_new() {
            if self.contrast {
                let floor = sampler.contrast_floor(key)?;
                session.tensors().set("contrast_floor", arr0(floor));
                sampler.patches = patches.normalized(floor, self.brightness);
            }
            let components = Components { floor: Some(self.whiten_floor), deleted: 0 };
            sampler.with_first(key, |stretch| {
                let rows = |part: &Range<usize>| Ok(stretch.rows(part.clone()));
                Whitening::store(&statistics_parts(), rows, components, session.tensors())
            })?;
        }
        sampler.patches = self.patches(session.tensors(), inputs.shape())?;
        sampler.whitening = Whitening::load(session.tensors(), sampler.patches.depth())?;
        let mean = sampler.whitening.mean.clone();
        let team = Team { ranks: session.ranks(), division: Division::Examples };
        if !session.tensors().has("weights") {
            let mut start = self.schedule().random_start(&mean, team, session.key().named("start"));
            if self.start == Start::Patches {
                let rows = sampler
                    .with_first(key, |stretch| Ok(stretch.rows(0..self.filters as usize)))?;
                start.set("weights", unit_rows(rows));
            }
            session.tensors().append("", start);
        }
        cd::train(&[Learner::sole(self.schedule(), mean)], &sampler, team, session)
    }

    fn update(&self, inputs: &Images, session: &mut Session) -> Result<()> {
        let longer = Self { epochs: session.errors().len() as u32 + 1, ..self.clone() };
        session.layer().settings = Settings::PatchRbm(longer.clone());
        let all = inputs.len() * self.raw_patches(inputs.shape).corners().len();
        Self { patches: all.min(self.patches as usize) as u32, ..longer }.train(inputs, session)
    }

    /// The mean of the patches' negated free energies.
    fn scores(&self, layer: &Layer, inputs: &Images) -> Result<Array1<f64>> {
        let machine = Machine::of(layer, inputs.shape)?;
        let patches = self.patches(&layer.tensors, inputs.shape)?;
        let corners = patches.corners();
        score_in_parts(inputs, 1, |image| {
            let energies = corners.chunks(1024).map(|corners| {
                let rows = patches.gather(math::flat(&image.bytes), corners);
                machine.free_energy(&machine.values(rows)).sum()
            });
            Ok(Array1::from_elem(1, -energies.sum::<f64>() / corners.len() as f64))
        })
    }

    fn stages(&self, layer: &Layer, input: Shape) -> Result<Vec<Stage>> {
        let patches = self.patches(&layer.tensors, input)?;
        let (mut weights, mut bias) =
            Machine::encoder(&self.schedule(), &layer.tensors, patches.depth())?;
        if self.activation != Activation::Logistic {
            // Whitened patches have unit variance, so at unit length one threshold suits all filters.
            weights = unit_rows(weights);
            bias = Array1::from_elem(bias.len(), -self.threshold);
        }
        let affine = Whitening::load(&layer.tensors, patches.depth())?.fold(weights, bias);
        let curve = match self.activation {
            Activation::SignedRoot => Curve::Root,
            Activation::Relu => Curve::Relu,
            Activation::Logistic => Curve::Logistic,
        };
        let output = self.pooled(input)?;
        let ranges = Conv::checked_ranges(&layer.ranges, output)?;
        let (pooling, coding, shares_range) = (self.pooling(input), None, false);
        let conv = Conv { patches, affine, coding, pooling, curve, ranges, shares_range, output };
        Ok([Stage::Conv(conv)]
            .into_iter()
            .chain(self.average(output)?.map(Stage::Average))
            .collect())
    }
}

fn statistics_parts() -> Vec<Range<usize>> {
    math::split(STATISTICS_PATCHES, 1000)
}

/// Patches from random places, new ones in each epoch.
struct Sampler<'a> {
    settings: &'a PatchRbm,
    pools: Pools<'a>,
    patches: Patches,
    whitening: Whitening,
}

impl Sampler<'_> {
    /// A share of the raw patches' mean variance, so that dim data is treated as bright data is.
    fn contrast_floor(&self, key: Key) -> Result<f32> {
        self.with_first(key, |stretch| {
            let variances = statistics_parts()
                .into_iter()
                .map(|part| stretch.rows(part).var_axis(ndarray::Axis(1), 0.0).sum());
            Ok(self.settings.contrast_floor * variances.sum::<f32>() / STATISTICS_PATCHES as f32)
        })
    }

    /// Those at some places of an endless stream of patches.
    fn rows(&self, Pool { images, rows }: Pool, key: Key, places: Range<usize>) -> Array2<f32> {
        let (Patches { input, window, .. }, mut stream) = (self.patches, key.stream());
        let corners = (0..places.end).map(|_| {
            let image = rows[stream.random_range(0..rows.len())];
            let y = stream.random_range(0..=input.height - window.height);
            let x = stream.random_range(0..=input.width - window.width);
            image * input.values() + input.offset(y as usize, x as usize)
        });
        // The product of a lone row is summed in another order, so it brings the one before it along.
        let extra = usize::from(places.len() == 1 && places.start > 0);
        let corners = &Vec::from_iter(corners)[places.start - extra..];
        let rows = self.whitening.apply(self.patches.gather(math::flat(&images.bytes), corners));
        rows.slice_move(ndarray::s![extra.., ..])
    }
}

impl Examples for Sampler<'_> {
    fn dim(&self) -> (usize, usize) {
        (self.settings.patches as usize, self.patches.depth())
    }

    fn each_stretch(
        &self,
        key: Key,
        most: usize,
        visit: &mut dyn FnMut(Stretch) -> Result<()>,
    ) -> Result<()> {
        let (count, batch) = (self.dim().0, self.settings.batch as usize);
        let length =
            if self.pools.is_whole() { count } else { POOL_PATCHES.next_multiple_of(batch) };
        let mut stretches = math::split(count, length).into_iter();
        self.pools.each(stretches.len().min(most) * self.pools.size, key, |pool| {
            let part = |batch: Range<usize>, places| self.rows(pool, key.at(batch.start), places);
            visit(Stretch { examples: stretches.next().expect("one a pool"), part: &part })
        })
    }
}
