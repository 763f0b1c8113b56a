//! `.rtn` files.

use rand::RngExt;
use retinula::Shape;
use retinula::data::Labels;
use retinula::export::with_learning;
use retinula::infer::AnyModel;
use retinula::learn::{Learned, Lesson};
use retinula::rtn::{Aligned, Rtn};
use retinula_kernel::format::{Header, LayerHeader};
use retinula_kernel::{Model, required_scratch};

use super::mutate::{mutate, one_in, pick, set};
use super::{Outcome, fuzz};
use crate::kernel::seal;
use crate::learning::GOALS;
use crate::random_models::{
    Builder, packings, random_factor_model, random_model, random_rbm_model,
};
use crate::support::{Stream, noise};

/// What is before the layers, and then each layer's record.
type Parts = Vec<Vec<u8>>;

fn parts(rtn: &Rtn) -> Parts {
    let lengths = Vec::from_iter(rtn.model().layers().map(|layer| layer.flash_bytes));
    let (start, mut rest) = rtn.bytes().split_at(rtn.bytes().len() - lengths.iter().sum::<usize>());
    let records = lengths.into_iter().map(|length| rest.split_off(..length).unwrap());
    [start].into_iter().chain(records).map(Vec::from).collect()
}

fn work(model: &Model) -> u64 {
    let bytes = model.input().values() + model.scratch_bytes();
    model.layers().map(|layer| layer.macs).sum::<u64>() + 4 * bytes as u64
}

/// Small models with every kind of layer, head and packing.
fn seeds() -> Vec<Parts> {
    let small =
        [random_model, random_factor_model, random_rbm_model].into_iter().flat_map(|make| {
            (0..)
                .map(make)
                .filter(|rtn| work(rtn.model()) < 3000 && rtn.bytes().len() < 4000)
                .take(24)
        });
    let learners = (0..12).map(|seed| {
        let shape = Shape::new(2, 3, 1);
        let model = Builder::new(shape, seed).conv(2, 1, [2, 2, 1], [1, 1], 0);
        let model = match seed % 3 {
            0 => model,
            1 => model.linear(2),
            _ => model.anomaly(2),
        };
        with_learning(&model.build(), &noise(40, shape, seed), seed).unwrap()
    });
    let seeds = Vec::from_iter(small.flat_map(packings).chain(learners));
    let features = seeds.iter().flat_map(Rtn::kernel_features);
    assert_eq!(std::collections::BTreeSet::from_iter(features).len(), 12);
    seeds.iter().map(parts).collect()
}

/// The file, with the lengths that its parts have and the scratch size that its layers need.
fn joined(parts: &mut Parts) -> (Aligned, bool) {
    for record in &mut parts[1..] {
        let body = record.len().saturating_sub(size_of::<LayerHeader>());
        set(record, 4, body);
    }
    let mut file = Aligned::new(&parts.concat());
    let length = file.len();
    set(&mut file, 12, length);
    let scratch = required_scratch(&file).map(|scratch| set(&mut file, 16, scratch));
    (file, scratch.is_ok())
}

fn damaged(seeds: &[Parts], stream: &mut Stream) -> Aligned {
    let mut parts = pick(seeds, stream).clone();
    let layer = stream.random_range(1..parts.len());
    let other = pick(&pick(seeds, stream)[1..], stream);
    match stream.random_range(0..12) {
        0 => drop(parts.remove(layer)),
        1 => parts.insert(layer, other.clone()),
        2 => parts[layer] = other.clone(),
        3 | 4 => mutate(&mut parts[0], size_of::<Header>(), stream),
        _ => mutate(&mut parts[layer], 80, stream),
    }
    let (mut file, is_valid) = joined(&mut parts);
    if !is_valid && layer < parts.len() && one_in(16, stream) {
        // A changed count needs a body of another length, and no layers after it.
        parts.truncate(layer + 1);
        let record = parts[layer].clone();
        let most = record.len() / 4 + 8;
        let fitted = (most.saturating_sub(64)..most).find_map(|words| {
            parts[layer] = record.clone();
            parts[layer].resize(4 * words, 0);
            Some(joined(&mut parts)).filter(|&(_, is_valid)| is_valid)
        });
        file = fitted.map_or(file, |(file, _)| file);
    }
    if one_in(16, stream) {
        let mut bytes = file.to_vec();
        mutate(&mut bytes, size_of::<Header>(), stream);
        file = Aligned::new(&bytes);
    }
    if !one_in(64, stream) {
        seal(&mut file);
    }
    file
}

/// The portable tiles and the widest must agree on whatever opens.
fn run(model: &Model, stream: &mut Stream) {
    let mut pixels = vec![255; model.input().values()];
    if stream.random() {
        stream.fill(&mut pixels[..]);
    }
    let [mut least, mut fastest] =
        [model.scratch_bytes(), model.fastest_scratch_bytes()].map(|bytes| vec![0xAA; bytes]);
    let output = model.run(&pixels, &mut least).unwrap();
    assert!((0.0..=1.0).contains(&output.confidence(0)));
    assert_eq!(output.class().is_some(), model.class_names().next().is_some());
    if one_in(4, stream) {
        assert_eq!(output.bytes(), model.run(&pixels, &mut fastest).unwrap().bytes());
    }
    let hidden = vec![stream.random(); model.layers().next().unwrap().output.values()];
    let reconstructed = model.reconstruct(0, &hidden, &mut pixels, &mut least);
    assert!(matches!(reconstructed, Ok(()) | Err(retinula_kernel::Error::NotGenerative)));
}

/// What `inspect`, `features`, `predict` and `learn` do.
fn run_on_host(file: Aligned, stream: &mut Stream) {
    let open = || Rtn::new(file.clone()).unwrap();
    let (rtn, model) = (open(), AnyModel::Integer(open()));
    assert!(model.summary().unwrap().to_string().contains("MACs"));
    let images = noise(*pick(&[1, 1, 10, 32], stream), rtn.model().input(), stream.random());
    assert_eq!(rtn.features(&images).unwrap().len(), images.len());
    assert_eq!(model.predict(&images).is_ok(), !rtn.classes().is_empty());

    let labels = Labels::from_names(vec!["new".into(); images.len()]);
    let goal = *pick(&GOALS, stream);
    let lesson = Lesson { goal, images: &images, labels: Some(&labels), buffer_bytes: None };
    if let Ok(state) = lesson.learn(&rtn) {
        let is_detector = rtn.detects_anomalies();
        let found = AnyModel::Learned(Learned::new(rtn, state).unwrap()).predict(&images);
        assert!(found.is_ok() || is_detector);
    }
}

#[test]
fn a_damaged_model_is_refused_or_runs() {
    let seeds = seeds();
    fuzz("`.rtn`", 60_000, move |stream| {
        let file = damaged(&seeds, stream);
        let Ok(model) = Model::open(&file) else { return Outcome::Refused };
        if work(&model) > 200_000 {
            return Outcome::TooLarge;
        }
        run(&model, stream);
        if one_in(64, stream) {
            run_on_host(file, stream);
        }
        Outcome::Used
    });
}

#[test]
fn class_means_under_an_anomaly_head_are_an_error_and_no_panic() {
    let (shape, goal) = (Shape::new(2, 3, 1), GOALS[0]);
    let (images, body) = (noise(40, shape, 0), || Builder::new(shape, 0).dense(4));
    let mut spliced = parts(&with_learning(&body().linear(2).build(), &images, 0).unwrap());
    spliced[2] = parts(&body().anomaly(2).build()).remove(2);
    let mut file = joined(&mut spliced).0;
    seal(&mut file);
    let (rtn, labels) = (Rtn::new(file).unwrap(), Labels::from_names(vec!["new".into()]));
    let example = images.select(&[0]);
    let lesson = Lesson { goal, images: &example, labels: Some(&labels), buffer_bytes: None };
    let state = lesson.learn(&rtn).unwrap();
    assert!(AnyModel::Learned(Learned::new(rtn, state).unwrap()).predict(&images).is_err());
}
