//! The commands that take either kind of model.

use std::path::{Path, PathBuf};

use retinula::data::{self, Images, Input, Sizing, Split, Values, npy};
use retinula::infer::{AnyModel, Evaluation};
use retinula::model::Model;
use retinula::{Error, Result, files, picture, progress};
use serde_json::json;
use zerocopy::IntoBytes;

use super::Global;
use super::options::{Data, Reading};

#[derive(clap::Args)]
pub struct Eval {
    /// A model with a head (.safetensors or .rtn)
    model: PathBuf,
    /// Also show how many images of each label went to each class
    #[arg(long)]
    confusion: bool,
    #[command(flatten)]
    data: Data,
}

impl Eval {
    pub fn run(self, global: &Global) -> Result<()> {
        let model = AnyModel::load(&self.model)?;
        model.require_head()?;
        if self.confusion {
            Error::check_limit(
                "classes in a confusion matrix",
                model.classes().len() as u64,
                2000,
            )?;
        }
        let (images, labels) = self.data.labelled_images(Split::Test, model.input())?;
        let Evaluation { accuracy, balanced_accuracy, confusion } =
            model.evaluate(&images, &labels)?;
        let [plain, balanced] =
            [accuracy, balanced_accuracy].map(|share| format!("{:.2}%", 100.0 * share));
        let mut text = format!("accuracy {plain} on {} images", images.len());
        if balanced != plain {
            text += &format!(", balanced accuracy {balanced}");
        }
        let mut json = json!({"images": images.len(), "accuracy": accuracy, "balanced_accuracy": balanced_accuracy});
        if self.confusion {
            let classes = model.classes();
            let row = |truth| {
                Vec::from_iter(
                    (0..classes.len())
                        .map(|found| confusion.get(&(truth, found)).map_or(0, |&count| count)),
                )
            };
            let rows = Vec::from_iter((0..classes.len()).map(row));
            text += &confusion_table(&classes, &rows);
            (json["classes"], json["confusion"]) = (json!(classes), json!(rows));
        }
        global.print(text, json)
    }
}

/// One row a label, and one column a predicted class. Long names give way to numbers over the columns.
fn confusion_table(classes: &[String], rows: &[Vec<usize>]) -> String {
    let (mut names, length) =
        (Vec::from_iter(classes.iter().map(|name| printable(name))), |text: &String| {
            text.chars().count()
        });
    let mut heads = names.clone();
    if names.iter().any(|name| length(name) > 4) {
        heads = Vec::from_iter((0..names.len()).map(|number| format!("#{number}")));
        names =
            Vec::from_iter(heads.iter().zip(names).map(|(head, name)| format!("{head} {name}")));
    }
    let counts = rows.iter().map(|row| Vec::from_iter(row.iter().map(usize::to_string)));
    let lines = Vec::from_iter(
        [("predicted".to_owned(), heads)].into_iter().chain(names.into_iter().zip(counts)),
    );
    let margin = lines.iter().map(|(name, _)| length(name)).fold(0, usize::max);
    let width = 1 + lines.iter().flat_map(|(_, cells)| cells).map(length).fold(0, usize::max);
    let line = |(name, cells): &(String, Vec<String>)| {
        format!("\n{name:<margin$}")
            + &String::from_iter(cells.iter().map(|cell| format!("{cell:>width$}")))
    };
    "\n".to_owned() + &String::from_iter(lines.iter().map(line))
}

#[derive(clap::Args)]
pub struct Predict {
    /// A model with a head (.safetensors or .rtn)
    model: PathBuf,
    #[command(flatten)]
    data: Data,
}

impl Predict {
    pub fn run(self, global: &Global) -> Result<()> {
        let model = AnyModel::load(&self.model)?;
        model.require_head()?;
        let dataset = self.data.load(Split::Test, Sizing::from(model.input()))?;
        let (sources, classes) = (dataset.sources(), model.classes());
        let images = dataset.into_images(model.input(), self.data.reading.range)?;
        for (source, prediction) in sources.iter().zip(model.predict(&images)?) {
            let (class, score) = (&classes[prediction.class], prediction.score);
            global.print(
                format!("{}\t{}\t{score:.4}", printable(source), printable(class)),
                json!({"source": source, "class": class, "score": score}),
            )?;
        }
        Ok(())
    }
}

/// Keeps a name with a tab or a line break inside its column.
fn printable(name: &str) -> String {
    name.replace(char::is_control, "\u{FFFD}")
}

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

impl Features {
    pub fn run(self, global: &Global) -> Result<()> {
        let outputs = [&self.output].into_iter().chain(&self.errors).chain(&self.energies);
        files::check_distinct(outputs.map(PathBuf::as_path))?;
        self.data.check_output(&self.output, &[&self.model])?;
        let model = AnyModel::load(&self.model)?;
        let images = self.data.images(Split::Test, model.input())?;
        if let Some(path) = &self.errors {
            self.data.check_output(path, &[&self.model])?;
            npy::save(path, &Values::Floats(model.reconstruction_errors(&images)?.into_dyn()))?;
        }
        if let Some(path) = &self.energies {
            self.data.check_output(path, &[&self.model])?;
            npy::save(path, &Values::Floats(model.free_energies(&images)?.into_dyn()))?;
        }
        let (count, features) = (images.len(), model.feature_count());
        files::write_with(&self.output, |file| {
            npy::write_header(file, "<f4", &[count, features]).map_err(Error::io(&self.output))?;
            model.features(&images, |rows| {
                file.write_all(rows.as_bytes()).map_err(Error::io(&self.output))
            })
        })?;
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
            files::check_output(path, [&*self.model])?;
            let AnyModel::Float(network) = &model else {
                return Err(Error::Setting(
                    "--filters needs the float model (.safetensors)".into(),
                ));
            };
            picture::save_filters(network, path)?;
        }
        if let Some(folder) = &self.pictures {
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
