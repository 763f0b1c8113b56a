//! Fitting a head on the features that the chip will compute. Each kind of head is one module.

mod anomaly;
mod basis;
mod directions;
mod folds;
mod imitate;
mod linear;
mod softmax;
mod spread;
mod standard;
mod svm;
mod table;
mod tune;

use std::time::Instant;

use retinula_kernel::Shape;
use serde::{Deserialize, Serialize};

pub use self::anomaly::{FALSE_ALARMS, per_million};
pub(crate) use self::anomaly::{fit as detector, most_prototypes};
pub(crate) use self::basis::{basis, most_basis_bytes};
pub(crate) use self::imitate::{class_shares, imitate};
use self::spread::Pool;
pub use self::spread::{MAX_PICKS, pick};
use self::tune::Tuner;
pub use self::tune::Tuning;
use crate::data::{Augmentation, Images, Labels};
use crate::export::export;
use crate::layers::{Settings, rbm};
use crate::math::random::Key;
use crate::model::Model;
use crate::network::{Affine, Dense, Detector, Stage};
use crate::rtn::Rtn;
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
    /// The distance from normal images. It needs no labels.
    Anomaly,
}

impl HeadKind {
    /// The name in files and on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Linear => "linear",
            Self::Svm => "svm",
            Self::Anomaly => "anomaly",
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
    /// The rate that an anomaly head was fitted for, unless that was [`FALSE_ALARMS`] by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub false_alarms: Option<f64>,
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
            HeadKind::Anomaly if self.classes == Detector::classes() => {
                Detector::load(&self.tensors, features).map(Stage::Anomaly)
            }
            HeadKind::Anomaly => Err(Error::Model("an anomaly head has other classes".into())),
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
pub struct Options<'a> {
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
    /// Images without labels, which a linear head also learns from.
    pub unlabelled: Option<&'a Images>,
    /// The share of normal images on which an anomaly head may raise an alarm. If unset, [`FALSE_ALARMS`].
    pub false_alarms: Option<f64>,
    /// The number of an anomaly head's prototypes. If unset, it follows from the size of the features.
    pub prototypes: Option<usize>,
}

impl Options<'_> {
    /// Fails if an option belongs to another kind of head, or is out of range.
    pub fn check(&self) -> Result<()> {
        let is_augmented = self.augmentation != Augmentation::default();
        let owners = [
            (self.penalty.is_some(), "--penalty", HeadKind::Linear),
            (is_augmented, "--flip or --shift", HeadKind::Linear),
            (self.tuning.is_some(), "--fine-tune", HeadKind::Linear),
            (self.unlabelled.is_some(), "--unlabelled", HeadKind::Linear),
            (self.cost.or(self.gamma).is_some(), "--cost or --gamma", HeadKind::Svm),
            (self.false_alarms.is_some(), "--false-alarms", HeadKind::Anomaly),
            (self.prototypes.is_some(), "--prototypes", HeadKind::Anomaly),
        ];
        let problem = match owners.iter().find(|&&(is_set, _, owner)| is_set && owner != self.head)
        {
            Some((_, option, owner)) => format!("{option} needs --head {}", owner.name()),
            None if self.penalty.is_some_and(|penalty| !penalty.is_normal() || penalty < 0.0) => {
                "the penalty must be a number above 0".into()
            }
            None if self.tuning.is_some() && self.unlabelled.is_some() => {
                "--fine-tune learns from the labels alone; leave it or --unlabelled out".into()
            }
            None => return Ok(()),
        };
        Err(Error::Setting(problem))
    }
}

/// What fitting found.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Report {
    /// The settings that were used.
    #[serde(flatten)]
    pub chosen: Chosen,
    /// The accuracy on held-out labels with those settings, if any were held out.
    pub validation_accuracy: Option<f64>,
    /// The part of the time that went into computing the labelled images' features.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub feature_seconds: Option<f64>,
}

/// The settings of a fitted head.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(untagged)]
#[allow(missing_docs, reason = "`docs/commands.md` explains the fields")]
pub enum Chosen {
    Linear { penalty: f32 },
    Spread { penalty: f32, unlabelled: usize, spread_accuracy: Option<f64> },
    Anomaly { false_alarms: f64, prototypes: usize },
    FineTuned { penalty: Option<f32>, layers: usize, epochs: u32 },
    Svm { cost: f32, gamma: f32, support_vectors: usize },
}

/// Gives the model an anomaly head, for which all these images are normal.
pub fn fit_normal(model: &mut Model, images: &Images, options: Options) -> Result<Report> {
    Options { head: HeadKind::Anomaly, ..options }.check()?;
    model.head = None;
    let rtn = export(&model.network()?)?;
    let detector = anomaly::fit(&rtn, images, options, Key::new(options.seed).named("fit"))?;
    let classes = Detector::classes();
    let (kind, false_alarms) = (HeadKind::Anomaly, options.false_alarms);
    model.head = Some(Head { kind, classes, false_alarms, tensors: detector.tensors() });
    let false_alarms = false_alarms.unwrap_or(FALSE_ALARMS);
    let chosen = Chosen::Anomaly { false_alarms, prototypes: detector.prototypes.nrows() };
    Ok(Report { chosen, validation_accuracy: None, feature_seconds: None })
}

/// Gives the model a new head, for the classes that occur in `labels`.
pub fn fit(
    model: &mut Model,
    images: &Images,
    labels: &Labels,
    options: Options,
) -> Result<Report> {
    if options.head == HeadKind::Anomaly {
        return fit_normal(model, images, options);
    }
    options.check()?;
    let labels = labels.without_empty_classes();
    Error::check_limit("classes", labels.names.len() as u64, MAX_CLASSES)?;
    if let [only] = &labels.names[..] {
        return Err(Error::Setting(format!(
            "all images are of the class `{only}`; a head needs two or more"
        )));
    }
    options.augmentation.check(images.shape)?;
    model.head = None;
    let key = Key::new(options.seed).named("fit");
    let (tensors, report) = match options.head {
        HeadKind::Svm => {
            let (start, network) = (Instant::now(), model.network()?);
            svm::check(&labels, network.output(), options)?;
            let features = export(&network)?.features(images)?;
            let feature_seconds = Some(start.elapsed().as_secs_f64());
            let (tensors, report) = svm::fit(&features, &labels, options, key)?;
            (tensors, Report { feature_seconds, ..report })
        }
        _ => fit_linear(model, images, &labels, options, key)?,
    };
    model.head =
        Some(Head { kind: options.head, classes: labels.names, false_alarms: None, tensors });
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
    let (mut tensors, mut feature_seconds) = (Tensors::default(), None);
    let mut regression = |rtn: &Rtn, trials| {
        let start = Instant::now();
        let features = linear::gather(rtn, images, options.augmentation)?;
        feature_seconds = Some(start.elapsed().as_secs_f64());
        check_resolution(model, features.deviation())?;
        Ok::<_, Error>(linear::fit(features, labels, options.penalty, trials, key))
    };
    let chip = || export(&model.network()?);
    let Some(tuning) = options.tuning else {
        let pool = options.unlabelled.map(|pool| Pool::new(pool, images, labels)).transpose()?;
        let rtn = chip()?;
        let plain = regression(&rtn, if pool.is_some() { folds::FOLDS } else { 0 })?;
        let (penalty, validation_accuracy) = (plain.penalty, plain.validation_accuracy);
        let (affine, chosen) = match pool {
            None => (plain.affine, Chosen::Linear { penalty }),
            Some(pool) => {
                let spread = pool.fit(&rtn, &plain, options.augmentation, key)?;
                let unlabelled = if spread.is_some() { pool.len() } else { 0 };
                let (affine, spread_accuracy) = spread.unwrap_or((plain.affine, None));
                (affine, Chosen::Spread { penalty, unlabelled, spread_accuracy })
            }
        };
        affine.store(&mut tensors, "");
        return Ok((tensors, Report { chosen, validation_accuracy, feature_seconds }));
    };

    let tuner =
        Tuner::new(model, images, labels, tuning, options.augmentation, key.named("tuning"))?;
    let split =
        folds::splits(labels, key.named("folds")).next().filter(|_| tuning.epochs.is_none());
    let start =
        (!tuning.random_start).then(|| regression(&chip()?, split.is_some().into())).transpose()?;
    let (epochs, validation_accuracy) = match (tuning.epochs, &split) {
        (Some(epochs), _) => (epochs, None),
        (None, Some(split)) => {
            let (epochs, accuracy) =
                tuner.search(start.as_ref().map(|start| start.trials[0].1.clone()), split)?;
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
