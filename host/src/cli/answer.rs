//! The commands that ask a head, or a learned state, for its answers.

use std::io::{self, BufWriter, Read, Seek, Write};
use std::path::PathBuf;

use serde_json::json;

use super::Global;
use super::options::Data;
use crate::data::{Labels, Part, sheet};
use crate::evaluate::{Detection, Evaluation, percent};
use crate::files::printable;
use crate::infer::{AnyModel, Prediction};
use crate::learn::Learned;
use crate::progress::Bar;
use crate::{Error, Result, files};

/// The most bytes of answers that wait in memory. More go to a temporary file.
const HELD_ANSWERS: usize = 32 << 20;

#[derive(clap::Args)]
struct Answerer {
    /// A model with a head (.safetensors or .rtn)
    model: PathBuf,
    /// Answer with what a chip, or `retinula learn`, has learned on this .rtn model
    #[arg(long, value_name = "STATE")]
    state: Option<PathBuf>,
}

impl Answerer {
    fn load(&self, data: &mut Data) -> Result<AnyModel> {
        let model = match &self.state {
            Some(state) => AnyModel::Learned(Learned::load(&self.model, state)?),
            None => AnyModel::load(&self.model)?,
        };
        data.reading.clip_anomalies(&model);
        model.require_head().and_then(|()| model.into_predictor())
    }
}

#[derive(clap::Args)]
pub struct Eval {
    #[command(flatten)]
    answerer: Answerer,
    /// For anomalies: the classes that are normal, such as good or 0,1 [default: `normal`]
    #[arg(long, value_name = "CLASSES", value_delimiter = ',')]
    normal: Vec<String>,
    /// Also show how many images of each label went to each class
    #[arg(long)]
    confusion: bool,
    #[command(flatten)]
    data: Data,
}

impl Eval {
    pub fn run(mut self, global: &Global) -> Result<()> {
        let model = self.answerer.load(&mut self.data)?;
        let classes = model.classes();
        if self.confusion {
            Error::check_limit("classes in a confusion matrix", classes.len() as u64, 2000)?;
        }
        model.check_normal(&self.normal)?;
        let mut answers = Vec::new();
        let answer = |Part { first, images, .. }, bar: &Bar| {
            answers.truncate(first);
            answers.extend(
                model.predict_part(&images, bar)?.iter().map(|found| (found.class, found.score)),
            );
            Ok(())
        };
        let labels =
            self.data.each_input(&model, "predicting", |ask| ask.labelled = true, answer)?;
        let (images, mut labels) =
            (answers.len(), labels.ok_or_else(|| Labels::missing(&self.data.data))?);
        if model.map_shape().is_some() {
            labels = labels.against_normal(&self.normal)?;
        }
        let Evaluation { accuracy, balanced_accuracy, confusion, detection } =
            model.mark(&answers, &labels)?;

        let mut text = format!("accuracy {} on {images} images", percent(accuracy));
        if percent(balanced_accuracy) != percent(accuracy) {
            text += &format!(", balanced accuracy {}", percent(balanced_accuracy));
        }
        let mut json =
            json!({"images": images, "accuracy": accuracy, "balanced_accuracy": balanced_accuracy});
        if let Some(Detection { auc, false_alarms, detected }) = detection {
            let parts = [
                auc.map(|auc| format!("AUC {auc:.4}")),
                detected.map(|share| format!("{} of the anomalies detected", percent(share))),
                false_alarms.map(|share| format!("{} false alarms", percent(share))),
            ];
            text = format!(
                "on {images} images: {}",
                Vec::from_iter(parts.into_iter().flatten()).join(", ")
            );
            (json["auc"], json["false_alarms"], json["detected"]) =
                (json!(auc), json!(false_alarms), json!(detected));
        }
        if self.confusion {
            let count = |truth, found| confusion.get(&(truth, found)).copied().unwrap_or(0);
            let row = |truth| Vec::from_iter((0..classes.len()).map(|found| count(truth, found)));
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
    #[command(flatten)]
    answerer: Answerer,
    /// Write the answers as CSV, which a spreadsheet opens and --labels reads
    #[arg(short, long, value_name = "FILE.csv", conflicts_with = "json")]
    output: Option<PathBuf>,
    #[command(flatten)]
    data: Data,
}

impl Predict {
    pub fn run(mut self, global: &Global) -> Result<()> {
        let Answerer { model, state } = &self.answerer;
        let inputs = Vec::from_iter(state.iter().chain([model]).map(PathBuf::as_path));
        self.output.iter().try_for_each(|path| self.data.check_output(path, &inputs))?;
        let model = self.answerer.load(&mut self.data)?;
        let (classes, map_shape) = (model.classes(), model.map_shape());
        let line = |(source, Prediction { class, score, map }): (&String, _)| {
            let class: &String = &classes[class];
            if self.output.is_some() {
                return format!("{},{score:.4}", sheet::text_cells([&**source, class]));
            } else if !global.json {
                return format!("{}\t{}\t{score:.4}", printable(source), printable(class));
            }
            let mut json = json!({"source": source, "class": class, "score": score});
            if let Some(shape) = map_shape {
                json["map"] = json!(Vec::from_iter(map.chunks(shape.width as usize)));
            }
            json.to_string()
        };
        // Nothing is printed until all the data has proved sound.
        let (new, folder) =
            (|| BufWriter::new(tempfile::spooled_tempfile(HELD_ANSWERS)), std::env::temp_dir());
        let mut lines = new();
        let answer = |Part { first, images, sources, .. }, bar: &Bar| {
            if first == 0 {
                lines = new();
            }
            let mut answers = sources.iter().zip(model.predict_part(&images, bar)?).map(line);
            answers.try_for_each(|line| writeln!(lines, "{line}")).map_err(Error::io(&folder))
        };
        self.data.each_input(&model, "predicting", |ask| ask.sourced = true, answer)?;
        lines.rewind().map_err(Error::io(&folder))?;
        if let Some(path) = &self.output {
            // Without the byte order mark, Excel would not take the text for UTF-8.
            let mut table = "\u{FEFF}source,class,score\n".as_bytes().chain(lines.get_mut());
            return files::write_with(path, |file| {
                io::copy(&mut table, file).map(drop).map_err(Error::io(path))
            });
        }
        let printed = io::copy(lines.get_mut(), &mut io::stdout().lock());
        printed.map(drop).map_err(Error::io("standard output".as_ref()))
    }
}
