//! A camera's frame: how its bytes hold its pixels, and which of them a model is to see.

use crate::cover::Cover;
use crate::error::saturate;
use crate::format::MAX_VALUES;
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
    pub(crate) bytes: &'a [u8],
    /// `None` for a byte a channel, with any number of channels.
    format: Option<PixelFormat>,
    /// The whole frame, with the channels that it has once decoded.
    pub(crate) shape: Shape,
    stride: Option<usize>,
    pub(crate) area: Area,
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

    fn is_yuv(&self) -> bool {
        use PixelFormat::*;
        matches!(self.format, Some(Yuyv | Uyvy | YuyvFull | UyvyFull))
    }

    /// Writes the mean of the part under a pixel, which is grey or RGB or has the frame's own channels.
    pub(crate) fn mean(&self, cover: &Cover, pixel: &mut [u8]) -> Option<()> {
        use PixelFormat::*;
        let [red, green, blue] = match (self.format, self.shape.channels as usize) {
            (_, 1) => [cover.byte(0, 1)?; 3],
            (None | Some(Rgb888), 3) => cover.triple()?,
            (None | Some(Grey | Rgb888), channels) => {
                for (channel, value) in pixel.iter_mut().enumerate() {
                    *value = cover.byte(channel, channels)?;
                }
                return Some(());
            }
            (Some(Bgr888), _) => cover.triple().map(|[blue, green, red]| [red, green, blue])?,
            (Some(format @ (Rgb565Le | Rgb565Be)), _) => cover.rgb565(format == Rgb565Be)?,
            (Some(format), _) => {
                let luma = usize::from(matches!(format, Uyvy | UyvyFull));
                let halved = Cover { columns: &cover.columns.halved(), ..*cover };
                let chroma = |offset| {
                    if pixel.len() == 1 { Some(128) } else { halved.byte(offset - luma, 4) }
                };
                rgb([cover.byte(luma, 2)?, chroma(1)?, chroma(3)?], matches!(format, Yuyv | Uyvy))
            }
        };
        match pixel {
            // The shares of ITU-R BT.601, out of 256.
            [grey] => {
                *grey =
                    ((77 * u32::from(red) + 150 * u32::from(green) + 29 * u32::from(blue) + 128)
                        >> 8) as u8
            }
            _ => *pixel.first_chunk_mut()? = [red, green, blue],
        }
        Some(())
    }
}

fn rgb([y, u, v]: [u8; 3], is_video: bool) -> [u8; 3] {
    // Black, and in units of 2⁻¹² the gain of Y, of V in red, of U and V in green, and of U in blue.
    let [black, gain, red, green_u, green_v, blue] = if is_video {
        [16, 4769, 6537, 1605, 3330, 8263]
    } else {
        [0, 4096, 5743, 1410, 2925, 7258]
    };
    let (y, u, v) = ((i32::from(y) - black) * gain + 2048, i32::from(u) - 128, i32::from(v) - 128);
    let byte = |colour: i32| ((y + colour) >> 12).clamp(0, 255) as u8;
    [byte(red * v), byte(-green_u * u - green_v * v), byte(blue * u)]
}
