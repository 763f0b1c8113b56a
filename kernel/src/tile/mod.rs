//! Products of rows of weights with a few columns of inputs: all that differs between cores.
//!
//! A core implements [`Tile`]. It must give the two products, and may replace the loops of
//! [`plain`] that surround them.

#[cfg(any(tile = "dsp", tile = "helium"))]
mod bytewise;
#[cfg_attr(tile = "dsp", path = "dsp.rs")]
#[cfg_attr(tile = "helium", path = "helium.rs")]
#[cfg_attr(tile = "thumb1", path = "thumb1.rs")]
#[cfg_attr(tile = "portable", path = "portable.rs")]
mod native;
#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
mod neon;
mod operands;
pub mod plain;
#[cfg(target_arch = "x86_64")]
mod vnni;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use native::{Input, Native};
pub use operands::{Entry, Merge, Pair, Rows, Runs, Scaling};

use crate::format::{Rescale, TABLE_LEN};

/// The number of columns for which a file's scratch size allows. Every chip's tile fits that, with what the
/// format leaves to spare.
pub const LANES: usize = 3;

/// The most quads in a row of one product. Up to this length the first row's sum stays under 2²³,
/// whether the inputs are bytes or a normalized patch, so `256 * a + b` can be summed as it is.
pub const MAX_STEPS: usize = 128;

/// A core's loops on `L` columns. Each gives `None` only if an operand is empty, or too short for another.
pub trait Tile<const L: usize>: Copy {
    /// Whether the core has vectors, beside which it does not pay to pick out single inputs.
    const HAS_VECTORS: bool = L > LANES;

    /// Whether it has [`Self::byte_columns`].
    const MULTIPLIES_BYTES: bool = false;

    /// Whether [`Self::columns`] takes any [`Merge`]. If not, it only sets its targets.
    const MERGES: bool = true;

    /// Multiplies as many pairs of rows as there are targets for by `L` interleaved columns, which have
    /// from 1 to [`MAX_STEPS`] steps.
    fn columns(
        self,
        weights: Rows,
        inputs: &[[Pair; L]],
        targets: &mut [[i32; L]],
        merge: Merge,
    ) -> Option<()>;

    /// Adds to the sums of each pair of rows its products with one such column of widened bytes.
    fn column(self, weights: Rows, inputs: &[Pair], sums: &mut [[i32; 2]]) -> Option<()>;

    /// As [`Self::column`], given only some of its `steps`. They are a multiple of [`Entry::BATCH`].
    fn sparse_column(
        self,
        weights: Rows,
        steps: usize,
        inputs: &[Entry],
        sums: &mut [[i32; 2]],
    ) -> Option<()> {
        plain::sparse_column(weights, steps, inputs, sums)
    }

    /// Multiplies a whole matrix in [`Packing::Bytes`](crate::format::Packing) by some columns of `inputs`.
    /// Each row's sum becomes its largest product, or if it `raises` stays as it is where that is larger.
    fn byte_columns(
        self,
        _weights: &[u8],
        _inputs: &[u8],
        _columns: Runs,
        _sums: &mut [[i32; 2]],
        _raises: bool,
    ) -> Option<()> {
        None
    }

    /// Calls `work`, which should be `#[inline(always)]`, as a function of its own. That gives a hot
    /// loop all the registers, and whatever instructions this core was found to have.
    #[inline(never)]
    fn outlined<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    /// Copies the window at each corner of `map` into its lane of `columns`. Any padding is zero.
    #[inline(never)]
    fn gather(
        self,
        map: &[u8],
        corners: &[usize; L],
        window: Runs,
        columns: &mut [[Pair; L]],
    ) -> Option<()> {
        plain::gather(map, corners, window, columns, Input::from)
    }

    /// Copies the window at the start of `map`, with no gaps between its runs.
    fn copy(self, map: &[u8], window: Runs, copy: &mut [u8]) -> Option<()> {
        plain::copy(map, window, copy)
    }

    /// Copies bytes into as many pairs as they need. Any padding is zero.
    #[inline(always)]
    fn widen(self, bytes: &[u8], pairs: &mut [Pair]) -> Option<()> {
        self.outlined(
            #[inline(always)]
            || plain::widen::<4>(bytes, pairs),
        )
    }

    /// Changes each lane of some bytes by the scaling for their sum and their sum of squares.
    #[inline(always)]
    fn scale(self, columns: &mut [[Pair; L]], scaling: impl Fn(u32, u32) -> Scaling) -> Option<()> {
        // A workstation's lanes make vectors. A chip has the registers for one lane at a time.
        self.outlined(
            #[inline(always)]
            || match L > LANES {
                true => plain::scale::<L, L>(columns, 0, scaling),
                false => (0..L).try_for_each(|lane| plain::scale::<L, 1>(columns, lane, &scaling)),
            },
        )
    }

    /// Turns each sum into a byte, if the core has a quicker way than one at a time. If not, it gives `None`.
    #[inline(always)]
    fn activate(
        self,
        _sums: &[i32],
        _rescales: &[Rescale],
        _table: Option<&[u8; TABLE_LEN]>,
        _output: &mut [u8],
    ) -> Option<()> {
        None
    }

    /// Writes each channel's sum, or else its maximum, over the pixels in some runs from the start of `map`.
    #[inline(always)]
    fn totals(self, map: &[u8], runs: Runs, is_sum: bool, totals: &mut [u32]) -> Option<()> {
        self.outlined(
            #[inline(always)]
            || match totals.len() {
                16.. if L > LANES => plain::totals::<16>(map, runs, is_sum, totals),
                8.. => plain::totals::<8>(map, runs, is_sum, totals),
                _ => plain::totals::<1>(map, runs, is_sum, totals),
            },
        )
    }

    /// Takes columns that hold only bytes, and gives the tile to multiply them with. It may rearrange
    /// each two steps, so a product must then start an even number of steps into them.
    #[inline(always)]
    fn pack_bytes(self, _columns: &mut [[Pair; L]]) -> Self {
        self
    }

    /// Merges sums that were stored first. There is at least one.
    #[inline(always)]
    fn merge(self, targets: &mut [[i32; L]], sums: &[[i32; L]], merge: Merge) -> Option<()> {
        self.outlined(
            #[inline(always)]
            || plain::merge(targets, sums, merge),
        )
    }
}

/// Something that can be done with any core's tiles.
pub trait Job: Sized {
    type Output;

    fn run<const L: usize>(self, tile: impl Tile<L>) -> Self::Output;

    /// Runs with the widest tiles that this CPU has, and for whose lanes there is room.
    #[inline(always)]
    #[allow(unused_variables, reason = "a chip has one width")]
    fn run_widest(self, has_room: impl Fn(usize) -> bool) -> Self::Output {
        #[cfg(target_arch = "x86_64")]
        if let Some(tile) = x86::Avx512::detect().filter(|_| has_room(x86::Avx512::LANES)) {
            return match vnni::Vnni::detect(tile) {
                Some(tile) => self.run(tile),
                None => self.run(tile),
            };
        } else if let Some(tile) = x86::Avx2::detect().filter(|_| has_room(x86::Avx2::LANES)) {
            return self.run(tile);
        }
        #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
        if has_room(neon::LANES) {
            return self.run(neon::Neon);
        }
        self.run(Native)
    }
}

/// The lanes of this CPU's widest tiles, and at least [`LANES`].
pub fn widest_lanes() -> usize {
    struct Lanes;

    impl Job for Lanes {
        type Output = usize;

        fn run<const L: usize>(self, _tile: impl Tile<L>) -> usize {
            L.max(LANES)
        }
    }
    Lanes.run_widest(|_| true)
}
