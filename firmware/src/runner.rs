//! Serves the host's requests.

use retinula_kernel::Model;
use retinula_kernel::format::CRC;
use retinula_kernel::protocol::{
    self, Description, LayerRun, Receiver, Refusal, Reply, Request, Run,
};

use crate::boards::{Board, Chip};
use crate::meter::{self, Stopwatch};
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
        let reply = match (link::receive(&mut receiver), &mut runner) {
            (None, _) => Err(Refusal::BadFrame),
            (Some(Request::Hello), _) => Ok(HELLO),
            (Some(_), Err(refusal)) => Err(*refusal),
            (Some(request), Ok(runner)) => runner.answer(&request),
        };
        link::send(&reply.unwrap_or_else(Reply::Refused));
    }
}

/// A model and its buffers.
struct Runner {
    model: Model<'static>,
    frame: &'static mut [u8],
    scratch: &'static mut [u8],
    stopwatch: Stopwatch,
    passed_self_test: bool,
}

impl Runner {
    #[inline(never)]
    fn start() -> Result<Self, Refusal> {
        let model = Model::open(memory::model()).map_err(Refusal::Model)?;
        let (input, scratch_bytes) = (model.input(), model.scratch_bytes());
        let buffers = memory::take_arena().get_mut(..input.values() + scratch_bytes);
        let (frame, scratch) = buffers.ok_or(Refusal::OutOfMemory)?.split_at_mut(input.values());
        scratch.fill(0xAA);
        let passed_self_test = model.self_test(frame, scratch).is_ok();
        if passed_self_test {
            defmt::info!("self-test passed, in {=usize} bytes of scratch", scratch_bytes);
        } else {
            defmt::error!("self-test failed");
        }
        Ok(Self { model, frame, scratch, stopwatch: Stopwatch::calibrate(), passed_self_test })
    }

    fn answer(&mut self, request: &Request) -> Result<Reply<'static>, Refusal> {
        match *request {
            Request::Hello => Ok(HELLO),
            Request::Describe => Ok(Reply::Model(Description {
                checksum: self.model.header().checksum,
                input: self.model.input(),
                passed_self_test: self.passed_self_test,
            })),
            Request::Pixels { offset, bytes } => {
                let rest = self.frame.get_mut(offset as usize..);
                let part = rest.and_then(|rest| rest.get_mut(..bytes.len()));
                part.ok_or(Refusal::BadOffset)?.copy_from_slice(bytes);
                Ok(Reply::Stored { offset })
            }
            Request::Run => self.run().map(Reply::Ran),
            Request::Dump { layer } => self.dump(layer).map(|length| Reply::Dumped { length }),
        }
    }

    fn run(&mut self) -> Result<Run, Refusal> {
        let Self { model, frame, scratch, stopwatch, .. } = self;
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
        result.map(|_| run).map_err(Refusal::Model)
    }

    fn dump(&mut self, wanted: u8) -> Result<u32, Refusal> {
        let (mut layer, mut offset) = (0, 0);
        let result = self.model.trace(self.frame, self.scratch, &mut |output| {
            if layer == wanted {
                for bytes in output.chunks(protocol::CHUNK) {
                    link::send(&Reply::Bytes { offset, bytes });
                    offset += bytes.len() as u32;
                }
            }
            layer += 1;
        });
        result.map(|_| offset).map_err(Refusal::Model)
    }
}
