use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Instant;

use serde_json::json;

use super::Global;
use super::options::{self, Data, Resizing};
use crate::data::{self, Images, Input, PART_BYTES, Source, Split};
use crate::model::Model;
use crate::ranks::Ranks;
use crate::recipe::{DEFAULT_SIZING, Recipe};
use crate::train::{HeldOut, Holding, Point};
use crate::{Error, Result, progress, train};

#[derive(clap::Args)]
pub struct Args {
    /// The model to write (.safetensors)
    #[arg(short, long, value_name = "MODEL")]
    output: PathBuf,
    /// A TOML file, or a built-in one such as rbm, dbn or cfa [default: chosen by the data's shape]
    #[arg(long, value_name = "NAME|FILE")]
    recipe: Option<PathBuf>,
    /// Go on from MODEL.checkpoint or, if there is none, from MODEL
    #[arg(long)]
    resume: bool,
    /// Report each cfa layer's reconstruction error on these images, after each epoch
    #[arg(long, value_name = "DATA")]
    held_out: Option<PathBuf>,
    /// Use at most this many of those
    #[arg(long, value_name = "N", default_value_t = 512, requires = "held_out", value_parser = options::at_least_one)]
    held_out_limit: usize,
    /// Keep up to this much of a layer's images in memory, and read more from disk [default: 256M]
    #[arg(long, value_name = "SIZE", value_parser = crate::budget::byte_count)]
    memory: Option<u64>,
    /// Under mpirun: how often the ranks hold each weight of an rbm layer [default: as looks faster]
    #[arg(long, value_name = "TIMES")]
    weights: Option<Holding>,
    #[command(flatten)]
    resizing: Resizing,
    #[command(flatten)]
    data: Data,
}

impl Args {
    pub fn run(self, global: &Global, ranks: Ranks) -> Result<()> {
        let others = Vec::from_iter(
            [&self.recipe, &self.held_out].into_iter().flatten().map(PathBuf::as_path),
        );
        let checkpoint = self.output.with_added_extension("checkpoint");
        for output in [&self.output, &checkpoint] {
            ranks.ask_first(|| self.data.check_output(output, &others))?;
        }
        let recipe = self.recipe.as_deref().map(Recipe::find).transpose()?;
        let resume = self.earlier_run(&checkpoint, ranks)?;

        let memory = self.memory.map(|bytes| bytes as usize);
        ranks.one_by_one(|| data::fetch(&self.data.data))?;
        let (images, input) = self.images(recipe.as_ref(), memory)?;
        let recipe = recipe.unwrap_or_else(|| Recipe::default_for(input.shape));

        let held_out = self
            .held_out
            .as_deref()
            .filter(|_| ranks.is_first())
            .map(|path| self.held_out(path, &recipe, input))
            .transpose()?;
        let curve = Mutex::new(Vec::new());
        let report = |point: Point| {
            let Point { layer, epoch, seconds, rmse, .. } = point;
            progress::note(format!(
                "layer {layer}, epoch {epoch}, {seconds:.2} s: held-out RMSE {rmse:.4}"
            ));
            curve.lock().expect("no panic while it is held").push(point);
        };
        let held_out = held_out.as_ref().map(|images| HeldOut { images, report: &report });

        let start = Instant::now();
        let (seed, holding) = (global.seed, self.weights);
        let options = train::Options {
            seed,
            checkpoint: Some(&checkpoint),
            resume,
            may_restart: !self.resume,
            held_out,
            memory,
            ranks,
            holding,
        };
        let model = train::train(&*images, input, &recipe, options).map_err(|error| match &self
            .recipe
        {
            Some(name) => Recipe::locate(error, name),
            None => error,
        })?;
        let seconds = start.elapsed().as_secs_f64();
        model.save_together(&self.output, ranks)?;
        let (sent, threads) = (ranks.traffic(), rayon::current_num_threads());
        if !ranks.is_first() {
            return Ok(());
        }
        // There is no checkpoint after a short run.
        let _ = std::fs::remove_file(&checkpoint);

        let (count, features) = (images.len(), model.feature_count()?);
        let error = model.layers.last().and_then(|layer| layer.errors.last());
        let error_text =
            error.map_or(String::new(), |error| format!(", reconstruction error {error:.4}"));
        let team = match ranks.count() {
            1 => String::new(),
            count => format!(
                " on {count} ranks of {threads} thread{}",
                if threads == 1 { "" } else { "s" }
            ),
        };
        global.print(
            format!("learned {features} features from {count} images of {} in {seconds:.1} s{team}{error_text}", input.shape),
            json!({"images": count, "seconds": seconds, "ranks": ranks.count(), "threads": threads, "sent_bytes": sent, "reconstruction_error": error, "features": features, "held_out": curve}),
        )
    }

    fn images(
        &self,
        recipe: Option<&Recipe>,
        memory: Option<usize>,
    ) -> Result<(Box<dyn Source>, Input)> {
        let Data { data: path, reading } = &self.data;
        let sizing = self.resizing.or(recipe.map_or(DEFAULT_SIZING, Recipe::sizing));
        let mut options = reading.options(Split::Train, sizing);
        options.tile = options.tile.or(recipe.and_then(|recipe| recipe.tile));
        options.memory =
            memory.or(Some(train::default_memory(recipe.is_some_and(Recipe::streams))));
        data::stream(path, &options, reading.range, PART_BYTES)
    }

    /// The test split if there is one, read as the training images are.
    fn held_out(&self, path: &Path, recipe: &Recipe, input: Input) -> Result<Images> {
        let reading = &self.data.reading;
        let options = reading.options(Split::Test, input.into());
        let (tile, limit) = (options.tile.or(recipe.tile), Some(self.held_out_limit));
        let options = data::Options { split: None, labels: None, tile, limit, ..options };
        data::load(path, &options)?.into_images(input, reading.range)
    }

    fn earlier_run(&self, checkpoint: &Path, ranks: Ranks) -> Result<Option<Model>> {
        let paths = [checkpoint, &self.output];
        let find = || Ok::<_, Error>((paths.iter().position(|path| path.exists()), self.resume));
        let (found, resume) = ranks.ask_first(find)?;
        match (found.map(|index| paths[index]), resume) {
            (Some(path), true) => {
                progress::note(format!("resuming from {}", path.display()));
                return Model::load_together(path, ranks).map(Some);
            }
            (None, true) => progress::note("there is nothing to resume, so training starts anew"),
            (Some(path), false) if path == checkpoint => {
                // Going on gives the same model, and starting anew would soon replace the checkpoint.
                progress::note(format!(
                    "found {}, from which the same job goes on",
                    path.display()
                ));
                return Ok(Model::load_together(path, ranks).ok());
            }
            _ => {}
        }
        Ok(None)
    }
}
