//! What the tiles take.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Input;
use crate::format::Quad;
use crate::{Shape, Window};

/// Two neighbouring inputs, of 16 significant bits.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, align(4))]
pub struct Pair(pub [Input; 2]);

impl Pair {
    /// Zero only if both inputs are.
    #[inline(always)]
    pub fn bits(&self) -> i32 {
        let words = self.as_bytes().as_chunks().0;
        let word = |index: usize| words.get(index).copied().map_or(0, i32::from_le_bytes);
        word(0) | word(1)
    }
}

/// With whole words, a workstation's lanes make vectors.
#[cfg(target_pointer_width = "64")]
impl Pair {
    #[inline(always)]
    pub fn new([x, y]: [i32; 2]) -> Self {
        zerocopy::transmute!(x & 0xFFFF | y << 16)
    }

    #[inline(always)]
    pub fn values(self) -> [i32; 2] {
        let word: i32 = zerocopy::transmute!(self);
        [word << 16 >> 16, word >> 16]
    }
}

#[cfg(not(target_pointer_width = "64"))]
impl Pair {
    #[inline(always)]
    pub fn new([x, y]: [i32; 2]) -> Self {
        Self([x as Input, y as Input])
    }

    #[inline(always)]
    #[allow(clippy::useless_conversion, reason = "some cores' inputs are whole words")]
    pub fn values(self) -> [i32; 2] {
        [self.0[0].into(), self.0[1].into()]
    }
}

/// One step of a column that is mostly zero.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Entry {
    pub step: u32,
    pub pair: Pair,
}

impl Entry {
    /// The entries that a tile may take at a time.
    pub const BATCH: usize = 4;
}

/// Takes an input to `((input * multiplier + offset) >> shift) + level`.
#[derive(Clone, Copy)]
pub struct Scaling {
    pub multiplier: i32,
    pub offset: i32,
    pub shift: u32,
    pub level: i32,
}

impl Scaling {
    #[inline(always)]
    pub fn apply(self, input: i32) -> i32 {
        ((input * self.multiplier + self.offset) >> self.shift) + self.level
    }
}

/// Pairs of rows of weights, from some step on.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub quads: &'a [Quad],
    /// From one pair of rows to the next.
    pub pitch: usize,
}

impl<'a> Rows<'a> {
    /// The first steps of a pair of rows.
    #[inline(always)]
    pub fn pair(self, index: usize, steps: usize) -> Option<&'a [Quad]> {
        self.quads.get(index * self.pitch..)?.get(..steps)
    }

    /// `Some` if there are this many pairs of this many steps, and neither count is zero.
    #[inline(always)]
    #[allow(dead_code, reason = "only tiles in assembly need it")]
    pub fn hold(self, pairs: usize, steps: usize) -> Option<()> {
        let last = pairs.checked_sub(1)?.checked_mul(self.pitch)?;
        self.quads.get(last..)?.get(steps.checked_sub(1)?).map(drop)
    }
}

/// What becomes of a row's sum.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Merge {
    /// Whether it replaces its target only if it is larger.
    pub raises: bool,
    /// Whether a second target follows for the negated sum.
    pub negates: bool,
}

impl Merge {
    pub const SET: Self = Self { raises: false, negates: false };

    /// The targets of a pair of rows, as a power of two.
    #[inline(always)]
    pub fn shift(self) -> usize {
        1 + usize::from(self.negates)
    }

    /// Its two flags as bits 0 and 1.
    #[inline(always)]
    #[allow(dead_code, reason = "only tiles in assembly need it")]
    pub fn number(self) -> u32 {
        u32::from(self.raises) | u32::from(self.negates) << 1
    }
}

/// Where a window's values lie in a map: in `count` runs of `length`, each `pitch` after the last.
#[derive(Clone, Copy)]
pub struct Runs {
    pub count: usize,
    pub length: usize,
    pub pitch: usize,
}

impl Runs {
    pub fn new(window: Window, map: Shape) -> Self {
        let length = window.patch(map).row_values();
        Self { count: window.height as usize, length, pitch: map.row_values() }
    }

    /// The part of `map` from the window's first value to its last. `None` if the window is empty.
    #[inline(always)]
    pub fn span<T>(self, map: &[T]) -> Option<&[T]> {
        let last = self.count.checked_sub(1)?.checked_mul(self.pitch)?;
        map.get(..=last.checked_add(self.length.checked_sub(1)?)?)
    }

    /// Where each value lies from the first. It goes on past the last run.
    #[inline(always)]
    pub fn taps(self) -> impl FnMut() -> usize {
        let (mut start, mut along) = (0, 0);
        #[inline(always)]
        move || {
            if along == self.length {
                (start, along) = (start + self.pitch, 0);
            }
            along += 1;
            start + along - 1
        }
    }
}
