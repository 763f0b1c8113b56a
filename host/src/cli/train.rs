use std::path::{Path, PathBuf};
use std::time::Instant;

use retinula::data::{self, Input, PART_BYTES, Source, Split};
use retinula::model::Model;
use retinula::recipe::{DEFAULT_SIZING, Recipe};
use retinula::{Result, progress, train};
use serde_json::json;

use super::Global;
use super::options::{Data, Resizing};

#[derive(clap::Args)]
pub struct Args {
    /// The model to write (.safetensors)
    #[arg(short, long, value_name = "MODEL")]
    output: PathBuf,
    /// A TOML file, or one of rbm, gaussian-rbm and dbn [default: chosen by the data's shape]
    #[arg(long, value_name = "NAME|FILE")]
    recipe: Option<PathBuf>,
    /// Go on from MODEL.checkpoint or, if there is none, from MODEL
    #[arg(long)]
    resume: bool,
    #[command(flatten)]
    resizing: Resizing,
    #[command(flatten)]
    data: Data,
}

impl Args {
    pub fn run(self, global: &Global) -> Result<()> {
        self.data.check_output(&self.output, self.recipe.as_deref().as_slice())?;
        let recipe = self.recipe.as_deref().map(Recipe::find).transpose()?;
        let checkpoint = self.output.with_added_extension("checkpoint");
        let resume = self.earlier_run(&checkpoint)?;

        let (images, input) = self.images(recipe.as_ref())?;
        let recipe = recipe.unwrap_or_else(|| Recipe::default_for(input.shape));

        let start = Instant::now();
        let options = train::Options { seed: global.seed, checkpoint: Some(&checkpoint), resume };
        let model = train::train(&*images, input, &recipe, options)?;
        let seconds = start.elapsed().as_secs_f64();
        model.save(&self.output)?;
        // There is no checkpoint after a short run.
        let _ = std::fs::remove_file(&checkpoint);

        let (count, features) = (images.len(), model.network()?.output().values());
        let error = model.layers.last().and_then(|layer| layer.errors.last());
        let error_text =
            error.map_or(String::new(), |error| format!(", reconstruction error {error:.4}"));
        global.print(
            format!("learned {features} features from {count} images of {} in {seconds:.1} s{error_text}", input.shape),
            json!({"images": count, "seconds": seconds, "ranks": 1, "reconstruction_error": error, "features": features}),
        )
    }

    fn images(&self, recipe: Option<&Recipe>) -> Result<(Box<dyn Source>, Input)> {
        let Data { data: path, reading } = &self.data;
        let sizing = self.resizing.or(recipe.map_or(DEFAULT_SIZING, Recipe::sizing));
        let mut options = reading.options(Split::Train, sizing);
        options.tile = options.tile.or(recipe.and_then(|recipe| recipe.tile));
        if recipe.is_some_and(Recipe::streams) {
            return data::stream(path, &options, reading.range, PART_BYTES);
        }
        let dataset = data::load(path, &options)?;
        let input = dataset.input(sizing, reading.range)?;
        Ok((Box::new(dataset.into_images(input, Some(input.range))?), input))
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
