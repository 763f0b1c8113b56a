//! Images in a file, for data that need not fit in memory.

use std::path::Path;

use crc32fast::Hasher;
use ndarray::Array2;
use retinula_kernel::Shape;

use super::{Images, Source};
use crate::files::DataFile;
use crate::{Result, math};

/// Collects images: in memory while they are few, and then on disk.
pub struct Spooler {
    shape: Shape,
    count: usize,
    most_held: usize,
    held: Vec<u8>,
    file: Option<DataFile>,
    /// Where the images start, if the file has them already.
    start: Option<u64>,
    crc: Hasher,
}

impl Spooler {
    /// Up to `most_held` bytes stay in memory.
    pub fn new(shape: Shape, most_held: usize) -> Self {
        Self {
            shape,
            count: 0,
            most_held,
            held: Vec::new(),
            file: None,
            start: None,
            crc: Hasher::new(),
        }
    }

    /// For images that lie in a file from this byte on, and so need no copy.
    pub fn in_place(shape: Shape, path: &Path, start: u64) -> Result<Self> {
        Ok(Self { file: Some(DataFile::open(path)?), start: Some(start), ..Self::new(shape, 0) })
    }

    pub fn push(&mut self, images: &Images) -> Result<()> {
        assert_eq!(images.shape, self.shape);
        let bytes = math::flat(&images.bytes);
        self.count += images.len();
        if self.file.is_none() && self.held.len() + bytes.len() > self.most_held {
            self.crc.update(&self.held);
            self.file.insert(DataFile::temporary()?).append(&std::mem::take(&mut self.held))?;
        }
        let Some(file) = &mut self.file else {
            self.held.extend_from_slice(bytes);
            return Ok(());
        };
        self.crc.update(bytes);
        if self.start.is_some() { Ok(()) } else { file.append(bytes) }
    }

    pub fn finish(self) -> Box<dyn Source> {
        let Self { shape, count, held, file, start, crc, .. } = self;
        match file {
            Some(file) => Box::new(Spool {
                shape,
                count,
                file,
                start: start.unwrap_or(0),
                checksum: crc.finalize(),
            }),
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
    file: DataFile,
    start: u64,
    checksum: u32,
}

impl Source for Spool {
    fn len(&self) -> usize {
        self.count
    }

    fn shape(&self) -> Shape {
        self.shape
    }

    fn fetch(&self, images: &[usize]) -> Result<Images> {
        let mut fetched = Images { shape: self.shape, bytes: Array2::default((0, 0)) };
        self.fetch_into(images, &mut fetched).map(|()| fetched)
    }

    fn fetch_into(&self, images: &[usize], target: &mut Images) -> Result<()> {
        assert!(images.iter().all(|&image| image < self.count), "an index past the last image");
        let size = self.shape.values();
        if (target.shape, target.bytes.dim()) != (self.shape, (images.len(), size)) {
            *target = Images { shape: self.shape, bytes: Array2::zeros((images.len(), size)) };
        }
        let mut rest = math::flat_mut(&mut target.bytes);
        images.chunk_by(|a, b| a + 1 == *b).try_for_each(|run| {
            let rows = rest.split_off_mut(..run.len() * size).expect("room for all");
            self.file.read_at(self.start + run[0] as u64 * size as u64, rows)
        })
    }

    fn checksum(&self) -> Result<u32> {
        Ok(self.checksum)
    }
}
