use std::path::PathBuf;
use std::time::Instant;

use serde::Serialize;

use super::Global;
use super::options::{self, Data};
use crate::data::{Augmentation, Split};
use crate::fit::{self, Chosen, HeadKind};
use crate::model::Model;
use crate::{Error, Result};

#[derive(clap::Args)]
pub struct Args {
    /// A trained model (.safetensors)
    model: PathBuf,
    /// The model to write, which may be the same file
    #[arg(short, long, value_name = "MODEL")]
    output: PathBuf,
    /// The kind of head
    #[arg(long, default_value = "linear")]
    head: HeadKind,
    /// Use only this many images of each class, drawn with --seed
    #[arg(long, value_name = "N", value_parser = options::at_least_one)]
    labels_per_class: Option<usize>,
    /// Also learn from these images, whose labels are never read
    #[arg(long, value_name = "DATA", alias = "unlabeled")]
    unlabelled: Option<PathBuf>,
    /// The linear head's L2 penalty [default: chosen on held-out labels]
    #[arg(long)]
    penalty: Option<f32>,
    /// The SVM's C, the weight of the hinge loss [default: chosen by cross-validation]
    #[arg(long, value_name = "C")]
    cost: Option<f32>,
    /// How narrow the SVM's kernel is; 1 suits most data [default: chosen by cross-validation]
    #[arg(long, value_name = "G")]
    gamma: Option<f32>,
    /// The share of normal images on which the anomaly head may raise an alarm [default: 1%]
    #[arg(long, value_name = "RATE", value_parser = options::share)]
    false_alarms: Option<f64>,
    /// The typical normal images that the anomaly head keeps [default: up to 64, within 192K of flash]
    #[arg(long, value_name = "N", value_parser = options::at_least_one)]
    prototypes: Option<usize>,
    /// Also learn from the images mirrored left to right
    #[arg(long)]
    flip: bool,
    /// Also learn from the images moved by up to this many pixels
    #[arg(long, value_name = "PIXELS", default_value_t = 0)]
    shift: u32,
    #[command(flatten)]
    tuning: Tuning,
    #[command(flatten)]
    data: Data,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Fine-tuning")]
struct Tuning {
    /// Go on to train the head and the rbm layers under it by backpropagation
    #[arg(long)]
    fine_tune: bool,
    /// Change only this many of those layers, from the top
    #[arg(long, value_name = "N", requires = "fine_tune")]
    tune_layers: Option<usize>,
    /// Passes over the images [default: chosen on held-out labels]
    #[arg(long, value_name = "N", requires = "fine_tune")]
    epochs: Option<u32>,
    /// About how far one update moves a hidden unit's input [default: 0.05, or 0.3 from random]
    #[arg(long, value_name = "RATE", requires = "fine_tune")]
    learning_rate: Option<f32>,
    /// Start those layers and the head from random weights
    #[arg(long, requires = "fine_tune", conflicts_with = "penalty")]
    random_start: bool,
}

#[derive(Serialize)]
struct Fitted {
    images: usize,
    classes: usize,
    seconds: f64,
    #[serde(flatten)]
    report: fit::Report,
}

impl Args {
    pub fn run(self, global: &Global) -> Result<()> {
        self.data.check_output(&self.output, self.unlabelled.as_deref().as_slice())?;
        let mut model = Model::load(&self.model)?;
        let Self { head, penalty, cost, gamma, flip, shift, false_alarms, prototypes, .. } = self;
        let Tuning { fine_tune, tune_layers: layers, epochs, learning_rate, random_start } =
            self.tuning;
        let tuning =
            fine_tune.then_some(fit::Tuning { layers, epochs, learning_rate, random_start });
        let (seed, augmentation) = (global.seed, Augmentation { flip, shift });
        let read = |path| self.data.reading.unlabelled(path, model.input);
        let pool = self.unlabelled.as_deref().map(read).transpose()?;
        let unlabelled = pool.as_ref();
        let options = fit::Options {
            head,
            seed,
            penalty,
            cost,
            gamma,
            augmentation,
            tuning,
            unlabelled,
            false_alarms,
            prototypes,
        };
        options.check()?;

        let (images, labels) = match (head, self.labels_per_class) {
            (HeadKind::Anomaly, None) => {
                (self.data.normal_images(Split::Train, model.input)?, None)
            }
            (HeadKind::Anomaly, _) => {
                return Err(Error::Setting(
                    "an anomaly head takes no labels; --limit reads fewer images".into(),
                ));
            }
            (_, count) => {
                let (images, labels) =
                    self.data.drawn_images(Split::Train, model.input, count, seed)?;
                (images, Some(labels.without_empty_classes()))
            }
        };
        let start = Instant::now();
        let report = match &labels {
            Some(labels) => fit::fit(&mut model, &images, labels, options)?,
            None => fit::fit_normal(&mut model, &images, options)?,
        };
        let seconds = start.elapsed().as_secs_f64();
        model.save(&self.output)?;

        let (count, classes) = (images.len(), model.head.map_or(0, |head| head.classes.len()));
        let what = labels.map_or("what is normal".into(), |labels| {
            format!("{classes} classes ({})", labels.listed())
        });
        global.print(
            format!("fitted {what} on {count} images in {seconds:.1} s{}", details(report)),
            Fitted { images: count, classes, seconds, report },
        )
    }
}

fn details(fit::Report { chosen, validation_accuracy, .. }: fit::Report) -> String {
    let percent = |share: f64| format!("{:.2}%", 100.0 * share);
    let held_out = validation_accuracy
        .map_or(String::new(), |share| format!(", held-out accuracy {}", percent(share)));
    match chosen {
        Chosen::Linear { .. } | Chosen::Spread { unlabelled: 0, .. } => held_out,
        Chosen::Spread { unlabelled, spread_accuracy, .. } => {
            let spread = spread_accuracy
                .map(|share| format!(", held-out accuracy of the guesses {}", percent(share)));
            let alone =
                validation_accuracy.map(|share| format!(" (labels alone {})", percent(share)));
            format!(
                ", with {unlabelled} unlabelled{}{}",
                spread.unwrap_or_default(),
                alone.unwrap_or_default()
            )
        }
        Chosen::FineTuned { epochs, .. } => format!(", {epochs} epochs of fine-tuning{held_out}"),
        Chosen::Svm { cost, gamma, support_vectors } => {
            format!(", cost {cost}, gamma {gamma}, {support_vectors} support vectors{held_out}")
        }
        Chosen::Anomaly { false_alarms, prototypes } => {
            format!(
                ", {prototypes} prototypes, a threshold for {}% false alarms",
                (100.0 * false_alarms) as f32
            )
        }
    }
}
