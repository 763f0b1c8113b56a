//! Bringing a frame to a model's input, with the code that the host trains with.

use core::ops::Range;

use crate::cover::{Cover, Span};
use crate::wide::divide;
use crate::{Error, Frame, Shape};

/// [`Frame::resize`] for an image with a byte a channel.
pub fn resize(source: &[u8], from: Shape, target: &mut [u8], to: Shape) -> Result<(), Error> {
    Frame::of_channels(source, from).resize(target, to)
}

/// [`Frame::resize_padded`] for such an image.
pub fn resize_padded(
    source: &[u8],
    from: Shape,
    target: &mut [u8],
    to: Shape,
) -> Result<(), Error> {
    Frame::of_channels(source, from).resize_padded(target, to)
}

/// A rectangle of an image's pixels.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Area {
    /// Counted from the top.
    pub rows: Range<u32>,
    /// Counted from the left.
    pub columns: Range<u32>,
}

impl Area {
    /// All of an image.
    pub fn whole(shape: Shape) -> Self {
        Self { rows: 0..shape.height, columns: 0..shape.width }
    }

    /// The largest area of `to` with the aspect ratio of `from`, in its centre. The side that does not
    /// fill `to` is rounded to nearest, and is at least 1. An odd pixel of margin goes below or right.
    pub fn fitted(from: Shape, to: Shape) -> Self {
        #[inline(never)]
        fn centred(side: u32, room: u32, other_side: u32, other_room: u32) -> Range<u32> {
            let scaled = u64::from(side) * u64::from(other_room) + u64::from(other_side / 2);
            let length = divide(scaled, other_side.into()).max(1).min(room.into()) as u32;
            let start = (room - length) / 2;
            start..start + length
        }
        Self {
            rows: centred(from.height, to.height, from.width, to.width),
            columns: centred(from.width, to.width, from.height, to.height),
        }
    }

    fn size(&self) -> Shape {
        Shape::new(self.rows.len() as u32, self.columns.len() as u32, 1)
    }
}

impl Frame<'_> {
    /// Stretches the frame, or its crop, over `target`. Each target pixel is the mean of the area that it
    /// covers, rounded to nearest. Grey becomes RGB, and colour grey, where the channels differ.
    ///
    /// A side of the frame may have up to 2²⁴ pixels, and `to` must be a valid shape.
    pub fn resize(&self, target: &mut [u8], to: Shape) -> Result<(), Error> {
        self.draw(target, to, Area::whole(to))
    }

    /// As [`Self::resize`], but keeps the aspect ratio: the frame covers [`Area::fitted`], and the rest
    /// of `target` is set to zero.
    pub fn resize_padded(&self, target: &mut [u8], to: Shape) -> Result<(), Error> {
        self.draw(target, to, Area::fitted(self.area.size(), to))
    }

    #[inline(never)]
    fn draw(&self, target: &mut [u8], to: Shape, area: Area) -> Result<(), Error> {
        let (stride, channels) = (self.check()?, (self.shape.channels, to.channels));
        if !to.is_valid() || channels.0 != channels.1 && !matches!(channels, (1, 3) | (3, 1)) {
            return Err(Error::ResizeShapes);
        }
        Error::check_image(target, to.values())?;
        target.fill(0);
        self.draw_checked(stride, target, to, area).ok_or(Error::ResizeShapes)
    }

    fn draw_checked(&self, stride: usize, target: &mut [u8], to: Shape, area: Area) -> Option<()> {
        let mut rows = Span::start(&self.area.rows, &area.rows);
        for y in area.rows {
            rows.advance();
            let mut line = target.get_mut(to.offset(y as usize, area.columns.start as usize)..)?;
            let mut columns = Span::start(&self.area.columns, &area.columns);
            for _ in area.columns.clone() {
                columns.advance();
                let cover = Cover { bytes: self.bytes, stride, rows: &rows, columns: &columns };
                self.mean(&cover, line.split_off_mut(..to.channels as usize)?)?;
            }
        }
        Some(())
    }
}
