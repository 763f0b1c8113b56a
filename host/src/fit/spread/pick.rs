//! Choosing the images that are most worth labelling: a typical one of each cluster.

use ndarray::{Array1, Array2, ArrayView1, Axis};
use rand::RngExt;

use super::distinct;
use super::graph::Graph;
use super::places::places;
use crate::data::Images;
use crate::fit::softmax::{Features, Gatherer};
use crate::math::kmeans::Centres;
use crate::math::linalg::par_product;
use crate::math::random::Key;
use crate::math::{spread, unit_rows};
use crate::rtn::Rtn;
use crate::{Error, Result};

/// The most images that are picked at once.
pub const MAX_PICKS: u64 = 10_000;
/// The images that are chosen among: this many for each pick, within these bounds.
const IMAGES_A_PICK: usize = 100;
const AMONG: [usize; 2] = [16_384, 200_000];
/// The chance of each further step of the walk that draws clusters together.
const SMOOTHING: f32 = 0.8;
const ROUNDS: usize = 12;
/// The images against which crowding is measured.
const PROBES: usize = 256;
/// Two images are near copies if their squared distance is under this share of a lonely image's gap.
const NEAR_COPY: f32 = 0.25;
/// The share of all images that a crowd of near copies is thinned to.
const MOST_CROWD: f32 = 0.03;
/// Nothing is thinned out if this share of all images would stay.
const LEAST_VARIED: f32 = 0.8;

/// The numbers of `count` different images, in an order that keeps alike ones together.
pub fn pick(rtn: &Rtn, images: &Images, count: usize, seed: u64) -> Result<Vec<usize>> {
    Error::check_limit("images to pick", count as u64, MAX_PICKS)?;
    let (key, different) = (Key::new(seed).named("pick"), distinct(images, None));
    if !(1..=different.len()).contains(&count) {
        let found = different.len();
        return Err(Error::Setting(format!(
            "cannot pick {count} images: the data has only {found} that differ"
        )));
    }
    let among = spread(different.len(), (IMAGES_A_PICK * count).clamp(AMONG[0], AMONG[1]));
    let mut among = Vec::from_iter(among.into_iter().map(|place| different[place]));
    let gather = |among: &[usize]| {
        let mut gatherer = Gatherer::new(rtn, among.len(), among.len())?;
        gatherer.push_chosen(images, among, 0).map(|()| gatherer.finish(key.named("directions")))
    };
    let mut features = gather(&among)?;
    let varied = varied(&features, key.named("thinning"));
    if varied.len() >= count && (varied.len() as f32) < LEAST_VARIED * among.len() as f32 {
        among = varied.into_iter().map(|place| among[place]).collect();
        features = gather(&among)?;
    }
    let places = places(rtn, &features, &images.select(&among), key.named("pairs"))?;

    let smooth =
        unit_rows(Graph::new(places.view(), key.named("cells")).diffuse(places.clone(), SMOOTHING));
    let centres = Centres::fit(smooth.view(), count, ROUNDS, key.named("clusters"));
    let clusters = centres.assign(smooth.view());
    let (sums, _) = centres.totals(places.view(), &clusters);

    // Each cluster's most typical image comes first. Others make up for any cluster that is empty.
    let typical = |image: usize| places.row(image).dot(&sums.row(clusters[image]));
    let mut order = Vec::from_iter((0..among.len()).map(|image| (typical(image), image)));
    order.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut is_taken = vec![false; count];
    let (first, others): (Vec<_>, Vec<_>) = order
        .into_iter()
        .map(|(_, image)| image)
        .partition(|&image| !std::mem::replace(&mut is_taken[clusters[image]], true));
    let picked = Vec::from_iter(first.into_iter().chain(others.into_iter().rev()).take(count));
    let tour = tour(&smooth.select(Axis(0), &picked));
    Ok(tour.into_iter().map(|stop| among[picked[stop]]).collect())
}

/// The images that are left when crowds of near copies, such as frames of an empty scene, are thinned out.
fn varied(features: &Features, key: Key) -> Vec<usize> {
    let components = features.apply(&features.principal().0);
    let probes = components.select(Axis(0), &spread(components.nrows(), PROBES));
    let squares =
        |rows: &Array2<f32>| Array1::from_iter(rows.outer_iter().map(|row| row.dot(&row)));
    let distances = par_product(components.view(), probes.t()) * -2.0
        + squares(&probes)
        + squares(&components).insert_axis(Axis(1));
    // The gap around a lonely image sets the scale. A probe's own distance is the least.
    let gap = |row: ArrayView1<f32>| {
        *row.to_vec().select_nth_unstable_by(2.min(row.len() - 1), f32::total_cmp).1
    };
    let mut gaps = Vec::from_iter(distances.outer_iter().map(gap));
    let near =
        NEAR_COPY * *gaps.select_nth_unstable_by(components.nrows() * 99 / 100, f32::total_cmp).1;
    let mut stream = key.stream();
    let mut is_kept = |row: ArrayView1<f32>| {
        let crowd =
            row.iter().filter(|&&distance| distance < near).count() as f32 / row.len() as f32;
        stream.random::<f32>() * crowd < MOST_CROWD
    };
    (0..distances.nrows()).filter(|&image| is_kept(distances.row(image))).collect()
}

/// The rows in an order that always goes on to the nearest one that is left.
fn tour(places: &Array2<f32>) -> Vec<usize> {
    let mut order = Vec::from_iter(0..places.nrows());
    for stop in 1..order.len() {
        let here = places.row(order[stop - 1]);
        let left = (stop..order.len()).map(|next| (next, here.dot(&places.row(order[next]))));
        let nearest = left.max_by(|a, b| a.1.total_cmp(&b.1)).map_or(stop, |(next, _)| next);
        order.swap(stop, nearest);
    }
    order
}
