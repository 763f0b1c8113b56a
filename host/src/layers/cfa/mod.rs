//! `kind = "cfa"`: convolutional factor analysis (Chen et al. 2013).
//!
//! The inference is in the private module `factor`. Here are the recipe's keys, the schedules of training, and
//! the stages that code an image on the chip.

mod batch;
mod learner;
mod online;
mod preparation;

pub(crate) use learner::Learner;
use ndarray::Array1;
use retinula_kernel::format::{FactorRecord, MAX_PATCH, MAX_VALUES};
use retinula_kernel::{Pooling, Shape, Window};
use serde::{Deserialize, Serialize};

use super::{Kind, require, require_positive, score_in_parts, sliding};
use crate::data::{Images, Source};
pub use crate::factor::Priors;
use crate::math::simd;
use crate::model::Layer;
use crate::network::{Affine, Average, Coding, Conv, Curve, Patches, Stage};
use crate::recipe::Size;
use crate::tensors::Tensors;
use crate::train::Session;
use crate::{Error, Result};

/// The most filters, and the most pixels in one. Training takes time for each pair of either.
const MAX_FILTERS: u32 = 4096;
const MAX_PIXELS: u64 = 4096;
/// The most bytes of weights that training holds, and what the batch methods take unasked.
const MAX_WEIGHT_BYTES: u64 = 8 << 30;
const DEFAULT_WEIGHT_BYTES: u64 = 1 << 30;
/// The most updates of the filters, which a checkpoint counts in a float.
const MAX_STEPS: u64 = 1 << 24;

/// The keys of a `cfa` layer. `docs/factor-analysis.md` explains each.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Cfa {
    pub filters: u32,
    pub size: Size,
    pub pool: Size,
    pub contrast: Option<bool>,
    pub contrast_size: Option<Size>,
    pub contrast_floor: f32,

    pub inference: Inference,
    pub priors: Priors,
    pub start: Start,
    pub warm_up: u32,
    pub rounds: u32,
    pub batch: u32,
    pub crop: Option<Size>,
    pub images: Option<u32>,
    pub epochs: Option<u32>,
    pub burn_in: Option<u32>,
    pub tau: f32,
    pub kappa: f32,
    pub joint: bool,

    pub passes: u32,
    pub threshold: f32,
    pub reconstruct: bool,
    pub activation: Activation,
    pub average: Size,
    pub average_stride: Option<u32>,
}

/// How the posterior is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Inference {
    /// Variational Bayes on mini-batches.
    OnlineVb,
    /// Variational Bayes on all images at once.
    Vb,
    /// Gibbs sampling.
    Gibbs,
}

/// What the filters start as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Start {
    /// Strong patches of the images.
    Patches,
    /// Gaussian noise.
    Noise,
}

/// What is kept of each pooling block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Activation {
    /// Two outputs a filter: the square roots of its largest weight of each sign.
    SignedRoot,
    /// Two outputs a filter: its largest weight of each sign.
    SignedRelu,
    /// One output a filter: its weight of largest magnitude, as in the paper.
    Largest,
    /// One output a filter: its largest positive weight.
    Relu,
}

impl Default for Cfa {
    fn default() -> Self {
        Self {
            filters: 24,
            size: Size::Square(7),
            pool: Size::Square(3),
            contrast: None,
            contrast_size: None,
            contrast_floor: 0.1,
            inference: Inference::OnlineVb,
            priors: Priors::default(),
            start: Start::Patches,
            warm_up: 40,
            rounds: 6,
            batch: 32,
            crop: None,
            images: None,
            epochs: None,
            burn_in: None,
            tau: 1.0,
            kappa: 0.5,
            joint: false,
            passes: 1,
            threshold: 1.0,
            reconstruct: false,
            activation: Activation::SignedRoot,
            average: Size::Square(1),
            average_stride: None,
        }
    }
}

impl Cfa {
    pub(crate) fn window(&self, input: Shape) -> Window {
        let (height, width) = self.size.on(input);
        Window { height, width, stride: 1 }
    }

    pub(crate) fn pooling(&self, input: Shape) -> Pooling {
        let (height, width) = self.pool.on(input);
        Pooling { height, width }
    }

    /// The part of an input that training sees at a time.
    fn cropped(&self, input: Shape) -> Shape {
        let (height, width) = self.crop.map_or((input.height, input.width), |crop| crop.on(input));
        Shape { height: height.min(input.height), width: width.min(input.width), ..input }
    }

    /// The neighbourhood of contrast normalization, cut to the input, if there is to be any.
    fn contrast_window(&self, input: Shape) -> Option<Window> {
        let (height, width) = self.contrast_size.unwrap_or(self.size).on(input);
        let window =
            Window { height: height.min(input.height), width: width.min(input.width), stride: 1 };
        (self.contrast == Some(true)).then_some(window)
    }

    pub(crate) fn average(&self, pooled: Shape) -> Result<Option<Average>> {
        sliding::average(self.average, self.average_stride.unwrap_or(1), pooled)
    }

    fn epochs(&self) -> usize {
        self.epochs.unwrap_or(0) as usize
    }

    /// The default is not stored, so that `epochs` can be raised on resuming.
    fn burn_in(&self) -> usize {
        self.burn_in.map_or((self.epochs() / 2).min(50), |epochs| epochs as usize)
    }

    /// The images of an epoch.
    fn images(&self) -> usize {
        self.images.unwrap_or(0) as usize
    }

    /// The images that the filters have been learned from. Only updates store that.
    fn images_seen(&self, tensors: &Tensors) -> usize {
        tensors.get("images_seen", ()).map_or(self.images(), |count| count[()] as usize)
    }

    /// The mini-batches of an epoch of online VB.
    fn epoch_steps(&self) -> usize {
        self.images().div_ceil(self.batch.max(1) as usize).max(1)
    }

    /// The images of a step of the warm-up. Its verdicts on rare filters need many, so it takes more
    /// than a batch where images are small.
    fn warm_up_batch(&self, input: Shape) -> usize {
        let part = self.cropped(input);
        let affordable =
            ((1 << 17) / part.values()).min((1 << 25) / self.weight_bytes(part) as usize);
        (affordable / 32 * 32).clamp(32, 256).max(self.batch as usize)
    }

    /// What the weights of one input take.
    fn weight_bytes(&self, input: Shape) -> u64 {
        let positions = self.window(input).positions(input).map_or(1, Shape::pixels);
        4 * positions as u64 * u64::from(self.filters.clamp(1, MAX_FILTERS).next_multiple_of(8))
    }

    fn check_training(&self, input: Shape) -> Result<()> {
        let Priors { b, c, d, e, f, g, h } = self.priors;
        for (letter, value) in ('b'..).zip([b, c, d, e, f, g, h]) {
            require(&format!("priors.{letter}"), value, 1e-9..=1e9, "from 1e-9 to 1e9")?;
        }
        let windows = [Some(self.window(input)), self.contrast_window(input)];
        if windows.iter().flatten().any(|window| window.positions(self.cropped(input)).is_none()) {
            return Err(Error::Recipe("`crop` must be at least `size` and `contrast_size`".into()));
        }
        require("rounds", self.rounds, 1..=1000, "from 1 to 1000")?;
        require("batch", self.batch, 1.., "at least 1")?;
        require("images", self.images(), 1.., "at least 1")?;
        require("tau", self.tau, 1.0..=1e9, "from 1 to 1e9")?;
        require("kappa", self.kappa, 0.0..=1.0, "from 0 to 1")?;
        if self.inference == Inference::Gibbs && self.epochs() > 0 {
            require("burn_in", self.burn_in(), ..self.epochs(), "less than `epochs`")?;
        }
        if self.joint && !self.streams() {
            return Err(Error::Recipe("`joint` needs inference = \"online-vb\"".into()));
        }
        let (held, steps) = match self.streams() {
            true => (self.batch as usize, self.epochs() as u64 * self.epoch_steps() as u64),
            false => (self.images(), self.epochs() as u64),
        };
        Error::check_limit("updates of the filters", steps, MAX_STEPS)?;
        let advice = match self.streams() {
            true => "set `crop`, or lower `batch` or `filters`",
            false => "set inference = \"online-vb\" or `crop`, or lower `images` or `filters`",
        };
        let held = held.max(self.warm_up_batch(input)).next_multiple_of(16);
        let bytes = self.weight_bytes(self.cropped(input)).saturating_mul(held as u64);
        Error::check_limit(
            format!("bytes of weights in training ({advice})"),
            bytes,
            MAX_WEIGHT_BYTES,
        )
    }
}

impl Kind for Cfa {
    fn complete(&mut self, input: Shape, images: usize) {
        // A signal's level and amplitude usually matter, as a picture's lighting does not.
        if *self.contrast.get_or_insert(input.height > 1 && input.width > 1) {
            let (height, width) = self.size.on(input);
            self.contrast_size.get_or_insert(Size::Both(height.clamp(3, 7), width.clamp(3, 7)));
        }
        self.average_stride.get_or_insert(sliding::default_average_stride(self.average, input));

        let all = images.min(u32::MAX as usize) as u32;
        let fitting = (DEFAULT_WEIGHT_BYTES / self.weight_bytes(self.cropped(input)))
            .clamp(16, 10_000) as u32;
        self.images = Some(match self.streams() {
            true => self.images.unwrap_or(all),
            false => self.images.unwrap_or(fitting).min(all),
        });
        let epochs = match self.inference {
            Inference::OnlineVb => 200usize.div_ceil(self.epoch_steps()) as u32,
            Inference::Vb => 30,
            Inference::Gibbs => self.burn_in.unwrap_or(50).saturating_add(50),
        };
        self.epochs.get_or_insert(epochs);
    }

    fn check(&self, input: Shape) -> Result<Shape> {
        require("filters", self.filters, 1..=MAX_FILTERS, "from 1 to 4096")?;
        require("passes", self.passes, 1..=FactorRecord::MAX_PASSES, "from 1 to 1000")?;
        require("threshold", self.threshold, 0.0..=100.0, "from 0 to 100")?;
        require_positive("contrast_floor", self.contrast_floor)?;
        let window = self.window(input);
        let blocks = sliding::blocks(input, window, self.pooling(input))?;
        Error::check_limit("pixels in a filter", window.patch(input).pixels() as u64, MAX_PIXELS)?;
        Error::check_limit(
            "values in a filter",
            window.patch(input).values() as u64,
            MAX_PATCH as u64,
        )?;
        if let Some(window) = self.contrast_window(input) {
            let values = window.patch(input).values();
            require("contrast_size", values, 2..=MAX_PATCH, "from 2 to 65536 values in all")?;
        }
        self.check_training(input)?;
        if self.passes > 1 || self.reconstruct {
            let what = "weights for one image, with more than one pass";
            Error::check_limit(what, self.weight_bytes(input) / 4, MAX_VALUES.into())?;
        }
        let signs =
            if matches!(self.activation, Activation::Largest | Activation::Relu) { 1 } else { 2 };
        let pooled = Shape { channels: self.filters * signs, ..blocks };
        Ok(self.average(pooled)?.map_or(pooled, |average| average.output))
    }

    fn steps(&self) -> usize {
        let has_average = !matches!(self.average, Size::Square(1) | Size::Both(1, 1));
        let optional =
            [self.contrast == Some(true), self.activation == Activation::Largest, has_average];
        1 + optional.into_iter().filter(|&is_there| is_there).count()
    }

    fn streams(&self) -> bool {
        self.inference == Inference::OnlineVb
    }

    fn trains_those_below(&self) -> bool {
        self.joint
    }

    fn train(&self, inputs: &dyn Source, session: &mut Session) -> Result<()> {
        // Work is forked many times a step, which is far cheaper from inside the pool.
        rayon::scope(|_| match self.inference {
            Inference::OnlineVb => online::train(self, inputs, session),
            Inference::Vb | Inference::Gibbs => batch::train(self, inputs, session),
        })
    }

    fn update(&self, inputs: &Images, session: &mut Session) -> Result<()> {
        if !self.streams() {
            return Err(Error::Setting("learning on needs inference = \"online-vb\"".into()));
        }
        rayon::scope(|_| online::update(self, inputs, session))
    }

    /// The variational lower bound on the log-density of the prepared input.
    fn scores(&self, layer: &Layer, inputs: &Images) -> Result<Array1<f64>> {
        let seen = self.images_seen(&layer.tensors);
        let learner = Learner::load(self, &layer.tensors, inputs.shape, seen)?;
        score_in_parts(inputs, simd::lanes(), |part| learner.evidence(part))
    }

    fn stages(&self, layer: &Layer, input: Shape) -> Result<Vec<Stage>> {
        let learner = Learner::load(self, &layer.tensors, input, 1)?;
        let weights = learner.used_dictionary(input).filters * learner.preparation.scale;
        let (filters, window, pooling) = (weights.nrows(), self.window(input), self.pooling(input));
        let zero = |tap| Images::float(learner.preparation.zeros[tap % input.channels as usize]);
        let affine = Affine {
            centre: Array1::from_shape_fn(weights.ncols(), zero),
            bias: Array1::from_elem(filters, -self.threshold),
            weights,
        };
        let step = layer.tensors.get("coding_step", ())?[()] / learner.preparation.scale.powi(2);
        let coding =
            (self.passes > 1 || self.reconstruct).then_some(Coding { passes: self.passes, step });
        let (signs, curve, is_signed) = match self.activation {
            Activation::SignedRoot => (2, Curve::Root, false),
            Activation::SignedRelu => (2, Curve::Relu, false),
            Activation::Largest => (2, Curve::Relu, true),
            Activation::Relu => (1, Curve::Relu, false),
        };
        let output =
            Shape { channels: signs * filters as u32, ..sliding::blocks(input, window, pooling)? };
        let ranges = Conv::checked_ranges(&layer.ranges, output)?;
        let patches = Patches { input, window, contrast: None };
        let conv = Conv {
            patches,
            affine,
            coding,
            pooling,
            curve,
            ranges,
            shares_range: is_signed,
            output,
        };

        let joined = Shape { channels: filters as u32, ..output };
        let stages = [
            learner.preparation.normalize(input).map(Stage::Normalize),
            Some(Stage::Conv(conv)),
            is_signed.then_some(Stage::Signed(joined)),
            self.average(if is_signed { joined } else { output })?.map(Stage::Average),
        ];
        Ok(stages.into_iter().flatten().collect())
    }
}
