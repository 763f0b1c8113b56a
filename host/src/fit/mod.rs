//! Fitting a head on the features that the chip will compute. Each kind of head is one module.

mod directions;
mod folds;
mod linear;
mod softmax;
mod standard;
mod svm;
mod table;
mod tune;

use std::time::Instant;

use retinula_kernel::Shape;
use serde::{Deserialize, Serialize};

use self::tune::Tuner;
pub use self::tune::Tuning;
use crate::data::{Augmentation, Images, Labels};
use crate::export::export;
use crate::layers::{Settings, rbm};
use crate::math::random::Key;
use crate::model::Model;
use crate::network::{Affine, Dense, Stage};
use crate::tensors::Tensors;
use crate::{Error, Result, progress};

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
    /// Its weights, and those of any layers that were fine-tuned with it.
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
            HeadKind::Linear => {
                Affine::load(&self.tensors, "", (self.classes.len(), features.values()))
                    .map(Stage::Linear)
            }
            HeadKind::Svm => svm::stage(self, features),
        }
    }

    /// Replaces the map of the layer at this index, if that was fine-tuned.
    pub(crate) fn retune(&self, layer: usize, dense: &mut Dense) -> Result<()> {
        if self.tensors.has(&format!("layer{layer}.weights")) {
            dense.affine =
                Affine::load(&self.tensors, &format!("layer{layer}."), dense.affine.weights.dim())?;
            dense.visible = None;
        }
        Ok(())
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
    /// The changed copies of the images that a linear head also learns from.
    pub augmentation: Augmentation,
    /// If set, a linear head and the layers under it go on to learn by backpropagation.
    pub tuning: Option<Tuning>,
}

/// What fitting found.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Report {
    /// The settings that were used.
    #[serde(flatten)]
    pub chosen: Chosen,
    /// The accuracy on held-out labels with those settings, if any were held out.
    pub validation_accuracy: Option<f64>,
    /// The part of the time that went into computing the images' features.
    pub feature_seconds: f64,
}

/// The settings of a fitted head.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(untagged)]
#[allow(missing_docs, reason = "the fields are explained in `Options`")]
pub enum Chosen {
    Linear { penalty: f32 },
    FineTuned { penalty: Option<f32>, layers: usize, epochs: u32 },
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
    let is_plain = options.penalty.is_none()
        && options.tuning.is_none()
        && options.augmentation == Augmentation::default();
    let (is_foreign, owner) = match options.head {
        HeadKind::Linear => {
            (options.cost.or(options.gamma).is_some(), "--cost and --gamma need --head svm")
        }
        HeadKind::Svm => {
            (!is_plain, "--penalty, --flip, --shift and --fine-tune need --head linear")
        }
    };
    if is_foreign {
        return Err(Error::Setting(owner.into()));
    }
    options.augmentation.check(images.shape)?;
    model.head = None;
    let key = Key::new(options.seed).named("fit");
    let (tensors, report) = match options.head {
        HeadKind::Linear => fit_linear(model, images, &labels, options, key)?,
        HeadKind::Svm => {
            let (start, network) = (Instant::now(), model.network()?);
            svm::check(&labels, network.output(), options)?;
            let features = export(&network)?.features(images)?;
            let feature_seconds = start.elapsed().as_secs_f64();
            let (tensors, report) = svm::fit(&features, &labels, options, key)?;
            (tensors, Report { feature_seconds, ..report })
        }
    };
    model.head = Some(Head { kind: options.head, classes: labels.names, tensors });
    Ok(report)
}

/// Fails if an RBM has ended its training with probabilities that bytes cannot tell apart. A head would
/// learn only their rounding.
fn check_resolution(model: &Model, deviation: f32) -> Result<()> {
    let top = model.layers.last().filter(|top| matches!(top.settings, Settings::Rbm(_)));
    let Some(top) = top.filter(|_| deviation < 1.0) else { return Ok(()) };
    let problem = format!(
        "layer {}'s features vary by only {deviation:.2} levels of a byte",
        model.layers.len()
    );
    if top.errors.len() < rbm::LEAST_EPOCHS {
        progress::note(format!("{problem}; train it for more epochs"));
        return Ok(());
    }
    let advice =
        "binary units learn little from low contrast, so train with visible = \"gaussian\"";
    Err(Error::Setting(format!("{problem}; {advice}")))
}

fn fit_linear(
    model: &Model,
    images: &Images,
    labels: &Labels,
    options: Options,
    key: Key,
) -> Result<(Tensors, Report)> {
    let (mut tensors, mut feature_seconds) = (Tensors::default(), 0.0);
    let mut regression = |trial| {
        let start = Instant::now();
        let features = linear::gather(&export(&model.network()?)?, images, options.augmentation)?;
        feature_seconds = start.elapsed().as_secs_f64();
        check_resolution(model, features.deviation())?;
        Ok::<_, Error>(linear::fit(features, labels, options.penalty, trial, key))
    };
    let Some(tuning) = options.tuning else {
        let linear::Fitted { affine, penalty, validation_accuracy, .. } = regression(None)?;
        affine.store(&mut tensors, "");
        return Ok((
            tensors,
            Report { chosen: Chosen::Linear { penalty }, validation_accuracy, feature_seconds },
        ));
    };

    let tuner =
        Tuner::new(model, images, labels, tuning, options.augmentation, key.named("tuning"))?;
    let split =
        folds::splits(labels, key.named("folds")).next().filter(|_| tuning.epochs.is_none());
    let start = (!tuning.random_start).then(|| regression(split.as_ref())).transpose()?;
    let (epochs, validation_accuracy) = match (tuning.epochs, &split) {
        (Some(epochs), _) => (epochs, None),
        (None, Some(split)) => {
            let (epochs, accuracy) =
                tuner.search(start.as_ref().and_then(|start| start.trial.clone()), split)?;
            (epochs, Some(accuracy))
        }
        (None, None) => {
            return Err(Error::Setting(
                "with one image a class, none can be held out; give --epochs".into(),
            ));
        }
    };
    let (penalty, head) = start.map(|start| (start.penalty, start.affine)).unzip();
    let mut layers = tuner.tune(head, epochs)?;
    layers.pop().expect("a head").store(&mut tensors, "");
    let chosen = Chosen::FineTuned { penalty, layers: layers.len(), epochs };
    for (layer, index) in layers.into_iter().zip(tuner.first..) {
        layer.store(&mut tensors, &format!("layer{index}."));
    }
    Ok((tensors, Report { chosen, validation_accuracy, feature_seconds }))
}
