//! The graph that joins each image to its nearest neighbours, and diffusion over it.

use ndarray::{Array2, ArrayView2, Axis};
use rayon::prelude::*;

use super::neighbours;
use crate::math::random::Key;
use crate::math::simd;

/// The farthest neighbour's edge is `e` to the minus this times as strong as a twin's.
const FALL: f32 = 3.0;
/// The strength of an edge that only one of its ends wants, against one that both do.
const ONE_SIDED: f32 = 0.05;
/// The share of a diffusion's error that may be left.
const TOLERANCE: f32 = 2e-3;
/// The columns that are diffused together: a cache line.
const LANES: usize = 16;
const TASK_NODES: usize = 2048;

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Line([f32; LANES]);

/// An undirected graph with weights.
pub struct Graph {
    /// Where each node's edges start, and where the last one's end.
    starts: Vec<usize>,
    /// Each edge's other end, and its share of its own end's degree.
    edges: Vec<(u32, f32)>,
    /// The sum of each node's weights.
    pub degrees: Vec<f32>,
}

impl Graph {
    /// Joins points of unit length.
    pub fn new(points: ArrayView2<f32>, key: Key) -> Self {
        let found = neighbours::search(points, key);
        let wanted = |node: usize| {
            let others = found[node].iter().filter(move |&(other, _)| other != node);
            let gap = |cosine: f32| (1.0 - cosine).max(1e-6);
            let reach = others.clone().last().map_or(1.0, |(_, cosine)| gap(cosine));
            others.map(move |(other, cosine)| (other, simd::exp(-FALL * gap(cosine) / reach)))
        };
        let both_ways = |node: usize| {
            wanted(node).flat_map(move |(other, own)| {
                let theirs =
                    wanted(other).find(|&(back, _)| back == node).map(|(_, weight)| weight);
                let weight = theirs
                    .map_or(ONE_SIDED * own, |theirs| own.min(theirs) + ONE_SIDED * (own + theirs));
                let [node, other] = [node as u32, other as u32];
                [(node, other, weight), (other, node, weight)]
                    .into_iter()
                    .take(1 + usize::from(theirs.is_none()))
            })
        };
        Self::of_edges(
            found.len(),
            (0..found.len()).into_par_iter().flat_map_iter(both_ways).collect(),
        )
    }

    /// From every edge in both directions. A node without any keeps what it has.
    fn of_edges(nodes: usize, mut edges: Vec<(u32, u32, f32)>) -> Self {
        let mut degrees = vec![0.0; nodes];
        edges.iter().for_each(|&(node, _, weight)| degrees[node as usize] += weight);
        for (degree, node) in degrees.iter_mut().zip(0..).filter(|(degree, _)| **degree == 0.0) {
            edges.push((node, node, 1.0));
            *degree = 1.0;
        }
        edges
            .par_sort_unstable_by_key(|&(node, other, _)| u64::from(node) << 32 | u64::from(other));
        let mut starts = vec![0];
        for own in edges.chunk_by(|a, b| a.0 == b.0) {
            starts.push(starts[starts.len() - 1] + own.len());
        }
        let shares =
            edges.into_iter().map(|(node, other, weight)| (other, weight / degrees[node as usize]));
        Self { starts, edges: shares.collect(), degrees }
    }

    /// For each node, the mean of `values` at the ends of random walks from it, which take each further
    /// step with this probability. One row is a node.
    pub fn diffuse(&self, mut values: Array2<f32>, onward: f32) -> Array2<f32> {
        for mut columns in values.axis_chunks_iter_mut(Axis(1), LANES) {
            let mut sources = vec![Line::default(); columns.nrows()];
            for (line, row) in sources.iter_mut().zip(columns.outer_iter()) {
                line.0
                    .iter_mut()
                    .zip(row)
                    .for_each(|(source, value)| *source = (1.0 - onward) * value);
            }
            let lines = rayon::scope(|_| self.solve(&sources, onward));
            for (line, mut row) in lines.iter().zip(columns.outer_iter_mut()) {
                row.iter_mut().zip(line.0).for_each(|(value, solved)| *value = solved);
            }
        }
        values
    }

    /// Solves `x = onward * P x + sources` by Chebyshev iteration, as `P` has eigenvalues from -1 to 1.
    fn solve(&self, sources: &[Line], onward: f32) -> Vec<Line> {
        let rate = onward / (1.0 + (1.0 - onward * onward).sqrt());
        let (mut older, mut newer) = (vec![Line::default(); sources.len()], sources.to_vec());
        let mut push = 2.0;
        for _ in 0..(TOLERANCE / 2.0).log(rate) as usize {
            push = (1.0 - onward * onward * push / 4.0).recip();
            older.par_chunks_mut(TASK_NODES).enumerate().for_each(|(task, lines)| {
                simd::vectorize(
                    #[inline(always)]
                    || {
                        for (line, node) in lines.iter_mut().zip(task * TASK_NODES..) {
                            let mut mean = [0.0; LANES];
                            for &(other, share) in
                                &self.edges[self.starts[node]..self.starts[node + 1]]
                            {
                                let theirs = newer[other as usize].0;
                                (0..LANES).for_each(|lane| mean[lane] += share * theirs[lane]);
                            }
                            let (old, source) = (line.0, sources[node].0);
                            // The tiny term keeps values far from any source from being subnormal.
                            for lane in 0..LANES {
                                let next = onward * mean[lane] + source[lane] + 1e-25;
                                mean[lane] = old[lane] + push * (next - old[lane]);
                            }
                            *line = Line(mean);
                        }
                    },
                );
            });
            std::mem::swap(&mut older, &mut newer);
        }
        newer
    }
}

#[cfg(test)]
mod tests {
    use rand::RngExt;

    use super::*;

    #[test]
    fn diffusion_matches_the_sum_over_walks_of_every_length() {
        let mut stream = Key::new(0).stream();
        let mut weights = Array2::<f32>::zeros((40, 40));
        for _ in 0..70 {
            let ([a, b], weight) = ([(); 2].map(|()| stream.random_range(1..40)), stream.random());
            (weights[[a, b]], weights[[b, a]]) = (weight, weight);
        }
        let edges = weights.indexed_iter().filter(|(_, weight)| **weight > 0.0);
        let graph =
            Graph::of_edges(40, edges.map(|((a, b), &w)| (a as u32, b as u32, w)).collect());
        for (node, mut row) in weights.outer_iter_mut().enumerate() {
            row[node] += f32::from(row.sum() == 0.0);
            row /= row.sum();
        }
        let values = Array2::from_shape_simple_fn((40, 19), || stream.random());
        for onward in [0.8, 0.99] {
            let walked = (0..2000).fold(values.clone(), |sum, _| {
                onward * weights.dot(&sum) + (1.0 - onward) * &values
            });
            let worst =
                (graph.diffuse(values.clone(), onward) - walked).abs().fold(0.0, |a, &b| b.max(a));
            assert!(worst < 2.0 * TOLERANCE, "{worst}");
        }
    }
}
