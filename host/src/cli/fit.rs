use std::path::PathBuf;
use std::time::Instant;

use retinula::data::{Augmentation, Split};
use retinula::fit::{self, Chosen, HeadKind};
use retinula::model::Model;
use retinula::{Result, progress};
use serde::Serialize;

use super::Global;
use super::options::{self, Data};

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
    /// The linear head's L2 penalty [default: chosen on held-out labels]
    #[arg(long)]
    penalty: Option<f32>,
    /// The SVM's C, the weight of the hinge loss [default: chosen by cross-validation]
    #[arg(long, value_name = "C")]
    cost: Option<f32>,
    /// How narrow the SVM's kernel is; 1 suits most data [default: chosen by cross-validation]
    #[arg(long, value_name = "G")]
    gamma: Option<f32>,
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
        self.data.check_output(&self.output, &[])?;
        let mut model = Model::load(&self.model)?;
        let (mut images, mut labels) = self.data.labelled_images(Split::Train, model.input)?;
        if let Some(count) = self.labels_per_class {
            let drawn = labels.draw(count, global.seed);
            (images, labels) = (images.select(&drawn), labels.select(&drawn));
            if labels.counts().iter().any(|&found| (1..count).contains(&found)) {
                progress::note(format!("some classes have fewer than {count} images"));
            }
        }

        let start = Instant::now();
        let Self { head, penalty, cost, gamma, flip, shift, .. } = self;
        let Tuning { fine_tune, tune_layers: layers, epochs, learning_rate, random_start } =
            self.tuning;
        let tuning =
            fine_tune.then_some(fit::Tuning { layers, epochs, learning_rate, random_start });
        let augmentation = Augmentation { flip, shift };
        let options =
            fit::Options { head, seed: global.seed, penalty, cost, gamma, augmentation, tuning };
        let report = fit::fit(&mut model, &images, &labels, options)?;
        let seconds = start.elapsed().as_secs_f64();
        model.save(&self.output)?;

        let names = model.head.map(|head| head.classes).unwrap_or_default();
        let (count, classes) = (images.len(), names.len());
        let shown = names[..classes.min(12)].join(", ") + if classes > 12 { ", …" } else { "" };
        let held_out = report
            .validation_accuracy
            .map_or(String::new(), |share| format!(", held-out accuracy {:.2}%", 100.0 * share));
        let chosen = match report.chosen {
            Chosen::Linear { .. } => String::new(),
            Chosen::FineTuned { epochs, .. } => format!(", {epochs} epochs of fine-tuning"),
            Chosen::Svm { cost, gamma, support_vectors } => {
                format!(", cost {cost}, gamma {gamma}, {support_vectors} support vectors")
            }
        };
        global.print(
            format!("fitted {classes} classes ({shown}) on {count} images in {seconds:.1} s{chosen}{held_out}"),
            Fitted { images: count, classes, seconds, report },
        )
    }
}
