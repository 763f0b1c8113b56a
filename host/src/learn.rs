//! Learning as a chip does, by the kernel's own code, and using what was learned.

use std::path::Path;

use ndarray::Axis;
use rayon::prelude::*;
pub use retinula_kernel::Goal;
use retinula_kernel::{Classes, Learner, Normal, Output};

use crate::data::{Images, Labels};
use crate::infer::Prediction;
use crate::math::flat;
use crate::network::Detector;
use crate::progress::Bar;
use crate::rtn::Rtn;
use crate::{Error, Result};

/// The prototypes of a normal, unless its buffer's length is given.
pub const PROTOTYPES: usize = 16;
/// The longest buffer to learn in.
const MAX_BUFFER: u64 = 1 << 28;
/// The images that one task judges.
const TASK_IMAGES: usize = 512;
/// The scratch buffers of the examples that are run at once.
const SCRATCH_BYTES: usize = 8 << 20;

/// Examples to learn from, in their order.
#[derive(Clone, Copy)]
pub struct Lesson<'a> {
    /// What is learned.
    pub goal: Goal,
    /// The examples.
    pub images: &'a Images,
    /// Their classes, which a normal does without.
    pub labels: Option<&'a Labels>,
    /// The length of the buffer. If unset, it holds all the classes, or [`PROTOTYPES`].
    pub buffer_bytes: Option<usize>,
}

impl Lesson<'_> {
    /// The length of the buffer, or why the model cannot take this lesson.
    pub(crate) fn buffer_bytes(&self, rtn: &Rtn) -> Result<usize> {
        let names = Vec::from_iter(
            self.labels.into_iter().flat_map(|labels| labels.without_empty_classes().names),
        );
        let (least, count) = (Normal::LEAST_EXAMPLES, self.images.len());
        let default = match self.goal {
            Goal::Normal { .. } if count < least as usize => {
                return Err(Error::Setting(format!(
                    "a normal needs {least} images or more, and there are {count}"
                )));
            }
            Goal::Normal { .. } => Normal::buffer_bytes(rtn.model(), PROTOTYPES),
            Goal::Classes => {
                if let Some(name) = names.iter().find(|name| name.len() > Classes::MAX_NAME) {
                    return Err(Error::Setting(format!(
                        "`{name}`: {}",
                        retinula_kernel::Error::BadName
                    )));
                }
                Classes::buffer_bytes(rtn.model(), names.len())?
            }
        };
        let bytes = self.buffer_bytes.unwrap_or(default);
        Error::check_limit("bytes to learn in", bytes as u64, MAX_BUFFER)?;
        if self.goal == Goal::Classes && bytes < default {
            let count = names.len();
            return Err(Error::Setting(format!(
                "{count} classes need {default} bytes to learn in, and there are {bytes}"
            )));
        }
        Ok(bytes)
    }

    /// The name of an example's class.
    pub(crate) fn name(&self, example: usize) -> &str {
        self.labels.map_or("", |labels| &labels.names[labels.classes[example]])
    }

    /// The state that a chip saves after this lesson.
    pub fn learn(&self, rtn: &Rtn) -> Result<Vec<u8>> {
        let (mut buffer, scratch) = (vec![0; self.buffer_bytes(rtn)?], rtn.scratch());
        let mut learner = Learner::new(rtn.model(), &mut buffer, self.goal)?;
        let bar = Bar::new("learning", self.images.len());
        // The examples are learned in their order, but can be run side by side.
        let count = (SCRATCH_BYTES / scratch.len().max(1)).clamp(1, TASK_IMAGES);
        let mut scratches = vec![scratch; count.min(self.images.len())];
        for (batch, rows) in self.images.bytes.axis_chunks_iter(Axis(0), count).enumerate() {
            let runs = scratches.par_iter_mut().zip(rows.outer_iter());
            let outputs = runs.map(|(scratch, pixels)| rtn.model().run(flat(&pixels), scratch));
            for (output, example) in outputs.collect::<Vec<_>>().into_iter().zip(batch * count..) {
                learner.learn(&output?, self.name(example))?;
            }
            bar.advance(rows.nrows());
        }
        Ok(learner.save().to_vec())
    }
}

/// An integer model, with a state that it has learned.
pub struct Learned {
    pub(crate) rtn: Rtn,
    state: Vec<u8>,
    pub(crate) classes: Vec<String>,
    pub(crate) is_normal: bool,
}

impl Learned {
    /// Checks that the state is whole, and the model's own.
    pub fn new(rtn: Rtn, mut state: Vec<u8>) -> Result<Self> {
        let (classes, is_normal) = match Learner::restore(rtn.model(), &mut state)? {
            Learner::Normal(_) => (Detector::classes(), true),
            Learner::Classes(learned) => {
                let own =
                    Vec::from_iter(rtn.model().class_names().filter(|_| !rtn.detects_anomalies()));
                let new = learned.names().filter(|name| !own.contains(name));
                (own.iter().copied().chain(new).map(str::to_owned).collect(), false)
            }
        };
        Ok(Self { rtn, state, classes, is_normal })
    }

    /// Reads both files.
    pub fn load(model: &Path, state: &Path) -> Result<Self> {
        let bytes = std::fs::read(state).map_err(Error::io(state))?;
        Self::new(Rtn::load(model)?, bytes).map_err(|error| Error::model_file(state, error))
    }

    pub(crate) fn predict(&self, images: &Images, bar: &Bar) -> Result<Vec<Prediction>> {
        let task = |rows: ndarray::ArrayView2<u8>| {
            let (mut state, mut scratch) = (self.state.clone(), self.rtn.scratch());
            let learner = Learner::restore(self.rtn.model(), &mut state)?;
            bar.advance(rows.nrows());
            let judge = |pixels: ndarray::ArrayView1<u8>| {
                self.judge(&learner, &self.rtn.model().run(flat(&pixels), &mut scratch)?)
            };
            rows.outer_iter().map(judge).collect()
        };
        let tasks = images.bytes.axis_chunks_iter(Axis(0), TASK_IMAGES).into_par_iter();
        Ok(tasks.map(task).collect::<Result<Vec<Vec<_>>>>()?.concat())
    }

    fn judge(&self, learner: &Learner, output: &Output) -> Result<Prediction> {
        let features = self.rtn.feature_shape();
        Ok(match learner {
            Learner::Normal(normal) => {
                normal.judge(output, &mut vec![0; features.pixels()])?.into()
            }
            Learner::Classes(classes) => {
                let found = classes.classify(output)?;
                // No export gives means to the classes of an anomaly head, which are not listed.
                let class = self.classes.iter().position(|name| name == found.name);
                let class = class.ok_or(retinula_kernel::Error::BadHeader)?;
                let score = (found.distance as f32 / features.values() as f32).sqrt();
                Prediction { class, score, map: Vec::new() }
            }
        })
    }
}
