//! The kernel's errors as numbers.

use core::ffi::c_char;

use retinula_kernel::Error;

use self::retinula_status::*;

/// How a call went. `retinula_explain` puts it into words.
#[derive(Clone, Copy)]
#[repr(i32)]
pub enum retinula_status {
    RETINULA_OK = 0,
    RETINULA_NULL = 1,
    RETINULA_NOT_READY = 2,
    RETINULA_NOT_A_MODEL = 3,
    RETINULA_MISALIGNED = 4,
    RETINULA_NEWER_MODEL = 5,
    RETINULA_TRUNCATED = 6,
    RETINULA_DAMAGED_MODEL = 7,
    RETINULA_LEFT_OUT = 8,
    RETINULA_IMAGE_SIZE = 9,
    RETINULA_SCRATCH_SIZE = 10,
    RETINULA_SELF_TEST = 11,
    RETINULA_BAD_FRAME = 12,
    RETINULA_BAD_CROP = 13,
    RETINULA_BAD_STRIDE = 14,
    RETINULA_UNSUITED_MODEL = 15,
    RETINULA_STATE_SIZE = 16,
    RETINULA_BAD_STATE = 17,
    RETINULA_OTHER_MODEL = 18,
    RETINULA_OTHER_GOAL = 19,
    RETINULA_BAD_NAME = 20,
    RETINULA_BAD_RATE = 21,
    RETINULA_TOO_FEW_EXAMPLES = 22,
}

impl From<Error> for retinula_status {
    fn from(error: Error) -> Self {
        match error {
            Error::NotAModel => RETINULA_NOT_A_MODEL,
            Error::Misaligned => RETINULA_MISALIGNED,
            Error::UnknownVersion(_) | Error::UnknownFlags(_) | Error::UnknownLayer { .. } => {
                RETINULA_NEWER_MODEL
            }
            Error::Truncated { .. } => RETINULA_TRUNCATED,
            Error::Checksum | Error::BadHeader | Error::TooManyLayers | Error::BadLayer { .. } => {
                RETINULA_DAMAGED_MODEL
            }
            Error::LeftOut { .. } => RETINULA_LEFT_OUT,
            Error::ImageSize { .. } => RETINULA_IMAGE_SIZE,
            Error::ScratchSize { .. } => RETINULA_SCRATCH_SIZE,
            Error::SelfTest => RETINULA_SELF_TEST,
            Error::ResizeShapes => RETINULA_BAD_FRAME,
            Error::BadCrop => RETINULA_BAD_CROP,
            Error::BadStride { .. } => RETINULA_BAD_STRIDE,
            Error::NotGenerative | Error::NoBasis | Error::TooManyFeatures => {
                RETINULA_UNSUITED_MODEL
            }
            Error::StateSize { .. } => RETINULA_STATE_SIZE,
            Error::NotAState | Error::DamagedState => RETINULA_BAD_STATE,
            Error::OtherModel => RETINULA_OTHER_MODEL,
            Error::OtherGoal => RETINULA_OTHER_GOAL,
            Error::BadName => RETINULA_BAD_NAME,
            Error::BadRate => RETINULA_BAD_RATE,
            Error::TooFewExamples => RETINULA_TOO_FEW_EXAMPLES,
        }
    }
}

/// Runs a function's body.
#[inline(always)]
pub fn status(body: impl FnOnce() -> Result<(), retinula_status>) -> retinula_status {
    body().err().unwrap_or(RETINULA_OK)
}

/// A line of text for a `retinula_status`.
#[unsafe(no_mangle)]
pub extern "C" fn retinula_explain(status: i32) -> *const c_char {
    let texts = const {
        [
            c"no error",
            c"a pointer is null",
            c"the model, output or learner comes from no call that succeeded",
            c"not a .rtn model",
            c"the model is not 4-byte aligned",
            c"the model is of a later format than this library reads",
            c"the model is cut short",
            c"the model is damaged",
            c"the library was built without a kind of layer, or a packing of weights, that the model has",
            c"the image or frame has the wrong number of bytes for its shape",
            c"the scratch buffer is smaller than retinula_scratch_bytes",
            c"the model's test vector gave the wrong result",
            c"the frame is empty, too large, or of a format that the model cannot take",
            c"the crop is empty or reaches outside the frame",
            c"the row stride is less than the bytes of a row",
            c"the model was not exported with --learning, or has too many features to learn",
            c"the buffer for learning has no room for that",
            c"the buffer holds no learned state, or a damaged one",
            c"what was learned belongs to a different model",
            c"the learner holds classes in place of a normal, or the reverse",
            c"a learned class's name takes 1 to 32 bytes of UTF-8",
            c"the false alarms must be from 1 to 999999 in a million",
            c"too few examples have been learned",
        ]
    };
    texts.get(status as usize).unwrap_or(&c"unknown status").as_ptr()
}
