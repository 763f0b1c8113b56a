//! The commands that show what is inside either kind of model.

use std::path::{Path, PathBuf};

use ndarray::Array1;
use serde_json::json;

use super::Global;
use super::options::{Data, Reading};
use crate::data::{self, Images, Input, Part, Split, Values, npy};
use crate::infer::AnyModel;
use crate::model::Model;
use crate::progress::Bar;
use crate::{Error, Result, files, picture, progress};

#[derive(clap::Args)]
pub struct Features {
    /// A model (.safetensors or .rtn)
    model: PathBuf,
    /// The array to write, as 32-bit floats
    #[arg(short, long, value_name = "FILE.npy")]
    output: PathBuf,
    /// Also write each image's mean squared reconstruction error, in squared levels, as a chip computes
    /// it. This needs an rbm layer, or a cfa layer that reconstructs
    #[arg(long, value_name = "FILE.npy")]
    errors: Option<PathBuf>,
    /// Also write each image's free energy, in nats, as a chip computes it. This needs an rbm layer
    #[arg(long, value_name = "FILE.npy")]
    energies: Option<PathBuf>,
    #[command(flatten)]
    data: Data,
}

/// One number an image.
type Measure = fn(&AnyModel, &Images) -> Result<Array1<f32>>;

impl Features {
    pub fn run(self, global: &Global) -> Result<()> {
        let outputs = [&self.output].into_iter().chain(&self.errors).chain(&self.energies);
        files::check_distinct(outputs.map(PathBuf::as_path))?;
        self.data.check_output(&self.output, &[&self.model])?;
        let model = AnyModel::load(&self.model)?;
        let mut extras: Vec<(&PathBuf, Measure, Vec<f32>)> = Vec::new();
        for (path, measure) in [
            (&self.errors, AnyModel::reconstruction_errors as Measure),
            (&self.energies, AnyModel::free_energies),
        ] {
            path.iter().try_for_each(|path| self.data.check_output(path, &[&self.model]))?;
            extras.extend(path.as_ref().map(|path| (path, measure, Vec::new())));
        }

        let measurer = if extras.is_empty() { None } else { model.measurer()? };
        let features = model.feature_count();
        let count = npy::write_rows(&self.output, features, |rows| {
            let visit = |Part { first, images, .. }, bar: &Bar| {
                if first == 0 {
                    rows.restart()?;
                }
                for (_, measure, values) in &mut extras {
                    values.truncate(first);
                    values.extend(measure(measurer.as_ref().unwrap_or(&model), &images)?);
                }
                model.features(&images, bar, |values| rows.push(values))
            };
            self.data.each_input(&model, "computing features", |_| (), visit).map(drop)
        })?;
        for (path, _, values) in extras {
            npy::save(path, &Values::Floats(Array1::from(values).into_dyn()))?;
        }
        global.print(
            format!("wrote {features} features of {count} images"),
            json!({"images": count, "features": features}),
        )
    }
}

#[derive(clap::Args)]
pub struct Inspect {
    /// A model (.safetensors or .rtn)
    model: PathBuf,
    /// Also save a picture of the first layer's filters. This needs the float model
    #[arg(long, value_name = "FILE.png")]
    filters: Option<PathBuf>,
    /// Also save pictures of the layers and their whitening in this folder. This needs the float model
    #[arg(long, value_name = "DIR")]
    pictures: Option<PathBuf>,
    /// Images that those pictures show whitened, or coded and reconstructed
    #[arg(long, value_name = "DATA", requires = "pictures")]
    data: Option<PathBuf>,
    #[command(flatten)]
    reading: Reading,
}

impl Inspect {
    pub fn run(self, global: &Global) -> Result<()> {
        let model = AnyModel::load(&self.model)?;
        if let Some(path) = &self.filters {
            let inputs = self.data.as_deref().into_iter().chain(self.reading.labels());
            files::check_output(path, inputs.chain([&*self.model]))?;
            let AnyModel::Float(network) = &model else {
                return Err(Error::Setting(
                    "--filters needs the float model (.safetensors)".into(),
                ));
            };
            picture::save_filters(network, path)?;
        }
        if let Some(folder) = &self.pictures {
            let place = |path: &Path| path.canonicalize().ok();
            if self
                .data
                .as_deref()
                .and_then(place)
                .zip(place(folder))
                .is_some_and(|(data, folder)| folder.starts_with(data))
            {
                let folder = folder.display();
                return Err(Error::Setting(format!("{folder} is an input; choose another folder")));
            }
            let model = Model::load(&self.model)?;
            let images = self
                .data
                .as_deref()
                .map(|data| self.first_images(data, model.input))
                .transpose()?;
            for path in picture::save_layers(&model, images.as_ref(), folder)? {
                progress::note(format!("wrote {}", path.display()));
            }
        }
        let summary = model.summary()?;
        global.print(&summary, &summary)
    }

    fn first_images(&self, path: &Path, input: Input) -> Result<Images> {
        let mut options = self.reading.options(Split::Test, input.into());
        options.limit.get_or_insert(picture::MOST_IMAGES);
        data::load(path, &options)?.into_images(input, self.reading.range)
    }
}
