//! Images that a layer can train on, whether they are in memory or on disk.

use retinula_kernel::Shape;

use super::{Images, PART_BYTES};
use crate::{Result, math};

/// Images or feature maps of one shape, which can be fetched in any order.
pub trait Source: Sync {
    /// The number of images.
    fn len(&self) -> usize;

    /// The shape of each.
    fn shape(&self) -> Shape;

    /// These images, in this order. Panics if an index is not below [`Self::len`].
    fn fetch(&self, images: &[usize]) -> Result<Images>;

    /// All images, if they are in memory already.
    fn held(&self) -> Option<&Images> {
        None
    }

    /// As [`Self::fetch`], perhaps into the memory that `target` has.
    fn fetch_into(&self, images: &[usize], target: &mut Images) -> Result<()> {
        self.fetch(images).map(|fetched| *target = fetched)
    }

    /// Whether there are none.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Shows all images to `visit` in their order, `count` at a time.
    fn each_part(&self, count: usize, visit: &mut dyn FnMut(Images) -> Result<()>) -> Result<()> {
        (0..self.len()).step_by(count).try_for_each(|start| {
            let end = self.len().min(start.saturating_add(count));
            visit(self.fetch(&Vec::from_iter(start..end))?)
        })
    }

    /// The CRC-32 of all images' bytes.
    fn checksum(&self) -> Result<u32> {
        let mut crc = crc32fast::Hasher::new();
        let count = PART_BYTES.div_ceil(self.shape().values() + size_of::<usize>());
        self.each_part(count, &mut |part| {
            crc.update(math::flat(&part.bytes));
            Ok(())
        })?;
        Ok(crc.finalize())
    }
}

impl Source for Images {
    fn len(&self) -> usize {
        self.len()
    }

    fn shape(&self) -> Shape {
        self.shape
    }

    fn fetch(&self, images: &[usize]) -> Result<Images> {
        Ok(self.select(images))
    }

    fn held(&self) -> Option<&Images> {
        Some(self)
    }

    fn checksum(&self) -> Result<u32> {
        Ok(crc32fast::hash(math::flat(&self.bytes)))
    }
}
