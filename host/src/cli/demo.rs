//! The whole job in one command.

use std::path::{Path, PathBuf};
use std::time::Instant;

use serde_json::json;

use super::options::{self, Reading};
use super::{Global, print_line};
use crate::data::{self, Dataset, Images, Input, Labels, Split, shapes};
use crate::export::export;
use crate::inspect::Summary;
use crate::recipe::{DEFAULT_SIZING, Recipe};
use crate::report::{Findings, Subject};
use crate::rtn::Rtn;
use crate::verify::{self, BOARDS, Board, BoardError, Report, Target};
use crate::{Error, Result, files, fit, picture, progress, train};

const GENERATED_IMAGES: usize = 7500;
/// Of data with no test split, one image in this many is kept for testing.
const TEST_SHARE: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// Labelled images [default: generated ones]
    #[arg(long)]
    data: Option<PathBuf>,
    /// The folder for the models, the picture and the report
    #[arg(short, long, value_name = "DIR", default_value = "retinula-demo")]
    output: PathBuf,
    /// Verify on this board; may be repeated [default: all with --data, else one]
    #[arg(long, value_parser = options::board())]
    board: Vec<&'static Board>,
    #[command(flatten)]
    reading: Reading,
}

struct Labelled {
    images: Images,
    labels: Labels,
}

impl Args {
    pub fn run(self, global: &Global) -> Result<()> {
        let start = Instant::now();
        let say = |step: &str, text: String| {
            let line = format!("{step:<8}{text}");
            if !global.json {
                return print_line(line);
            }
            progress::note(line);
            Ok(())
        };
        let [float_path, rtn_path, filters_path, page_path] =
            ["model.safetensors", "model.rtn", "filters.png", "report.html"]
                .map(|name| self.output.join(name));
        for output in [&float_path, &rtn_path, &filters_path, &page_path] {
            files::check_output(
                output,
                self.data.as_deref().into_iter().chain(self.reading.labels()),
            )?;
        }

        let (input, train, test) = self.data(global.seed)?;
        say(
            "data",
            format!(
                "{} training and {} test images of {}",
                train.images.len(),
                test.images.len(),
                input.shape
            ),
        )?;

        let options = train::Options { seed: global.seed, ..Default::default() };
        let mut model =
            train::train(&train.images, input, &Recipe::default_for(input.shape), options)?;
        say(
            "train",
            format!("{} features, learned without labels", model.network()?.output().values()),
        )?;

        fit::fit(
            &mut model,
            &train.images,
            &train.labels,
            fit::Options { seed: global.seed, ..Default::default() },
        )?;
        model.save(&float_path)?;
        let network = model.network()?;
        picture::save_filters(&network, &filters_path)?;
        say("fit", format!("a linear head for {} classes", network.classes.len()))?;

        let rtn = export(&network)?;
        rtn.save(&rtn_path)?;
        let summary = Summary::of(&rtn);
        say("export", summary.cost())?;

        let subject = Subject::load(&float_path)?;
        let findings = Findings::of_labelled(&subject, "test", &test.images, &test.labels)?;
        let [float, integer] = [findings.accuracy(), findings.integer_accuracy()]
            .map(|accuracy| accuracy.expect("a linear head, and labels of its classes"));
        say(
            "eval",
            format!(
                "accuracy {:.2}% in floats, {:.2}% in integers",
                100.0 * float,
                100.0 * integer
            ),
        )?;

        let (reports, skipped) = self.verify(&rtn, &test.images, |text| say("verify", text))?;
        files::write(&page_path, subject.page(Some(&findings))?.as_bytes())?;
        say(
            "files",
            [&float_path, &rtn_path, &filters_path, &page_path]
                .map(|path| path.display().to_string())
                .join(", "),
        )?;
        let seconds = start.elapsed().as_secs_f64();
        global.print(
            format!("done in {seconds:.0} s"),
            json!({"seconds": seconds, "float_accuracy": float, "accuracy": integer, "model": summary, "verify": reports, "skipped": skipped}),
        )?;
        reports
            .iter()
            .find_map(Report::failure)
            .map_or(Ok(()), |failure| Err(BoardError::Unproven(failure).into()))
    }

    /// The model's input, and the training and the test half.
    fn data(&self, seed: u64) -> Result<(Input, Labelled, Labelled)> {
        let sizing = DEFAULT_SIZING;
        let load = |path: &Path, split, sizing| {
            let options = data::Options {
                split: None,
                labelled: true,
                ..self.reading.options(split, sizing)
            };
            data::load(path, &options)
        };
        let first = match &self.data {
            Some(path) => load(path, Split::Train, sizing)?,
            None => shapes::generate(GENERATED_IMAGES, seed),
        };
        let input = first.input(sizing, self.reading.range)?;
        let prepare = |dataset: Dataset, range| {
            let (images, labels) = dataset.into_labelled_images(input, range)?;
            Ok::<_, Error>(Labelled { images, labels })
        };
        let first = prepare(first, Some(input.range))?;
        let second = self
            .data
            .as_deref()
            .map(|path| prepare(load(path, Split::Test, input.into())?, self.reading.range));
        if let Some(second) = second.transpose()?.filter(|second| second.images != first.images) {
            return Ok((input, first, second));
        }

        let (test, train): (Vec<_>, Vec<_>) = first.labels.hold_out(TEST_SHARE);
        if test.is_empty() {
            return Err(Error::Setting(
                "the demo needs two or more images of a class, to test on one".into(),
            ));
        }
        let part = |images| Labelled {
            images: first.images.select(images),
            labels: first.labels.select(images),
        };
        Ok((input, part(&train), part(&test)))
    }

    /// Verifies on the boards that can be run here, and says why not on the others. A board that was
    /// asked for by name is not skipped.
    fn verify(
        &self,
        rtn: &Rtn,
        images: &Images,
        say: impl Fn(String) -> Result<()>,
    ) -> Result<(Vec<Report>, Vec<String>)> {
        let is_quick = self.data.is_none() && self.board.is_empty();
        let mut boards =
            if self.board.is_empty() { BOARDS.iter().collect() } else { self.board.clone() };
        if is_quick {
            boards.sort_by_key(|board| (board.require_target().is_err(), board.name != "qemu-m4"));
            boards.truncate(1);
        }
        let count = images.len().min(if is_quick { 200 } else { 1000 });
        let images = images.select(&(0..count).collect::<Vec<_>>());

        let (mut reports, mut skipped) = (Vec::new(), Vec::new());
        for board in boards {
            let obstacles =
                match verify::verify(rtn, &images, Target::Emulated { board, image: None }, None) {
                    Err(Error::Board(BoardError::NotInstalled { .. })) if self.board.is_empty() => {
                        [board.require_emulator(), board.require_target()]
                            .into_iter()
                            .filter_map(Result::err)
                            .collect()
                    }
                    Err(Error::Board(error @ BoardError::TooLarge { .. }))
                        if self.board.is_empty() =>
                    {
                        vec![error]
                    }
                    report => {
                        say(reports.push_mut(report?).to_string())?;
                        continue;
                    }
                };
            for obstacle in obstacles {
                say(skipped.push_mut(format!("{} skipped: {obstacle}", board.name)).clone())?;
            }
        }
        Ok((reports, skipped))
    }
}
