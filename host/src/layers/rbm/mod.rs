//! `kind = "rbm"`: an RBM on whole images. A stack of them is a deep belief network.

mod merge;

use std::ops::Range;

use ndarray::Array1;
use retinula_kernel::Shape;
use serde::{Deserialize, Serialize};

use super::{Kind, MAX_WEIGHTS, Settings, pixels, require, score_in_parts};
use crate::boltzmann::{self, Flips, Machine};
use crate::data::pools::{Pool, Pools};
use crate::data::{Augmentation, Images, Source};
use crate::math::random::Key;
use crate::math::{self, draws};
use crate::model::Layer;
use crate::network::{Curve, Dense, Stage, Windows};
use crate::recipe::Size;
use crate::tensors::Tensors;
use crate::train::cd::{self, Learner, Schedule, Stretch, Visible};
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
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub sample_hidden: bool,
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
            sample_hidden: false,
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
            samples_hidden: self.sample_hidden,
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
    fn transposed_start(mean: &Array1<f32>, session: &mut Session) -> Result<Tensors> {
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
        let (shape, schedule) = (inputs.shape(), self.schedule());
        if session.is_new() {
            let components = (self.visible == Visible::Gaussian).then(|| self.components());
            pixels::store_whitening(inputs, components, self.augmentation(), session)?;
        }
        let whitening = Whitening::load(session.tensors(), shape.values())?;
        let (mean, key) = (whitening.mean.clone(), session.key().named("start"));
        let examples =
            Shuffled { settings: self, pools: Pools::new(inputs, schedule.batch), whitening };
        let team = session.team_by_units(&schedule, shape.values());
        // A run that ends before `merge_after` keeps its small RBMs, so that it can be resumed.
        if !session.tensors().has("weights") || merge::is_pending(session.tensors()) {
            let start = match self.start {
                Start::Random => schedule.random_start(&mean, team, key),
                Start::Windows => merge::train(self, shape, &mean, &examples, team, session)?,
                Start::Transposed => Self::transposed_start(&mean, session)?,
            };
            session.tensors().append("", start);
        }
        let windows = self.kept_windows(shape);
        let learner =
            Learner { windows: windows.as_ref(), ..Learner::sole(schedule.clone(), mean) };
        cd::train(&[learner], &examples, team, session)?;

        let images = inputs.fetch(&math::spread(inputs.len(), EXAMPLE_STATES))?;
        let rows = examples.whitening.apply(images.bytes.mapv(Images::float));
        let hidden =
            boltzmann::hidden_probabilities(&schedule, session.tensors(), rows, team.ranks)?;
        session.tensors().set("example_states", draws::states(hidden, key.named("example states")));
        Ok(())
    }

    fn update(&self, inputs: &Images, session: &mut Session) -> Result<()> {
        let longer = Self { epochs: Some(session.errors().len() as u32 + 1), ..self.clone() };
        session.layer().settings = Settings::Rbm(longer.clone());
        longer.train(inputs, session)
    }

    /// The pseudo-likelihood for binary units, and the negated free energy for Gaussian ones.
    fn scores(&self, layer: &Layer, inputs: &Images) -> Result<Array1<f64>> {
        let machine = Machine::of(layer, inputs.shape)?;
        if self.visible == Visible::Gaussian {
            return score_in_parts(inputs, 64, |part| {
                Ok(-machine.free_energy(&machine.values(part.bytes.mapv(Images::float))))
            });
        }
        let flips = Flips::new(&machine);
        score_in_parts(inputs, 1, |image| Ok(Array1::from_elem(1, flips.of_image(image))))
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
    pools: Pools<'a>,
    whitening: Whitening,
}

impl cd::Examples for Shuffled<'_> {
    fn dim(&self) -> (usize, usize) {
        (self.pools.source.len(), self.pools.source.shape().values())
    }

    fn each_stretch(
        &self,
        key: Key,
        most: usize,
        visit: &mut dyn FnMut(Stretch) -> Result<()>,
    ) -> Result<()> {
        let (count, mut start) = (self.dim().0.min(most.saturating_mul(self.pools.size)), 0);
        self.pools.each(count, key, |Pool { images, rows }| {
            let (order, examples) = (key.shuffled(rows.len()), start..start + rows.len());
            let part = |batch: Range<usize>, places: Range<usize>| {
                let key = key.at(batch.start);
                let chosen = Vec::from_iter(batch.map(|example| rows[order[example - start]]));
                let rows = self.settings.augmentation().floats(images, &chosen, key);
                let rows =
                    if self.settings.binarize { draws::states(rows, key.at(0)) } else { rows };
                self.whitening.apply(rows).slice_move(ndarray::s![places, ..])
            };
            visit(Stretch { examples, part: &part })?;
            start += rows.len();
            Ok(())
        })
    }
}
