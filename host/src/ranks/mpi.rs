//! All calls to MPI.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use mpi::Threading;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, Equivalence, Source};

use crate::{Error, Result};

/// MPI counts in 31 bits. A longer message goes in pieces, of which only the last is shorter than this.
const PIECE_BYTES: usize = 1 << 30;

/// The running MPI job. If it is dropped unfinished, it ends all ranks, which would else wait for this one.
pub struct World(Option<Universe>);

impl World {
    /// Also gives this rank's number, the number of all, and that of those on this machine.
    pub fn join() -> Result<(Self, [usize; 3])> {
        let Some((universe, threading)) = mpi::initialize_with_threading(Threading::Serialized)
        else {
            return Err(Error::Setting("MPI is already in use".into()));
        };
        if threading < Threading::Serialized {
            return Err(Error::Setting("this MPI lacks MPI_THREAD_SERIALIZED".into()));
        }
        let world = universe.world();
        let numbers = [world.rank(), world.size(), world.split_shared(0).size()];
        Ok((Self(Some(universe)), numbers.map(|number| number as usize)))
    }

    pub fn finish(mut self) {
        self.0 = None;
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if let Some(universe) = &self.0 {
            universe.world().abort(1);
        }
    }
}

/// Sends each message to its rank, and meanwhile receives one from each source.
pub fn transfer<T: Pod>(
    messages: &[(usize, &[T])],
    sources: impl Iterator<Item = usize>,
) -> Vec<Vec<T>> {
    let (world, piece) = (SimpleCommunicator::world(), PIECE_BYTES / size_of::<T>());
    let receive = |rank: usize| {
        let mut values = Vec::new();
        loop {
            let (message, status) = world.process_at_rank(rank as i32).matched_probe();
            let count = status.count(u8::equivalent_datatype()) as usize / size_of::<T>();
            let start = values.len();
            values.resize(start + count, T::zeroed());
            message.matched_receive_into(cast_slice_mut::<T, u8>(&mut values[start..]));
            if count < piece {
                return values;
            }
        }
    };
    mpi::request::scope(|scope| {
        let mut requests = Vec::new();
        for &(rank, values) in messages {
            for start in (0..=values.len()).step_by(piece) {
                let bytes: &[u8] = cast_slice(&values[start..values.len().min(start + piece)]);
                requests.push(world.process_at_rank(rank as i32).immediate_send(scope, bytes));
            }
        }
        let received = sources.map(receive).collect();
        requests.into_iter().for_each(|request| request.wait_without_status());
        received
    })
}
