//! Serves the requests that learn. Between them the state lies saved in its buffer.

use retinula_kernel::protocol::{CRC, MAP_CELLS, Progress, Refusal, Reply, Request, Verdict};
use retinula_kernel::{Error, Learner, Model, Output};

use crate::boards::{Board, Chip};
use crate::link;
use crate::meter::{self, Stopwatch};

/// The RAM that the model leaves, and how much of it the host has asked to learn in.
pub struct Learning {
    spare: &'static mut [u8],
    bytes: usize,
    stopwatch: Stopwatch,
}

impl Learning {
    pub fn new(spare: &'static mut [u8], stopwatch: Stopwatch) -> Self {
        Self { spare, bytes: 0, stopwatch }
    }

    pub fn spare_bytes(&self) -> u32 {
        self.spare.len() as u32
    }

    /// `output` is the model's for the stored image.
    #[inline(never)]
    pub fn answer(
        &mut self,
        request: &Request,
        model: &Model,
        output: &Output,
    ) -> Result<(), Refusal> {
        let bytes =
            if let Request::Start { bytes, .. } = *request { bytes as usize } else { self.bytes };
        let buffer = self.spare.get_mut(..bytes).ok_or(Refusal::OutOfMemory)?;
        let mut learner = match *request {
            Request::State { offset, bytes } => return link::store(buffer, offset, bytes),
            Request::Start { goal, .. } => Learner::new(model, buffer, goal),
            _ => Learner::restore(model, buffer),
        };
        let learner = learner.as_mut().map_err(|error| Refusal::Learning(*error))?;
        self.bytes = bytes;
        let done = match *request {
            Request::Judge => meter::with_stack_use(|| judge(learner, output)).0,
            Request::Save => {
                link::send_dumped(link::send_bytes(learner.save()));
                Ok(())
            }
            Request::Learn { example, name } if example == learner.examples() => {
                let ((result, cost), stack_bytes) = meter::with_stack_use(|| {
                    let start = Chip::ticks();
                    (learner.learn(output, name), self.stopwatch.since(start))
                });
                result.map(|()| send_progress(learner, cost, stack_bytes))
            }
            _ => {
                send_progress(learner, 0, 0);
                Ok(())
            }
        };
        done.map_err(Refusal::Learning)
    }
}

fn judge(learner: &Learner, output: &Output) -> Result<(), Error> {
    #[inline(never)]
    fn send(verdict: Verdict) {
        link::send(&Reply::Judged(verdict));
    }
    Verdict::new(learner, output, &mut [0; MAP_CELLS]).map(send)
}

#[inline(never)]
fn send_progress(learner: &mut Learner, cost: u32, stack_bytes: u32) {
    let (examples, checksum) = (learner.examples(), CRC.checksum(learner.save()));
    link::send(&Reply::Learned(Progress { examples, checksum, cost, stack_bytes }));
}
