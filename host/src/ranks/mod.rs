//! The processes that train one model together. Without MPI there is one.
//!
//! All ranks run the same code, and must make the calls that exchange anything in the same order, one
//! at a time. Nothing here sums floats in an order that depends on the number of ranks.

mod launch;
#[cfg_attr(not(feature = "mpi"), path = "no_mpi.rs")]
mod mpi;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Pod;
pub use launch::Launch;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Up to this many bytes are combined in one round of messages, and more in two that carry less.
const FEW_BYTES: usize = 4096;

/// What this process has sent, for each [`Purpose`].
static SENT: [AtomicU64; 5] = [const { AtomicU64::new(0) }; 5];

/// One rank's place among all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ranks {
    index: usize,
    count: usize,
    purpose: Purpose,
}

/// Under which field of [`Traffic`] a message counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    States,
    Values,
    Sums,
    Weights,
    Files,
}

/// The bytes that all ranks have handed to MPI, without its own headers.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Traffic {
    /// The states of binary units, a bit each.
    pub states: u64,
    /// The values of Gaussian units, a byte each.
    pub values: u64,
    /// Partial sums and sufficient statistics, and the few bytes by which the ranks agree.
    pub sums: u64,
    /// What it takes to keep weights that are held twice in step.
    pub weights: u64,
    /// Checkpoints and finished layers.
    pub files: u64,
}

impl Default for Ranks {
    fn default() -> Self {
        Self::ALONE
    }
}

impl Ranks {
    /// A process that does all the work.
    pub const ALONE: Self = Self { index: 0, count: 1, purpose: Purpose::Sums };

    /// This one's number, from 0.
    pub fn index(self) -> usize {
        self.index
    }

    /// How many there are.
    pub fn count(self) -> usize {
        self.count
    }

    /// Whether this is the one that reads and writes models, and speaks for all.
    pub fn is_first(self) -> bool {
        self.index == 0
    }

    pub(crate) fn is_alone(self) -> bool {
        self.count == 1
    }

    /// The same ranks, whose messages count under this purpose.
    pub(crate) fn sending(self, purpose: Purpose) -> Self {
        Self { purpose, ..self }
    }

    /// A rank's run of `0..count`, if that is shared out in whole multiples. It may be empty.
    pub(crate) fn share_of(self, rank: usize, count: usize, multiple: usize) -> Range<usize> {
        let start = |rank: usize| (rank * count.div_ceil(multiple)).div_ceil(self.count) * multiple;
        start(rank).min(count)..start(rank + 1).min(count)
    }

    /// This rank's [`Self::share_of`].
    pub(crate) fn share(self, count: usize, multiple: usize) -> Range<usize> {
        self.share_of(self.index, count, multiple)
    }

    /// The numbers of all but this one.
    pub(crate) fn others(self) -> impl Iterator<Item = usize> {
        (0..self.count).filter(move |&rank| rank != self.index)
    }

    /// Sends each of the [`Self::others`] its message, and gives theirs in that order.
    pub(crate) fn exchange<T: Pod>(self, messages: &[impl AsRef<[T]>]) -> Vec<Vec<T>> {
        let messages = self.others().zip(messages.iter().map(AsRef::as_ref));
        self.transfer(&Vec::from_iter(messages), self.others())
    }

    /// The values of all ranks, in their order.
    pub(crate) fn gather<T: Pod>(self, own: &[T]) -> Vec<T> {
        let mut all = self.exchange(&vec![own; self.count - 1]);
        all.insert(self.index, own.to_vec());
        all.concat()
    }

    /// Whether something holds on all ranks.
    pub(crate) fn all(self, holds: bool) -> bool {
        !self.gather(&[u8::from(holds)]).contains(&0)
    }

    /// Joins each value with those of the other ranks, by a rule whose order must not matter.
    pub(crate) fn combine<T: Pod>(self, values: &mut [T], rule: impl Fn(T, T) -> T) {
        let (length, is_small) =
            (values.len(), size_of_val(values) <= FEW_BYTES || self.count <= 2);
        let part = |rank| if is_small { 0..length } else { self.share_of(rank, length, 1) };
        let messages = Vec::from_iter(self.others().map(|rank| &values[part(rank)]));
        for theirs in self.exchange(&messages) {
            let pairs = values[part(self.index)].iter_mut().zip(theirs);
            pairs.for_each(|(ours, theirs)| *ours = rule(*ours, theirs));
        }
        if !is_small {
            let all = self.gather(&values[part(self.index)]);
            values.copy_from_slice(&all);
        }
    }

    /// Passes running sums from rank to rank, so that they grow as they would in one process. All get the result.
    pub(crate) fn in_turn<T: Pod>(self, sums: &mut [T], add: impl FnOnce(&mut [T])) {
        let last = self.count - 1;
        if let Some(before) = self.index.checked_sub(1) {
            sums.copy_from_slice(&self.receive(before));
        }
        add(sums);
        if self.index == last {
            return self.send(self.others(), sums);
        }
        self.send([self.index + 1], sums);
        sums.copy_from_slice(&self.receive(last));
    }

    /// Lets one rank after another do some work.
    pub fn one_by_one<R>(self, work: impl FnOnce() -> R) -> R {
        let mut result = None;
        self.in_turn::<u8>(&mut [], |_| result = Some(work()));
        result.expect("a turn")
    }

    /// What the first rank finds. If it fails, the others wait for the job to be ended.
    pub fn ask_first<T: Serialize + DeserializeOwned, E>(
        self,
        find: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        if !self.is_first() {
            return Ok(serde_json::from_slice(&self.receive(0)).expect("the first rank's JSON"));
        }
        let found = find()?;
        if !self.is_alone() {
            self.send(self.others(), &serde_json::to_vec(&found).expect("plain data"));
        }
        Ok(found)
    }

    /// Some values that the first rank makes: the same for all or, if `is_shared_out`, for each its own.
    pub(crate) fn deal<T: Pod, E>(
        self,
        is_shared_out: bool,
        mut make: impl FnMut(usize) -> Result<Vec<T>, E>,
    ) -> Result<Vec<T>, E> {
        if !self.is_first() {
            return Ok(self.receive(0));
        }
        let own = make(0)?;
        for rank in self.others() {
            let theirs = is_shared_out.then(|| make(rank)).transpose()?;
            self.send([rank], theirs.as_ref().unwrap_or(&own));
        }
        Ok(own)
    }

    /// On the first rank, shows `visit` the values of one rank after another.
    pub(crate) fn collect<T: Pod, E>(
        self,
        own: &[T],
        mut visit: impl FnMut(&[T]) -> Result<(), E>,
    ) -> Result<(), E> {
        if !self.is_first() {
            self.send([0], own);
            return Ok(());
        }
        visit(own)?;
        self.others().try_for_each(|rank| visit(&self.receive(rank)))
    }

    /// What all ranks have sent so far.
    pub fn traffic(self) -> Traffic {
        let mut sent = SENT.each_ref().map(|bytes| bytes.load(Ordering::Relaxed));
        self.combine(&mut sent, |a, b| a + b);
        let [states, values, sums, weights, files] = sent;
        Traffic { states, values, sums, weights, files }
    }

    fn send<T: Pod>(self, ranks: impl IntoIterator<Item = usize>, values: &[T]) {
        self.transfer(&Vec::from_iter(ranks.into_iter().map(|rank| (rank, values))), 0..0);
    }

    fn receive<T: Pod>(self, rank: usize) -> Vec<T> {
        self.transfer(&[], rank..rank + 1).swap_remove(0)
    }

    fn transfer<T: Pod>(
        self,
        messages: &[(usize, &[T])],
        sources: impl Iterator<Item = usize>,
    ) -> Vec<Vec<T>> {
        if self.is_alone() {
            return Vec::new();
        }
        let bytes = messages.iter().map(|(_, values)| size_of_val(*values) as u64).sum();
        SENT[self.purpose as usize].fetch_add(bytes, Ordering::Relaxed);
        mpi::transfer(messages, sources)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_are_even_whole_multiples_that_follow_one_another() {
        for (count, length, multiple) in ndarray::indices((9, 70, 17)) {
            let (ranks, multiple) = (Ranks { count: count + 1, ..Ranks::ALONE }, multiple + 1);
            let shares = Vec::from_iter((0..=count).map(|r| ranks.share_of(r, length, multiple)));
            assert!(shares.iter().cloned().flatten().eq(0..length));
            let most = length.div_ceil(multiple).div_ceil(ranks.count) * multiple;
            for share in shares.iter().filter(|share| !share.is_empty()) {
                assert!(share.start % multiple == 0 && share.len() <= most, "{shares:?}");
            }
        }
    }
}
