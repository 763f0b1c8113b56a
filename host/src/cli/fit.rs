use std::path::PathBuf;
use std::time::Instant;

use retinula::data::Split;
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
    #[command(flatten)]
    data: Data,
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
        let Self { head, penalty, cost, gamma, .. } = self;
        let options = fit::Options { head, seed: global.seed, penalty, cost, gamma };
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
