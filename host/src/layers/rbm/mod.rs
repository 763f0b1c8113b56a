//! `kind = "rbm"`: an RBM on whole images. A stack of them is a deep belief network.

mod merge;

use std::ops::Range;

use ndarray::Array2;
use retinula_kernel::Shape;
use serde::{Deserialize, Serialize};

use super::{Kind, MAX_WEIGHTS, Settings, pixels, require};
use crate::boltzmann::Machine;
use crate::data::{Augmentation, Images, Source};
use crate::math::random::Key;
use crate::math::{self, draws};
use crate::model::Layer;
use crate::network::{Curve, Dense, Stage, Windows};
use crate::recipe::Size;
use crate::tensors::Tensors;
use crate::train::cd::{self, Learner, Schedule, Visible};
use crate::train::whitening::{Components, Whitening};
use crate::train::{self, Session};
use crate::{Error, Result};

/// Unless `epochs` is given, a small data set is gone through until it has given this many updates.
const LEAST_UPDATES: usize = 2000;
/// A large one is gone through this often.
pub(crate) const LEAST_EPOCHS: usize = 10;

/// The images whose hidden states are kept, for samples to start from.
const EXAMPLE_STATES: usize = 64;

/// The keys of an `rbm` layer. `docs/rbm.md` explains each.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Rbm {
    pub visible: Visible,
    pub hidden: Option<u32>,
    pub binarize: bool,
    pub sigma: f32,
    pub learn_sigma: bool,
    pub whiten: bool,
    pub whiten_floor: f32,
    pub delete: u32,
    pub start: Start,
    pub window: Option<Size>,
    pub merge_after: Option<u32>,
    pub keep_windows: bool,
    pub flip: bool,
    pub shift: u32,
    pub batch: u32,
    pub epochs: Option<u32>,
    pub steps: u32,
    pub persistent: bool,
    pub centering: Option<bool>,
    pub learning_rate: Option<f32>,
    pub half_life: Option<f32>,
    pub momentum: f32,
    pub weight_decay: f32,
    pub sparsity: f32,
}

/// Where the weights start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Start {
    /// Small and random.
    Random,
    /// In RBMs on windows of the image, which are merged after some epochs.
    Windows,
    /// As the transpose of those of the `rbm` layer below.
    Transposed,
}

impl Default for Rbm {
    fn default() -> Self {
        Self {
            visible: Visible::Binary,
            hidden: None,
            binarize: false,
            sigma: 1.0,
            learn_sigma: false,
            whiten: false,
            whiten_floor: 0.1,
            delete: 0,
            start: Start::Random,
            window: None,
            merge_after: None,
            keep_windows: false,
            flip: false,
            shift: 0,
            batch: 100,
            epochs: None,
            steps: 1,
            persistent: false,
            centering: None,
            learning_rate: None,
            half_life: None,
            momentum: 0.9,
            weight_decay: 1e-4,
            sparsity: 0.0,
        }
    }
}

impl Rbm {
    /// The default for inputs too small to slide a filter over.
    pub(crate) fn for_few_values() -> Self {
        Self { visible: Visible::Gaussian, hidden: Some(128), sigma: 0.5, ..Self::default() }
    }

    fn units(&self) -> u32 {
        self.hidden.unwrap_or(256)
    }

    pub(crate) fn schedule(&self) -> Schedule {
        Schedule {
            visible: self.visible,
            hidden: self.units() as usize,
            sigma: self.sigma,
            learns_sigma: self.learn_sigma,
            batch: self.batch as usize,
            epochs: self.epochs.unwrap_or_default(),
            steps: self.steps,
            persistent: self.persistent,
            centering: self.centering.unwrap_or(self.persistent),
            learning_rate: self.learning_rate.unwrap_or_default(),
            half_life: self.half_life,
            momentum: self.momentum,
            weight_decay: self.weight_decay,
            sparsity: self.sparsity,
        }
    }

    /// Small batches are noisy, and many hidden units overshoot a reconstruction.
    fn usual_rate(&self, hidden: u32) -> f32 {
        let full_rate = match self.visible {
            Visible::Binary => (15.0 / hidden as f32).min(0.03),
            Visible::Gaussian => (1.0 / hidden as f32).min(0.003) * self.sigma.min(1.0),
        };
        full_rate * (self.batch as f32 / 100.0).min(1.0).sqrt()
    }

    fn components(&self) -> Components {
        Components {
            floor: self.whiten.then_some(self.whiten_floor),
            deleted: self.delete as usize,
        }
    }

    fn augmentation(&self) -> Augmentation {
        Augmentation { flip: self.flip, shift: self.shift }
    }

    /// The windows that the units keep to, if they do.
    fn kept_windows(&self, input: Shape) -> Option<Windows> {
        self.keep_windows.then(|| merge::windows(self, input))
    }

    /// The start at which a belief network's likelihood is that of the RBM below (Krizhevsky 2009,
    /// section 1.4.2).
    fn transposed_start(mean: &ndarray::Array1<f32>, session: &mut Session) -> Result<Tensors> {
        let shape = session.images().shape();
        let (layer, lower) = session.layers_below().split_last().expect("a layer that was checked");
        let below = Machine::of(layer, train::network(lower, shape)?.output())?;
        let mut tensors = Tensors::default();
        tensors.set("hidden_bias", &below.visible_bias + mean.dot(&below.weights));
        tensors.set("visible_bias", below.hidden_bias);
        tensors.set("weights", math::transposed(&below.weights));
        Ok(tensors)
    }
}

impl Kind for Rbm {
    fn follow(&mut self, below: Option<(&Settings, Shape)>) -> Result<()> {
        if self.start != Start::Transposed {
            return Ok(());
        }
        let (Some((Settings::Rbm(_), input)), Visible::Binary) = (below, self.visible) else {
            let needs = "needs binary visible units, and an `rbm` layer below";
            return Err(Error::Recipe(format!("start = \"transposed\" {needs}")));
        };
        let values = input.values() as u32;
        let expected =
            format!("{values}, the inputs of the layer below, to start from its transpose");
        require("hidden", *self.hidden.get_or_insert(values), values..=values, &expected)
    }

    fn complete(&mut self, input: Shape, images: usize) {
        let batches = images.div_ceil(self.batch.max(1) as usize).max(1);
        let usual_epochs = LEAST_UPDATES.div_ceil(batches).max(LEAST_EPOCHS) as u32;
        if self.start == Start::Windows {
            self.window.get_or_insert(merge::default_window(input));
            let first = *self.merge_after.get_or_insert(usual_epochs);
            self.epochs.get_or_insert(first.saturating_add(usual_epochs));
            self.hidden.get_or_insert(32 * merge::count(self, input));
        }
        self.hidden = Some(self.units());
        self.epochs.get_or_insert(usual_epochs);
        // Chains that run on need weights that change slowly.
        let caution = if self.persistent { 0.05 } else { 1.0 };
        self.learning_rate.get_or_insert(caution * self.usual_rate(self.units()));
    }

    fn check(&self, input: Shape) -> Result<Shape> {
        require("hidden", self.units(), 1.., "at least 1")?;
        self.schedule().check()?;
        Error::check_limit(
            "weights",
            input.values() as u64 * u64::from(self.units()),
            MAX_WEIGHTS,
        )?;
        let gaussian_keys = [
            ("whiten", self.whiten),
            ("delete", self.delete > 0),
            ("sigma", self.sigma != 1.0),
            ("learn_sigma", self.learn_sigma),
        ];
        needs(&gaussian_keys, self.visible == Visible::Gaussian, "visible = \"gaussian\"")?;
        needs(
            &[("binarize", self.binarize)],
            self.visible == Visible::Binary,
            "visible = \"binary\"",
        )?;
        let window_keys = [
            ("window", self.window.is_some()),
            ("merge_after", self.merge_after.is_some()),
            ("keep_windows", self.keep_windows),
        ];
        needs(&window_keys, self.start == Start::Windows, "start = \"windows\"")?;
        if self.start == Start::Windows {
            merge::check(self, input)?;
        }
        pixels::check_components(self.components(), self.whiten_floor, input)?;
        self.augmentation().check(input)?;
        Ok(Shape::new(1, 1, self.units()))
    }

    fn has_ranges(&self) -> bool {
        false
    }

    fn train(&self, inputs: &dyn Source, session: &mut Session) -> Result<()> {
        let inputs: &Images = &*inputs.all()?;
        if session.is_new() {
            let components = (self.visible == Visible::Gaussian).then(|| self.components());
            pixels::store_whitening(inputs, components, self.augmentation(), session);
        }
        let whitening = Whitening::load(session.tensors(), inputs.shape.values())?;
        let (mean, key) = (whitening.mean.clone(), session.key().named("start"));
        let mut examples = Shuffled { settings: self, inputs, whitening, order: Vec::new(), key };
        // A run that ends before `merge_after` keeps its small RBMs, so that it can be resumed.
        if !session.tensors().has("weights") || merge::is_pending(session.tensors()) {
            let start = match self.start {
                Start::Random => self.schedule().random_start(&mean, key),
                Start::Windows => merge::train(self, inputs.shape, &mean, &mut examples, session)?,
                Start::Transposed => Self::transposed_start(&mean, session)?,
            };
            session.tensors().append("", start);
        }
        let windows = self.kept_windows(inputs.shape);
        let learner = Learner { windows: windows.as_ref(), ..Learner::sole(self.schedule(), mean) };
        cd::train(&[learner], &mut examples, session)?;

        drop(examples);
        let machine = Machine::of(session.layer(), inputs.shape)?;
        let rows = inputs.floats(&math::spread(inputs.len(), EXAMPLE_STATES));
        let states = machine.draw_hidden(&machine.values(rows), key.named("example states"));
        session.tensors().set("example_states", states);
        Ok(())
    }

    fn stages(&self, layer: &Layer, input: Shape) -> Result<Vec<Stage>> {
        let whitening = Whitening::load(&layer.tensors, input.values())?;
        let (weights, bias) = Machine::encoder(&self.schedule(), &layer.tensors, input.values())?;
        let mut dense = Dense::new(input, whitening.fold(weights, bias), Curve::Logistic);
        // Whitening spreads each unit's weights over the whole image, and ties the visible units together.
        if !layer.tensors.has("whitening") {
            dense.windows = self.kept_windows(input);
            dense.visible = Some(Machine::of(layer, input)?.visible_units());
        }
        Ok(vec![Stage::Dense(dense)])
    }
}

/// Fails if one of these keys is set, and what they need is not.
fn needs(keys: &[(&str, bool)], is_met: bool, need: &str) -> Result<()> {
    match keys.iter().find(|(_, is_set)| *is_set && !is_met) {
        Some((key, _)) => Err(Error::Recipe(format!("`{key}` needs {need}"))),
        None => Ok(()),
    }
}

/// The images, in a new order each epoch.
struct Shuffled<'a> {
    settings: &'a Rbm,
    inputs: &'a Images,
    whitening: Whitening,
    order: Vec<usize>,
    key: Key,
}

impl cd::Examples for Shuffled<'_> {
    fn dim(&self) -> (usize, usize) {
        self.inputs.bytes.dim()
    }

    fn start_epoch(&mut self, key: Key) {
        (self.order, self.key) = (key.shuffled(self.inputs.len()), key);
    }

    fn rows(&self, range: Range<usize>) -> Array2<f32> {
        let (key, chosen) = (self.key.at(range.start), &self.order[range]);
        let rows = self.settings.augmentation().floats(self.inputs, chosen, key);
        self.whitening.apply(if self.settings.binarize {
            draws::states(rows, key.at(0))
        } else {
            rows
        })
    }
}
