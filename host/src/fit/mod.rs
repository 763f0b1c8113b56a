//! Fitting a head on the features that the chip will compute. Each kind of head is one module.

mod folds;
mod linear;
mod softmax;
mod standard;
mod svm;

use retinula_kernel::Shape;
use serde::{Deserialize, Serialize};

use crate::data::{Images, Labels};
use crate::export::export;
use crate::math::random::Key;
use crate::model::Model;
use crate::network::Stage;
use crate::tensors::Tensors;
use crate::{Error, Result};

/// The most classes that a head tells apart.
pub const MAX_CLASSES: u64 = 10_000;

/// The kinds of head.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum HeadKind {
    /// Multinomial logistic regression.
    #[default]
    Linear,
    /// A support vector machine with a Gaussian kernel. It runs only on the host.
    Svm,
}

impl HeadKind {
    /// The name in files and on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Linear => "linear",
            Self::Svm => "svm",
        }
    }
}

/// A fitted head.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    /// Its kind.
    pub kind: HeadKind,
    /// The names of its outputs.
    pub classes: Vec<String>,
    /// Its weights.
    #[serde(skip)]
    pub tensors: Tensors,
}

impl Head {
    /// What the head computes from features of this shape.
    pub fn stage(&self, features: Shape) -> Result<Stage> {
        if self.classes.is_empty() {
            return Err(Error::Model("the head has no classes".into()));
        }
        match self.kind {
            HeadKind::Linear => linear::stage(self, features),
            HeadKind::Svm => svm::stage(self, features),
        }
    }
}

/// How to fit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// The kind of head.
    pub head: HeadKind,
    /// Decides which labelled images are held out.
    pub seed: u64,
    /// The linear head's L2 penalty, against the mean loss. If unset, held-out labels choose it.
    pub penalty: Option<f32>,
    /// The SVM's C, from 0.01 to 1000. If unset, cross-validation chooses it.
    pub cost: Option<f32>,
    /// The SVM's kernel is `exp(-gamma)` at the mean squared distance between two images. From
    /// 0.001 to 1000; if unset, cross-validation chooses it.
    pub gamma: Option<f32>,
}

/// What fitting found.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Report {
    /// The settings that were used.
    #[serde(flatten)]
    pub chosen: Chosen,
    /// The accuracy on held-out labels with those settings, if any were held out.
    pub validation_accuracy: Option<f64>,
}

/// The settings of a fitted head.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(untagged)]
#[allow(missing_docs, reason = "the fields are explained in `Options`")]
pub enum Chosen {
    Linear { penalty: f32 },
    Svm { cost: f32, gamma: f32, support_vectors: usize },
}

/// Gives the model a new head, for the classes that occur in `labels`.
pub fn fit(
    model: &mut Model,
    images: &Images,
    labels: &Labels,
    options: Options,
) -> Result<Report> {
    let labels = labels.without_empty_classes();
    Error::check_limit("classes", labels.names.len() as u64, MAX_CLASSES)?;
    if let [only] = &labels.names[..] {
        return Err(Error::Setting(format!(
            "all images are of the class `{only}`; a head needs two or more"
        )));
    }
    if options.penalty.is_some_and(|penalty| !penalty.is_normal() || penalty < 0.0) {
        return Err(Error::Setting("the penalty must be a number above 0".into()));
    }
    let (foreign, owner) = match options.head {
        HeadKind::Linear => (options.cost.or(options.gamma), "--cost and --gamma need --head svm"),
        HeadKind::Svm => (options.penalty, "--penalty needs --head linear"),
    };
    if foreign.is_some() {
        return Err(Error::Setting(owner.into()));
    }
    model.head = None;
    let network = model.network()?;
    if options.head == HeadKind::Svm {
        svm::check(&labels, network.output(), options)?;
    }
    let features = export(&network)?.features(images)?;
    let key = Key::new(options.seed).named("fit");
    let (tensors, report) = match options.head {
        HeadKind::Linear => linear::fit(&features, &labels, options.penalty, key),
        HeadKind::Svm => svm::fit(&features, &labels, options, key)?,
    };
    model.head = Some(Head { kind: options.head, classes: labels.names, tensors });
    Ok(report)
}
