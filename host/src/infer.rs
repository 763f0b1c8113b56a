//! Running a model of either kind on images.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use ndarray::{Array1, ArrayView2, Axis, s};
use rayon::prelude::*;
use retinula_kernel::format::MAGIC;
use retinula_kernel::{Anomaly, Output, Shape};

use crate::data::{Images, Input, Values};
use crate::export::{export, export_generative};
use crate::inspect::Summary;
use crate::learn::Learned;
use crate::model::Model;
use crate::network::{Network, Stage};
use crate::progress::Bar;
use crate::rtn::Rtn;
use crate::{Error, Result};

/// About how many feature values [`AnyModel::features`] holds at a time, for each thread.
const HELD_VALUES: usize = 1 << 20;

/// A float or an integer model.
pub enum AnyModel {
    /// From a `.safetensors` file.
    Float(Network),
    /// From a `.rtn` file.
    Integer(Rtn),
    /// From a `.rtn` file and a learned state.
    Learned(Learned),
}

/// A head's answer for one image.
#[derive(Clone, Debug, PartialEq)]
pub struct Prediction {
    /// An index into [`AnyModel::classes`].
    pub class: usize,
    /// That class's probability. For anomalies, the score over the threshold. With learned classes, the
    /// root mean square distance from the nearest mean, in levels.
    pub score: f32,
    /// For anomalies, [`Anomaly::map`]. Otherwise it is empty.
    pub map: Vec<u8>,
}

impl From<Anomaly<'_>> for Prediction {
    fn from(found: Anomaly) -> Self {
        let score = (f64::from(found.score) / f64::from(found.threshold)) as f32;
        Self { class: found.is_alarm().into(), score, map: found.map.to_vec() }
    }
}

/// Whether a file starts as a `.rtn` file does.
pub fn is_integer_model(path: &Path) -> Result<bool> {
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(4).read_to_end(&mut start));
    read.map(|_| start == MAGIC).map_err(Error::io(path))
}

impl AnyModel {
    /// Reads a file of either kind, whatever its name.
    pub fn load(path: &Path) -> Result<Self> {
        match is_integer_model(path)? {
            true => Rtn::load(path).map(Self::Integer),
            false => Model::load(path)?.network().map(Self::Float),
        }
    }

    /// The images that the model takes.
    pub fn input(&self) -> Input {
        match self {
            Self::Float(network) => network.input,
            Self::Integer(rtn) | Self::Learned(Learned { rtn, .. }) => rtn.input(),
        }
    }

    /// The names of the head's classes. There are none without a head.
    pub fn classes(&self) -> Vec<String> {
        match self {
            Self::Float(network) => network.classes.clone(),
            Self::Integer(rtn) => rtn.classes(),
            Self::Learned(learned) => learned.classes.clone(),
        }
    }

    /// The number of features an image has.
    pub fn feature_count(&self) -> usize {
        match self {
            Self::Float(network) => network.feature_shape().values(),
            Self::Integer(rtn) | Self::Learned(Learned { rtn, .. }) => rtn.feature_shape().values(),
        }
    }

    /// What the model costs on a chip.
    pub fn summary(&self) -> Result<Summary> {
        match self {
            Self::Float(network) => Summary::of_network(network),
            Self::Integer(rtn) | Self::Learned(Learned { rtn, .. }) => Ok(Summary::of(rtn)),
        }
    }

    /// Passes the features of `images` to `consume`, a few rows at a time and in order. An integer
    /// model's are bytes, for which [`Images::float`] gives the floats.
    pub fn features(
        &self,
        images: &Images,
        bar: &Bar,
        mut consume: impl FnMut(Values) -> Result<()>,
    ) -> Result<()> {
        let (batch, batches) = match self {
            Self::Float(network) => (network.batch(), 4 * rayon::current_num_threads()),
            _ => ((HELD_VALUES * rayon::current_num_threads() / self.feature_count()).max(1), 1),
        };
        let compute = |rows: ArrayView2<u8>| match self {
            Self::Float(network) => {
                bar.advance(rows.nrows());
                Ok(Values::Floats(network.features(rows.mapv(Images::float)).into_dyn()))
            }
            Self::Integer(rtn) | Self::Learned(Learned { rtn, .. }) => {
                Ok(Values::Bytes(rtn.features_of(rows, bar)?.into_dyn()))
            }
        };
        for group in images.bytes.axis_chunks_iter(Axis(0), batch * batches) {
            let parts = group.axis_chunks_iter(Axis(0), batch).into_par_iter().map(compute);
            parts.collect::<Result<Vec<_>>>()?.into_iter().try_for_each(&mut consume)?;
        }
        Ok(())
    }

    /// Each image's [`reconstruction_error`](retinula_kernel::Output::reconstruction_error) on a chip,
    /// in squared levels.
    pub fn reconstruction_errors(&self, images: &Images) -> Result<Array1<f32>> {
        let needed = "reconstruction errors need an `rbm` layer that is exported with --generative, or a \
                      `cfa` layer with `reconstruct = true` or with `passes` above 1";
        self.read_on_chip(images, needed, |output| {
            Some(output.reconstruction_error()? as f32 / 256.0)
        })
    }

    /// Each image's [`free_energy`](retinula_kernel::Output::free_energy) on a chip, in nats.
    pub fn free_energies(&self, images: &Images) -> Result<Array1<f32>> {
        let needed = "free energies need an `rbm` layer that is exported with --generative";
        self.read_on_chip(images, needed, |output| Some(output.free_energy()? as f32 / 256.0))
    }

    /// What `read` finds in each image's output. `needed` is the error if it finds nothing.
    fn read_on_chip(
        &self,
        images: &Images,
        needed: &str,
        read: fn(Output) -> Option<f32>,
    ) -> Result<Array1<f32>> {
        let values = |rtn: &Rtn| {
            let first = rtn.map(images.bytes.slice(s![..images.len().min(1), ..]), read)?;
            if first.contains(&None) {
                return Err(Error::Setting(needed.into()));
            }
            Ok(rtn.map(images.bytes.view(), read)?.into_iter().flatten().collect())
        };
        match self {
            Self::Float(network) => values(&export_measuring(network)?),
            Self::Integer(rtn) | Self::Learned(Learned { rtn, .. }) => values(rtn),
        }
    }

    /// For a float model, one that gives the same errors and energies without being exported for each call.
    pub fn measurer(&self) -> Result<Option<Self>> {
        let Self::Float(network) = self else { return Ok(None) };
        export_measuring(network).map(|rtn| Some(Self::Integer(rtn)))
    }

    /// The height and width of its maps, if the model detects anomalies.
    pub fn map_shape(&self) -> Option<Shape> {
        let features = match self {
            Self::Float(network) => matches!(network.stages.last(), Some((_, Stage::Anomaly(_))))
                .then(|| network.feature_shape()),
            Self::Integer(rtn) => rtn.detects_anomalies().then(|| rtn.feature_shape()),
            Self::Learned(learned) => learned.is_normal.then(|| learned.rtn.feature_shape()),
        };
        features.map(|features| Shape { channels: 1, ..features })
    }

    /// The model as one that gives the chip's features.
    pub fn into_extractor(self) -> Result<Rtn> {
        match self {
            Self::Float(network) => export(&network.without_head()),
            Self::Integer(rtn) | Self::Learned(Learned { rtn, .. }) => Ok(rtn),
        }
    }

    /// The answer for each image.
    pub fn predict(&self, images: &Images) -> Result<Vec<Prediction>> {
        self.predict_part(images, &Bar::new("predicting", images.len()))
    }

    /// The same model, in the form in which it answers, so that it is not exported for each part.
    pub fn into_predictor(self) -> Result<Self> {
        match &self {
            Self::Float(network) if self.map_shape().is_some() => {
                export(network).map(Self::Integer)
            }
            _ => Ok(self),
        }
    }

    /// As [`Self::predict`], for some of the images that `bar` counts.
    pub fn predict_part(&self, images: &Images, bar: &Bar) -> Result<Vec<Prediction>> {
        self.require_head()?;
        let on_chip = |rtn: &Rtn| {
            rtn.map(images.bytes.view(), |output| {
                bar.advance(1);
                let class = output.class().expect("a model with a head");
                let plain =
                    || Prediction { class, score: output.confidence(class), map: Vec::new() };
                output.anomaly().map_or_else(plain, Prediction::from)
            })
        };
        match self {
            // The threshold was set on the chip's features.
            Self::Float(network) if self.map_shape().is_some() => on_chip(&export(network)?),
            Self::Float(network) => {
                let parts = images.bytes.axis_chunks_iter(Axis(0), network.batch()).into_par_iter();
                let parts = parts.flat_map_iter(|rows| {
                    let logits = network.forward(rows.mapv(Images::float));
                    bar.advance(rows.nrows());
                    logits.rows().into_iter().map(likeliest).collect::<Vec<_>>()
                });
                Ok(parts.collect())
            }
            Self::Integer(rtn) => on_chip(rtn),
            Self::Learned(learned) => learned.predict(images, bar),
        }
    }

    /// Fails unless the model can classify.
    pub fn require_head(&self) -> Result<()> {
        if self.classes().is_empty() {
            let advice =
                "the model has no head, so it gives only features; `retinula fit` adds one";
            return Err(Error::Setting(advice.into()));
        }
        Ok(())
    }
}

fn export_measuring(network: &Network) -> Result<Rtn> {
    let is_rbm = matches!(network.stages.first(), Some((Some("rbm"), _)));
    (if is_rbm { export_generative } else { export })(&network.without_head())
}

fn likeliest(logits: ndarray::ArrayView1<f32>) -> Prediction {
    let class = (0..logits.len())
        .fold(0, |best, class| if logits[class] > logits[best] { class } else { best });
    let total: f32 = logits.iter().map(|logit| (logit - logits[class]).exp()).sum();
    Prediction { class, score: total.recip(), map: Vec::new() }
}
