//! Frames on the UART, both ways. One request in a hundred also goes to the firmware.

use std::fmt::Debug;
use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdin, ChildStdout};

use rand::RngExt;
use retinula::Shape;
use retinula::verify::BoardError;
use retinula_kernel::protocol::{
    self, CHUNK, Description, LayerRun, MAX_FRAME, Progress, Receiver, Refusal, Reply, Request,
    Run, Verdict,
};
use retinula_kernel::{Error, Goal};
use serde::{Deserialize, Serialize};

use super::mutate::{awkward, mutate, one_in, pick};
use super::{Outcome, fuzz};
use crate::learning::learner;
use crate::serial::MicroBit;
use crate::support::{Folder, Stream};

const BYTES: [u8; CHUNK] = [7; CHUNK];

fn request(stream: &mut Stream) -> Request<'static> {
    let (number, length) = (awkward(0, stream), *pick(&[0, 1, 5, CHUNK], stream));
    match stream.random_range(0..11) {
        0 => Request::Hello,
        1 => Request::Describe,
        2 => Request::Pixels { offset: number, bytes: &BYTES[..length] },
        3 => Request::Run,
        4 => Request::Dump { layer: number as u8 },
        5 => Request::Start { goal: Goal::Classes, bytes: number },
        6 => Request::Start { goal: Goal::Normal { false_alarms: number }, bytes: 1500 },
        7 => Request::Learn { example: number, name: "größe" },
        8 => Request::Judge,
        9 => Request::Save,
        _ => Request::State { offset: number, bytes: &BYTES[..length] },
    }
}

fn reply(stream: &mut Stream) -> Reply<'static> {
    let (number, bytes) = (awkward(0, stream), &BYTES[..*pick(&[0, 1, 5, CHUNK], stream)]);
    let layers = std::iter::repeat_n(LayerRun { checksum: number, cost: 1 }, number as usize % 17);
    match stream.random_range(0..11) {
        0 => Reply::Hello { version: number, board: "qemu-m0" },
        1 => Reply::Model(Description {
            checksum: number,
            input: Shape::new(number, 2, 3),
            passed_self_test: true,
            spare_bytes: 9,
        }),
        2 => Reply::Stored { offset: number },
        3 => Reply::Ran(Run { layers: layers.collect(), ..Run::default() }),
        4 => Reply::Bytes { offset: number, bytes },
        5 => Reply::Dumped { length: number },
        6 => Reply::Log(bytes),
        7 => Reply::Refused(Refusal::Model(Error::UnknownLayer { index: 1, kind: number })),
        8 => Reply::Refused(Refusal::Learning(Error::StateSize { needed: number, found: 2 })),
        9 => Reply::Learned(Progress { examples: number, checksum: 1, cost: 2, stack_bytes: 3 }),
        _ => Reply::Judged(Verdict { name: "größe", score: number, threshold: 1, map: bytes }),
    }
}

/// What the line carries for a message that is damaged before its checksum is taken, or after.
fn damaged(message: &impl Serialize, stream: &mut Stream) -> Vec<u8> {
    let mut payload = postcard::to_slice(message, &mut [0; MAX_FRAME]).unwrap().to_vec();
    let is_noise = one_in(8, stream);
    if !is_noise && !one_in(4, stream) {
        mutate(&mut payload, 12, stream);
    }
    payload.extend(crc32fast::hash(&payload).to_le_bytes());
    let mut line = vec![0; cobs::max_encoding_length(payload.len())];
    let length = cobs::encode(&payload, &mut line);
    line.truncate(length);
    if is_noise {
        mutate(&mut line, usize::MAX, stream);
    }
    line.push(0);
    line
}

/// The last message in `line`, after each frame before it has been read as either kind.
fn receive<'r, T: Deserialize<'r>>(receiver: &'r mut Receiver, line: &[u8]) -> Option<T> {
    let (&last, earlier) = line.split_last().unwrap();
    for (place, &byte) in earlier.iter().enumerate() {
        match (receiver.push(byte), place % 2) {
            (true, 0) => drop(receiver.decode::<Request>()),
            (true, _) => drop(receiver.decode::<Reply>()),
            _ => {}
        }
    }
    receiver.push(last).then(|| receiver.decode())?
}

/// A message must come through when it is sent again, whatever the receiver had before.
fn assert_passes<'r, T>(message: &T, receiver: &'r mut Receiver)
where
    T: Serialize + Deserialize<'r> + PartialEq + Debug,
{
    let mut frame = [0; MAX_FRAME];
    let frame = protocol::encode(message, &mut frame).unwrap();
    assert_eq!(receive::<T>(receiver, frame).as_ref(), Some(message));
}

/// The firmware's UART.
struct Uart(ChildStdin, BufReader<ChildStdout>);

impl Uart {
    /// Each frame must get an answer, and none that tells of a fault.
    fn send(&mut self, line: &[u8]) {
        self.0.write_all(line).unwrap();
        line.split(|&byte| byte == 0).filter(|frame| !frame.is_empty()).for_each(|_| self.hear());
    }

    /// Reads to the end of an answer.
    fn hear(&mut self) {
        loop {
            let mut frame = Vec::new();
            self.1.read_until(0, &mut frame).unwrap();
            match receive(&mut Receiver::default(), &frame) {
                Some(Reply::Refused(fault @ (Refusal::Crashed | Refusal::Overrun))) => {
                    panic!("{fault:?}")
                }
                Some(Reply::Log(_) | Reply::Bytes { .. }) => {}
                Some(_) => return,
                None => assert_eq!(frame, [0]),
            }
        }
    }
}

#[test]
fn a_damaged_frame_is_refused_or_read_and_does_not_spoil_the_next() {
    let folder = Folder::new();
    folder.write("model.rtn", learner(0).bytes());
    let (_board, input, output) = MicroBit::start(&folder);
    let mut uart = Uart(input, BufReader::new(output));
    uart.hear();
    fuzz("Protocol", 100_000, move |stream| {
        let [first, second] = &mut [Receiver::default(), Receiver::default()];
        let is_read = if stream.random() {
            let line = damaged(&request(stream), stream);
            if one_in(100, stream) {
                uart.send(&line);
            }
            let found = receive::<Request>(first, &line);
            found.inspect(|request| assert_passes(request, second)).is_some()
        } else {
            let found = receive::<Reply>(first, &damaged(&reply(stream), stream));
            if let Some(Reply::Refused(refusal)) = found {
                assert!(BoardError::Refused(refusal).to_string().contains("cannot run"));
            }
            found.inspect(|reply| assert_passes(reply, second)).is_some()
        };
        assert_passes(&Request::Run, first);
        if is_read { Outcome::Used } else { Outcome::Refused }
    });
}
