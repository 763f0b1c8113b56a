use core::ops::Range;

use zerocopy::{FromBytes, IntoBytes};

use super::carve;
use crate::format::{Quad, Reader};
use crate::tile::{MAX_STEPS, Pair, Tile};

/// A packed matrix of weights. Its sums wrap at 32 bits; the host keeps them from doing so.
pub struct Matrix<'a> {
    quads: &'a [Quad],
    /// The number of quads in a pair of rows.
    pub steps: usize,
    pub row_pairs: usize,
}

impl<'a> Matrix<'a> {
    pub fn parse(body: &mut Reader<'a>, rows: u32, depth: usize) -> Option<Self> {
        let (steps, row_pairs) = (depth.div_ceil(2), rows.div_ceil(2) as usize);
        Some(Self { quads: body.slice(steps.checked_mul(row_pairs)?)?, steps, row_pairs })
    }

    /// The work memory of [`Self::times_bytes`].
    pub fn work_bytes(&self) -> usize {
        self.row_pairs * size_of::<[i32; 2]>() + self.steps.min(MAX_STEPS) * size_of::<Pair>()
    }

    /// The product with a vector of bytes, which is widened a part at a time to save memory.
    #[inline(always)]
    pub fn times_bytes<'w, const L: usize>(
        &self,
        tile: impl Tile<L>,
        input: &[u8],
        mut work: &'w mut [u8],
    ) -> Option<&'w [i32]> {
        let sums = carve::<[i32; 2]>(&mut work, self.row_pairs)?;
        let pairs = carve::<Pair>(&mut work, self.steps.min(MAX_STEPS))?;
        sums.fill([0; 2]);
        for (part, bytes) in input.chunks(2 * MAX_STEPS).enumerate() {
            let pairs = widen(bytes, pairs)?;
            let rows = self.quads.get(part * MAX_STEPS..)?.chunks(self.steps);
            for (weights, sums) in rows.zip(sums.iter_mut()) {
                let [a, b] = tile.column(weights.get(..pairs.len())?, pairs);
                *sums = [sums[0].wrapping_add(a), sums[1].wrapping_add(b)];
            }
        }
        Some(sums.as_flattened())
    }

    /// The weights of one row.
    #[inline(always)]
    pub fn row(&self, row: usize) -> Option<impl Iterator<Item = i8>> {
        let mixed =
            <[i16]>::ref_from_bytes(self.quads.chunks(self.steps).nth(row / 2)?.as_bytes()).ok()?;
        // The second row's weight is the low byte, and may have borrowed from the first's.
        let (carry, shift) = if row.is_multiple_of(2) { (128, 8) } else { (0, 0) };
        Some(mixed.iter().map(move |mixed| (mixed.wrapping_add(carry) >> shift) as i8))
    }

    /// Adds each row, times its factor, to the runs of `sums` that its columns stand for.
    pub fn add_transposed<Runs: Iterator<Item = Range<usize>>>(
        &self,
        mut factors: impl Iterator<Item = i32>,
        runs: impl Fn() -> Runs,
        sums: &mut [i32],
    ) -> Option<()> {
        for quads in self.quads.chunks(self.steps) {
            let (first, second) = (factors.next()?, factors.next().unwrap_or(0));
            if (first, second) == (0, 0) {
                continue;
            }
            let mut columns = <[i16]>::ref_from_bytes(quads.as_bytes()).ok()?;
            for run in runs() {
                let mixed = columns.split_off(..run.len())?;
                for (sum, &mixed) in sums.get_mut(run)?.iter_mut().zip(mixed) {
                    let b = i32::from(mixed as i8);
                    let a = (i32::from(mixed) - b) >> 8;
                    *sum = sum
                        .wrapping_add(a.wrapping_mul(first))
                        .wrapping_add(b.wrapping_mul(second));
                }
            }
        }
        Some(())
    }

    /// Multiplies each pair of rows by interleaved columns, and passes the sums to `consume`
    /// with that pair's element of `state`. A tile takes `run` steps at a time: [`MAX_STEPS`], or
    /// as many times fewer as the columns are larger than bytes.
    #[inline(always)]
    pub fn times_columns<const L: usize, S>(
        &self,
        tile: impl Tile<L>,
        columns: &[[Pair; L]],
        run: usize,
        state: impl Iterator<Item = S>,
        mut consume: impl FnMut(S, [[i32; L]; 2]),
    ) {
        let rows = self.quads.chunks_exact(columns.len()).zip(state);
        if columns.len() <= run {
            for (weights, state) in rows {
                consume(state, tile.columns(weights, columns));
            }
            return;
        }
        for (weights, state) in rows {
            let mut sums = [[0i32; L]; 2];
            for (weights, columns) in weights.chunks(run).zip(columns.chunks(run)) {
                let part = tile.columns(weights, columns);
                for (sum, part) in sums.as_flattened_mut().iter_mut().zip(part.as_flattened()) {
                    *sum = sum.wrapping_add(*part);
                }
            }
            consume(state, sums);
        }
    }
}

#[inline(always)]
fn widen<'a>(bytes: &[u8], pairs: &'a mut [Pair]) -> Option<&'a [Pair]> {
    let pairs = pairs.get_mut(..bytes.len().div_ceil(2))?;
    let (whole, odd) = bytes.as_chunks::<2>();
    for (pair, &[x, y]) in pairs.iter_mut().zip(whole) {
        *pair = Pair([x.into(), y.into()]);
    }
    if let (&[x], Some(last)) = (odd, pairs.last_mut()) {
        *last = Pair([x.into(), 0]);
    }
    Some(pairs)
}
