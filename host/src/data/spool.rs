//! Images in a temporary file, for data that need not fit in memory.

use std::borrow::Cow;

use ndarray::Array2;
use retinula_kernel::Shape;

use super::{Images, Source, check_size};
use crate::files::Temporary;
use crate::{Result, math};

/// Collects images: in memory while they are few, and then on disk.
pub struct Spooler {
    shape: Shape,
    count: usize,
    most_held: usize,
    held: Vec<u8>,
    file: Option<Temporary>,
}

impl Spooler {
    /// Up to `most_held` bytes stay in memory.
    pub fn new(shape: Shape, most_held: usize) -> Self {
        Self { shape, count: 0, most_held, held: Vec::new(), file: None }
    }

    pub fn push(&mut self, images: &Images) -> Result<()> {
        assert_eq!(images.shape, self.shape);
        let bytes = math::flat(&images.bytes);
        self.count += images.len();
        if self.file.is_none() && self.held.len() + bytes.len() > self.most_held {
            self.file.insert(Temporary::new()?).append(&std::mem::take(&mut self.held))?;
        }
        match &mut self.file {
            Some(file) => file.append(bytes)?,
            None => self.held.extend_from_slice(bytes),
        }
        Ok(())
    }

    pub fn finish(self) -> Box<dyn Source> {
        let Self { shape, count, held, file, .. } = self;
        match file {
            Some(file) => Box::new(Spool { shape, count, file }),
            None => {
                let bytes = Array2::from_shape_vec((count, shape.values()), held);
                Box::new(Images { shape, bytes: bytes.expect("whole images") })
            }
        }
    }
}

struct Spool {
    shape: Shape,
    count: usize,
    file: Temporary,
}

impl Source for Spool {
    fn len(&self) -> usize {
        self.count
    }

    fn shape(&self) -> Shape {
        self.shape
    }

    fn fetch(&self, images: &[usize]) -> Result<Images> {
        assert!(images.iter().all(|&image| image < self.count), "an index past the last image");
        let size = self.shape.values();
        let mut bytes = Array2::zeros((images.len(), size));
        let mut rest = math::flat_mut(&mut bytes);
        for run in images.chunk_by(|a, b| a + 1 == *b) {
            let rows;
            (rows, rest) = rest.split_at_mut(run.len() * size);
            self.file.read_at(run[0] as u64 * size as u64, rows)?;
        }
        Ok(Images { shape: self.shape, bytes })
    }

    fn all(&self) -> Result<Cow<'_, Images>> {
        check_size("the images", self.count, self.shape.values())?;
        self.fetch(&Vec::from_iter(0..self.count)).map(Cow::Owned)
    }
}
