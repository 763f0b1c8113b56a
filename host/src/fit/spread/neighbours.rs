//! Each point's nearest neighbours, nearly always the true ones, in time that grows as `n √n`.
//!
//! The points are divided into about `3 √n` cells by k-means, and each searches the cells nearest to it.

use std::collections::BTreeMap;

use ndarray::{Array2, ArrayView2, Axis};
use rayon::prelude::*;

use crate::math::kmeans::{Best, Centres};
use crate::math::linalg::product;
use crate::math::random::Key;
use crate::math::{flat, spread};
use crate::progress::Bar;

/// A point's neighbours, itself usually among them.
pub const NEIGHBOURS: usize = 13;
/// The cells that a point searches.
const PROBES: usize = 16;
/// The least points in an average cell, so that small sets are searched whole.
const LEAST_CELL: usize = 128;
/// The points a cell from which the centres are found, and the rounds of that.
const SAMPLE: usize = 24;
const ROUNDS: usize = 4;
/// A cell of more than this many times the average is cut into pieces, of which a point searches one.
const MOST_CROWDING: usize = 8;
/// The points that one task finds neighbours for.
const TASK_POINTS: usize = 1024;

/// For points of unit length, each one's neighbours with their cosines.
pub fn search(points: ArrayView2<f32>, key: Key) -> Vec<Best<NEIGHBOURS>> {
    let (count, bar) = (points.nrows(), Bar::new("finding neighbours", points.nrows()));
    let cells = (3 * count.isqrt()).min(count.div_ceil(LEAST_CELL));
    let sample = points.select(Axis(0), &spread(count, SAMPLE * cells));
    let centres = Centres::fit(sample.view(), cells, ROUNDS, key);
    let mut members = vec![Vec::new(); cells];
    centres.assign(points).into_iter().zip(0..).for_each(|(cell, point)| members[cell].push(point));
    let piece_points = MOST_CROWDING * count / cells;
    let piece = |members| (members, points.select(Axis(0), members));
    let pieces = members.iter().map(|all| all.chunks(piece_points).map(piece).collect());
    let pieces: Vec<Vec<(&[usize], Array2<f32>)>> = pieces.collect();

    // Points of one cell search much the same cells, so they go together. Each has its piece's number.
    let order = members.iter().flat_map(|all| all.iter().enumerate());
    let (own_pieces, order): (Vec<_>, Vec<_>) =
        order.map(|(place, &point)| (place / piece_points, point)).unzip();
    let task = |(seekers, own_pieces): (&[usize], &[usize])| {
        let ours = points.select(Axis(0), seekers);
        // The cell that each is nearest to comes first, since that sets a high bar for the others.
        let mut visits: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        for (seeker, closeness) in centres.closeness(ours.view()).outer_iter().enumerate() {
            let mut nearest = Best::<PROBES>::NONE;
            nearest.offer(flat(&closeness), |cell| cell);
            for (rank, (cell, _)) in nearest.iter().enumerate() {
                let piece = own_pieces[seeker].checked_rem(pieces[cell].len());
                visits.entry((rank > 0, cell, piece)).or_default().push(seeker);
            }
        }
        let mut found = vec![Best::NONE; seekers.len()];
        for ((_, cell, piece), visitors) in visits {
            let Some((members, theirs)) = piece.map(|piece| &pieces[cell][piece]) else { continue };
            let cosines = product(ours.select(Axis(0), &visitors).view(), theirs.t());
            for (cosines, visitor) in cosines.outer_iter().zip(visitors) {
                found[visitor].offer(flat(&cosines), |member| members[member]);
            }
        }
        bar.advance(seekers.len());
        found
    };
    let found: Vec<_> = order
        .par_chunks(TASK_POINTS)
        .zip(own_pieces.par_chunks(TASK_POINTS))
        .flat_map_iter(task)
        .collect();
    let mut neighbours = vec![Best::NONE; count];
    order.into_iter().zip(found).for_each(|(point, found)| neighbours[point] = found);
    neighbours
}

#[cfg(test)]
mod tests {
    use rand::RngExt;

    use super::*;

    #[test]
    fn nearly_all_true_neighbours_are_found() {
        let mut stream = Key::new(0).stream();
        for (count, least) in [(1, 1.0), (9, 1.0), (700, 1.0), (9000, 0.97)] {
            let points =
                Array2::from_shape_simple_fn((count, 8), || stream.random_range(-1.0..1.0f32));
            let points = crate::math::unit_rows(points);
            let found = search(points.view(), Key::new(1));
            let (mut hits, mut wanted) = (0, 0);
            for point in spread(count, 200) {
                let cosines = points.dot(&points.row(point));
                let mut nearest = Vec::from_iter(0..count);
                nearest.sort_by(|&a, &b| cosines[b].total_cmp(&cosines[a]));
                nearest.truncate(NEIGHBOURS);
                hits += found[point].iter().filter(|(other, _)| nearest.contains(other)).count();
                wanted += nearest.len();
            }
            assert!(hits as f64 >= least * wanted as f64, "{hits} of {wanted} among {count}");
        }
    }
}
