//! Running a model on all images, and keeping the few that a page shows.

use std::collections::BTreeMap;
use std::iter::zip;
use std::path::Path;

use ndarray::Array2;

use super::Subject;
use super::html::file_name;
use crate::data::{Images, Labels, Part};
use crate::evaluate::Evaluation;
use crate::progress::Bar;
use crate::{Error, Result, math, progress};

/// The most bytes of images that are held, so that they need not be read again.
const HELD_BYTES: usize = 64 << 20;
/// The limits of the sample on which layers are measured. It still has a few images if there are
/// any.
const SAMPLE_IMAGES: usize = 500;
const SAMPLE_BYTES: usize = 32 << 20;
const SAMPLE_MACS: u64 = 1 << 33;
/// The images that are shown for their answers.
const EXHIBITS: usize = 24;

/// What takes the parts of some data, with the bar that counts their images.
pub type Visit<'a> = &'a mut dyn FnMut(Part, &Bar) -> Result<()>;

/// Goes through some data as [`each_input`](crate::data::each_input) does, with the images' sources
/// and, if the flag is set, their labels.
pub type Read<'a> = &'a dyn Fn(bool, Visit) -> Result<Option<Labels>>;

/// What a model made of some images.
pub struct Findings {
    pub(super) name: String,
    images: usize,
    /// Each image's class and score. Empty without a head.
    pub(super) answers: Vec<(usize, f32)>,
    /// Each image's class in integers, for a float model with a linear head.
    pub(super) on_chip: Vec<usize>,
    /// The answers against the labels, or why they cannot be compared.
    pub(super) marks: Result<Marks, String>,
    /// Spread evenly over all.
    pub(super) sample: Images,
    /// The strangest images, the worst mistakes or the least sure answers, each with its source.
    pub(super) exhibits: Vec<(usize, String)>,
    pub(super) exhibit_images: Images,
}

pub(super) struct Marks {
    /// Each image's label, as one of the model's classes.
    pub truths: Vec<usize>,
    pub evaluation: Evaluation,
}

/// What one pass over the data gives.
#[derive(Default)]
struct Pass {
    images: usize,
    answers: Vec<(usize, f32)>,
    on_chip: Vec<usize>,
    /// All parts, unless they are too large.
    held: Vec<Part>,
}

impl Findings {
    /// Runs the model on the data at `path`. For anomalies, `normal` names the normal classes.
    /// Large data is read twice, and never held.
    pub fn gather(subject: &Subject, path: &Path, normal: &[String], read: Read) -> Result<Self> {
        subject.model.check_normal(normal)?;
        let mut pass = Pass::default();
        let mut visit = |part, bar: &Bar| pass.add(subject, part, bar);
        let labels = match read(subject.summary.head.is_some(), &mut visit) {
            Err(Error::Unlabelled { .. }) => read(false, &mut visit)?,
            labels => labels?,
        };
        let labels = labels.ok_or_else(|| Labels::missing(Path::new(&file_name(path))));
        let marks = match labels.and_then(|labels| mark(subject, &pass.answers, labels, normal)) {
            Err(error) if !normal.is_empty() => return Err(error),
            marks => marks.map_err(|error| error.to_string()),
        };
        if let (Err(reason), Some(_)) = (&marks, &subject.summary.head) {
            progress::note(format!("the answers are not marked: {reason}"));
        }

        let sample = math::spread(pass.images, sample_size(subject));
        let exhibits = exhibits(subject, &pass.answers, marks.as_ref().ok());
        let picked = pass.pick(sample.iter().chain(&exhibits).copied(), path, read)?;
        let shape = subject.summary.input;
        let images = |chosen: &[usize]| {
            let bytes = chosen.iter().flat_map(|image| &picked[image].1).copied().collect();
            let bytes = Array2::from_shape_vec((chosen.len(), shape.values()), bytes);
            Images { shape, bytes: bytes.expect("whole images") }
        };
        Ok(Self {
            name: file_name(path),
            images: pass.images,
            answers: pass.answers,
            on_chip: pass.on_chip,
            marks,
            sample: images(&sample),
            exhibit_images: images(&exhibits),
            exhibits: exhibits.iter().map(|image| (*image, picked[image].0.clone())).collect(),
        })
    }

    /// As [`Self::gather`], for images that are in memory. It fails unless the labels suit the
    /// head.
    pub fn of_labelled(
        subject: &Subject,
        name: &str,
        images: &Images,
        labels: &Labels,
    ) -> Result<Self> {
        let findings = Self::gather(subject, name.as_ref(), &[], &|_, visit| {
            let sources = (0..images.len()).map(|image| format!("{name}#{image}")).collect();
            let part = Part { first: 0, expected: images.len(), images: images.clone(), sources };
            visit(part, &Bar::new("predicting", images.len())).map(|()| Some(labels.clone()))
        })?;
        findings.marks.as_ref().map_err(|reason| Error::Setting(reason.clone()))?;
        Ok(findings)
    }

    /// The number of images.
    pub fn images(&self) -> usize {
        self.images
    }

    /// The answers against the labels, if there are both.
    pub fn evaluation(&self) -> Option<&Evaluation> {
        self.marks.as_ref().ok().map(|marks| &marks.evaluation)
    }

    /// The share of answers that are right.
    pub fn accuracy(&self) -> Option<f64> {
        self.evaluation().map(|evaluation| evaluation.accuracy)
    }

    /// For a float model with a linear head, that share once it is exported.
    pub fn integer_accuracy(&self) -> Option<f64> {
        self.share_on_chip(self.marks.as_ref().ok()?.truths.iter().copied())
    }

    /// The share of images for which the integer twin gives these classes.
    pub(super) fn share_on_chip(&self, classes: impl Iterator<Item = usize>) -> Option<f64> {
        let same = zip(&self.on_chip, classes).filter(|(found, class)| *found == class).count();
        (!self.on_chip.is_empty()).then(|| same as f64 / self.images as f64)
    }
}

impl Pass {
    fn add(&mut self, subject: &Subject, part: Part, bar: &Bar) -> Result<()> {
        if part.first == 0 {
            *self = Self::default();
        }
        let (images, head) = (&part.images, subject.summary.head.as_ref());
        match head {
            Some(_) => {
                let answers = subject.model.predict_part(images, bar)?;
                self.answers.extend(answers.iter().map(|found| (found.class, found.score)));
            }
            None => bar.advance(images.len()),
        }
        if subject.trained.is_some() && head.is_some_and(|head| head.steps == ["linear"]) {
            let classes = subject.rtn.map(images.bytes.view(), |output| output.class())?;
            self.on_chip.extend(classes.into_iter().flatten());
        }
        self.images += images.len();
        match self.images * (images.shape.values() + size_of::<String>()) <= HELD_BYTES {
            true => self.held.push(part),
            false => self.held.clear(),
        }
        Ok(())
    }

    /// The source and the bytes of some images.
    fn pick(
        &mut self,
        wanted: impl Iterator<Item = usize>,
        path: &Path,
        read: Read,
    ) -> Result<BTreeMap<usize, (String, Vec<u8>)>> {
        let mut picked = BTreeMap::from_iter(wanted.map(|image| (image, Default::default())));
        let mut end = 0;
        let mut take = |Part { first, images, sources, .. }| {
            end = first + images.len();
            for (image, slot) in picked.range_mut(first..end) {
                *slot = (sources[image - first].clone(), images.bytes.row(image - first).to_vec());
            }
        };
        if self.held.is_empty() {
            read(false, &mut |part, bar| {
                bar.advance(part.images.len());
                take(part);
                Ok(())
            })?;
        }
        self.held.drain(..).for_each(take);
        if end != self.images {
            return Err(Error::data(path, "the data changed while it was being read"));
        }
        Ok(picked)
    }
}

fn mark(
    Subject { model, summary, .. }: &Subject,
    answers: &[(usize, f32)],
    labels: Labels,
    normal: &[String],
) -> Result<Marks> {
    model.require_head()?;
    let labels = if model.map_shape().is_some() { labels.against_normal(normal)? } else { labels };
    let (truths, evaluation) =
        (labels.indices_in(&summary.classes)?, model.mark(answers, &labels)?);
    Ok(Marks { truths, evaluation })
}

fn sample_size(Subject { summary, .. }: &Subject) -> usize {
    let affordable = (SAMPLE_MACS / summary.macs.max(1)).min(SAMPLE_IMAGES as u64) as usize;
    affordable.min(SAMPLE_BYTES / summary.input.values()).max(4)
}

fn exhibits(subject: &Subject, answers: &[(usize, f32)], marks: Option<&Marks>) -> Vec<usize> {
    let mut images = Vec::from_iter(0..answers.len());
    let sign = match marks {
        _ if subject.model.map_shape().is_some() => -1.0,
        Some(Marks { truths, .. }) => {
            images.retain(|&image| answers[image].0 != truths[image]);
            -1.0
        }
        None => 1.0,
    };
    images.sort_by(|&a, &b| (sign * answers[a].1).total_cmp(&(sign * answers[b].1)));
    images.truncate(EXHIBITS);
    images
}
