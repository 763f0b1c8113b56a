//! The commands that treat an RBM as a distribution.

use std::fmt::Write;
use std::path::PathBuf;

use ndarray::Axis;
use serde_json::json;

use super::Global;
use super::options::{self, Data};
use crate::boltzmann::{self, Annealing, Scores, Start};
use crate::data::{Split, Values, npy};
use crate::model::Model;
use crate::{Result, files, picture};

#[derive(clap::Args)]
pub struct Sample {
    /// A model that starts with an rbm or patch-rbm layer (.safetensors)
    model: PathBuf,
    /// The sheet to write
    #[arg(short, long, value_name = "FILE.png")]
    output: PathBuf,
    /// The number of samples
    #[arg(long, value_name = "N", default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    count: u32,
    /// Where the chains start
    #[arg(long, default_value = "data")]
    start: Start,
    /// The Gibbs steps for each [default: 100 from data, 2000 from noise]
    #[arg(long, value_name = "N", value_parser = options::at_least_one)]
    steps: Option<usize>,
}

impl Sample {
    pub fn run(self, global: &Global) -> Result<()> {
        files::check_output(&self.output, [&*self.model])?;
        let (model, count) = (Model::load(&self.model)?, self.count as usize);
        let samples = boltzmann::sample(&model, count, self.start, self.steps, global.seed)?;
        picture::rbm::save_samples(&samples, &self.output)?;
        let what = if samples.are_patches { "patches" } else { "images" };
        global.print(
            format!("drew {count} {what} of {}", samples.shape),
            json!({"images": count, "shape": samples.shape}),
        )
    }
}

#[derive(clap::Args)]
pub struct Score {
    /// A model with an rbm layer (.safetensors)
    model: PathBuf,
    /// Also write each image's scores as a row, in the order in which they are printed
    #[arg(short, long, value_name = "FILE.npy")]
    output: Option<PathBuf>,
    /// The layer to score, counted from 1
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = options::at_least_one)]
    layer: usize,
    /// Also estimate the log-likelihood, by annealed importance sampling
    #[arg(long)]
    likelihood: bool,
    /// Its independent runs
    #[arg(long, value_name = "N", default_value_t = 128, requires = "likelihood", value_parser = clap::value_parser!(u32).range(2..=100_000))]
    chains: u32,
    /// The Gibbs steps in each. Too few make the likelihood too high
    #[arg(long, value_name = "N", default_value_t = 10_000, requires = "likelihood", value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    #[command(flatten)]
    data: Data,
}

impl Score {
    pub fn run(self, global: &Global) -> Result<()> {
        self.output.iter().try_for_each(|path| self.data.check_output(path, &[&self.model]))?;
        let model = Model::load(&self.model)?;
        let images = self.data.images(Split::Test, model.input)?;
        let annealing = self
            .likelihood
            .then_some(Annealing { chains: self.chains as usize, steps: self.steps as usize });
        let Scores { free_energy, reconstruction_error, pseudo_likelihood, log_partition } =
            boltzmann::score(&model, self.layer - 1, &images, annealing, global.seed)?;
        let likelihood = log_partition.map(|found| -&free_energy - found.value);
        let columns = [
            ("free_energy", "free energy", Some(free_energy)),
            ("reconstruction_error", "reconstruction error", Some(reconstruction_error)),
            ("pseudo_likelihood", "pseudo-likelihood", pseudo_likelihood),
            ("log_likelihood", "log-likelihood", likelihood),
        ];

        let (mut text, mut json) =
            (format!("means of {} images", images.len()), json!({"images": images.len()}));
        for (key, name, scores) in &columns {
            let mean = scores.as_ref().and_then(|scores| scores.mean());
            json[key] = json!(mean);
            if let Some(mean) = mean {
                let digits = if *key == "reconstruction_error" { 5 } else { 2 };
                let _ = write!(text, "\n{name:<21}{mean:>12.digits$}");
            }
        }
        json["log_partition"] = json!(log_partition.map(|found| found.value));
        json["standard_error"] = json!(log_partition.map(|found| found.error));
        if let Some(found) = log_partition {
            let _ = write!(text, " ± {:.2}", found.error);
        }
        if let Some(path) = &self.output {
            let columns =
                Vec::from_iter(columns.iter().filter_map(|column| Some(column.2.as_ref()?.view())));
            let table = ndarray::stack(Axis(1), &columns)
                .expect("one value an image")
                .mapv(|score| score as f32);
            npy::save(path, &Values::Floats(table.as_standard_layout().into_owned().into_dyn()))?;
        }
        global.print(text, json)
    }
}
