//! The geometry of images and of the windows that slide over them.

use core::fmt;
use core::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::format::MAX_VALUES;

/// The size of an image or feature map, stored row by row with its channels interleaved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[cfg_attr(feature = "protocol", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct Shape {
    /// Rows.
    pub height: u32,
    /// Pixels in a row.
    pub width: u32,
    /// Values in a pixel.
    pub channels: u32,
}

impl Shape {
    /// A map of `height` rows, each of `width` pixels with `channels` values.
    pub const fn new(height: u32, width: u32, channels: u32) -> Self {
        Self { height, width, channels }
    }

    /// Whether the shape holds between 1 and [`MAX_VALUES`] values. The other methods assume so.
    #[inline(never)]
    pub fn is_valid(self) -> bool {
        let values = self.height.saturating_mul(self.width).saturating_mul(self.channels);
        (1..=MAX_VALUES).contains(&values)
    }

    /// Height times width.
    pub const fn pixels(self) -> usize {
        self.height as usize * self.width as usize
    }

    /// The number of values in one row.
    pub const fn row_values(self) -> usize {
        self.width as usize * self.channels as usize
    }

    /// The number of values in all.
    pub const fn values(self) -> usize {
        self.pixels() * self.channels as usize
    }

    /// The index of the first channel of a pixel.
    pub const fn offset(self, y: usize, x: usize) -> usize {
        y * self.row_values() + x * self.channels as usize
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}", self.height, self.width, self.channels)
    }
}

/// A window that slides over a map, without padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Window {
    /// Rows covered.
    pub height: u32,
    /// Columns covered.
    pub width: u32,
    /// The step between positions, down and across.
    pub stride: u32,
}

impl Window {
    /// The part of `input` that the window covers at one position.
    pub const fn patch(self, input: Shape) -> Shape {
        Shape::new(self.height, self.width, input.channels)
    }

    /// The positions at which the window lies wholly inside `input`, or `None` if there are none.
    pub fn positions(self, input: Shape) -> Option<Shape> {
        self.count(input, false)
    }

    /// The positions that cover all of `input`. The last of a row or column may overhang.
    pub fn covering_positions(self, input: Shape) -> Option<Shape> {
        let leaves_gaps = |size: u32, side: u32| size < side && size < self.stride;
        if leaves_gaps(self.height, input.height) || leaves_gaps(self.width, input.width) {
            return None;
        }
        self.count(input, true)
    }

    /// The rows and columns of `input` under the window at a position, without any overhang.
    pub fn clipped(self, input: Shape, y: usize, x: usize) -> (Range<usize>, Range<usize>) {
        let span = |position: usize, size: u32, side: u32| {
            let start = position * self.stride as usize;
            start..(start + size as usize).min(side as usize)
        };
        (span(y, self.height, input.height), span(x, self.width, input.width))
    }

    #[inline(never)]
    fn count(self, input: Shape, overhangs: bool) -> Option<Shape> {
        let along = |side: u32, size: u32| {
            let room = side.checked_sub(size).filter(|_| size > 0)?;
            Some(
                room.checked_div(self.stride)? + 1 + u32::from(overhangs && room % self.stride > 0),
            )
        };
        Some(Shape::new(
            along(input.height, self.height)?,
            along(input.width, self.width)?,
            input.channels,
        ))
    }
}

/// Max-pooling over blocks that do not overlap. Positions past the last whole block are dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Pooling {
    /// Rows in a block.
    pub height: u32,
    /// Columns in a block.
    pub width: u32,
}

impl Pooling {
    /// The grid of whole blocks over `positions`, or `None` if there is none.
    #[inline(never)]
    pub fn blocks(self, positions: Shape) -> Option<Shape> {
        let rows = positions.height.checked_div(self.height)?;
        let columns = positions.width.checked_div(self.width)?;
        (rows > 0 && columns > 0).then_some(Shape::new(rows, columns, positions.channels))
    }

    /// The number of positions in a block.
    pub const fn area(self) -> usize {
        self.height as usize * self.width as usize
    }
}
