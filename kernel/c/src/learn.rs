//! Learning new classes, or a new normal.

use core::ffi::{CStr, c_char, c_void};

use retinula_kernel::{Classes, Error, Learner, Match, Model, Normal};

use crate::memory::{Result, bytes_mut, fill, filled, write};
use crate::model::{computed, opened, retinula_anomaly, retinula_model, retinula_output};
use crate::status::retinula_status::{self, RETINULA_BAD_NAME, RETINULA_OTHER_GOAL};
use crate::status::status;

/// Learned classes, or a learned normal. It borrows the model, and the buffer that holds what is learned.
#[repr(C)]
pub struct retinula_learner {
    pub opaque: [*const c_void; 24],
}

/// The class that an image is taken for.
#[repr(C)]
pub struct retinula_match {
    /// A learned class's name, or one of the head's. No zero need follow it, so print it with `%.*s`.
    /// It holds until the learner changes, so copy it before you pass it to `retinula_learn` or `retinula_forget`.
    pub name: *const c_char,
    pub name_bytes: i32,
    /// The squared distance from the nearest class's mean. Lower is more alike.
    pub distance: u32,
}

/// The length of a buffer that holds this many classes, or 0 if the model cannot learn classes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_classes_bytes(
    model: *const retinula_model,
    classes: usize,
) -> usize {
    // SAFETY: the caller answers for the pointer.
    unsafe { opened(model) }.map_or(0, |model| Classes::buffer_bytes(model, classes).unwrap_or(0))
}

/// The length of a buffer for a normal with this many prototypes, or 0 if the model is not open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_normal_bytes(
    model: *const retinula_model,
    prototypes: usize,
) -> usize {
    // SAFETY: the caller answers for the pointer.
    unsafe { opened(model) }.map_or(0, |model| Normal::buffer_bytes(model, prototypes))
}

/// Starts with no learned classes. The model must come from `retinula export --learning`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_start_classes(
    learner: *mut retinula_learner,
    model: *const retinula_model,
    buffer: *mut c_void,
    buffer_bytes: usize,
) -> retinula_status {
    let new = |model, buffer| Classes::new(model, buffer).map(Learner::Classes);
    // SAFETY: the caller answers for the pointers.
    unsafe { start(learner, model, buffer, buffer_bytes, new) }
}

/// Starts a new normal, which allows this many false alarms in a million normal images.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_start_normal(
    learner: *mut retinula_learner,
    model: *const retinula_model,
    buffer: *mut c_void,
    buffer_bytes: usize,
    false_alarms: u32,
) -> retinula_status {
    let new = |model, buffer| Normal::new(model, buffer, false_alarms).map(Learner::Normal);
    // SAFETY: the caller answers for the pointers.
    unsafe { start(learner, model, buffer, buffer_bytes, new) }
}

/// Goes on from a buffer that starts with the bytes that `retinula_save` counted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_restore(
    learner: *mut retinula_learner,
    model: *const retinula_model,
    buffer: *mut c_void,
    buffer_bytes: usize,
) -> retinula_status {
    // SAFETY: the caller answers for the pointers.
    unsafe { start(learner, model, buffer, buffer_bytes, Learner::restore) }
}

/// Makes the start of the buffer ready to be stored, and gives its length. Gives 0 for no learner.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_save(learner: *mut retinula_learner) -> usize {
    // SAFETY: the caller answers for the pointer.
    unsafe { started_mut(learner) }.map_or(0, |learner| learner.save().len())
}

/// The number of examples so far.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_examples(learner: *const retinula_learner) -> u32 {
    // SAFETY: the caller answers for the pointer.
    unsafe { started(learner) }.map_or(0, Learner::examples)
}

/// Learns from the model's output for one example. For a normal, the name may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_learn(
    learner: *mut retinula_learner,
    output: *const retinula_output,
    name: *const c_char,
) -> retinula_status {
    // SAFETY: the caller answers for the pointers.
    status(|| unsafe { Ok(started_mut(learner)?.learn(computed(output)?, text(name))?) })
}

/// Drops a learned class. Gives `RETINULA_BAD_NAME` if there is none of that name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_forget(
    learner: *mut retinula_learner,
    name: *const c_char,
) -> retinula_status {
    // SAFETY: the caller answers for the pointers.
    status(|| unsafe {
        let Learner::Classes(classes) = started_mut(learner)? else {
            return Err(RETINULA_OTHER_GOAL);
        };
        classes.forget(text(name)).then_some(()).ok_or(RETINULA_BAD_NAME)
    })
}

/// Finds the nearest of the learned classes and the head's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_classify(
    learner: *const retinula_learner,
    output: *const retinula_output,
    found: *mut retinula_match,
) -> retinula_status {
    // SAFETY: the caller answers for the pointers.
    status(|| unsafe {
        let Learner::Classes(classes) = started(learner)? else { return Err(RETINULA_OTHER_GOAL) };
        let Match { name, distance } = classes.classify(computed(output)?)?;
        write(
            found,
            retinula_match { name: name.as_ptr().cast(), name_bytes: name.len() as i32, distance },
        )
    })
}

/// Scores an image against a learned normal, and fills as much of a map as there is room for. `map` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn retinula_judge(
    learner: *const retinula_learner,
    output: *const retinula_output,
    map: *mut u8,
    map_bytes: usize,
    found: *mut retinula_anomaly,
) -> retinula_status {
    // SAFETY: the caller answers for the pointers.
    status(|| unsafe {
        let Learner::Normal(normal) = started(learner)? else { return Err(RETINULA_OTHER_GOAL) };
        write(
            found,
            Some(
                normal.judge(
                    computed(output)?,
                    bytes_mut(map.cast(), map_bytes).unwrap_or_default(),
                )?,
            )
            .into(),
        )
    })
}

unsafe fn start<'a>(
    learner: *mut retinula_learner,
    model: *const retinula_model,
    buffer: *mut c_void,
    buffer_bytes: usize,
    new: impl FnOnce(&'a Model<'a>, &'a mut [u8]) -> core::result::Result<Learner<'a>, Error>,
) -> retinula_status {
    // SAFETY: the caller answers for the pointers.
    status(|| unsafe {
        let new = || Ok(new(opened(model)?, bytes_mut(buffer, buffer_bytes)?)?);
        fill(learner, new())
    })
}

unsafe fn started<'a>(learner: *const retinula_learner) -> Result<&'a Learner<'a>> {
    // SAFETY: `start` alone fills this structure.
    unsafe { Ok(&*filled(learner.cast())?) }
}

unsafe fn started_mut<'a>(learner: *mut retinula_learner) -> Result<&'a mut Learner<'a>> {
    // SAFETY: as in `started`.
    unsafe { Ok(&mut *filled(learner.cast_const().cast())?) }
}

/// Empty for a null pointer, or if it is not UTF-8.
unsafe fn text<'a>(start: *const c_char) -> &'a str {
    // SAFETY: the caller answers for the zero at the end.
    let text = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) });
    text.and_then(|text| text.to_str().ok()).unwrap_or_default()
}
