//! Float arithmetic whose results do not depend on the number of threads.

pub mod lbfgs;
pub mod linalg;
pub mod random;
pub mod simd;

use ndarray::{ArrayRef, Dimension};

/// The values of an array that is known to be in row-major order.
pub fn flat<T, D: Dimension>(array: &ArrayRef<T, D>) -> &[T] {
    array.as_slice().expect("an array in row-major order")
}

/// As [`flat`], for changing them.
pub fn flat_mut<T, D: Dimension>(array: &mut ArrayRef<T, D>) -> &mut [T] {
    array.as_slice_mut().expect("an array in row-major order")
}

/// Up to `most` indices spread evenly over `0..count`.
pub fn spread(count: usize, most: usize) -> Vec<usize> {
    let taken = count.min(most);
    (0..taken).map(|i| i * count / taken).collect()
}
