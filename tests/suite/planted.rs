//! Images that are made of known filters: all three methods must find those, and no others.

use ndarray::{Array2, Array3, Array4, ArrayView3, Axis, indices, s};
use rand::RngExt;
use rand::seq::SliceRandom;
use rand_distr::StandardNormal;
use retinula::data::Images;
use retinula::model::{Layer, Model};
use retinula::recipe::Recipe;
use retinula::{Shape, train};

use crate::support::{Stream, input, stream};

const METHODS: [&str; 3] = ["inference = 'online-vb'", "inference = 'vb'", "inference = 'gibbs'"];

/// Images that each have some of the filters at random places with random signs and sizes, and some noise.
fn scatter(
    filters: &Array4<f32>,
    shape: Shape,
    [images, each]: [usize; 2],
    stream: &mut Stream,
) -> Images {
    let (count, height, width, channels) = filters.dim();
    let sides = (images, shape.height as usize, shape.width as usize, channels);
    let mut images =
        Array4::from_shape_simple_fn(sides, || 128.0 + stream.sample::<f32, _>(StandardNormal));
    for (image, _) in indices((sides.0, each)) {
        let filter = filters.index_axis(Axis(0), stream.random_range(0..count));
        let (y, x) =
            (stream.random_range(0..=sides.1 - height), stream.random_range(0..=sides.2 - width));
        let size = stream.random_range(50.0..100.0) / filter.pow2().sum().sqrt();
        let weight = if stream.random() { size } else { -size };
        images.slice_mut(s![image, y..y + height, x..x + width, ..]).scaled_add(weight, &filter);
    }
    let bytes = images.mapv(|value| value.round() as u8);
    Images { shape, bytes: bytes.into_shape_with_order((sides.0, shape.values())).unwrap() }
}

/// Eight binary figures of 8×8 pixels.
fn eight_shapes() -> Array4<f32> {
    Array4::from_shape_fn((8, 8, 8, 1), |(shape, y, x, _)| {
        let (down, across) = ((y as f32 - 3.5).abs(), (x as f32 - 3.5).abs());
        let is_set = [
            y % 7 == 0 || x % 7 == 0,
            down == across,
            down < 1.0 || across < 1.0,
            (down.hypot(across) - 3.5).abs() < 0.6,
            down + across == 4.0,
            y == 7 || x == 0 || x == y,
            y % 7 == 0 || x + y == 7,
            x % 7 == 0 || y == 3,
        ];
        f32::from(is_set[shape])
    })
}

/// Ten 32×32 images, each of four of the shapes at random places where they do not overlap.
fn four_shapes_each(stream: &mut Stream) -> Images {
    let (shapes, mut images) = (eight_shapes(), Array4::<u8>::zeros((10, 32, 32, 1)));
    let mut order = Vec::from_iter(0..8);
    for (index, mut image) in images.outer_iter_mut().enumerate() {
        if index % 2 == 0 {
            order.shuffle(stream);
        }
        let mut places: Vec<(usize, usize)> = Vec::new();
        while places.len() < 4 {
            let (y, x) = (stream.random_range(0..=24usize), stream.random_range(0..=24usize));
            if places.iter().all(|&(top, left)| top.abs_diff(y) >= 8 || left.abs_diff(x) >= 8) {
                let shape = shapes.index_axis(Axis(0), order[index % 2 * 4 + places.len()]);
                image
                    .slice_mut(s![y..y + 8, x..x + 8, ..])
                    .assign(&shape.mapv(|value| 255 * value as u8));
                places.push((y, x));
            }
        }
    }
    Images {
        shape: Shape::new(32, 32, 1),
        bytes: images.into_shape_with_order((10, 1024)).unwrap(),
    }
}

fn trained(images: &Images, recipe: &str, seed: u64) -> Model {
    let options = train::Options { seed, ..Default::default() };
    train::train(images, input(images.shape), &Recipe::parse(recipe, "recipe").unwrap(), options)
        .unwrap()
}

/// The used filters, one a row.
fn used(layer: &Layer) -> Array2<f32> {
    let used = Vec::from_iter(layer.tensors.0["used"].iter().map(|&filter| filter as usize));
    layer.tensors.0["filters"].select(Axis(0), &used).into_dimensionality().unwrap()
}

/// The largest magnitude of the cosine between two filters, at any shift.
fn likeness(a: ArrayView3<f32>, b: ArrayView3<f32>) -> f32 {
    let ((height, width, channels), (rows, columns, _)) = (a.dim(), b.dim());
    let mut wide = Array3::zeros((rows + 2 * height, columns + 2 * width, channels));
    wide.slice_mut(s![height..height + rows, width..width + columns, ..]).assign(&b);
    let products = wide.windows(a.dim()).into_iter().map(|window| (&window * &a).sum().abs());
    products.fold(0.0, f32::max) / (a.pow2().sum() * b.pow2().sum()).sqrt()
}

/// Trains with four times too many filters. Gives the number used, and for each planted filter its
/// best likeness to one of those.
fn recover(planted: &Array4<f32>, images: &Images, keys: &str, seed: u64) -> (usize, Vec<f32>) {
    let (count, height, width, channels) = planted.dim();
    let recipe = format!(
        "[[layer]]\nkind = 'cfa'\nfilters = {}\nsize = [{height}, {width}]\npool = 1\ncontrast = false\n\
         {keys}\nepochs = 10",
        4 * count
    );
    let found = used(&trained(images, &recipe, seed).layers[0]);
    let found = found.to_shape((found.nrows(), height, width, channels)).unwrap();
    let best = |filter| found.outer_iter().map(|found| likeness(filter, found)).fold(0.0, f32::max);
    (found.dim().0, planted.outer_iter().map(best).collect())
}

#[test]
fn planted_filters_and_their_number_are_found() {
    let cases = [
        ((5, 5, 5, 1), Shape::new(24, 24, 1), false),
        ((7, 4, 6, 1), Shape::new(20, 30, 1), false),
        ((6, 7, 7, 1), Shape::new(30, 30, 1), true),
        ((4, 4, 4, 3), Shape::new(18, 18, 3), false),
        ((4, 1, 16, 2), Shape::new(1, 200, 2), false),
    ];
    for ((size, shape, is_smooth), seed) in
        cases.into_iter().flat_map(|case| (0..3).map(move |seed| (case, seed)))
    {
        let mut stream = stream(seed);
        let mut planted = Array4::from_shape_simple_fn(size, || stream.sample(StandardNormal));
        for axis in [1, 2].into_iter().filter(|_| is_smooth) {
            planted
                .accumulate_axis_inplace(Axis(axis), |&before: &f32, value| *value += 0.5 * before);
        }
        let method = METHODS[seed as usize];
        let (count, likenesses) =
            recover(&planted, &scatter(&planted, shape, [150, 4], &mut stream), method, seed);
        let is_found =
            count.abs_diff(size.0) <= 2 && likenesses.iter().all(|&likeness| likeness > 0.97);
        assert!(is_found, "{size:?} by {method}: {count} filters, {likenesses:?}");
    }
}

#[test]
fn filters_that_most_batches_lack_are_found() {
    for seed in 0..3 {
        let mut stream = stream(seed);
        let planted = Array4::from_shape_simple_fn((24, 5, 5, 1), || stream.sample(StandardNormal));
        let images = scatter(&planted, Shape::new(20, 20, 1), [1000, 1], &mut stream);
        let (count, likenesses) = recover(&planted, &images, "images = 320", seed);
        assert!(
            count.abs_diff(24) <= 2 && likenesses.iter().all(|&likeness| likeness > 0.97),
            "{count}: {likenesses:?}"
        );
    }
}

#[test]
fn filters_that_are_long_enough_for_the_fft_are_found() {
    let mut stream = stream(0);
    let planted = Array4::from_shape_simple_fn((3, 1, 256, 1), || stream.sample(StandardNormal));
    let images = scatter(&planted, Shape::new(1, 2048, 1), [32, 4], &mut stream);
    let (count, likenesses) = recover(&planted, &images, "", 0);
    assert!(
        count <= 5 && likenesses.iter().all(|&likeness| likeness > 0.97),
        "{count}: {likenesses:?}"
    );
}

#[test]
fn planted_filters_are_found_in_crops() {
    let mut stream = stream(0);
    let planted = Array4::from_shape_simple_fn((5, 5, 5, 1), || stream.sample(StandardNormal));
    let images = scatter(&planted, Shape::new(60, 70, 1), [20, 30], &mut stream);
    let (_, likenesses) = recover(&planted, &images, "crop = 24", 0);
    assert!(likenesses.iter().all(|&likeness| likeness > 0.97), "{likenesses:?}");
}

#[test]
fn the_eight_shapes_are_found_in_ten_images() {
    for seed in 0..6 {
        let method = METHODS[seed as usize % 3];
        let (count, likenesses) =
            recover(&eight_shapes(), &four_shapes_each(&mut stream(seed)), method, seed);
        let is_found = count.abs_diff(8) <= 2 && likenesses.iter().all(|&likeness| likeness > 0.9);
        assert!(is_found, "seed {seed} by {method}: {count} filters, {likenesses:?}");
    }
}

/// Section V-B of the paper, with its sizes and truncations.
#[test]
fn a_second_layer_finds_about_eight_filters_in_those_images() {
    let layer = |filters, size| {
        format!(
            "[[layer]]\nkind = 'cfa'\nfilters = {filters}\nsize = {size}\npool = 2\ncontrast = false\n\
             activation = 'largest'\ninference = 'gibbs'\nwarm_up = 100\nepochs = 40\n"
        )
    };
    let mut counts = [0, 1, 2, 3, 4].map(|seed| {
        let model =
            trained(&four_shapes_each(&mut stream(seed)), &(layer(10, 4) + &layer(100, 3)), seed);
        used(&model.layers[1]).nrows()
    });
    counts.sort_unstable();
    assert!(counts[2].abs_diff(8) <= 2, "{counts:?}");
}
