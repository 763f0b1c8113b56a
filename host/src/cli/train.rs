use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Instant;

use retinula::data::{self, Images, Input, PART_BYTES, Source, Split};
use retinula::model::Model;
use retinula::recipe::{DEFAULT_SIZING, Recipe};
use retinula::train::{HeldOut, Point};
use retinula::{Result, progress, train};
use serde_json::json;

use super::Global;
use super::options::{self, Data, Resizing};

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
    #[command(flatten)]
    resizing: Resizing,
    #[command(flatten)]
    data: Data,
}

impl Args {
    pub fn run(self, global: &Global) -> Result<()> {
        let others = Vec::from_iter(
            [&self.recipe, &self.held_out].into_iter().flatten().map(PathBuf::as_path),
        );
        self.data.check_output(&self.output, &others)?;
        let recipe = self.recipe.as_deref().map(Recipe::find).transpose()?;
        let checkpoint = self.output.with_added_extension("checkpoint");
        let resume = self.earlier_run(&checkpoint)?;

        let (images, input) = self.images(recipe.as_ref())?;
        let recipe = recipe.unwrap_or_else(|| Recipe::default_for(input.shape));

        let held_out =
            self.held_out.as_deref().map(|path| self.held_out(path, &recipe, input)).transpose()?;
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
        let options =
            train::Options { seed: global.seed, checkpoint: Some(&checkpoint), resume, held_out };
        let model = train::train(&*images, input, &recipe, options)?;
        let seconds = start.elapsed().as_secs_f64();
        model.save(&self.output)?;
        // There is no checkpoint after a short run.
        let _ = std::fs::remove_file(&checkpoint);

        let (count, features) = (images.len(), model.feature_count()?);
        let error = model.layers.last().and_then(|layer| layer.errors.last());
        let error_text =
            error.map_or(String::new(), |error| format!(", reconstruction error {error:.4}"));
        global.print(
            format!("learned {features} features from {count} images of {} in {seconds:.1} s{error_text}", input.shape),
            json!({"images": count, "seconds": seconds, "ranks": 1, "reconstruction_error": error, "features": features, "held_out": curve}),
        )
    }

    fn images(&self, recipe: Option<&Recipe>) -> Result<(Box<dyn Source>, Input)> {
        let Data { data: path, reading } = &self.data;
        let sizing = self.resizing.or(recipe.map_or(DEFAULT_SIZING, Recipe::sizing));
        let mut options = reading.options(Split::Train, sizing);
        options.tile = options.tile.or(recipe.and_then(|recipe| recipe.tile));
        if recipe.is_some_and(Recipe::streams) && options.classes.is_empty() {
            return data::stream(path, &options, reading.range, PART_BYTES);
        }
        let dataset = data::load(path, &options)?;
        let input = dataset.input(sizing, reading.range)?;
        Ok((Box::new(dataset.into_images(input, Some(input.range))?), input))
    }

    /// The test split if there is one, read as the training images are.
    fn held_out(&self, path: &Path, recipe: &Recipe, input: Input) -> Result<Images> {
        let reading = &self.data.reading;
        let options = reading.options(Split::Test, input.into());
        let (tile, limit) = (options.tile.or(recipe.tile), Some(self.held_out_limit));
        let options = data::Options { split: None, labels: None, tile, limit, ..options };
        data::load(path, &options)?.into_images(input, reading.range)
    }

    fn earlier_run(&self, checkpoint: &Path) -> Result<Option<Model>> {
        let found = [checkpoint, &self.output].into_iter().find(|path| path.exists());
        match (found, self.resume) {
            (Some(path), true) => {
                progress::note(format!("resuming from {}", path.display()));
                return Model::load_checkpoint(path).map(Some);
            }
            (None, true) => progress::note("there is nothing to resume, so training starts anew"),
            (Some(path), false) if path == checkpoint => {
                progress::note(format!(
                    "starting anew; --resume would go on from {}",
                    path.display()
                ));
            }
            _ => {}
        }
        Ok(None)
    }
}
