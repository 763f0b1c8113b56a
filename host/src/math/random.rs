//! Random streams named by their position, so that no draw depends on the order of work.

use std::iter::successors;
use std::ops::Range;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_xoshiro::{SplitMix64, Xoshiro256PlusPlus};

/// A place in a tree of independent streams.
#[derive(Clone, Copy)]
pub struct Key(u64);

impl Key {
    pub fn new(seed: u64) -> Self {
        Self(0).at(seed as usize).at((seed >> 32) as usize)
    }

    /// The branch for a step, an image or a block of units.
    pub fn at(self, index: usize) -> Self {
        let mix = |value| rand::Rng::next_u64(&mut SplitMix64::seed_from_u64(value));
        Self(mix(self.0 ^ mix(index as u64)))
    }

    /// The branch for a purpose.
    pub fn named(self, purpose: &str) -> Self {
        purpose.bytes().fold(self, |key, byte| key.at(usize::MAX - usize::from(byte)))
    }

    /// 32 random bits.
    pub fn word(self) -> u32 {
        self.0 as u32
    }

    pub fn stream(self) -> Xoshiro256PlusPlus {
        Xoshiro256PlusPlus::seed_from_u64(self.0)
    }

    /// Up to `most` different numbers below `count`, in time that does not depend on `count`.
    pub fn sample(self, count: usize, most: usize) -> Vec<usize> {
        rand::seq::index::sample(&mut self.stream(), count, most.min(count)).into_vec()
    }

    /// These places of an endless order that visits each number below `count` once in every `count`
    /// places. Its stride is near the golden section, so any stretch of it is spread evenly.
    pub fn scattered(self, count: usize, places: Range<usize>) -> impl Iterator<Item = usize> {
        let is_coprime = |&stride: &usize| {
            let pairs = successors(Some((count, stride)), |&(a, b)| Some((b, a.checked_rem(b)?)));
            pairs.last().is_some_and(|(divisor, _)| divisor == 1)
        };
        let stride = ((count as f64 * 0.618) as usize..).find(is_coprime).unwrap_or(1) as u128;
        let start = u128::from(self.0);
        places.map(move |place| ((start + place as u128 * stride) % count as u128) as usize)
    }

    /// The numbers below `count`, in random order.
    pub fn shuffled(self, count: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..count).collect();
        order.shuffle(&mut self.stream());
        order
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scattered_order_visits_every_number_before_any_again() {
        for count in (1..200).chain([60_000]) {
            let mut order = Vec::from_iter(Key::new(3).scattered(count, 7..7 + count));
            order.sort_unstable();
            assert!(order.into_iter().eq(0..count), "{count}");
        }
    }
}
