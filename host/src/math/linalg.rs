//! Matrix products and decompositions: faer's, on ndarray's types.

use faer::linalg::matmul::matmul;
use faer::linalg::solvers::Solve;
use faer::{Accum, MatMut, MatRef, Par, Side};
use ndarray::parallel::prelude::*;
use ndarray::{Array1, Array2, ArrayView2, ArrayViewMut2, Axis};

/// The rows of a result that one task of [`par_product`] computes.
const TASK_ROWS: usize = 128;

/// `a · b` on this thread. Each factor is contiguous, in either order.
pub fn product(a: ArrayView2<f32>, b: ArrayView2<f32>) -> Array2<f32> {
    let mut result = Array2::zeros((a.nrows(), b.ncols()));
    multiply(result.view_mut(), Accum::Replace, a, b);
    result
}

/// `result = a · b` or `result += a · b` on this thread.
pub fn multiply(
    mut result: ArrayViewMut2<f32>,
    mode: Accum,
    a: ArrayView2<f32>,
    b: ArrayView2<f32>,
) {
    let (rows, columns) = result.dim();
    let values = result.as_slice_mut().expect("a result in row-major order");
    // faer is fastest on a column-major result, which the transposed product has.
    let result = MatMut::from_column_major_slice_mut(values, columns, rows);
    matmul(result, mode, view(b).transpose(), view(a).transpose(), 1.0, Par::Seq);
}

/// `a · b` on all threads.
pub fn par_product(a: ArrayView2<f32>, b: ArrayView2<f32>) -> Array2<f32> {
    let mut result = Array2::zeros((a.nrows(), b.ncols()));
    par_multiply(result.view_mut(), Accum::Replace, a, b);
    result
}

/// As [`multiply`], on all threads.
pub fn par_multiply(
    mut result: ArrayViewMut2<f32>,
    mode: Accum,
    a: ArrayView2<f32>,
    b: ArrayView2<f32>,
) {
    let results = result.axis_chunks_iter_mut(Axis(0), TASK_ROWS).into_par_iter();
    results.zip(a.axis_chunks_iter(Axis(0), TASK_ROWS)).for_each(|(result, a)| {
        multiply(result, mode, a.as_standard_layout().view(), b);
    });
}

/// A finite symmetric matrix's eigenvalues, largest first, and its eigenvectors as rows.
pub fn eigen(matrix: ArrayView2<f32>) -> (Array1<f32>, Array2<f32>) {
    let n = matrix.nrows();
    let matrix = faer::Mat::from_fn(n, n, |i, j| f64::from(matrix[[i, j]]));
    let found = matrix.self_adjoint_eigen(Side::Lower).expect("a finite matrix");
    let values = Array1::from_shape_fn(n, |i| found.S()[n - 1 - i] as f32);
    (values, Array2::from_shape_fn((n, n), |(i, j)| found.U()[(j, n - 1 - i)] as f32))
}

/// `a⁻¹ · b`, for a positive definite `a`.
pub fn solve(a: ArrayView2<f32>, b: ArrayView2<f32>) -> Array2<f32> {
    let doubles =
        |m: ArrayView2<f32>| faer::Mat::from_fn(m.nrows(), m.ncols(), |i, j| f64::from(m[[i, j]]));
    let found = doubles(a).partial_piv_lu().solve(doubles(b));
    Array2::from_shape_fn(b.dim(), |(i, j)| found[(i, j)] as f32)
}

/// Orthonormal rows that span those of a matrix with no more rows than columns.
pub fn orthonormalize(rows: ArrayView2<f32>) -> Array2<f32> {
    let basis = view(rows).transpose().qr().compute_thin_Q();
    Array2::from_shape_fn(rows.dim(), |(i, j)| basis[(j, i)])
}

fn view(matrix: ArrayView2<'_, f32>) -> MatRef<'_, f32> {
    let (rows, columns) = matrix.dim();
    let values = matrix.to_slice_memory_order().expect("a contiguous matrix");
    match matrix.is_standard_layout() {
        true => MatRef::from_row_major_slice(values, rows, columns),
        false => MatRef::from_column_major_slice(values, rows, columns),
    }
}
