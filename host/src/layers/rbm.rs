//! `kind = "rbm"`: an RBM on whole images. A stack of them is a deep belief network.

use ndarray::{Array1, Array2, Axis};
use retinula_kernel::Shape;
use serde::{Deserialize, Serialize};

use super::{Kind, MAX_WEIGHTS, require, require_positive};
use crate::data::{Images, Source};
use crate::math::random::Key;
use crate::model::Layer;
use crate::network::{Dense, Stage};
use crate::train::Session;
use crate::train::cd::{self, Schedule, Visible};
use crate::train::whitening::{self, Whitening};
use crate::{Error, Result, math};

/// Unless `epochs` is given, a small data set is gone through until it has given this many updates.
const LEAST_UPDATES: usize = 2000;
/// The most images from which the mean and the covariance are taken.
const STATISTICS_IMAGES: usize = 50_000;

/// The keys of an `rbm` layer. `docs/recipes.md` explains each.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Rbm {
    pub visible: Visible,
    pub hidden: u32,
    pub sigma: f32,
    pub whiten: bool,
    pub whiten_floor: f32,
    pub batch: u32,
    pub epochs: Option<u32>,
    pub learning_rate: Option<f32>,
    pub momentum: f32,
    pub weight_decay: f32,
    pub sparsity: f32,
}

impl Default for Rbm {
    fn default() -> Self {
        Self {
            visible: Visible::Binary,
            hidden: 256,
            sigma: 1.0,
            whiten: false,
            whiten_floor: 0.1,
            batch: 100,
            epochs: None,
            learning_rate: None,
            momentum: 0.9,
            weight_decay: 1e-4,
            sparsity: 0.0,
        }
    }
}

impl Rbm {
    /// The default for inputs too small to slide a filter over.
    pub(crate) fn for_few_values() -> Self {
        Self { visible: Visible::Gaussian, hidden: 128, sigma: 0.5, ..Self::default() }
    }

    fn schedule(&self) -> Schedule {
        Schedule {
            visible: self.visible,
            hidden: self.hidden as usize,
            batch: self.batch as usize,
            epochs: self.epochs.unwrap_or_default(),
            learning_rate: self.learning_rate.unwrap_or_default(),
            momentum: self.momentum,
            weight_decay: self.weight_decay,
            sparsity: self.sparsity,
            sigma: if self.visible == Visible::Gaussian { self.sigma } else { 1.0 },
        }
    }
}

impl Kind for Rbm {
    fn complete(&mut self, _input: Shape, images: usize) {
        let batches = images.div_ceil(self.batch.max(1) as usize).max(1);
        self.epochs.get_or_insert(LEAST_UPDATES.div_ceil(batches).max(10) as u32);
        // Small batches are noisy, and many hidden units overshoot a reconstruction.
        let full_rate = match self.visible {
            Visible::Binary => (15.0 / self.hidden as f32).min(0.03),
            Visible::Gaussian => (1.0 / self.hidden as f32).min(0.003) * self.sigma.min(1.0),
        };
        self.learning_rate.get_or_insert(full_rate * (self.batch as f32 / 100.0).min(1.0).sqrt());
    }

    fn check(&self, input: Shape) -> Result<Shape> {
        require("hidden", self.hidden, 1.., "at least 1")?;
        require_positive("sigma", self.sigma)?;
        require_positive("whiten_floor", self.whiten_floor)?;
        self.schedule().check()?;
        let inputs = input.values() as u64;
        Error::check_limit("weights", inputs * u64::from(self.hidden), MAX_WEIGHTS)?;
        if self.visible == Visible::Binary && (self.whiten || self.sigma != 1.0) {
            return Err(Error::Recipe("`whiten` and `sigma` need visible = \"gaussian\"".into()));
        }
        if self.whiten {
            Error::check_limit("values to whiten", inputs, whitening::MAX_VALUES)?;
        }
        Ok(Shape::new(1, 1, self.hidden))
    }

    fn train(&self, inputs: &dyn Source, session: &mut Session) -> Result<()> {
        let inputs: &Images = &*inputs.all()?;
        let values = inputs.shape.values();
        if session.is_new() {
            let sample = math::spread(inputs.len(), STATISTICS_IMAGES);
            let parts = || sample.chunks(1024).map(|part| inputs.floats(part));
            let whitening = match self.visible {
                Visible::Binary => Whitening::centring(parts()),
                Visible::Gaussian if self.whiten => Whitening::zca(parts, self.whiten_floor),
                Visible::Gaussian => Whitening::standardizing(parts),
            };
            whitening.store(session.tensors());
        }
        let whitening = Whitening::load(session.tensors(), values)?;
        cd::train(&self.schedule(), &mut Shuffled { inputs, whitening, order: Vec::new() }, session)
    }

    fn stages(&self, layer: &Layer, input: Shape) -> Result<Vec<Stage>> {
        let whitening = Whitening::load(&layer.tensors, input.values())?;
        let (weights, bias) = cd::encoder(&self.schedule(), &layer.tensors, input.values())?;
        Ok(vec![Stage::Dense(Dense { input, affine: whitening.fold(weights, bias) })])
    }
}

/// The images, in a new order each epoch.
struct Shuffled<'a> {
    inputs: &'a Images,
    whitening: Whitening,
    order: Vec<usize>,
}

impl cd::Examples for Shuffled<'_> {
    fn dim(&self) -> (usize, usize) {
        self.inputs.bytes.dim()
    }

    fn centre(&self) -> &Array1<f32> {
        &self.whitening.mean
    }

    fn start_epoch(&mut self, key: Key) {
        self.order = key.shuffled(self.inputs.bytes.len_of(Axis(0)));
    }

    fn rows(&self, range: std::ops::Range<usize>) -> Array2<f32> {
        self.whitening.apply(self.inputs.floats(&self.order[range]))
    }
}
