//! Going through images in a random order, with only some of them at hand.
//!
//! Large data is cut into runs of neighbours, which a disk reads fast. The runs are shuffled, and some
//! hundreds of them make a pool, within which any order is cheap. That depends on the data's size alone,
//! and not on where it is held.

use std::sync::mpsc;

use ndarray::Array2;

use super::{Images, Source};
use crate::Result;
use crate::math::random::Key;
use crate::math::spread;

/// Data of up to this size is one pool.
pub const WHOLE_BYTES: usize = 256 << 20;
/// Larger data has pools of this size, each of this many runs.
const POOL_BYTES: usize = 64 << 20;
const RUNS: usize = 512;
/// What an image's places in the lists take.
const INDEX_BYTES: usize = 16;
/// The runs of a sample of large data.
const SAMPLE_RUN_BYTES: usize = 32 << 10;

/// Images that are at hand together.
#[derive(Clone, Copy)]
pub struct Pool<'a> {
    pub images: &'a Images,
    /// Their rows among those.
    pub rows: &'a [usize],
}

pub struct Pools<'a> {
    pub source: &'a dyn Source,
    /// The images in a pool.
    pub size: usize,
}

impl<'a> Pools<'a> {
    /// Unless there is only one, a pool has a whole multiple of this many images.
    pub fn new(source: &'a dyn Source, multiple: usize) -> Self {
        let size = POOL_BYTES.div_ceil(image_bytes(source)).next_multiple_of(multiple);
        Self { source, size: if is_small(source) { source.len() } else { size.min(source.len()) } }
    }

    pub fn is_whole(&self) -> bool {
        self.size == self.source.len()
    }

    /// Shows `visit` so many images, a pool at a time, while the next is read. None comes again before all have.
    pub fn each(
        &self,
        count: usize,
        key: Key,
        mut visit: impl FnMut(Pool) -> Result<()>,
    ) -> Result<()> {
        let (source, run) =
            (self.source, if self.is_whole() { self.size } else { self.size.div_ceil(RUNS) });
        let runs = key.named("runs").shuffled(source.len().div_ceil(run));
        let images = runs.iter().cycle().flat_map(|at| at * run..source.len().min((at + 1) * run));
        let mut images = images.take(count);
        let mut pools = std::iter::from_fn(|| {
            let mut pool = Vec::from_iter(images.by_ref().take(self.size));
            pool.sort();
            (!pool.is_empty()).then_some(pool)
        });
        if let Some(images) = source.held() {
            return pools.try_for_each(|rows| visit(Pool { images, rows: &rows }));
        }

        let rows = Vec::from_iter(0..self.size);
        std::thread::scope(|scope| {
            // Two buffers go round. When either end of a channel is dropped, the reader stops.
            let ((spend, spent), (fill, filled)) = (mpsc::channel(), mpsc::channel());
            scope.spawn(move || {
                let new = || Images { shape: source.shape(), bytes: Array2::default((0, 0)) };
                let mut work = pools.zip([new(), new()].into_iter().chain(spent));
                work.all(|(pool, mut images)| {
                    fill.send(source.fetch_into(&pool, &mut images).map(|()| images)).is_ok()
                })
            });
            filled.into_iter().try_for_each(|images| {
                let images = images?;
                visit(Pool { images: &images, rows: &rows[..images.len()] })?;
                let _ = spend.send(images);
                Ok(())
            })
        })
    }
}

/// Up to `most` images from all over the data: single ones if it is small, and else short runs.
pub fn sample(source: &dyn Source, most: usize) -> Vec<usize> {
    let run = if is_small(source) || source.len() <= most {
        1
    } else {
        SAMPLE_RUN_BYTES.div_ceil(image_bytes(source)).min(16)
    };
    spread(source.len() / run, most / run)
        .into_iter()
        .flat_map(|at| at * run..(at + 1) * run)
        .collect()
}

fn image_bytes(source: &dyn Source) -> usize {
    source.shape().values() + INDEX_BYTES
}

fn is_small(source: &dyn Source) -> bool {
    source.len() <= WHOLE_BYTES / image_bytes(source)
}

#[cfg(test)]
mod tests {
    use retinula_kernel::Shape;

    use super::*;
    use crate::Error;
    use crate::data::Spooler;

    #[test]
    fn pools_show_every_image_once_and_alike_from_memory_and_from_disk() {
        let (shape, count) = (Shape::new(1, 2, 1), 9001);
        let bytes = Array2::from_shape_fn((count, 2), |(image, byte)| (image >> (8 * byte)) as u8);
        let (images, mut spooler) = (Images { shape, bytes }, Spooler::new(shape, 0));
        spooler.push(&images).unwrap();
        let spool = spooler.finish();
        for size in [1, 700, 2500, count] {
            let [held, read] = [&images, &*spool].map(|source: &dyn Source| {
                let mut seen = Vec::new();
                let note = |Pool { images, rows }: Pool| {
                    assert_eq!(rows.len(), size.min(count - seen.len()));
                    let number = |row| [0, 1].map(|byte| images.bytes[[row, byte]]);
                    seen.extend(
                        rows.iter().map(|&row| usize::from(u16::from_le_bytes(number(row)))),
                    );
                    Ok(())
                };
                Pools { source, size }.each(count, Key::new(1), note).unwrap();
                seen
            });
            assert_eq!(held, read);
            // A pool draws on all parts of the data.
            let early = held[..size].iter().filter(|&&image| image < count / 2).count();
            assert!(size == 1 || early.abs_diff(size / 2) < size / 10, "{early} of {size}");
            let mut all = held;
            all.sort_unstable();
            assert!(all.into_iter().eq(0..count));
        }
        let stop = |_: Pool| Err(Error::Setting("enough".into()));
        assert!(Pools { source: &*spool, size: 10 }.each(count, Key::new(1), stop).is_err());
    }
}
