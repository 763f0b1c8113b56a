//! What takes the place of `mpi.rs` in a build without it.

use crate::{Error, Result};

pub enum World {}

impl World {
    pub fn join() -> Result<(Self, [usize; 3])> {
        let advice = "install it with `cargo install --features mpi`, or start one process";
        Err(Error::Setting(format!("this retinula was built without MPI; {advice}")))
    }

    pub fn finish(self) {}
}

pub fn transfer<T>(_: &[(usize, &[T])], _: impl Iterator<Item = usize>) -> Vec<Vec<T>> {
    unreachable!("without MPI, a rank is alone")
}
