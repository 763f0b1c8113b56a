//! Bringing a frame to a model's input, with the code that the host trains with.

use core::ops::Range;

use crate::{Error, Shape};

/// The shares of red, green and blue in grey, out of 256 (ITU-R BT.601).
const LUMA: [u32; 3] = [77, 150, 29];

/// Stretches the whole of `source` over `target`. Each target pixel is the mean of the area that it
/// covers, rounded to nearest. Grey becomes RGB, and RGB grey, where the channels differ.
///
/// The source may have up to 2³⁰ values, and the target must be a valid shape.
pub fn resize(source: &[u8], from: Shape, target: &mut [u8], to: Shape) -> Result<(), Error> {
    draw(source, from, target, to, Area { rows: 0..to.height, columns: 0..to.width })
}

/// As [`resize`], but keeps the aspect ratio: `source` covers [`Area::fitted`], and the rest of
/// `target` is set to zero.
pub fn resize_padded(
    source: &[u8],
    from: Shape,
    target: &mut [u8],
    to: Shape,
) -> Result<(), Error> {
    draw(source, from, target, to, Area::fitted(from, to))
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
    /// The largest area of `to` with the aspect ratio of `from`, in its centre. The side that does not
    /// fill `to` is rounded to nearest, and is at least 1. An odd pixel of margin goes below or right.
    pub fn fitted(from: Shape, to: Shape) -> Self {
        let centred = |side: u32, room: u32, other_side: u32, other_room: u32| {
            let scaled = u64::from(side) * u64::from(other_room) + u64::from(other_side / 2);
            let length = (scaled / u64::from(other_side.max(1))).max(1).min(room.into()) as u32;
            let start = (room - length) / 2;
            start..start + length
        };
        Self {
            rows: centred(from.height, to.height, from.width, to.width),
            columns: centred(from.width, to.width, from.height, to.height),
        }
    }
}

fn draw(source: &[u8], from: Shape, target: &mut [u8], to: Shape, area: Area) -> Result<(), Error> {
    let values = from.height.saturating_mul(from.width).saturating_mul(from.channels);
    let convertible =
        from.channels == to.channels || matches!((from.channels, to.channels), (1, 3) | (3, 1));
    if !(1..=1 << 30).contains(&values) || !to.is_valid() || !convertible {
        return Err(Error::ResizeShapes);
    }
    Error::check_image(source, from.values())?;
    Error::check_image(target, to.values())?;

    target.fill(0);
    let (height, width) = (area.rows.len() as u32, area.columns.len() as u32);
    let lines = target.chunks_exact_mut(to.row_values()).skip(area.rows.start as usize);
    for (y, line) in (0..height).zip(lines) {
        let rows = Cover::new(y, from.height, height);
        let pixels = line.chunks_exact_mut(to.channels as usize).skip(area.columns.start as usize);
        for (x, pixel) in (0..width).zip(pixels) {
            let columns = Cover::new(x, from.width, width);
            let mean = |channel| area_mean(source, from, &rows, &columns, channel);
            match (from.channels, pixel) {
                (3, [grey]) => {
                    let luma = (0..3).map(|c| LUMA[c] * u32::from(mean(c))).sum::<u32>();
                    *grey = ((luma + 128) >> 8) as u8;
                }
                (1, pixel) => pixel.fill(mean(0)),
                (_, pixel) => pixel.iter_mut().enumerate().for_each(|(c, value)| *value = mean(c)),
            }
        }
    }
    Ok(())
}

fn area_mean(source: &[u8], from: Shape, rows: &Cover, columns: &Cover, channel: usize) -> u8 {
    let sum = rows.weigh(|y| columns.weigh(|x| source[from.offset(y, x) + channel].into()));
    let area = from.pixels() as u64;
    ((sum + area / 2) / area) as u8
}

/// The source pixels under one target pixel, along one axis. A whole source pixel weighs as much as
/// the target has pixels, so the weights are whole numbers, and add up to the source's length.
struct Cover {
    first: usize,
    last: usize,
    whole: u64,
    /// The parts of the first and the last pixel that lie outside.
    outside: [u64; 2],
}

impl Cover {
    fn new(index: u32, from: u32, to: u32) -> Self {
        let whole = u64::from(to);
        let start = u64::from(index) * u64::from(from);
        let end = start + u64::from(from);
        let (first, last) = (start / whole, (end - 1) / whole);
        let outside = [start - first * whole, (last + 1) * whole - end];
        Self { first: first as usize, last: last as usize, whole, outside }
    }

    fn weigh(&self, value: impl Fn(usize) -> u64) -> u64 {
        let (first, mut last) = (value(self.first), None);
        let rest = (self.first + 1..self.last + 1).map(|i| *last.insert(value(i))).sum::<u64>();
        (first + rest) * self.whole
            - first * self.outside[0]
            - last.unwrap_or(first) * self.outside[1]
    }
}
