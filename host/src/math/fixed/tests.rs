use ndarray::Array2;
use rand::RngExt;

use super::*;
use crate::math::flat;
use crate::math::random::Key;

/// Rows, terms and columns.
const SHAPES: [[usize; 3]; 5] =
    [[4, 4, 16], [32, 96, 48], [16, 132, 64], [44, 8, 112], [8, 500, 80]];

type Join<'a> = &'a dyn Fn(&mut f32, i32);

/// The product plus 1, after checking that every variant that this CPU can run gives the same.
fn product<P: Packing>(a: &Left<P>, b: &Right<P>) -> Array2<f32> {
    let unit = unit(a, b);
    let join = &|result: &mut f32, total| *result += unit * total as f32;
    let with = |run: &dyn Fn(Product<P, f32, Join>)| {
        let mut result = Array2::ones((ROWS * a.starts.len(), b.width));
        run(Product { result: result.as_slice_mut().unwrap(), a, b, ahead: b.memory(), join });
        result
    };
    let plain = with(&|product| product.run(Portable));
    #[cfg(target_arch = "x86_64")]
    for found in [
        x86::Avx2::detect().map(|lanes| with(&|product| lanes.run(product))),
        x86::AvxVnni::detect().map(|lanes| with(&|product| lanes.run(product))),
        x86::Vnni::detect().map(|lanes| with(&|product| lanes.run(product))),
    ] {
        assert!(found.is_none_or(|found| found == plain));
    }
    plain
}

/// Pairs of matrices of whole numbers up to these magnitudes: random, and then at the extremes.
fn factors(limits: [i32; 2]) -> impl Iterator<Item = [Array2<f32>; 2]> {
    let cases = [None, Some(1), Some(-1)].into_iter().flat_map(|sign| SHAPES.map(|s| (sign, s)));
    cases.map(move |(sign, [rows, terms, columns])| {
        let mut stream = Key::new(terms as u64).stream();
        [((rows, terms), limits[0]), ((terms, columns), limits[1])].map(|(shape, limit)| {
            let draw = || sign.map_or(stream.random_range(-limit..=limit), |s| s * limit) as f32;
            Array2::from_shape_simple_fn(shape, draw)
        })
    })
}

fn rounded(matrix: ndarray::ArrayView2<f32>, rounding: Rounding) -> Right<Bytes> {
    let mut rounded = Right::default();
    rounded.round(flat(&matrix.as_standard_layout()), matrix.ncols(), rounding);
    rounded
}

#[test]
fn products_of_bytes_are_exact_in_every_layout_and_variant() {
    for [a, b] in factors([64, 127]) {
        let (whole, expected) = (Rounding::right(127.0, 5), a.dot(&b) + 1.0);
        let (mut left, mut right) = (Left::<Bytes>::default(), Right::default());
        left.copy(&rounded(a.view(), whole));
        assert_eq!(product(&left, &rounded(b.view(), whole)), expected);
        left.transpose(&rounded(a.t(), whole));
        right.transpose(&rounded(b.t(), whole));
        assert_eq!(product(&left, &right), expected);
    }
}

#[test]
fn products_of_halves_are_exact_in_every_variant() {
    for [a, b] in factors([300, 100]) {
        let left = Left::new(flat(&a), a.ncols());
        let right = Left::new(flat(&b.t().as_standard_layout()), b.nrows()).transposed(b.ncols());
        assert_eq!(product(&left, &right), a.dot(&b) + 1.0);
    }
}

#[test]
fn rounding_is_right_on_average() {
    let mut stream = Key::new(0).stream();
    let values = Array2::from_shape_simple_fn((8, 32), || stream.random_range(-127.0..127.0));
    let mut identity = Left::<Bytes>::default();
    identity.copy(&rounded(Array2::eye(8).view(), Rounding::right(127.0, 0)));
    let mut mean = Array2::<f32>::zeros(values.dim());
    for _ in 0..2000 {
        let found = rounded(values.view(), Rounding::right(127.0, stream.random()));
        mean += &((product(&identity, &found) - 1.0) / 2000.0);
    }
    assert!((mean - values).iter().all(|error| error.abs() < 0.05));
}
