//! Bringing a camera's frame to a model's input.

use core::ffi::c_void;

use retinula_kernel::{Area, Frame, PixelFormat};

use crate::memory::{bytes, bytes_mut};
use crate::model::{opened, retinula_model};
use crate::status::retinula_status::{self, RETINULA_BAD_FRAME, RETINULA_NULL};
use crate::status::status;

/// How a frame stores a pixel. The YUV formats are 4:2:2, with Y from 16 to 235 unless they are `FULL`.
#[allow(dead_code, reason = "C names the variants")]
#[repr(u32)]
pub enum retinula_format {
    RETINULA_GREY = 0,
    RETINULA_RGB888 = 1,
    RETINULA_BGR888 = 2,
    /// The low byte first.
    RETINULA_RGB565_LE = 3,
    /// The high byte first, as most camera modules send it.
    RETINULA_RGB565_BE = 4,
    RETINULA_YUYV = 5,
    RETINULA_UYVY = 6,
    RETINULA_YUYV_FULL = 7,
    RETINULA_UYVY_FULL = 8,
}

/// A rectangle of a frame's pixels.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct retinula_area {
    pub top: u32,
    pub left: u32,
    pub height: u32,
    pub width: u32,
}

/// An image in a camera's own format. The fields after `width` may be left zero.
#[repr(C)]
pub struct retinula_frame {
    pub bytes: *const c_void,
    pub length: usize,
    /// A `retinula_format`.
    pub format: u32,
    pub height: u32,
    pub width: u32,
    /// The bytes from the start of one row to that of the next, or 0 if there are no gaps.
    pub stride: usize,
    /// The part to take, or all zero for the whole frame.
    pub crop: retinula_area,
    /// In place of `crop`, take the largest part in the centre that has the input's aspect ratio.
    pub centred: bool,
}

/// Crops and resizes a frame to the model's input, as training did.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_resize(
    model: *const retinula_model,
    frame: *const retinula_frame,
    pixels: *mut u8,
    pixel_bytes: usize,
) -> retinula_status {
    use PixelFormat::*;
    const FORMATS: [PixelFormat; 9] =
        [Grey, Rgb888, Bgr888, Rgb565Le, Rgb565Be, Yuyv, Uyvy, YuyvFull, UyvyFull];
    // SAFETY: the caller answers for the pointers.
    status(|| unsafe {
        let (model, given) = (opened(model)?, frame.as_ref().ok_or(RETINULA_NULL)?);
        let format = *FORMATS.get(given.format as usize).ok_or(RETINULA_BAD_FRAME)?;
        let mut frame =
            Frame::new(bytes(given.bytes, given.length)?, format, given.height, given.width);
        if given.stride > 0 {
            frame = frame.with_stride(given.stride);
        }
        let retinula_area { top, left, height, width } = given.crop;
        if given.centred {
            frame = frame.centred(model.input());
        } else if top | left | height | width != 0 {
            let (rows, columns) =
                (top..top.saturating_add(height), left..left.saturating_add(width));
            frame = frame.cropped(Area { rows, columns });
        }
        Ok(model.resize(&frame, bytes_mut(pixels.cast(), pixel_bytes)?)?)
    })
}
