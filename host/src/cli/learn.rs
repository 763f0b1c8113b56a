//! Learning as a chip does, and the options of a lesson that `verify` shares.

use std::path::PathBuf;

use serde_json::json;

use super::Global;
use super::options::{self, Data};
use crate::data::{Images, Labels, Split};
use crate::fit::{FALSE_ALARMS, per_million};
use crate::learn::{Goal, Lesson};
use crate::rtn::Rtn;
use crate::{Error, Result, files};

/// What a chip can learn.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Subject {
    /// The classes of labelled images
    Classes,
    /// A new normal, from images that are all normal
    Normal,
}

#[derive(clap::Args)]
pub struct Settings {
    /// For classes: learn from only this many images of each, drawn with --seed
    #[arg(long, value_name = "N", value_parser = options::at_least_one)]
    pub labels_per_class: Option<usize>,
    /// For a normal: the share of normal images that may raise an alarm [default: 1%]
    #[arg(long, value_name = "RATE", value_parser = options::share)]
    pub false_alarms: Option<f64>,
    /// The length of the buffer to learn in, such as 32K [default: room for the classes, or for 16 prototypes]
    #[arg(long, value_name = "SIZE", value_parser = crate::budget::byte_count)]
    pub buffer: Option<u64>,
}

/// The examples of a lesson.
pub struct Examples {
    goal: Goal,
    images: Images,
    labels: Option<Labels>,
    buffer_bytes: Option<usize>,
}

impl Settings {
    pub fn examples(
        &self,
        subject: Subject,
        rtn: &Rtn,
        data: &Data,
        split: Split,
        seed: u64,
    ) -> Result<Examples> {
        let buffer_bytes = self.buffer.map(|bytes| bytes as usize);
        match (subject, self.labels_per_class, self.false_alarms) {
            (Subject::Classes, count, None) => {
                let (images, labels) = data.drawn_images(split, rtn.input(), count, seed)?;
                Ok(Examples { goal: Goal::Classes, images, labels: Some(labels), buffer_bytes })
            }
            (Subject::Normal, None, rate) => {
                let goal =
                    Goal::Normal { false_alarms: per_million(rate.unwrap_or(FALSE_ALARMS))? };
                Ok(Examples {
                    goal,
                    images: data.normal_images(split, rtn.input())?,
                    labels: None,
                    buffer_bytes,
                })
            }
            (Subject::Classes, ..) => {
                Err(Error::Setting("--false-alarms is for learning a normal".into()))
            }
            (Subject::Normal, ..) => {
                Err(Error::Setting("--labels-per-class is for learning classes".into()))
            }
        }
    }
}

impl Examples {
    pub fn lesson(&self) -> Lesson<'_> {
        let &Self { goal, ref images, ref labels, buffer_bytes } = self;
        Lesson { goal, images, labels: labels.as_ref(), buffer_bytes }
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// What to learn
    subject: Subject,
    /// The integer model
    #[arg(value_name = "FILE.rtn")]
    model: PathBuf,
    /// The state to write, which a chip can restore and `eval --state` reads
    #[arg(short, long, value_name = "STATE")]
    output: PathBuf,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    data: Data,
}

impl Args {
    pub fn run(self, global: &Global) -> Result<()> {
        self.data.check_output(&self.output, &[&self.model])?;
        let rtn = Rtn::load(&self.model)?;
        let examples =
            self.settings.examples(self.subject, &rtn, &self.data, Split::Train, global.seed)?;
        let state = examples.lesson().learn(&rtn)?;
        files::write(&self.output, &state)?;
        let (count, bytes) = (examples.images.len(), state.len());
        global.print(
            format!("learned from {count} images, in a state of {bytes} bytes"),
            json!({"images": count, "state_bytes": bytes}),
        )
    }
}
