//! The messages between `retinula verify` and a board, and their framing on a UART.
//!
//! A frame is a postcard message and its CRC-32, COBS-encoded and ended by a zero byte. The host
//! sends one [`Request`] and waits for its answer, so a board needs no receive queue.

use crc::Crc;
use serde::{Deserialize, Serialize};

use crate::format::{self, MAX_LAYERS};
use crate::{Anomaly, Classes, Error, Goal, Learner, Match, Output, Shape};

/// Changes whenever a message does.
pub const VERSION: u32 = 3;
/// The most image or output bytes in one message.
pub const CHUNK: usize = 192;
/// The most cells of a map in a [`Verdict`].
pub const MAP_CELLS: usize = 144;
/// What a board puts before, between and after its image and its scratch buffer, and checks after each
/// run. Its odd length also gives the buffers odd addresses.
pub const GUARD: [u8; 9] = *b"\xA5guarded\x5A";
/// The most bytes in a frame, with its final zero.
pub const MAX_FRAME: usize = 256;

/// [`format::CRC`] with a table, which makes it quick enough for frames and for every layer's output.
pub static CRC: Crc<u32> = Crc::<u32>::new(format::CRC.algorithm);

/// From the host to the board.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request<'a> {
    /// Answered by [`Reply::Hello`].
    Hello,
    /// Answered by [`Reply::Model`].
    Describe,
    /// Stores a part of the next image. Answered by [`Reply::Stored`].
    Pixels {
        /// Where in the image the bytes go.
        offset: u32,
        /// Up to [`CHUNK`] bytes.
        bytes: &'a [u8],
    },
    /// Runs the model on the stored image. Answered by [`Reply::Ran`].
    Run,
    /// Runs it again. Answered by one layer's output in [`Reply::Bytes`], then [`Reply::Dumped`].
    Dump {
        /// Counted from 0.
        layer: u8,
    },
    /// Starts to learn afresh. Answered by [`Reply::Learned`].
    Start {
        /// What is to be learned.
        goal: Goal,
        /// The length of the buffer to learn in, up to [`Description::spare_bytes`].
        bytes: u32,
    },
    /// Learns from the stored image. Answered by [`Reply::Learned`].
    Learn {
        /// The examples before this one. With any other number nothing is learned, so the request
        /// can safely be sent twice.
        example: u32,
        /// The image's class. A normal takes no notice of it.
        name: &'a str,
    },
    /// Judges the stored image by what has been learned. Answered by [`Reply::Judged`].
    Judge,
    /// Answered by the saved state in [`Reply::Bytes`], then [`Reply::Dumped`].
    Save,
    /// Stores a part of a saved state, after [`Self::Start`]. Answered by [`Reply::Stored`].
    State {
        /// Where in the state the bytes go.
        offset: u32,
        /// Up to [`CHUNK`] bytes.
        bytes: &'a [u8],
    },
}

/// From the board to the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply<'a> {
    /// Also sent unasked at start-up. It stays the same in every version of the protocol.
    Hello {
        /// The board's [`VERSION`].
        version: u32,
        /// The board that the firmware was built for.
        board: &'a str,
    },
    /// The model in the board's flash.
    Model(Description),
    /// The bytes are stored.
    Stored {
        /// As in the request.
        offset: u32,
    },
    /// What a run gave.
    Ran(Run),
    /// The next part of a layer's output, or of a state.
    Bytes {
        /// Where in the output the bytes belong.
        offset: u32,
        /// Up to [`CHUNK`] bytes.
        bytes: &'a [u8],
    },
    /// The end of either.
    Dumped {
        /// Its length, which is 0 if there is no such layer.
        length: u32,
    },
    /// A piece of a defmt log entry, which an empty piece ends. It may come at any time.
    Log(&'a [u8]),
    /// The request cannot be carried out.
    Refused(Refusal),
    /// What has been learned so far.
    Learned(Progress),
    /// What the stored image is taken for.
    Judged(#[serde(borrow)] Verdict<'a>),
}

/// The model that a board holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description {
    /// The checksum in its header.
    pub checksum: u32,
    /// The image that it takes.
    pub input: Shape,
    /// A board that fails the test still runs images, so that the host can find where it goes wrong.
    pub passed_self_test: bool,
    /// The RAM that is left to learn in.
    pub spare_bytes: u32,
}

/// How far learning has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// The examples so far.
    pub examples: u32,
    /// The CRC-32 of the whole saved state.
    pub checksum: u32,
    /// The instructions or ticks that this request spent on learning, after it had run the model.
    pub cost: u32,
    /// The stack that it used for that.
    pub stack_bytes: u32,
}

/// A learner's answer for one image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict<'a> {
    /// The class, or one of [`Anomaly::CLASSES`]. A head's name is cut to [`Classes::MAX_NAME`] bytes.
    pub name: &'a str,
    /// An anomaly's score, or a class's distance.
    pub score: u32,
    /// An anomaly's threshold, or 0.
    pub threshold: u32,
    /// The start of an anomaly's map.
    pub map: &'a [u8],
}

impl<'a> Verdict<'a> {
    /// Asks a learner about a model's output.
    pub fn new(
        learner: &'a Learner,
        output: &Output,
        map: &'a mut [u8; MAP_CELLS],
    ) -> Result<Self, Error> {
        Ok(match learner {
            Learner::Classes(classes) => {
                let Match { name, distance } = classes.classify(output)?;
                let name =
                    name.get(..name.floor_char_boundary(Classes::MAX_NAME)).unwrap_or_default();
                Self { name, score: distance, threshold: 0, map: &[] }
            }
            Learner::Normal(normal) => {
                let found @ Anomaly { score, threshold, map } = normal.judge(output, map)?;
                let name = Anomaly::CLASSES[usize::from(found.is_alarm())];
                Self { name, score: score as u32, threshold: threshold as u32, map }
            }
        })
    }
}

/// The result and cost of running one image.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    /// The CRC-32 of the image that was run. It shows whether a reset has wiped a part of it.
    pub image_checksum: u32,
    /// One entry a layer.
    pub layers: heapless::Vec<LayerRun, MAX_LAYERS>,
    /// Whether the costs are instructions, as under an emulator, and not ticks of a real clock.
    pub counts_instructions: bool,
    /// The most stack that the kernel used.
    pub stack_bytes: u32,
}

/// The result and cost of one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LayerRun {
    /// The CRC-32 of all its output bytes.
    pub checksum: u32,
    /// Instructions or ticks.
    pub cost: u32,
}

/// Why a board did not carry out a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Refusal {
    /// The request arrived damaged, and may be sent again.
    BadFrame,
    /// The bytes lie outside the model's input, or the buffer to learn in.
    BadOffset,
    /// The kernel refused the model in flash.
    Model(Error),
    /// The model, or learning, needs more RAM than the board has.
    OutOfMemory,
    /// The firmware panicked or faulted, and has stopped.
    Crashed,
    /// The kernel refused to learn, or refused a state.
    Learning(Error),
    /// The kernel wrote outside the scratch buffer.
    Overrun,
}

/// Frames a message. Gives `None` if it is longer than [`MAX_FRAME`] allows.
pub fn encode<'b>(message: &impl Serialize, frame: &'b mut [u8; MAX_FRAME]) -> Option<&'b [u8]> {
    use postcard::ser_flavors::{Cobs, Slice, crc::CrcModifier};
    let flavor = CrcModifier::new(Cobs::try_new(Slice::new(frame)).ok()?, CRC.digest());
    postcard::serialize_with_flavor(message, flavor).ok().map(|frame| &*frame)
}

/// Collects received bytes into frames.
#[derive(Default)]
pub struct Receiver {
    frame: heapless::Vec<u8, MAX_FRAME>,
    is_complete: bool,
}

impl Receiver {
    /// Takes one byte, and tells whether it ended a frame. Empty frames are passed over.
    pub fn push(&mut self, byte: u8) -> bool {
        if self.is_complete {
            self.frame.clear();
        }
        self.is_complete = byte == 0 && !self.frame.is_empty();
        if byte != 0 {
            // A frame that overflows is left full, which `decode` takes for damage.
            let _ = self.frame.push(byte);
        }
        self.is_complete
    }

    /// The message in the frame that has just ended, or `None` if it is damaged. Call it once.
    pub fn decode<'a, Message: Deserialize<'a>>(&'a mut self) -> Option<Message> {
        if self.frame.is_full() {
            return None;
        }
        let length = cobs::decode_in_place(&mut self.frame).ok()?;
        postcard::from_bytes_crc32(self.frame.get(..length)?, CRC.digest()).ok()
    }
}
