//! A matrix of weights, and its products, which are cut into the parts that a tile takes.

use core::iter::zip;
use core::ops::Range;

use zerocopy::{FromBytes, IntoBytes};

use super::carve;
use crate::format::{Packing, Quad, Reader};
use crate::tile::plain::unroll;
use crate::tile::{Entry, MAX_STEPS, Merge, Pair, Rows, Runs, Tile};

/// The quads that are unpacked at a time: a row of a product, and the rest of its first and last word.
const UNPACKED: usize = MAX_STEPS + 2;
/// With fewer pairs of rows, looking for zero inputs costs more than skipping them saves.
const LEAST_SPARSE_PAIRS: usize = 8;

/// The most sums of pairs of rows that are stored at a time, so that they stay in a cache.
pub const MOST_SUMS: usize = 2048;

/// Its sums wrap at 32 bits; the host keeps them from doing so.
pub struct Matrix<'a> {
    words: &'a [Quad],
    pub packing: Packing,
    /// The number of quads in a pair of rows.
    pub steps: usize,
    pub row_pairs: usize,
}

/// Interleaved columns of inputs, with at least one step. Those before and after are zero.
#[derive(Clone, Copy)]
pub struct Columns<'c, const L: usize> {
    pub first_step: usize,
    pub steps: &'c [[Pair; L]],
    /// The steps that a tile may sum: [`MAX_STEPS`], or as many times fewer as the inputs are larger than bytes.
    pub run: usize,
}

/// Memory for [`Matrix::times_columns`].
pub struct Room<'w, const L: usize> {
    sums: &'w mut [[[i32; L]; 2]],
    unpacked: &'w mut [[Quad; 2]],
}

impl<'a> Matrix<'a> {
    #[inline(never)]
    pub fn parse(body: &mut Reader<'a>, packing: Packing, rows: u32, depth: usize) -> Option<Self> {
        let (steps, row_pairs) = (depth.div_ceil(2), rows.div_ceil(2) as usize);
        Some(Self {
            words: body.slice(packing.words(row_pairs, steps)?)?,
            packing,
            steps,
            row_pairs,
        })
    }

    /// Whether every core can hold all weights. Some cannot hold a first row's 128, or a byte's -128.
    #[inline(never)]
    pub fn is_sound(&self) -> bool {
        match self.packing {
            Packing::Quads => self.words.iter().all(|Quad([x, y])| *x.max(y) < 127 * 256 + 128),
            _ => !self.is(Packing::Bytes) || self.words.as_bytes().iter().all(|&byte| byte > 0),
        }
    }

    /// The work memory that a product needs to unpack weights.
    pub fn unpacking_bytes(&self) -> usize {
        if self.is(Packing::Quads) { 0 } else { UNPACKED * size_of::<Quad>() }
    }

    /// The work memory of [`Self::times_bytes`].
    pub fn work_bytes(&self) -> usize {
        self.unpacking_bytes() + 8 * self.row_pairs + 4 * self.steps.min(MAX_STEPS)
    }

    /// The weights for [`Tile::byte_columns`], if the matrix and the core both allow it.
    #[inline(always)]
    pub fn bytes_for<const L: usize, T: Tile<L>>(&self, _tile: T) -> Option<&'a [u8]> {
        (T::MULTIPLIES_BYTES && self.is(Packing::Bytes)).then(|| self.words.as_bytes())
    }

    /// The product with a vector of bytes, which is widened a part at a time to save memory.
    #[inline(never)]
    pub fn times_bytes<'w, const L: usize, T: Tile<L>>(
        &self,
        tile: T,
        mut input: &[u8],
        mut work: &'w mut [u8],
    ) -> Option<&'w [i32]> {
        let sums = carve::<[i32; 2]>(&mut work, self.row_pairs)?;
        if let Some(weights) = self.bytes_for(tile) {
            let column = Runs { count: 1, length: input.len(), pitch: 0 };
            tile.byte_columns(weights, input, column, sums, false)?;
            return Some(sums.as_flattened());
        }
        let unpacked = carve(&mut work, self.unpacking_bytes() / size_of::<[Quad; 2]>())?;
        let mut least = [Pair([0; 2])];
        let work = if work.len() < size_of::<Pair>() { least.as_mut_bytes() } else { work };
        let skips = !T::HAS_VECTORS && self.row_pairs >= LEAST_SPARSE_PAIRS;

        sums.fill([0; 2]);
        let (most, mut step) = ((work.len() / size_of::<Pair>()).min(MAX_STEPS), 0);
        while !input.is_empty() {
            let bytes = input.split_off(..input.len().min(2 * most))?;
            let (steps, mut pair) = (bytes.len().div_ceil(2), 0);
            let listed = if skips { list(bytes, work) } else { None };
            if listed.is_none() {
                tile.widen(bytes, carve(&mut &mut *work, steps)?)?;
            }
            while pair < self.row_pairs && listed != Some(0) {
                let count = self.pairs_at_once().min(self.row_pairs - pair);
                let rows = self.rows(tile, [pair, step], [count, steps], unpacked)?;
                let sums = sums.get_mut(pair..pair + count)?;
                match listed {
                    Some(entries) => tile.sparse_column(rows, steps, start(work, entries)?, sums),
                    None => tile.column(rows, start(work, steps)?, sums),
                }?;
                pair += count;
            }
            step += steps;
        }
        Some(sums.as_flattened())
    }

    /// Takes what a layer has left of its work memory, or `least` if that is more.
    #[inline(never)]
    pub fn room<'w, const L: usize>(
        &self,
        work: &'w mut [u8],
        least: &'w mut [i32],
    ) -> Option<Room<'w, L>> {
        let (work, mut unpacked) =
            work.split_at_mut_checked(work.len().checked_sub(self.unpacking_bytes())?)?;
        let mut work = if work.len() < size_of_val(least) { least.as_mut_bytes() } else { work };
        let count = (work.len() / size_of::<[[i32; L]; 2]>()).min(MOST_SUMS / L);
        let quads = unpacked.len() / size_of::<[Quad; 2]>();
        Some(Room { sums: carve(&mut work, count)?, unpacked: carve(&mut unpacked, quads)? })
    }

    /// Merges the products of the columns with all rows into the targets.
    #[inline(always)]
    pub fn merge_columns<const L: usize, T: Tile<L>>(
        &self,
        tile: T,
        columns: &Columns<L>,
        mut targets: &mut [[i32; L]],
        merge: Merge,
        room: &mut Room<L>,
    ) -> Option<()> {
        let (steps, mut pair) = (columns.steps.len(), 0);
        if steps <= columns.run && self.is(Packing::Quads) {
            let rows = Rows { quads: self.words.get(columns.first_step..)?, pitch: self.steps };
            if T::MERGES || merge == Merge::SET {
                return tile.columns(rows, columns.steps, targets, merge);
            } else if let Some(sums) = room.sums.get_mut(..self.row_pairs) {
                tile.columns(rows, columns.steps, sums.as_flattened_mut(), Merge::SET)?;
                return tile.merge(targets, sums.as_flattened(), merge);
            }
        }
        while pair < self.row_pairs {
            let mut count = self.pairs_at_once().min(self.row_pairs - pair);
            if T::MERGES && steps <= columns.run {
                let rows =
                    self.rows(tile, [pair, columns.first_step], [count, steps], room.unpacked)?;
                tile.columns(
                    rows,
                    columns.steps,
                    targets.split_off_mut(..count << merge.shift())?,
                    merge,
                )?;
            } else {
                let sums = self.times_columns(tile, pair, columns, room)?;
                count = Some(sums.len()).filter(|&count| count > 0)?;
                tile.merge(
                    targets.split_off_mut(..count << merge.shift())?,
                    sums.as_flattened(),
                    merge,
                )?;
            }
            pair += count;
        }
        Some(())
    }

    /// The products of the columns with as many pairs of rows as there is room for, from `pair` on.
    #[inline(never)]
    pub fn times_columns<'r, const L: usize>(
        &self,
        tile: impl Tile<L>,
        pair: usize,
        &Columns { first_step, mut steps, run }: &Columns<L>,
        Room { sums, unpacked }: &'r mut Room<L>,
    ) -> Option<&'r [[[i32; L]; 2]]> {
        let most = if steps.len() > run { sums.len() / 2 } else { sums.len() };
        let count = most.min(self.row_pairs.checked_sub(pair)?).min(self.pairs_at_once());
        let (sums, parts) = sums.split_at_mut_checked(count)?;
        let mut step = first_step;
        while !steps.is_empty() {
            let inputs = steps.split_off(..run.min(steps.len()))?;
            let rows = self.rows(tile, [pair, step], [count, inputs.len()], unpacked)?;
            let targets = if step == first_step { &mut *sums } else { parts.get_mut(..count)? };
            tile.columns(rows, inputs, targets.as_flattened_mut(), Merge::SET)?;
            if step > first_step {
                let (sums, parts) = (
                    sums.as_flattened_mut().as_flattened_mut(),
                    parts.as_flattened().as_flattened(),
                );
                tile.outlined(
                    #[inline(always)]
                    || zip(sums, parts).for_each(|(sum, part)| *sum = sum.wrapping_add(*part)),
                );
            }
            step += inputs.len();
        }
        Some(sums)
    }

    /// The halves of the quads of a pair of rows, in a matrix of [`Packing::Quads`].
    pub fn pair(&self, index: usize) -> Option<&'a [i16]> {
        let quads = Rows { quads: self.words, pitch: self.steps }.pair(index, self.steps)?;
        <[i16]>::ref_from_bytes(quads.as_bytes()).ok()
    }

    /// A build without the feature for a packing has no code for it.
    #[inline(always)]
    fn is(&self, packing: Packing) -> bool {
        let (nibbles, bytes) = (cfg!(feature = "nibbles"), cfg!(feature = "bytes"));
        match packing {
            Packing::Quads => self.packing == packing || !(nibbles || bytes),
            Packing::Nibbles => self.packing == packing && nibbles,
            Packing::Bytes => self.packing == packing && bytes,
        }
    }

    fn pairs_at_once(&self) -> usize {
        if self.is(Packing::Quads) { usize::MAX } else { (MAX_STEPS / self.steps.max(1)).max(1) }
    }

    /// Some steps of some pairs of rows, as quads.
    #[inline(never)]
    fn rows<'r, const L: usize>(
        &'r self,
        tile: impl Tile<L>,
        [pair, step]: [usize; 2],
        [pairs, steps]: [usize; 2],
        unpacked: &'r mut [[Quad; 2]],
    ) -> Option<Rows<'r>> {
        let (first, pitch) = (pair * self.steps + step, self.steps);
        if self.is(Packing::Quads) {
            return Some(Rows { quads: self.words.get(first..)?, pitch });
        }
        let length = first % 2 + pairs.checked_sub(1)? * pitch + steps;
        let quads = unpacked.get_mut(..length.div_ceil(2))?;
        tile.outlined(
            #[inline(always)]
            || self.packing.unpack(self.words, [self.row_pairs, pitch], first & !1, quads),
        )?;
        Some(Rows { quads: quads.as_flattened().get(first % 2..)?, pitch })
    }
}

/// The steps from the first that is not all zero to the last, or the first alone.
#[inline(always)]
pub fn live<const L: usize, T>(steps: &[[T; L]], bits_of: impl Fn(&T) -> i32) -> Range<usize> {
    let is_zero = |step: &[T; L]| {
        unroll!(lane in L => if bits_of(&step[lane]) != 0 { return false });
        true
    };
    let mut live = steps;
    while let [rest @ .., last] = live
        && !rest.is_empty()
        && is_zero(last)
    {
        live = rest;
    }
    let end = live.len();
    while let [first, rest @ ..] = live
        && !rest.is_empty()
        && is_zero(first)
    {
        live = rest;
    }
    end - live.len()..end
}

fn start<T: FromBytes + zerocopy::Immutable>(work: &[u8], count: usize) -> Option<&[T]> {
    Some(<[T]>::ref_from_prefix_with_elems(work, count).ok()?.0)
}

/// Writes the pairs of bytes that are not zero to the start of `work` as entries, and counts those.
/// Gives `None` if they are more than about half.
#[inline(never)]
fn list(bytes: &[u8], mut work: &mut [u8]) -> Option<usize> {
    // With a count that is odd, the samples seldom keep to one column of a picture.
    const SAMPLES: usize = 7;
    let (pairs, &[]) = bytes.as_chunks::<2>() else { return None };
    let (mut sample, mut zeros) = (0, 0);
    while let Some(&[x, y]) = pairs.get(sample) {
        (sample, zeros) = (sample + pairs.len().div_ceil(SAMPLES), zeros + usize::from(x | y == 0));
    }
    (zeros > SAMPLES / 4).then_some(())?;

    let most = pairs.len() / 2 / Entry::BATCH * Entry::BATCH;
    let (entries, mut count) = (carve::<Entry>(&mut work, most)?, 0);
    for (step, &[x, y]) in pairs.iter().enumerate() {
        if x | y != 0 {
            *entries.get_mut(count)? =
                Entry { step: step as u32, pair: Pair([x.into(), y.into()]) };
            count += 1;
        }
    }
    while count % Entry::BATCH != 0 {
        *entries.get_mut(count)? = Entry { step: 0, pair: Pair([0; 2]) };
        count += 1;
    }
    Some(count)
}
