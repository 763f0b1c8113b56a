//! Random streams named by their position, so that no draw depends on the order of work.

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

    pub fn stream(self) -> Xoshiro256PlusPlus {
        Xoshiro256PlusPlus::seed_from_u64(self.0)
    }

    /// Up to `most` different numbers below `count`, in time that does not depend on `count`.
    pub fn sample(self, count: usize, most: usize) -> Vec<usize> {
        rand::seq::index::sample(&mut self.stream(), count, most.min(count)).into_vec()
    }

    /// The numbers below `count`, in random order.
    pub fn shuffled(self, count: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..count).collect();
        order.shuffle(&mut self.stream());
        order
    }
}
