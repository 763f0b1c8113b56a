//! Opening and running a model.

use core::ffi::{c_char, c_void};
use core::ptr::null;

use retinula_kernel::{Anomaly, Model, Output, Shape};

use crate::memory::{Result, bytes, bytes_mut, fill, filled, write};
use crate::status::{retinula_status, status};

/// An open model. It borrows the file, whose weights it reads in place.
#[repr(C)]
pub struct retinula_model {
    pub opaque: [*const c_void; 14],
}

/// An image or map, stored row by row with its channels interleaved, a byte a value.
#[derive(Default)]
#[repr(C)]
pub struct retinula_shape {
    pub height: u32,
    pub width: u32,
    pub channels: u32,
}

/// How odd an image is.
#[repr(C)]
pub struct retinula_anomaly {
    /// Whether the score is above the threshold.
    pub is_alarm: bool,
    /// Higher is stranger.
    pub score: i32,
    pub threshold: i32,
    /// A byte for each cell of the features' grid. 32 is as far from normal as the cell usually is.
    pub map: *const u8,
    pub map_bytes: usize,
}

/// What a model computed. It borrows the scratch buffer, so it holds until that is used again.
#[repr(C)]
pub struct retinula_output {
    pub opaque: [*const c_void; 12],
    /// The class with the highest score, or -1 if the model has no head.
    pub class_index: i32,
    /// One score a class; higher is likelier.
    pub scores: *const i32,
    pub classes: usize,
    /// What the head took, or the last layer's output if there is no head.
    pub features: *const u8,
    pub feature_bytes: usize,
    /// The verdict of an anomaly head. It is all zero for any other model.
    pub anomaly: retinula_anomaly,
    /// In 256ths of a squared level, from a `factor` layer or a generative RBM. Otherwise 0.
    pub reconstruction_error: u32,
    /// In 256ths of a nat, from a generative RBM. Otherwise 0.
    pub free_energy: i32,
}

impl From<Shape> for retinula_shape {
    fn from(Shape { height, width, channels }: Shape) -> Self {
        Self { height, width, channels }
    }
}

impl From<Option<Anomaly<'_>>> for retinula_anomaly {
    fn from(found: Option<Anomaly>) -> Self {
        let none = Self { is_alarm: false, score: 0, threshold: 0, map: null(), map_bytes: 0 };
        found.map_or(none, |found @ Anomaly { score, threshold, map }| Self {
            is_alarm: found.is_alarm(),
            score,
            threshold,
            map: map.as_ptr(),
            map_bytes: map.len(),
        })
    }
}

pub unsafe fn opened<'a>(model: *const retinula_model) -> Result<&'a Model<'a>> {
    // SAFETY: `retinula_open` alone fills this structure.
    unsafe { Ok(&*filled(model.cast())?) }
}

pub unsafe fn computed<'a>(output: *const retinula_output) -> Result<&'a Output<'a>> {
    // SAFETY: `retinula_run` alone fills this structure.
    unsafe { Ok(&*filled(output.cast())?) }
}

/// Checks a `.rtn` file, which must be aligned to 4 bytes. Bytes after its end are ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_open(
    model: *mut retinula_model,
    file: *const c_void,
    file_bytes: usize,
) -> retinula_status {
    // SAFETY: the caller answers for the pointers.
    status(|| unsafe {
        fill(model, bytes(file, file_bytes).and_then(|file| Ok(Model::open(file)?)))
    })
}

/// The image that the model takes, or zeros if it is not open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_input(model: *const retinula_model) -> retinula_shape {
    // SAFETY: the caller answers for the pointer.
    unsafe { opened(model) }.map(|model| model.input().into()).unwrap_or_default()
}

/// The shape of the features, or zeros if the model is not open. An anomaly map has its height and width.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_features(model: *const retinula_model) -> retinula_shape {
    // SAFETY: the caller answers for the pointer.
    unsafe { opened(model) }.map(|model| model.features().into()).unwrap_or_default()
}

/// The least length of the scratch buffer, or 0 if the model is not open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_scratch_bytes(model: *const retinula_model) -> usize {
    // SAFETY: the caller answers for the pointer.
    unsafe { opened(model) }.map_or(0, Model::scratch_bytes)
}

/// The name of a class in UTF-8, or null if there is no such class.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_class_name(
    model: *const retinula_model,
    class_index: i32,
) -> *const c_char {
    // SAFETY: the caller answers for the pointer.
    let name =
        unsafe { opened(model) }.ok().and_then(|m| m.class_names().nth(class_index as usize));
    // In the file, a zero byte follows each name. One that is not UTF-8 comes as an empty string from elsewhere.
    name.map_or(null(), |name| if name.is_empty() { c"".as_ptr() } else { name.as_ptr().cast() })
}

/// Runs the file's test vector, and compares every layer's output with what the host got. It overwrites `pixels`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_self_test(
    model: *const retinula_model,
    pixels: *mut u8,
    pixel_bytes: usize,
    scratch: *mut c_void,
    scratch_bytes: usize,
) -> retinula_status {
    // SAFETY: the caller answers for the pointers.
    status(|| unsafe {
        let pixels = bytes_mut(pixels.cast(), pixel_bytes)?;
        Ok(opened(model)?.self_test(pixels, bytes_mut(scratch, scratch_bytes)?)?)
    })
}

/// Runs the model on an image of its input's shape. The buffers may start at any address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_run(
    model: *const retinula_model,
    pixels: *const u8,
    pixel_bytes: usize,
    scratch: *mut c_void,
    scratch_bytes: usize,
    output: *mut retinula_output,
) -> retinula_status {
    // SAFETY: the caller answers for the pointers.
    status(|| unsafe {
        write(output, described(&Output::default()))?;
        let pixels = bytes(pixels.cast(), pixel_bytes)?;
        let found = opened(model)?.run(pixels, bytes_mut(scratch, scratch_bytes)?)?;
        write(output, described(&found))?;
        fill(&raw mut (*output).opaque, Ok(found))
    })
}

/// The probability of a class, or 0 if there is no such class.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_confidence(
    output: *const retinula_output,
    class_index: i32,
) -> f32 {
    // SAFETY: the caller answers for the pointer.
    unsafe { computed(output) }.map_or(0.0, |output| output.confidence(class_index as usize))
}

#[inline(never)]
fn described(output: &Output) -> retinula_output {
    retinula_output {
        opaque: [null(); _],
        class_index: output.class().map_or(-1, |class| class as i32),
        scores: output.scores().as_ptr(),
        classes: output.scores().len(),
        features: output.features().as_ptr(),
        feature_bytes: output.features().len(),
        anomaly: output.anomaly().into(),
        reconstruction_error: output.reconstruction_error().unwrap_or(0),
        free_energy: output.free_energy().unwrap_or(0),
    }
}
