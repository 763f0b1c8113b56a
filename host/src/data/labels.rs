//! Class labels, and their matching to a model's classes.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use unicode_normalization::UnicodeNormalization;

use super::{Values, array, idx, npy, sheet};
use crate::math::random::Key;
use crate::{Error, Result, progress};

/// The class of each image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Labels {
    /// The classes' names: numbers in their order first, then other names alphabetically, unless
    /// the data set has an order of its own.
    pub names: Vec<String>,
    /// An index into `names` for each image.
    pub classes: Vec<usize>,
}

impl Labels {
    /// Labels from each image's class name.
    pub fn from_names(each: Vec<String>) -> Self {
        let each = Vec::from_iter(
            each.into_iter().map(|name| if name.is_ascii() { name } else { composed(&name) }),
        );
        let names: BTreeSet<_> = each.iter().map(|name| natural_key(name)).collect();
        let names: Vec<String> = names.into_iter().map(|(_, name)| name.to_owned()).collect();
        let indices: HashMap<_, _> = names.iter().zip(0..).collect();
        let classes = each.iter().map(|name| indices[name]).collect();
        Self { names, classes }
    }

    pub(super) fn from_numbers(each: &[i64]) -> Self {
        Self::from_names(each.iter().map(i64::to_string).collect())
    }

    /// Labels from whole numbers of shape (N) or (N, 1), or from one-hot rows.
    pub(super) fn from_values(values: &Values, path: &Path) -> Result<Self> {
        let values = values.to_doubles();
        if !matches!(values.ndim(), 1 | 2) {
            let shape = values.shape();
            return Err(Error::data(
                path,
                format!("the labels have shape {shape:?}; expected (N), (N, 1) or one-hot rows"),
            ));
        }
        let numbers = values.outer_iter().enumerate().map(|(image, row)| {
            let number = match row.len() {
                1 => Some(row.sum()).filter(|value| value.fract() == 0.0).map(|value| value as i64),
                _ if row.iter().filter(|&&value| value != 0.0).count() != 1 => None,
                _ => row.iter().position(|&value| value == 1.0).map(|index| index as i64),
            };
            number.ok_or_else(|| {
                Error::data(
                    path,
                    format!("label {image} is {row}; expected a whole number or a one-hot row"),
                )
            })
        });
        Ok(Self::from_numbers(&numbers.collect::<Result<Vec<_>>>()?))
    }

    /// Reads an array's labels from a `.npy` file, an IDX file, or a `column` of a text file.
    pub(super) fn read(path: &Path, column: Option<&str>) -> Result<Self> {
        let start = array::first_bytes(path)?;
        if start.starts_with(npy::MAGIC) {
            npy::read_labels(array::open(path)?, path)
        } else if idx::is_idx(&start) {
            Self::from_values(&idx::read(path)?, path)
        } else {
            sheet::labels::read(path, column)
        }
    }

    /// As [`Self::from_names`], for names from a file that may hold slips of typing, or measurements.
    pub(super) fn from_typed(each: Vec<String>, path: &Path) -> Result<Self> {
        let (labels, mut spellings) = (Self::from_names(each), HashMap::new());
        // Single letters may well be classes in both cases.
        for name in labels.names.iter().filter(|name| name.chars().count() > 2) {
            let loose = String::from_iter(name.trim_end_matches('.').nfkc()).to_lowercase();
            if let Some(other) = spellings.insert(loose, name) {
                let advice = "spell them alike, or less alike if they are two classes";
                return Err(Error::data(
                    path,
                    format!("it has both `{other}` and `{name}`; {advice}"),
                ));
            }
        }
        let fractions = labels.names.iter().filter(|name| {
            name.contains(['.', ',']) && name.replace(',', ".").parse::<f64>().is_ok()
        });
        match fractions.count() {
            0..=20 => Ok(labels),
            count => Err(Error::data(
                path,
                format!("{count} different fractions are measurements, not classes"),
            )),
        }
    }

    /// Gives numbered classes the names that their data set has for them.
    pub(super) fn rename(&mut self, names: &[&str], path: &Path) -> Result<()> {
        let numbers = self.names.iter().map(|number| {
            let known = number.parse().ok().filter(|&number: &usize| number < names.len());
            known.ok_or_else(|| {
                Error::data(
                    path,
                    format!("there are {} class names, but a label is {number}", names.len()),
                )
            })
        });
        let numbers = numbers.collect::<Result<Vec<_>>>()?;
        self.classes.iter_mut().for_each(|class| *class = numbers[*class]);
        self.names = names.iter().map(|&name| name.to_owned()).collect();
        Ok(())
    }

    /// The number of images in each class.
    pub fn counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.names.len()];
        self.classes.iter().for_each(|&class| counts[class] += 1);
        counts
    }

    /// For each class, whether it is one of those named. Fails on a name that is of no class.
    pub fn among(&self, wanted: &[String]) -> Result<Vec<bool>> {
        let wanted = Vec::from_iter(wanted.iter().map(|name| composed(name.trim())));
        if let Some(name) =
            wanted.iter().find(|&name| !self.names.iter().any(|known| known.trim() == name))
        {
            return Err(Error::Setting(format!(
                "there is no class `{name}`; the data has {}",
                self.listed()
            )));
        }
        Ok(self
            .names
            .iter()
            .map(|name| wanted.iter().any(|wanted| wanted == name.trim()))
            .collect())
    }

    /// The first images of these classes in the data at `path`. A limit takes from the classes in turn, so
    /// that it drops none.
    pub(super) fn of_classes(
        &self,
        classes: &[String],
        limit: Option<usize>,
        path: &Path,
    ) -> Result<Vec<usize>> {
        let (is_wanted, mut seen) = (self.among(classes)?, vec![0; self.names.len()]);
        let turns = self.classes.iter().zip(0..).filter(|&(&class, _)| is_wanted[class]);
        let mut turns = Vec::from_iter(turns.map(|(&class, image)| {
            seen[class] += 1;
            (seen[class], image)
        }));
        turns.sort_unstable();
        let mut images = Vec::from_iter(
            turns.into_iter().map(|(_, image)| image).take(limit.unwrap_or(usize::MAX)),
        );
        images.sort_unstable();
        if images.is_empty() {
            return Err(Error::data(path, "there are no images of these classes"));
        }
        Ok(images)
    }

    /// The error for data that should have some.
    pub fn missing(path: &Path) -> Error {
        Error::Unlabelled { path: path.to_owned() }
    }

    /// The first names, for a message.
    pub fn listed(&self) -> String {
        let count = self.names.len();
        self.names[..count.min(12)].join(", ") + if count > 12 { ", …" } else { "" }
    }

    /// The same labels, without the names that no image has.
    pub fn without_empty_classes(&self) -> Self {
        let counts = self.counts();
        let kept: Vec<usize> = (0..counts.len()).filter(|&class| counts[class] > 0).collect();
        Self {
            names: kept.iter().map(|&class| self.names[class].clone()).collect(),
            classes: self
                .classes
                .iter()
                .map(|class| kept.partition_point(|other| other < class))
                .collect(),
        }
    }

    /// The labels of these images.
    pub fn select(&self, images: &[usize]) -> Self {
        Self {
            names: self.names.clone(),
            classes: images.iter().map(|&image| self.classes[image]).collect(),
        }
    }

    /// Up to `count` images of each class, drawn at random and given in their order.
    pub fn draw(&self, count: usize, seed: u64) -> Vec<usize> {
        let mut images = Key::new(seed).named("labels").shuffled(self.classes.len());
        let mut drawn = vec![0; self.names.len()];
        images.retain(|&image| {
            drawn[self.classes[image]] += 1;
            drawn[self.classes[image]] <= count
        });
        images.sort_unstable();
        images
    }

    /// Splits the images in two: one in every `share` of each class, and the rest.
    pub fn hold_out(&self, share: usize) -> (Vec<usize>, Vec<usize>) {
        let mut seen = vec![0; self.names.len()];
        (0..self.classes.len()).partition(|&image| {
            seen[self.classes[image]] += 1;
            seen[self.classes[image]] % share == 2
        })
    }

    /// Each image's class as an index into a model's classes, matched by name. If one side has only
    /// the numbers 0, 1, 2… and the other a data set's own list of names, they are matched in order.
    pub fn indices_in(&self, model: &[String]) -> Result<Vec<usize>> {
        let is_counted = |names: &[String]| {
            names.iter().zip(0..).all(|(name, index)| *name == format!("{index}"))
        };
        let known: HashMap<_, _> = model.iter().map(|name| composed(name)).zip(0..).collect();
        // Alphabetical order may be an accident of sorting folders, and says nothing of any numbers.
        let is_ordered = |names: &[String]| !names.is_sorted_by_key(|name| natural_key(name));
        let are_numbered = is_counted(&self.names) && is_ordered(model)
            || is_ordered(&self.names) && is_counted(model);
        let are_known = self.names.iter().all(|name| known.contains_key(name));
        if are_numbered && !are_known && self.names.len() == model.len() {
            let (ours, theirs) = (&self.names[0], &model[0]);
            progress::note_once(format!(
                "matching classes by their order: `{ours}` is the model's `{theirs}`, and so on"
            ));
            return Ok(self.classes.clone());
        }
        let index = |&class: &usize| {
            let name = &self.names[class];
            known.get(name).copied().ok_or_else(|| {
                let shown = model[..model.len().min(20)].join(", ");
                Error::Setting(format!(
                    "the data has the class `{name}`, but the model's classes are {shown}"
                ))
            })
        };
        self.classes.iter().map(index).collect()
    }
}

/// A name with each accent joined to its letter, as it is typed. macOS may store them apart.
pub(super) fn composed(name: &str) -> String {
    name.nfc().collect()
}

/// Sorts whole numbers by value, before all other names.
pub(super) fn natural_key(name: &str) -> (i128, &str) {
    (name.parse::<i64>().map_or(i128::MAX, i128::from), name)
}
