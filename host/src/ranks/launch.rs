//! Joining the processes that `mpirun` has started, and finding each its cores.

use super::Ranks;
use super::mpi::World;
use crate::Result;

/// Where Open MPI's, MPICH's and Slurm's launchers put the number of ranks.
const SIZES: [&str; 2] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"];
/// A PMIx launcher, such as `srun --mpi=pmix`, sets only this.
const PMIX: &str = "PMIX_RANK";

/// This process's part in a job. If it is dropped without [`Self::finish`], all ranks end with an error.
#[derive(Default)]
pub struct Launch {
    world: Option<World>,
    ranks: Ranks,
    /// The ranks on this machine, if a launcher has started it.
    neighbours: Option<usize>,
}

impl Launch {
    /// Joins the other ranks, if a launcher has started several.
    pub fn join() -> Result<Self> {
        let size = SIZES.into_iter().find_map(|name| std::env::var(name).ok());
        match size.as_deref() {
            Some("1") => Ok(Self { neighbours: Some(1), ..Self::default() }),
            None if !cfg!(feature = "mpi") || std::env::var_os(PMIX).is_none() => {
                Ok(Self::default())
            }
            _ => World::join().map(|(world, [index, count, neighbours])| Self {
                world: Some(world),
                ranks: Ranks { index, count, ..Ranks::ALONE },
                neighbours: Some(neighbours),
            }),
        }
    }

    /// This process's place.
    pub fn ranks(&self) -> Ranks {
        self.ranks
    }

    /// The threads for this rank: those `wanted`, or its share of the machine's cores. If the launcher has
    /// bound it to fewer cores, as Open MPI does unasked, threads that it starts from now on are free of that.
    /// Without a launcher, it gives `wanted`.
    pub fn threads(&self, wanted: Option<usize>) -> Option<usize> {
        let Some(neighbours) = self.neighbours else { return wanted };
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        Some(with_enough_cores(|| wanted.unwrap_or(cores() / neighbours).max(1)))
    }

    /// Ends the job well, once all ranks have come here.
    pub fn finish(self) {
        self.world.into_iter().for_each(World::finish);
    }
}

/// Asks for a number of threads while free of any binding, and keeps the binding only if they fit it.
/// A cgroup's cores, by which Slurm and containers share a machine, hold throughout.
#[cfg(target_os = "linux")]
fn with_enough_cores(threads: impl Fn() -> usize) -> usize {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    let mut all = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|core| all.set(core));
    // Where the system refuses, the binding stays, and the threads suit it.
    let bound =
        sched_getaffinity(None).and_then(|bound| sched_setaffinity(None, &all).map(|()| bound));
    let threads = threads();
    if let Some(bound) = bound.ok().filter(|bound| threads <= bound.count() as usize) {
        let _ = sched_setaffinity(None, &bound);
    }
    threads
}

#[cfg(not(target_os = "linux"))]
fn with_enough_cores(threads: impl Fn() -> usize) -> usize {
    threads()
}
