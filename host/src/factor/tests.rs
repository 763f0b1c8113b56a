//! The sampler and the bound against plain, independent arithmetic.

use std::sync::Arc;

use ndarray::{Array1, Array2, Array3, Axis, indices};
use rand::{Rng, RngExt};
use rand_distr::{Beta, Gamma, StandardNormal};
use retinula_kernel::{Shape, Window};

use super::convolve::Bank;
use super::greedy::Matches;
use super::group::{deinterleave, interleave};
use super::spectra::Spectra;
use super::vb::Posterior;
use super::{Dictionary, Geometry, Group, Priors, gibbs};
use crate::math::random::Key;
use crate::math::simd;

fn empty(
    input: Shape,
    [height, width]: [u32; 2],
    filters: usize,
    images: usize,
    priors: Priors,
) -> Dictionary {
    let geometry = Arc::new(Geometry::new(input, Window { height, width, stride: 1 }));
    Dictionary::empty(geometry, priors, filters, images, 6)
        .with_noise(filters, Key::new(filters as u64))
}

fn normal(stream: &mut impl Rng, precision: f32) -> f32 {
    stream.sample::<f32, _>(StandardNormal) / precision.sqrt()
}

fn gamma(stream: &mut impl Rng, shape: f32, rate: f32) -> f32 {
    stream.sample(Gamma::new(shape, rate.recip()).unwrap())
}

/// Equation 1 without the noise. The weights go by image, position and filter.
fn reconstruct(dictionary: &Dictionary, weights: &Array3<f32>) -> Array2<f32> {
    let Geometry { input, positions, .. } = *dictionary.geometry;
    let mut images = Array2::zeros((weights.dim().0, input.values()));
    for (image, position, filter) in indices((weights.dim().0, weights.dim().1, dictionary.len())) {
        let (top, left) =
            (position / positions.width as usize, position % positions.width as usize);
        for ((y, x, channel), value) in dictionary.cube(filter).indexed_iter() {
            images[[image, input.offset(top + y, left + x) + channel]] +=
                weights[[image, position, filter]] * value;
        }
    }
    images
}

/// What `map` gives for each group, with one row an image.
fn rows(groups: &[Group], map: impl Fn(&Group) -> &[f32]) -> Array2<f32> {
    let parts: Vec<_> = groups.iter().map(|group| deinterleave(map(group), group.count)).collect();
    let rows = ndarray::concatenate(Axis(0), &Vec::from_iter(parts.iter().map(|part| part.view())));
    rows.unwrap().as_standard_layout().into_owned()
}

fn weights(dictionary: &Dictionary, groups: &[Group]) -> Array3<f32> {
    let (rows, positions) =
        (rows(groups, |group| &group.weights), dictionary.geometry.corners.len());
    let shape = (rows.nrows(), positions, rows.ncols() / positions);
    rows.into_shape_with_order(shape).unwrap()
}

/// All variables of equation 5 that the sampler keeps. Weights are zero where a filter is off.
struct Draw {
    filters: Array2<f32>,
    switches: Array2<f32>,
    weights: Array3<f32>,
    precisions: Array1<f32>,
    noise: Array2<f32>,
}

impl Draw {
    fn from_prior(dictionary: &Dictionary, stream: &mut impl Rng) -> Self {
        let (Priors { b, c, d, e, f, g, h }, geometry) = (dictionary.priors, &dictionary.geometry);
        let (count, images) = (dictionary.len(), dictionary.images);
        let taps: Vec<f32> = geometry.taps.iter().map(|_| gamma(stream, g, h)).collect();
        let chances: Vec<f32> =
            (0..count).map(|_| stream.sample(Beta::new(1.0 / count as f32, b).unwrap())).collect();
        let switches = Array2::from_shape_fn((images, 8), |(_, k)| {
            f32::from(k < count && stream.random::<f32>() < chances[k])
        });
        let precisions = Array1::from_shape_simple_fn(images, || gamma(stream, c, d));
        Self {
            filters: Array2::from_shape_fn((count, taps.len()), |(_, tap)| {
                normal(stream, taps[tap])
            }),
            weights: Array3::from_shape_fn((images, geometry.corners.len(), 8), |(image, _, k)| {
                let precision = gamma(stream, e, f);
                switches[[image, k]] * normal(stream, precision)
            }),
            noise: Array2::from_shape_fn((images, geometry.input.values()), |(image, _)| {
                normal(stream, precisions[image])
            }),
            switches,
            precisions,
        }
    }

    /// Bounded or light-tailed functions of each variable, and of those that the data ties together.
    fn statistics(&self, dictionary: &Dictionary) -> Array1<f64> {
        let clean = reconstruct(
            &Dictionary { filters: self.filters.clone(), ..dictionary.clone() },
            &self.weights,
        );
        let soft = |values: Array2<f32>| values.mapv(f32::tanh).mean().unwrap();
        let scaled = &self.noise * &self.precisions.sqrt().insert_axis(Axis(1));
        let (on, taps) = (self.switches.sum_axis(Axis(0)), self.filters.pow2());
        let statistics = [
            self.switches.sum(),
            on.pow2().sum(),
            self.precisions.ln().sum(),
            self.weights.abs().mapv(f32::tanh).sum(),
            self.weights.pow2().mapv(|square| f32::from(square > 4.0)).sum(),
            soft(taps.clone()),
            soft(&taps.slice(ndarray::s![..1, ..]) * &taps.slice(ndarray::s![1.., ..])),
            (self.filters[[0, 0]] * self.filters[[0, 2]]).tanh(),
            (taps.row(0).sum() * on[0]).tanh(),
            soft(clean.pow2()),
            soft(&clean * &self.noise),
            scaled.pow2().mean().unwrap(),
            soft(clean.pow2() * scaled.pow2()),
        ];
        statistics.iter().map(|&value| f64::from(value)).collect()
    }
}

/// Geweke (2004): a chain that alternates the sampler with fresh data has the prior as its joint
/// distribution. Gives each statistic's gap from that of draws from `believed`, in standard errors.
fn geweke(believed: Priors, used: Priors, steps: usize) -> Array1<f64> {
    const BATCHES: usize = 100;
    let mut stream = Key::new(7).stream();
    let prior = empty(Shape::new(2, 3, 2), [2, 2], 2, 3, believed);
    let (start, bank) = (Draw::from_prior(&prior, &mut stream), Bank::new(prior.filters.view()));
    let usage = start.switches.mean_axis(Axis(0)).unwrap().slice_move(ndarray::s![..2]);
    let mut dictionary =
        Dictionary { priors: used, filters: start.filters.clone(), usage, ..prior.clone() };
    let parts = crate::math::split(3, simd::lanes()).into_iter().map(|part| {
        let lanes =
            |values: &Array2<f32>| interleave(values.slice_axis(Axis(0), part.clone().into()));
        let mut group =
            Group::new(&dictionary, &bank, start.noise.slice_axis(Axis(0), part.clone().into()));
        group.weights = lanes(&start.weights.to_shape((3, 16)).unwrap().to_owned());
        group.switches.as_slice_mut().unwrap().copy_from_slice(&lanes(&start.switches));
        part.clone()
            .zip(&mut group.precision)
            .for_each(|(image, to)| *to = start.precisions[image]);
        group
    });
    let mut groups: Vec<Group> = parts.collect();

    let mut means = Array3::<f64>::zeros((2, BATCHES, start.statistics(&prior).len()));
    for step in 0..steps {
        // New data is the reconstruction plus new noise.
        for Group { residual, precision, count, .. } in &mut groups {
            for pixel in residual.chunks_mut(precision.len()) {
                pixel
                    .iter_mut()
                    .zip(&*precision)
                    .take(*count)
                    .for_each(|(value, &precision)| *value = normal(&mut stream, precision));
            }
        }
        let data = reconstruct(&dictionary, &weights(&dictionary, &groups))
            + rows(&groups, |group| &group.residual);
        gibbs::step(&mut dictionary, &mut groups, Key::new(8).at(step));
        let weights = weights(&dictionary, &groups);
        let chain = Draw {
            filters: dictionary.filters.clone(),
            switches: rows(&groups, |group| group.switches.as_slice().unwrap()),
            precisions: rows(&groups, |group| group.precision.as_slice().unwrap())
                .column(0)
                .to_owned(),
            noise: data - reconstruct(&dictionary, &weights),
            weights,
        };
        for (source, draw) in [chain, Draw::from_prior(&prior, &mut stream)].iter().enumerate() {
            means
                .slice_mut(ndarray::s![source, step * BATCHES / steps, ..])
                .scaled_add(1.0, &draw.statistics(&prior));
        }
    }
    let (mean, variance) = (means.mean_axis(Axis(1)).unwrap(), means.var_axis(Axis(1), 1.0));
    ((&mean.row(0) - &mean.row(1)) / (variance.sum_axis(Axis(0)) / BATCHES as f64).sqrt()).abs()
}

const PROPER: Priors = Priors { b: 0.7, c: 3.0, d: 4.0, e: 2.0, f: 1.5, g: 2.5, h: 1.0 };

fn on_one_thread<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap().install(work)
}

#[test]
fn the_sampler_passes_gewekes_test() {
    let gaps = on_one_thread(|| geweke(PROPER, PROPER, 100_000));
    assert!(gaps.iter().all(|&gap| gap < 3.5), "{gaps:.1}");
}

#[test]
fn gewekes_test_notices_a_sampler_with_any_one_prior_wrong() {
    let wrong = [
        Priors { b: 1.4, ..PROPER },
        Priors { d: 4.6, ..PROPER },
        Priors { f: 2.2, ..PROPER },
        Priors { g: 3.0, ..PROPER },
    ];
    for used in wrong {
        let gaps = on_one_thread(|| geweke(PROPER, used, 15_000));
        assert!(gaps.iter().any(|&gap| gap > 3.5), "{used:?}: {gaps:.1}");
    }
}

/// Small problems of odd shapes, with sparse weights on half of the filters and some noise.
fn problems() -> impl Iterator<Item = (Dictionary, Array2<f32>)> {
    let cases = [
        (Shape::new(9, 11, 1), [3, 4], 5, 19),
        (Shape::new(1, 40, 3), [1, 9], 11, 7),
        (Shape::new(6, 5, 2), [5, 4], 17, 33),
        (Shape::new(12, 12, 1), [7, 7], 8, 1),
    ];
    cases.into_iter().zip(0..).map(|((input, size, filters, images), seed)| {
        let priors = if seed % 2 == 0 { Priors::default() } else { Priors { f: 0.02, ..PROPER } };
        let (mut dictionary, mut stream) =
            (empty(input, size, filters, images, priors), Key::new(seed).stream());
        let shape = (images, dictionary.geometry.corners.len(), filters);
        let weights = Array3::from_shape_fn(shape, |(_, _, filter)| {
            f32::from(filter % 2 == 0 && stream.random_bool(0.06)) * normal(&mut stream, 0.05)
        });
        let images =
            reconstruct(&dictionary, &weights).mapv(|value| value + normal(&mut stream, 30.0));
        // Flat filters are those on which a parallel update diverges.
        let taps = dictionary.filters.ncols() as f32;
        dictionary.filters.row_mut(1).fill(taps.sqrt().recip());
        (dictionary, images)
    })
}

#[test]
fn the_bound_never_falls_under_the_coordinate_updates() {
    for (mut dictionary, images) in problems() {
        let bank = Bank::new(dictionary.filters.view());
        let parts = images.axis_chunks_iter(Axis(0), simd::lanes());
        let cold = parts.map(|part| Group::new(&dictionary, &bank, part)).collect();
        for mut posterior in
            [Posterior::refine(&dictionary, cold), Posterior::infer(&dictionary, images.view())]
        {
            let mut bounds = vec![posterior.bound(&dictionary)];
            for _ in 0..40 {
                posterior.learn(&mut dictionary);
                bounds.push(posterior.bound(&dictionary));
                posterior = Posterior::refine(&dictionary, posterior.groups);
                bounds.push(posterior.bound(&dictionary));
            }
            let rounding = 2e-6 * images.len() as f64;
            assert!(bounds.windows(2).all(|pair| pair[1] > pair[0] - rounding), "{bounds:.3?}");
            assert!(bounds[80] > bounds[0] + 1.0);
        }
    }
}

#[test]
fn residuals_stay_the_images_less_their_plain_reconstructions() {
    for (mut dictionary, images) in problems() {
        let assert_current = |dictionary: &Dictionary, groups: &[Group]| {
            let rebuilt = reconstruct(dictionary, &weights(dictionary, groups));
            assert!(rebuilt.pow2().sum() > 0.05 * images.pow2().sum());
            let gaps = rebuilt + rows(groups, |group| &group.residual) - &images;
            assert!(gaps.iter().all(|gap| gap.abs() < 1e-3));
        };
        let mut posterior = Posterior::infer(&dictionary, images.view());
        posterior.learn(&mut dictionary);
        assert_current(&dictionary, &posterior.groups);
        for step in 0..20 {
            gibbs::step(&mut dictionary, &mut posterior.groups, Key::new(step));
        }
        assert_current(&dictionary, &posterior.groups);
    }
}

#[test]
fn each_method_alone_brings_disturbed_filters_back() {
    let (truth, mut stream) =
        (empty(Shape::new(16, 16, 1), [4, 4], 4, 64, Priors::default()), Key::new(0).stream());
    let weights =
        Array3::from_shape_simple_fn((64, 169, 4), || f32::from(stream.random_bool(0.005)) * 15.0);
    let images = reconstruct(&truth, &weights).mapv(|value| value + normal(&mut stream, 10.0));
    let mut start = truth.clone();
    for mut filter in start.filters.rows_mut() {
        filter.mapv_inplace(|value| value + normal(&mut stream, 70.0));
        super::vb::normalize(filter.as_slice_mut().unwrap());
    }
    let worst = |found: &Dictionary| {
        let cosines = (&found.filters * &truth.filters).sum_axis(Axis(1))
            / found.filters.pow2().sum_axis(Axis(1)).sqrt();
        cosines.fold(1.0, |worst, cosine| cosine.min(worst))
    };
    assert!(worst(&start) < 0.92);

    let [mut online, mut batch, mut sample] = [(); 3].map(|()| start.clone());
    let [mut groups, mut chain] = [(); 2].map(|()| Posterior::infer(&start, images.view()).groups);
    for step in 0..30 {
        let part = images.slice_axis(Axis(0), (step % 4 * 16..step % 4 * 16 + 16).into());
        Posterior::infer(&online, part).learn_online(&mut online, (1.0 + step as f32).powf(-0.5));
        let mut posterior = Posterior::refine(&batch, groups);
        posterior.learn(&mut batch);
        groups = posterior.groups;
        gibbs::step(&mut sample, &mut chain, Key::new(1).at(step));
    }
    let found = [&online, &batch, &sample].map(worst);
    assert!(found.iter().all(|&cosine| cosine > 0.99), "{found:?}");
}

#[test]
fn online_steps_average_natural_parameters() {
    let (dictionary, images) = problems().next().unwrap();
    let start = dictionary.select(&[0]);
    let [mut batch, mut whole, mut part] = [(); 3].map(|()| start.clone());
    Posterior::infer(&start, images.view()).learn(&mut batch);
    Posterior::infer(&start, images.view()).learn_online(&mut whole, 1.0);
    Posterior::infer(&start, images.view()).learn_online(&mut part, 0.9);
    let precisions = &start.precisions * 0.1 + &batch.precisions * 0.9;
    let means = (&start.precisions * &start.filters * 0.1
        + &batch.precisions * &batch.filters * 0.9)
        / &precisions;
    assert!((&whole.filters - &batch.filters).iter().all(|gap| gap.abs() < 1e-5));
    assert!(
        (&part.filters - &means / means.pow2().sum().sqrt()).iter().all(|gap| gap.abs() < 1e-5)
    );
    assert!((part.precisions / precisions).iter().all(|ratio| (ratio - 1.0).abs() < 1e-5));
}

#[test]
fn the_fft_finds_the_matches_that_direct_correlation_does() {
    for (dictionary, images) in problems() {
        let (geometry, filters) = (&*dictionary.geometry, dictionary.filters.view());
        let (bank, count) = (Bank::new(filters), images.nrows().min(simd::lanes()));
        let group = Group::new(&dictionary, &bank, images.slice_axis(Axis(0), (..count).into()));
        let direct =
            simd::with_simd!(|simd| Matches::direct(simd, geometry, &bank, &group.residual));
        let by_fft =
            Matches::by_fft(geometry, &Spectra::new(geometry, filters), &group, dictionary.len());
        assert!(direct.sizes.iter().zip(&*by_fft.sizes).all(|(a, b)| (a - b).abs() < 1e-4));
        assert_eq!(direct.filters[..], by_fft.filters[..]);
    }
}

#[test]
fn the_bound_lies_just_under_the_evidence_of_a_one_pixel_model() {
    // With narrow priors on the precisions, little is lost by taking the factors apart.
    let priors = Priors { b: 1.0, c: 400.0, d: 400.0, e: 300.0, f: 30.0, g: 300.0, h: 300.0 };
    let (mut dictionary, pixel) = (empty(Shape::new(1, 1, 1), [1, 1], 1, 1, priors), 1.3f32);
    let mut posterior = Posterior::infer(&dictionary, ndarray::arr2(&[[pixel]]).view());
    for _ in 0..50 {
        posterior.learn(&mut dictionary);
        posterior = Posterior::refine(&dictionary, posterior.groups);
    }
    let mut stream = Key::new(0).stream();
    let likelihoods = (0..100_000).map(|_| {
        let Draw { filters, weights, precisions, .. } = Draw::from_prior(&dictionary, &mut stream);
        let (noise, precision) = (pixel - filters[[0, 0]] * weights[[0, 0, 0]], precisions[0]);
        f64::from(
            (precision / std::f32::consts::TAU).sqrt() * (-precision * noise * noise / 2.0).exp(),
        )
    });
    // The unit length costs half a nat, and the certain switch ln 2.
    let gap = (likelihoods.sum::<f64>() / 100_000.0).ln() - posterior.bound(&dictionary);
    assert!((1.15..1.3).contains(&gap), "{gap}");
}

#[test]
fn the_norm_of_flat_filters_is_their_area_for_each() {
    let mut dictionary = empty(Shape::new(60, 60, 1), [3, 3], 2, 1, Priors::default());
    dictionary.filters.fill(1.0 / 3.0);
    assert!((16.5..=18.0).contains(&dictionary.squared_norm()), "{}", dictionary.squared_norm());
}
