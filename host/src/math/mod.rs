//! Float arithmetic whose results do not depend on the number of threads.

pub mod draws;
pub mod fixed;
pub mod kmeans;
pub mod lbfgs;
pub mod linalg;
pub mod random;
pub mod simd;

use ndarray::{Array2, ArrayRef, Dimension, Ix2};

/// The values of an array that is known to be in row-major order.
pub fn flat<T, D: Dimension>(array: &ArrayRef<T, D>) -> &[T] {
    array.as_slice().expect("an array in row-major order")
}

/// As [`flat`], for changing them.
pub fn flat_mut<T, D: Dimension>(array: &mut ArrayRef<T, D>) -> &mut [T] {
    array.as_slice_mut().expect("an array in row-major order")
}

/// Writes each row of `from` down a column of `to`, as far as `to` has rows. Each slice starts at
/// its first value and has its rows this many values apart; the last row may be cut short.
pub fn transpose<T: Copy>(from: &[T], from_pitch: usize, to: &mut [T], to_pitch: usize) {
    transpose_with(from, from_pitch, to, to_pitch, |value| value);
}

/// As [`transpose`], with each value converted.
pub fn transpose_with<T: Copy, U>(
    from: &[T],
    from_pitch: usize,
    to: &mut [U],
    to_pitch: usize,
    convert: impl Fn(T) -> U,
) {
    // Sixteen rows at a time fill whole cache lines of the target.
    for (group, rows) in from.chunks(16 * from_pitch).enumerate() {
        let count = rows.len().div_ceil(from_pitch);
        for (column, line) in to.chunks_mut(to_pitch).enumerate() {
            for (row, value) in line[16 * group..][..count].iter_mut().enumerate() {
                *value = convert(rows[row * from_pitch + column]);
            }
        }
    }
}

/// The transpose of a matrix, both in row-major order.
pub fn transposed(matrix: &ArrayRef<f32, Ix2>) -> Array2<f32> {
    let (rows, columns) = matrix.dim();
    let mut turned = Array2::zeros((columns, rows));
    transpose(flat(matrix), columns, flat_mut(&mut turned), rows);
    turned
}

/// Each row over its length.
pub fn unit_rows(mut rows: Array2<f32>) -> Array2<f32> {
    for mut row in rows.rows_mut() {
        row /= row.dot(&row).sqrt().max(1e-20);
    }
    rows
}

/// Up to `most` indices spread evenly over `0..count`.
pub fn spread(count: usize, most: usize) -> Vec<usize> {
    let taken = count.min(most);
    (0..taken).map(|i| i * count / taken).collect()
}

/// `0..count` in parts of `size`, of which the last may be shorter.
pub fn split(count: usize, size: usize) -> Vec<std::ops::Range<usize>> {
    (0..count).step_by(size).map(|start| start..count.min(start + size)).collect()
}
