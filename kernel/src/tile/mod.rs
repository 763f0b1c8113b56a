//! Products of two rows of weights with a few columns of inputs: all that differs between cores.

#[cfg_attr(tile = "dsp", path = "dsp.rs")]
#[cfg_attr(tile = "thumb1", path = "thumb1.rs")]
#[cfg_attr(tile = "portable", path = "portable.rs")]
mod native;
#[cfg(target_arch = "x86_64")]
mod vnni;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use native::Native;
#[cfg(target_arch = "x86_64")]
pub use vnni::Vnni;
#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Avx512};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::format::Quad;

/// The number of columns for which a file's scratch size allows.
pub const LANES: usize = 3;

/// The most [`Quad`]s in one product. Up to this length the first row's sum stays under 2²³,
/// whether the inputs are bytes or a normalized patch, so `256 * a + b` can be summed as it is.
pub const MAX_STEPS: usize = 128;

/// Two neighbouring inputs.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, align(4))]
pub struct Pair(pub [i16; 2]);

/// A core's products. Each takes one step of inputs for each of up to [`MAX_STEPS`] weights.
pub trait Tile<const L: usize>: Copy {
    /// Calls `work`, which should be `#[inline(always)]`, as a function of its own. That gives a hot
    /// loop all the registers, and whatever instructions this core was found to have.
    #[inline(never)]
    fn outlined<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    /// Fills each step of `columns` with the bytes of `map` at its two taps from each corner, if this
    /// core has a quicker way than one byte at a time. Otherwise it gives `None`.
    #[inline(always)]
    fn gather(
        self,
        _map: &[u8],
        _corners: &[usize; L],
        _taps: &[[u32; 2]],
        _columns: &mut [[Pair; L]],
    ) -> Option<()> {
        None
    }

    /// Takes columns that hold only bytes, and gives the tile to multiply them with. It may rearrange
    /// each two steps, so a product must then start at an even one.
    #[inline(always)]
    fn pack_bytes(self, _columns: &mut [[Pair; L]]) -> Self {
        self
    }

    /// Two rows times one column of widened bytes.
    fn column(self, weights: &[Quad], inputs: &[Pair]) -> [i32; 2];

    /// Two rows times `L` interleaved columns.
    fn columns(self, weights: &[Quad], inputs: &[[Pair; L]]) -> [[i32; L]; 2];
}

/// The sums of rows `a` and `b`, from those of `256 * a + b` and of `b`.
#[inline(always)]
fn unmix<const L: usize>(mut mixed: [i32; L], b: [i32; L]) -> [[i32; L]; 2] {
    for (mixed, b) in mixed.iter_mut().zip(b) {
        *mixed = mixed.wrapping_sub(b) >> 8;
    }
    [mixed, b]
}
