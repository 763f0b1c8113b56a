//! A camera's frame: how its bytes hold its pixels, and which of them a model is to see.

use crate::error::saturate;
use crate::format::MAX_VALUES;
use crate::resize::Span;
use crate::{Area, Error, Shape};

/// How a frame stores a pixel.
///
/// The YUV formats are 4:2:2 with the colours of ITU-R BT.601: each two pixels share a U and a V.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum PixelFormat {
    /// One byte.
    Grey,
    /// The bytes red, green, blue.
    Rgb888,
    /// The bytes blue, green, red.
    Bgr888,
    /// 16 bits with red at the top. The low byte comes first.
    Rgb565Le,
    /// The same with the high byte first, as most camera modules send it.
    Rgb565Be,
    /// The bytes Y, U, Y, V, with Y from 16 to 235, as in video and USB cameras.
    Yuyv,
    /// The bytes U, Y, V, Y, likewise.
    Uyvy,
    /// [`Self::Yuyv`] with Y from 0 to 255, as in JPEG.
    YuyvFull,
    /// [`Self::Uyvy`] with Y from 0 to 255.
    UyvyFull,
}

/// An image in a camera's own format. Its sizes are checked when it is resized.
///
/// ```
/// use retinula_kernel::{Frame, PixelFormat, Shape};
///
/// let (bytes, input) = ([0; 120 * 320], Shape::new(32, 32, 1));
/// let frame = Frame::new(&bytes, PixelFormat::Rgb565Be, 120, 160).centred(input);
/// frame.resize(&mut [0; 32 * 32], input)?;
/// # Ok::<(), retinula_kernel::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Frame<'a> {
    bytes: &'a [u8],
    /// `None` for a byte a channel, with any number of channels.
    format: Option<PixelFormat>,
    /// The whole frame, with the channels that it has once decoded.
    pub(crate) shape: Shape,
    stride: Option<usize>,
    pub(crate) area: Area,
}

/// One channel of a frame.
#[derive(Clone, Copy)]
pub(crate) struct Plane<'a> {
    /// From the channel's first byte on.
    bytes: &'a [u8],
    stride: usize,
    /// The bytes from one value to the next.
    step: usize,
    kind: Kind,
}

#[derive(Clone, Copy)]
enum Kind {
    /// A byte for each pixel, or if the shift is 1 for each two.
    Byte { shift: u32 },
    /// Some bits of two bytes, which have been repeated so that either order is one shift. The
    /// multiplier repeats the top bits below, and so makes a byte of them.
    Field { shift: u32, mask: u32, multiplier: u32 },
}

impl<'a> Frame<'a> {
    /// A whole frame, with no gaps between its rows.
    pub fn new(bytes: &'a [u8], format: PixelFormat, height: u32, width: u32) -> Self {
        let channels = if format == PixelFormat::Grey { 1 } else { 3 };
        Self {
            format: Some(format),
            ..Self::of_channels(bytes, Shape::new(height, width, channels))
        }
    }

    /// A frame with a byte for each of any number of interleaved channels.
    pub fn of_channels(bytes: &'a [u8], shape: Shape) -> Self {
        Self { bytes, format: None, shape, stride: None, area: Area::whole(shape) }
    }

    /// The same frame with this many bytes from the start of one row to that of the next.
    pub fn with_stride(self, stride: usize) -> Self {
        Self { stride: Some(stride), ..self }
    }

    /// Only this part of the frame. It replaces any earlier crop.
    pub fn cropped(self, area: Area) -> Self {
        Self { area, ..self }
    }

    /// Only the largest part in the frame's centre that has the aspect ratio of `input`.
    pub fn centred(self, input: Shape) -> Self {
        Self { area: Area::fitted(input, self.shape), ..self }
    }

    /// Checks the sizes, and gives the row stride.
    pub(crate) fn check(&self) -> Result<usize, Error> {
        let Self { shape: Shape { height, width, channels }, area, .. } = self;
        let is_side = |side: &u32| side.wrapping_sub(1) < MAX_VALUES;
        if !(is_side(height) && is_side(width) && is_side(channels)) {
            return Err(Error::ResizeShapes);
        }
        let is_inside =
            |part: &core::ops::Range<u32>, side| part.start < part.end && part.end <= side;
        if !(is_inside(&area.rows, *height) && is_inside(&area.columns, *width)) {
            return Err(Error::BadCrop);
        }
        let row = match self.format {
            Some(PixelFormat::Rgb565Le | PixelFormat::Rgb565Be) => 2 * *width as usize,
            _ if self.is_yuv() => 4 * width.div_ceil(2) as usize,
            _ => (*width as usize).saturating_mul(*channels as usize),
        };
        let stride = self.stride.unwrap_or(row);
        if stride < row {
            return Err(Error::BadStride { needed: saturate(row), found: saturate(stride) });
        }
        // A buffer that is too long for a frame without a stride most likely holds another format.
        let needed = stride.saturating_mul(*height as usize - 1).saturating_add(row);
        if self.stride.is_none() || self.bytes.len() < needed {
            Error::check_image(self.bytes, needed)?;
        }
        Ok(stride)
    }

    /// Red, green and blue; or Y, U and V; or the frame's own channels.
    pub(crate) fn plane(&self, stride: usize, channel: usize) -> Option<Plane<'a>> {
        let byte = Kind::Byte { shift: 0 };
        let (offset, step, kind) = match self.format {
            None | Some(PixelFormat::Grey | PixelFormat::Rgb888) => {
                (channel, self.shape.channels as usize, byte)
            }
            Some(PixelFormat::Bgr888) => (2 - channel, 3, byte),
            Some(format @ (PixelFormat::Rgb565Le | PixelFormat::Rgb565Be)) => {
                let (shift, mask, multiplier) = match channel {
                    0 => (11, 31, 132),
                    1 => (5, 63, 65),
                    _ => (0, 31, 132),
                };
                let shift = shift + if format == PixelFormat::Rgb565Be { 8 } else { 0 };
                (0, 2, Kind::Field { shift, mask, multiplier })
            }
            Some(format) => {
                let luma = usize::from(matches!(format, PixelFormat::Uyvy | PixelFormat::UyvyFull));
                match channel {
                    0 => (luma, 2, byte),
                    _ => (2 * channel - 1 - luma, 4, Kind::Byte { shift: 1 }),
                }
            }
        };
        Some(Plane { bytes: self.bytes.get(offset..)?, stride, step, kind })
    }

    pub(crate) fn is_yuv(&self) -> bool {
        use PixelFormat::*;
        matches!(self.format, Some(Yuyv | Uyvy | YuyvFull | UyvyFull))
    }

    /// Turns the values of a YUV frame's planes into red, green and blue.
    pub(crate) fn rgb(&self, [y, u, v]: [u8; 3]) -> [u8; 3] {
        // Black, and in units of 2⁻¹² the gain of Y, of V in red, of U and V in green, and of U in blue.
        let [black, gain, red, green_u, green_v, blue] = match self.format {
            Some(PixelFormat::Yuyv | PixelFormat::Uyvy) => [16, 4769, 6537, 1605, 3330, 8263],
            _ => [0, 4096, 5743, 1410, 2925, 7258],
        };
        let (y, u, v) =
            ((i32::from(y) - black) * gain + 2048, i32::from(u) - 128, i32::from(v) - 128);
        let byte = |colour: i32| ((y + colour) >> 12).clamp(0, 255) as u8;
        [byte(red * v), byte(-green_u * u - green_v * v), byte(blue * u)]
    }
}

impl Plane<'_> {
    /// The sum of a row's pixels in a span, each times its weight.
    #[inline(always)]
    pub fn weigh_row(&self, y: u32, span: &Span) -> Option<u32> {
        let row = self.bytes.get(y as usize * self.stride..)?;
        match self.kind {
            Kind::Byte { shift } => span.weigh(
                #[inline(always)]
                |x| row.get((x >> shift) as usize * self.step).map(|&byte| byte.into()),
            ),
            Kind::Field { shift, mask, multiplier } => span.weigh(
                #[inline(always)]
                |x| {
                    let both = u32::from(u16::from_le_bytes(*row.as_chunks().0.get(x as usize)?));
                    Some((((both | both << 16) >> shift & mask) * multiplier) >> 4)
                },
            ),
        }
    }
}
