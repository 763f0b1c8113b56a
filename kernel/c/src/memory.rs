//! The caller's memory as Rust's slices and values.

use core::ffi::c_void;
use core::slice;

use crate::status::retinula_status::{self, RETINULA_NOT_READY, RETINULA_NULL};

/// What a [`Slot`] starts with once it has a value.
const FILLED: usize = 0x5254_4E4C;

pub type Result<T> = core::result::Result<T, retinula_status>;

/// A value of the kernel's, in the words that a C structure has for it.
#[repr(C)]
struct Slot<T> {
    mark: usize,
    value: T,
}

/// A null pointer is fine for no bytes.
pub unsafe fn bytes<'a>(start: *const c_void, length: usize) -> Result<&'a [u8]> {
    match (start.is_null(), length) {
        (true, 0) => Ok(&[]),
        (true, _) => Err(RETINULA_NULL),
        // SAFETY: the caller answers for the length.
        _ => Ok(unsafe { slice::from_raw_parts(start.cast(), length) }),
    }
}

pub unsafe fn bytes_mut<'a>(start: *mut c_void, length: usize) -> Result<&'a mut [u8]> {
    match (start.is_null(), length) {
        (true, 0) => Ok(&mut []),
        (true, _) => Err(RETINULA_NULL),
        // SAFETY: the caller answers for the length, and that nothing else uses the bytes.
        _ => Ok(unsafe { slice::from_raw_parts_mut(start.cast(), length) }),
    }
}

/// Writes to a place that may hold anything.
pub unsafe fn write<T>(place: *mut T, value: T) -> Result<()> {
    if place.is_null() {
        return Err(RETINULA_NULL);
    }
    // SAFETY: the caller answers for the place.
    unsafe { place.write(value) };
    Ok(())
}

/// Fills the slot at the start of a `Words`, or empties it if there is no value.
pub unsafe fn fill<Words, T>(words: *mut Words, value: Result<T>) -> Result<()> {
    const { assert!(size_of::<Slot<T>>() <= size_of::<Words>()) };
    const { assert!(align_of::<Slot<T>>() <= align_of::<Words>()) };
    // SAFETY: the slot fits the caller's structure.
    unsafe {
        write(words.cast(), 0usize)?;
        write(words.cast(), Slot { mark: FILLED, value: value? })
    }
}

/// The value that [`fill`] put there.
pub unsafe fn filled<T>(words: *const c_void) -> Result<*mut T> {
    let slot = words.cast::<Slot<T>>().cast_mut();
    // SAFETY: each structure starts with a whole word, and the value follows if that is the mark.
    unsafe {
        match slot.cast::<usize>().as_ref() {
            None => Err(RETINULA_NULL),
            Some(&FILLED) => Ok(&raw mut (*slot).value),
            Some(_) => Err(RETINULA_NOT_READY),
        }
    }
}
