//! Serves the host's requests.

use retinula_kernel::protocol::{
    self, CRC, Description, GUARD, LayerRun, Receiver, Refusal, Reply, Request, Run,
};
use retinula_kernel::{Model, Output};

use crate::boards::{Board, Chip};
use crate::learning::Learning;
use crate::meter::{self, Guards, Stopwatch};
use crate::{link, memory};

const HELLO: Reply = Reply::Hello { version: protocol::VERSION, board: env!("BOARD") };

pub fn serve() -> ! {
    Chip::init();
    // The zero ends whatever noise the line carried during reset.
    Chip::write(0);
    let mut runner = Runner::start();
    if let Err(refusal) = &runner {
        defmt::error!("cannot run the model: {}", refusal);
    }
    link::send(&HELLO);

    let mut receiver = Receiver::default();
    loop {
        let done = match (link::receive(&mut receiver), &mut runner) {
            (None, _) => Err(Refusal::BadFrame),
            (Some(Request::Hello), _) => {
                link::send(&HELLO);
                Ok(())
            }
            (Some(_), Err(refusal)) => Err(*refusal),
            (Some(request), Ok(runner)) => runner.answer(&request),
        };
        done.unwrap_or_else(refuse);
    }
}

#[inline(never)]
fn refuse(refusal: Refusal) {
    link::send(&Reply::Refused(refusal));
}

/// A model and its buffers.
struct Runner {
    model: Model<'static>,
    frame: &'static mut [u8],
    scratch: &'static mut [u8],
    guards: Guards,
    stopwatch: Stopwatch,
    passed_self_test: bool,
    learning: Learning,
}

impl Runner {
    #[inline(never)]
    fn start() -> Result<Self, Refusal> {
        let model = Model::open(memory::model()).map_err(Refusal::Model)?;
        let (input, scratch_bytes) = (model.input(), model.scratch_bytes());
        let mut spare = memory::take_arena();
        let mut take = |length| spare.split_off_mut(..length).ok_or(Refusal::OutOfMemory);
        let (before, frame, between) =
            (take(GUARD.len())?, take(input.values())?, take(GUARD.len())?);
        let (scratch, after) = (take(scratch_bytes)?, take(GUARD.len())?);
        let guards = Guards::new([before, between, after]);
        scratch.fill(0xAA);
        let passed_self_test = model.self_test(frame, scratch).is_ok();
        if passed_self_test {
            defmt::info!("self-test passed, in {=usize} bytes of scratch", scratch_bytes);
        } else {
            defmt::error!("self-test failed");
        }
        let stopwatch = Stopwatch::calibrate();
        let learning = Learning::new(spare, stopwatch);
        Ok(Self { model, frame, scratch, guards, stopwatch, passed_self_test, learning })
    }

    /// Each request makes its reply in a function of its own, so that the stack holds only one.
    fn answer(&mut self, request: &Request) -> Result<(), Refusal> {
        match *request {
            Request::Hello | Request::Describe => self.describe(),
            Request::Pixels { offset, bytes } => link::store(self.frame, offset, bytes),
            Request::Run => self.run(),
            Request::Dump { layer } => self.dump(layer),
            Request::Learn { .. } | Request::Judge => {
                let output = self.model.run(self.frame, self.scratch).map_err(Refusal::Model)?;
                self.learning.answer(request, &self.model, &output)
            }
            Request::Start { .. } | Request::Save | Request::State { .. } => {
                self.learning.answer(request, &self.model, &Output::default())
            }
        }
    }

    #[inline(never)]
    fn describe(&self) -> Result<(), Refusal> {
        link::send(&Reply::Model(Description {
            checksum: self.model.header().checksum,
            input: self.model.input(),
            passed_self_test: self.passed_self_test,
            spare_bytes: self.learning.spare_bytes(),
        }));
        Ok(())
    }

    #[inline(never)]
    fn run(&mut self) -> Result<(), Refusal> {
        let Self { model, frame, scratch, guards, stopwatch, .. } = self;
        let mut run = Run {
            image_checksum: CRC.checksum(frame),
            counts_instructions: stopwatch.counts_instructions,
            ..Run::default()
        };
        let result;
        (result, run.stack_bytes) = meter::with_stack_use(|| {
            let mut start = Chip::ticks();
            model.trace(frame, scratch, &mut |output| {
                let cost = stopwatch.since(start);
                // The list holds as many layers as a model can have.
                let _ = run.layers.push(LayerRun { checksum: CRC.checksum(output), cost });
                start = Chip::ticks();
            })
        });
        if !guards.are_intact() {
            return Err(Refusal::Overrun);
        }
        result.map(|_| link::send(&Reply::Ran(run))).map_err(Refusal::Model)
    }

    #[inline(never)]
    fn dump(&mut self, wanted: u8) -> Result<(), Refusal> {
        let (mut layer, mut length) = (0, 0);
        let result = self.model.trace(self.frame, self.scratch, &mut |output| {
            if layer == wanted {
                length = link::send_bytes(output);
            }
            layer += 1;
        });
        result.map(|_| link::send_dumped(length)).map_err(Refusal::Model)
    }
}
