//! Bringing a frame to a model's input, with the code that the host trains with.

use core::ops::{Add, Mul, Range};

use crate::frame::Plane;
use crate::wide::divide;
use crate::{Error, Frame, Shape};

/// The shares of red, green and blue in grey, out of 256 (ITU-R BT.601).
const LUMA: [u32; 3] = [77, 150, 29];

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
        let (channels, pixels) = (to.channels as usize, self.area.size());
        let pixels = u64::from(pixels.height) * u64::from(pixels.width);
        let first_columns = Span::first(&self.area.columns, &area.columns);
        let mut rows = Span::first(&self.area.rows, &area.rows);
        for y in area.rows {
            let mut line = target.get_mut(to.offset(y as usize, area.columns.start as usize)..)?;
            let mut columns = first_columns;
            for _ in area.columns.clone() {
                let mean = |channel| mean(&self.plane(stride, channel)?, [&rows, &columns], pixels);
                self.draw_pixel(&mean, line.split_off_mut(..channels)?)?;
                columns.advance();
            }
            rows.advance();
        }
        Some(())
    }

    /// From the mean of each plane.
    fn draw_pixel(&self, mean: &dyn Fn(usize) -> Option<u8>, pixel: &mut [u8]) -> Option<()> {
        match (self.shape.channels, pixel) {
            (3, [grey]) if self.is_yuv() => *grey = self.rgb([mean(0)?, 128, 128])[0],
            (3, [grey]) => {
                let share = |channel: usize| Some(LUMA[channel] * u32::from(mean(channel)?));
                *grey = ((share(0)? + share(1)? + share(2)? + 128) >> 8) as u8;
            }
            (1, pixel) => {
                let grey = mean(0)?;
                (*pixel.first_mut()?, *pixel.last_mut()?) = (grey, grey);
                *pixel.get_mut(pixel.len() / 2)? = grey;
            }
            (_, pixel) => {
                for (channel, value) in pixel.iter_mut().enumerate() {
                    *value = mean(channel)?;
                }
                if let (true, Some(pixel)) = (self.is_yuv(), pixel.first_chunk_mut()) {
                    *pixel = self.rgb(*pixel);
                }
            }
        }
        Some(())
    }
}

/// The weights of a target pixel add up to the source's `pixels`.
#[inline(always)]
fn mean(plane: &Plane, [rows, columns]: [&Span; 2], pixels: u64) -> Option<u8> {
    let sum = rows.weigh(
        #[inline(always)]
        |y| plane.weigh_row(y, columns).map(u64::from),
    )?;
    Some(divide(sum + pixels / 2, pixels) as u8)
}

/// The source pixels under one target pixel, along one axis. A whole source pixel weighs as much as
/// the target has pixels, so the weights are whole numbers, and add up to the source's length.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    whole: u32,
    length: u32,
    /// The first pixel, and how much of its weight is not taken by earlier spans.
    first: u32,
    first_weight: u32,
}

impl Span {
    fn first(source: &Range<u32>, target: &Range<u32>) -> Self {
        let whole = target.len() as u32;
        Self { whole, length: source.len() as u32, first: source.start, first_weight: whole }
    }

    #[inline(never)]
    fn advance(&mut self) {
        let (whole, taken) = (self.whole.max(1), self.whole - self.first_weight + self.length);
        (self.first, self.first_weight) = (self.first + taken / whole, whole - taken % whole);
    }

    /// The sum of each pixel's value times its weight.
    #[inline(always)]
    pub fn weigh<T>(&self, value: impl Fn(u32) -> Option<T>) -> Option<T>
    where
        T: From<u32> + Add<Output = T> + Mul<Output = T>,
    {
        let (mut at, mut weight, mut left, mut sum) =
            (self.first, self.first_weight, self.length, T::from(0));
        loop {
            sum = sum + value(at)? * weight.min(left).into();
            if left <= weight {
                return Some(sum);
            }
            (at, weight, left) = (at + 1, self.whole, left - weight);
        }
    }
}
