//! Running a model of either kind on images.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use ndarray::{Array1, Array2, ArrayView2, Axis, s};
use rayon::prelude::*;
use retinula_kernel::Output;
use retinula_kernel::format::MAGIC;

use crate::data::{Images, Input, Labels};
use crate::export::{export, export_generative};
use crate::inspect::Summary;
use crate::math::flat;
use crate::model::Model;
use crate::network::Network;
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
}

/// A head's answer for one image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    /// An index into [`AnyModel::classes`].
    pub class: usize,
    /// That class's probability.
    pub score: f32,
}

/// How often a head is right, from 0 to 1.
#[derive(Clone, Debug, PartialEq)]
pub struct Evaluation {
    /// The share of images whose predicted class is their label's.
    pub accuracy: f64,
    /// The mean of that share in each class that has images.
    pub balanced_accuracy: f64,
    /// The number of images for each label and predicted class that occur together.
    pub confusion: BTreeMap<(usize, usize), usize>,
}

impl AnyModel {
    /// Reads a file of either kind, whatever its name.
    pub fn load(path: &Path) -> Result<Self> {
        let mut start = Vec::new();
        File::open(path)
            .and_then(|file| file.take(4).read_to_end(&mut start))
            .map_err(Error::io(path))?;
        match start == MAGIC {
            true => Rtn::load(path).map(Self::Integer),
            false => Model::load(path)?.network().map(Self::Float),
        }
    }

    /// The images that the model takes.
    pub fn input(&self) -> Input {
        match self {
            Self::Float(network) => network.input,
            Self::Integer(rtn) => rtn.input(),
        }
    }

    /// The names of the head's classes. There are none without a head.
    pub fn classes(&self) -> Vec<String> {
        match self {
            Self::Float(network) => network.classes.clone(),
            Self::Integer(rtn) => rtn.model().class_names().map(str::to_owned).collect(),
        }
    }

    /// The number of features an image has.
    pub fn feature_count(&self) -> usize {
        match self {
            Self::Float(network) => network.feature_shape().values(),
            Self::Integer(rtn) => rtn.feature_shape().values(),
        }
    }

    /// What the model costs on a chip.
    pub fn summary(&self) -> Result<Summary> {
        match self {
            Self::Float(network) => Summary::of_network(network),
            Self::Integer(rtn) => Ok(Summary::of(rtn)),
        }
    }

    /// Passes the features of `images` to `consume`, a few rows at a time and in order.
    pub fn features(
        &self,
        images: &Images,
        mut consume: impl FnMut(&[f32]) -> Result<()> + Send,
    ) -> Result<()> {
        let bar = Bar::new("computing features", images.len());
        let batch = match self {
            Self::Float(network) => network.batch(),
            Self::Integer(_) => (HELD_VALUES / self.feature_count()).clamp(1, 128),
        };
        let compute = |rows: ArrayView2<u8>| match self {
            Self::Float(network) => {
                bar.advance(rows.nrows());
                Ok(network.features(rows.mapv(Images::float)))
            }
            Self::Integer(rtn) => Ok::<_, Error>(rtn.features_of(rows, &bar)?.mapv(Images::float)),
        };

        // One group is consumed while the next is computed.
        let mut ready: Vec<Array2<f32>> = Vec::new();
        for group in
            images.bytes.axis_chunks_iter(Axis(0), 4 * batch * rayon::current_num_threads())
        {
            let (consumed, next) = rayon::join(
                || ready.iter().try_for_each(|rows| consume(flat(rows))),
                || group.axis_chunks_iter(Axis(0), batch).into_par_iter().map(compute).collect(),
            );
            ready = consumed.and(next)?;
        }
        ready.iter().try_for_each(|rows| consume(flat(rows)))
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
            Self::Float(network) => {
                let is_rbm = matches!(network.stages.first(), Some((Some("rbm"), _)));
                values(&if is_rbm { export_generative } else { export }(&network.without_head())?)
            }
            Self::Integer(rtn) => values(rtn),
        }
    }

    /// The likeliest class of each image.
    pub fn predict(&self, images: &Images) -> Result<Vec<Prediction>> {
        self.require_head()?;
        let bar = Bar::new("predicting", images.len());
        match self {
            Self::Float(network) => {
                let parts = images.bytes.axis_chunks_iter(Axis(0), network.batch()).into_par_iter();
                let parts = parts.flat_map_iter(|rows| {
                    let logits = network.forward(rows.mapv(Images::float));
                    bar.advance(rows.nrows());
                    logits.rows().into_iter().map(likeliest).collect::<Vec<_>>()
                });
                Ok(parts.collect())
            }
            Self::Integer(rtn) => rtn.map(images.bytes.view(), |output| {
                bar.advance(1);
                let class = output.class().expect("a model with a head");
                Prediction { class, score: output.confidence(class) }
            }),
        }
    }

    /// The share of images whose predicted class is their label's.
    pub fn accuracy(&self, images: &Images, labels: &Labels) -> Result<f64> {
        Ok(self.evaluate(images, labels)?.accuracy)
    }

    /// Compares the predicted classes with the labels.
    pub fn evaluate(&self, images: &Images, labels: &Labels) -> Result<Evaluation> {
        let labels = Labels { classes: labels.indices_in(&self.classes())?, names: self.classes() };
        let (mut right, mut confusion) = (vec![0.0; labels.names.len()], BTreeMap::new());
        for (found, &truth) in self.predict(images)?.iter().zip(&labels.classes) {
            right[truth] += f64::from(found.class == truth);
            *confusion.entry((truth, found.class)).or_default() += 1;
        }
        let classes = right.iter().zip(labels.counts()).filter(|&(_, count)| count > 0);
        let shares: Vec<f64> = classes.map(|(right, count)| right / count as f64).collect();
        Ok(Evaluation {
            accuracy: right.iter().sum::<f64>() / labels.classes.len() as f64,
            balanced_accuracy: shares.iter().sum::<f64>() / shares.len() as f64,
            confusion,
        })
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

fn likeliest(logits: ndarray::ArrayView1<f32>) -> Prediction {
    let class = (0..logits.len())
        .fold(0, |best, class| if logits[class] > logits[best] { class } else { best });
    let total: f32 = logits.iter().map(|logit| (logit - logits[class]).exp()).sum();
    Prediction { class, score: total.recip() }
}
