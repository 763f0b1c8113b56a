use std::path::PathBuf;
use std::time::Instant;

use retinula::data::Split;
use retinula::fit::{self, HeadKind};
use retinula::model::Model;
use retinula::{Result, progress};
use serde_json::json;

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
    /// The L2 penalty [default: chosen on held-out labels]
    #[arg(long)]
    penalty: Option<f32>,
    #[command(flatten)]
    data: Data,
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
        let options = fit::Options { head: self.head, seed: global.seed, penalty: self.penalty };
        let fit::Report { penalty, validation_accuracy } =
            fit::fit(&mut model, &images, &labels, options)?;
        let seconds = start.elapsed().as_secs_f64();
        model.save(&self.output)?;

        let names = model.head.map(|head| head.classes).unwrap_or_default();
        let (count, classes) = (images.len(), names.len());
        let shown = names[..classes.min(12)].join(", ") + if classes > 12 { ", …" } else { "" };
        let held_out = validation_accuracy
            .map_or(String::new(), |share| format!(", held-out accuracy {:.2}%", 100.0 * share));
        global.print(
            format!("fitted {classes} classes ({shown}) on {count} images in {seconds:.1} s{held_out}"),
            json!({"images": count, "classes": classes, "seconds": seconds, "penalty": penalty, "validation_accuracy": validation_accuracy}),
        )
    }
}
