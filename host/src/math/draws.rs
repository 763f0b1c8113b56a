//! Binary, normal and gamma variates by the thousand, from loops that vectorize.

use ndarray::Array2;
use rand::{Rng, RngExt};
use rand_distr::Gamma;
use zerocopy::IntoBytes;

use super::flat_mut;
use super::random::Key;
use super::simd::{self, ln};

/// Fills an even number of places with standard normal variates, by the Box-Muller transform.
pub fn normals(stream: &mut impl Rng, draws: &mut [f32]) {
    stream.fill_bytes(draws.as_mut_bytes());
    let (first, second) = draws.split_at_mut(draws.len() / 2);
    simd::vectorize(
        #[inline(always)]
        || {
            for (first, second) in first.iter_mut().zip(second) {
                let radius = (-2.0 * ln(uniform(*first))).sqrt();
                // Half a turn, and the bit that `uniform` leaves unused for the other half.
                let radius = f32::from_bits(radius.to_bits() | second.to_bits() << 31);
                let (sine, cosine) = sin_cos((uniform(*second) - 0.5) * std::f32::consts::PI);
                (*first, *second) = (radius * sine, radius * cosine);
            }
        },
    );
}

/// Fills an even number of places with gamma variates of rate 1. `spare` is as long, and is
/// overwritten.
///
/// Each place gets one try by the method of Marsaglia and Tsang (2000). The few that it rejects, and
/// all if the shape is under 1, are drawn singly.
pub fn gammas(stream: &mut impl Rng, shape: f32, draws: &mut [f32], spare: &mut [f32]) {
    draws.fill(0.0);
    if shape >= 1.0 {
        normals(stream, draws);
        stream.fill_bytes(spare.as_mut_bytes());
        let mode = shape - 1.0 / 3.0;
        let spread = (9.0 * mode).sqrt().recip();
        simd::update(draws, spare, move |draw, bits| {
            let root = 1.0 + spread * *draw;
            let cube = (root * root * root).max(f32::MIN_POSITIVE);
            let log_ratio = 0.5 * *draw * *draw + mode * (1.0 - cube + ln(cube));
            *draw = if ln(uniform(bits)) < log_ratio { mode * cube } else { 0.0 };
        });
    }
    let singly = Gamma::new(shape, 1.0).expect("a shape above zero");
    for draw in draws.iter_mut().filter(|draw| **draw == 0.0) {
        *draw = stream.sample(singly);
    }
}

/// Binary states with these probabilities.
pub fn states(mut units: Array2<f32>, key: Key) -> Array2<f32> {
    let mut draws = vec![0u32; units.len()];
    key.stream().fill(&mut draws[..]);
    simd::update(flat_mut(&mut units), &draws, |unit, draw| {
        *unit = f32::from(((draw >> 8) as i32 as f32) < *unit * (1 << 24) as f32)
    });
    units
}

/// A number above 0 and at most 1, from all but the lowest of 32 random bits.
#[inline(always)]
fn uniform(bits: f32) -> f32 {
    ((bits.to_bits() >> 1) as i32 as f32 + 0.5) / (1u32 << 31) as f32
}

/// Taylor's series, which are within 1e-7 for a quarter turn each way.
#[inline(always)]
fn sin_cos(angle: f32) -> (f32, f32) {
    let square = angle * angle;
    let series = |divisors: [f32; 6]| {
        divisors.into_iter().fold(1.0, |rest, divisor: f32| 1.0 - square * divisor.recip() * rest)
    };
    (angle * series([156., 110., 72., 42., 20., 6.]), series([132., 90., 56., 30., 12., 2.]))
}

#[cfg(test)]
mod tests {
    use special::{Error, Gamma};

    use super::*;

    /// The Kolmogorov-Smirnov statistic, which a true sample passes 1.95 once in a thousand times.
    fn misfit(mut draws: Vec<f32>, distribution: impl Fn(f64) -> f64) -> f64 {
        draws.sort_by(f32::total_cmp);
        let count = draws.len() as f64;
        let gaps =
            draws.iter().zip(0..).map(|(&x, i)| distribution(x.into()) - f64::from(i) / count);
        gaps.fold(0.0, |most, gap| gap.abs().max(most)) * count.sqrt()
    }

    #[test]
    fn draws_follow_their_distributions() {
        let (mut stream, mut draws) = (Key::new(1).stream(), vec![0.0; 200_000]);
        normals(&mut stream, &mut draws);
        assert!(misfit(draws.clone(), |x| 0.5 + 0.5 * (x / 2f64.sqrt()).error()) < 1.95);
        for shape in [0.5, 1.0, 1.5, 20.0] {
            gammas(&mut stream, shape, &mut draws, &mut vec![0.0; 200_000]);
            assert!(misfit(draws.clone(), |x| x.inc_gamma(shape.into())) < 1.95, "shape {shape}");
        }
    }
}
