//! Copying the patches under a window into the columns that the tiles multiply.

use super::carve;
use crate::tile::{LANES, Pair};
use crate::{Shape, Window};

/// A tile's columns, and where each of their values lies from its patch's corner.
pub struct Patches<'a, const L: usize> {
    pub columns: &'a mut [[Pair; L]],
    taps: &'a [[u32; 2]],
    /// From a patch's first value to just past its last.
    span: usize,
}

/// The work memory of [`Patches::carve`], for patches of this many pairs.
pub fn work_bytes(steps: usize, lanes: usize) -> usize {
    alignment(lanes) - 4 + steps * (lanes * size_of::<Pair>() + size_of::<[u32; 2]>())
}

impl<'a, const L: usize> Patches<'a, L> {
    /// Takes its memory off `work`. That then starts, as the columns do, where a vector can.
    #[inline(always)]
    pub fn carve(work: &mut &'a mut [u8], input: Shape, window: Window) -> Option<Self> {
        let patch = window.patch(input);
        let steps = patch.values().div_ceil(2);
        let taps = carve::<[u32; 2]>(work, steps)?;
        let skip = work.as_ptr().addr().wrapping_neg() % alignment(L);
        carve::<u8>(work, skip)?;

        // Padding repeats the corner.
        taps.fill([0; 2]);
        let rows = taps.as_flattened_mut().chunks_mut(patch.row_values());
        for (y, row) in rows.take(patch.height as usize).enumerate() {
            row.iter_mut().zip(input.offset(y, 0)..).for_each(|(tap, offset)| *tap = offset as u32);
        }
        let span = input.offset(patch.height as usize - 1, patch.width as usize);
        Some(Self { columns: carve(work, steps)?, taps, span })
    }

    /// Where each pair of a patch's values lies from its corner.
    pub fn taps(&self) -> &'a [[u32; 2]] {
        self.taps
    }

    /// Copies the patch at each corner into its lane of the columns.
    #[inline(always)]
    pub fn gather<T: Copy>(
        &mut self,
        map: &[T],
        corners: &[usize; L],
        narrow: impl Fn(T) -> i16,
    ) -> Option<()> {
        // With one length for all lanes, a tap's bounds are checked once.
        let mut patches = [map; L];
        for (patch, &corner) in patches.iter_mut().zip(corners) {
            *patch = map.get(corner..)?.get(..self.span)?;
        }
        fill(self.columns, self.taps, patches, narrow)
    }
}

#[inline(always)]
fn fill<const L: usize, T: Copy>(
    columns: &mut [[Pair; L]],
    taps: &[[u32; 2]],
    patches: [&[T]; L],
    narrow: impl Fn(T) -> i16,
) -> Option<()> {
    for (step, &[x, y]) in columns.iter_mut().zip(taps) {
        for (pair, patch) in step.iter_mut().zip(patches) {
            *pair = Pair([narrow(*patch.get(x as usize)?), narrow(*patch.get(y as usize)?)]);
        }
    }
    Some(())
}

/// Vectors of columns start on a cache line. A microcontroller's few need only whole words.
fn alignment(lanes: usize) -> usize {
    if lanes > LANES { 64 } else { 4 }
}
