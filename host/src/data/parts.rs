//! Reading data a part at a time, with the tiles, classes and labels that a whole load would have.

use std::path::Path;

use super::array::{self, Values, with_array};
use super::tiles::Cutter;
use super::{Dataset, Labels, Options, Parts, named, npy};
use crate::{Result, math};

pub type Visit<'a> = &'a mut dyn FnMut(Dataset) -> Result<()>;

/// Data that can be gone through more than once.
pub struct Reader<'a> {
    pub data: &'a Path,
    pub options: &'a Options,
    pub part_bytes: usize,
    /// Set if only some classes are wanted.
    selection: Option<Selection>,
}

struct Selection {
    /// The images of those classes, among all.
    images: Vec<usize>,
    labels: Labels,
    all: Kept,
}

/// Parts that are kept as long as they are few, to save reading them again.
pub struct Kept {
    /// `None` once they have been too many.
    pub parts: Option<Vec<Dataset>>,
    room: usize,
}

impl Kept {
    pub fn new(room: usize) -> Self {
        Self { parts: Some(Vec::new()), room }
    }

    pub fn push(&mut self, part: Dataset) {
        let bytes = with_array!(&part.values, array => size_of_val(math::flat(array)));
        match (self.room.checked_sub(bytes), &mut self.parts) {
            (Some(room), Some(parts)) => {
                self.room = room;
                parts.push(part);
            }
            _ => self.parts = None,
        }
    }
}

impl<'a> Reader<'a> {
    /// Labels may come after their images, so finding some classes takes a pass of its own.
    pub fn new(
        data: &'a Path,
        options: &'a Options,
        part_bytes: usize,
        memory: usize,
    ) -> Result<Self> {
        let mut reader = Self { data, options, part_bytes, selection: None };
        if !options.classes.is_empty() {
            let mut all = Kept::new(memory);
            let labels = each_part(data, &options.for_all_classes(), part_bytes, &mut |part| {
                all.push(part);
                Ok(())
            })?;
            let labels = labels.ok_or_else(|| Labels::missing(data))?;
            let images = labels.of_classes(&options.classes, options.limit, data)?;
            reader.selection = Some(Selection { labels: labels.select(&images), images, all });
        }
        Ok(reader)
    }

    /// Shows `visit` at least one part, and none that is empty. Gives the labels of all, if they are wanted and there.
    pub fn each(&self, visit: Visit) -> Result<Option<Labels>> {
        let Some(Selection { images, labels, all }) = &self.selection else {
            return each_part(self.data, self.options, self.part_bytes, visit);
        };
        let (mut rest, mut start) = (&images[..], 0);
        let mut select = |part: &Dataset| {
            let own = rest.split_off(..rest.partition_point(|&image| image < start + part.len()));
            let own = Vec::from_iter(own.into_iter().flatten().map(|image| image - start));
            start += part.len();
            if own.is_empty() {
                Ok(())
            } else {
                visit(Dataset { total: images.len(), ..part.select(&own) })
            }
        };
        match &all.parts {
            Some(parts) => parts.iter().try_for_each(select)?,
            None => {
                let options = self.options.for_all_classes();
                each_part(self.data, &options, self.part_bytes, &mut |part| select(&part))?;
            }
        }
        Ok(Some(labels.clone()))
    }
}

/// Each part of pictures has its own labels. One part of an array has those of all its images.
fn each_part(data: &Path, options: &Options, bytes: usize, visit: Visit) -> Result<Option<Labels>> {
    if options.wants_own_labels()
        && data.is_file()
        && array::first_bytes(data)?.starts_with(npy::MAGIC)
    {
        return Err(Labels::missing(data));
    }
    let is_named = named::find(data).is_some() && !data.exists();
    let (mut cutter, mut first) = (Cutter::new(options), 0);
    let (mut names, mut of_array, mut origins) = (Vec::new(), None, Vec::new());
    let mut take = |mut part: Dataset| {
        let is_array = part.files.is_empty();
        if let Some(path) = options.labels.as_ref().filter(|_| first == 0 && !part.is_of_files()) {
            part.set_labels(Labels::read(path, options.list_column(data))?, path)?;
        }
        match part.labels.take() {
            labels if is_array => of_array = labels.or(of_array.take()),
            Some(own) => names.extend(own.classes.iter().map(|&class| own.names[class].clone())),
            None if options.labelled => return Err(Labels::missing(data)),
            None => {}
        }
        if is_named {
            part.path = data.to_owned();
        }
        (part.first, first) = (first, first + part.len());
        let part = cutter.cut(part)?;
        if is_array && options.wants_labels() {
            origins.extend((0..part.len()).map(|image| part.first + part.origin(image).image));
        }
        if part.is_empty() { Ok(()) } else { visit(part) }
    };
    let last = super::read(data, options, &mut Parts { bytes, take: &mut take })?;
    take(last)?;
    let of_pictures = (!names.is_empty()).then(|| Labels::from_names(names));
    Ok(of_pictures.or(of_array.map(|labels| labels.select(&origins))))
}
