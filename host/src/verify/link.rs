//! The host's end of the protocol, over any stream of bytes.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use retinula_kernel::Goal;
use retinula_kernel::format::MAX_VALUES;
use retinula_kernel::protocol::{
    self, CHUNK, Description, MAX_FRAME, Progress, Receiver, Refusal, Reply, Request, Run, Verdict,
};

use super::BoardError;

type Result<T> = std::result::Result<T, BoardError>;

const BAUD_RATE: u32 = 115_200;
/// The damaged frames after which a request is given up on.
const MOST_DAMAGE: u32 = 20;
/// How often a request is sent within the timeout if nothing comes back, and an image if the board
/// keeps losing it.
const ATTEMPTS: u32 = 4;
/// The most bytes of logs that are kept.
const MAX_LOG_BYTES: usize = 1 << 16;

/// A connection to a board.
pub struct Link {
    writer: Box<dyn Write + Send>,
    incoming: mpsc::Receiver<Vec<u8>>,
    pending: VecDeque<u8>,
    receiver: Receiver,
    timeout: Duration,
    board: Option<String>,
    /// Whole defmt entries, one after another.
    log: Vec<u8>,
}

/// What a frame means to the request that waits for an answer.
enum Heard<T> {
    Answer(T),
    /// A part of the answer, with more to come.
    Part,
    /// Something left over from an earlier request.
    Other,
    Damage,
    Silence,
}

impl Link {
    /// Talks over a pair of streams. Each answer must come within `timeout`.
    pub fn new(
        mut reader: impl Read + Send + 'static,
        writer: impl Write + Send + 'static,
        timeout: Duration,
    ) -> Self {
        // A thread does the reading, since not every stream can time out by itself.
        let (sender, incoming) = mpsc::sync_channel(64);
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            loop {
                let count = match reader.read(&mut buffer) {
                    Err(error)
                        if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Interrupted) =>
                    {
                        0
                    }
                    Ok(0) | Err(_) => return,
                    Ok(count) => count,
                };
                if sender.send(buffer[..count].to_vec()).is_err() {
                    return;
                }
            }
        });
        let (pending, receiver, log) = Default::default();
        Self { writer: Box::new(writer), incoming, pending, receiver, timeout, board: None, log }
    }

    /// Talks over a serial port.
    pub fn open(port: &str, timeout: Duration) -> Result<Self> {
        let failed = |error: serialport::Error| BoardError::Port {
            port: port.into(),
            problem: error.to_string(),
        };
        let writer = serialport::new(port, BAUD_RATE)
            .timeout(Duration::from_secs(1))
            .open()
            .map_err(failed)?;
        Ok(Self::new(writer.try_clone().map_err(failed)?, writer, timeout))
    }

    /// The board's name, once it has given it.
    pub fn board(&self) -> Option<&str> {
        self.board.as_deref()
    }

    /// The board's log so far, read with the firmware's ELF file.
    pub fn log(&self, elf: &[u8]) -> Vec<String> {
        let Ok(Some(table)) = defmt_decoder::Table::parse(elf) else { return Vec::new() };
        let mut rest = &self.log[..];
        let entries = std::iter::from_fn(|| {
            let (entry, length) = table.decode(rest).ok()?;
            rest = &rest[length..];
            Some(entry.display(false).to_string())
        });
        entries.collect()
    }

    /// Waits until the board is up, and gives its name.
    pub(super) fn greet(&mut self) -> Result<String> {
        let (version, board) = self.ask(&Request::Hello, "starting", |reply| match reply {
            Reply::Hello { version, board } => Heard::Answer((version, board.to_owned())),
            _ => Heard::Other,
        })?;
        if version != protocol::VERSION {
            let problem = format!(
                "the board speaks protocol {version}, and this program {}; flash it again",
                protocol::VERSION
            );
            return Err(BoardError::Protocol(problem));
        }
        Ok(self.board.insert(board).clone())
    }

    pub(super) fn describe(&mut self) -> Result<Description> {
        self.ask(&Request::Describe, "describing its model", |reply| match reply {
            Reply::Model(description) => Heard::Answer(description),
            _ => Heard::Other,
        })
    }

    /// Runs an image, and makes sure that it is the one that the board ran.
    pub(super) fn run(&mut self, pixels: &[u8]) -> Result<Run> {
        for _ in 0..ATTEMPTS {
            let run = self.try_run(pixels)?;
            if run.image_checksum == crc32fast::hash(pixels) {
                return Ok(run);
            }
        }
        Err(BoardError::Protocol("the board keeps losing the image; is it resetting?".into()))
    }

    fn try_run(&mut self, pixels: &[u8]) -> Result<Run> {
        self.send_image(pixels)?;
        self.ask(&Request::Run, "running an image", |reply| match reply {
            Reply::Ran(run) => Heard::Answer(run),
            _ => Heard::Other,
        })
    }

    /// One layer's output for the last image.
    pub(super) fn dump(&mut self, layer: usize) -> Result<Vec<u8>> {
        self.fetch(&Request::Dump { layer: layer as u8 }, "sending a layer")
    }

    /// Makes the board learn afresh, in a buffer of this length.
    pub(super) fn start(&mut self, goal: Goal, bytes: usize) -> Result<Progress> {
        self.advance(&Request::Start { goal, bytes: bytes as u32 }, 0)
    }

    /// Teaches the example of this number.
    pub(super) fn learn(&mut self, pixels: &[u8], example: usize, name: &str) -> Result<Progress> {
        self.send_image(pixels)?;
        self.advance(&Request::Learn { example: example as u32, name }, example as u32 + 1)
    }

    /// Whether the board gives this verdict on an image.
    pub(super) fn agrees(&mut self, pixels: &[u8], expected: Verdict) -> Result<bool> {
        self.send_image(pixels)?;
        self.ask(&Request::Judge, "judging an image", |reply| match reply {
            Reply::Judged(verdict) => Heard::Answer(verdict == expected),
            _ => Heard::Other,
        })
    }

    pub(super) fn save(&mut self) -> Result<Vec<u8>> {
        self.fetch(&Request::Save, "sending its state")
    }

    pub(super) fn restore(&mut self, state: &[u8]) -> Result<()> {
        self.store(state, |offset, bytes| Request::State { offset, bytes }, "taking a state")
    }

    fn advance(&mut self, request: &Request, examples: u32) -> Result<Progress> {
        self.ask(request, "learning", |reply| match reply {
            Reply::Learned(progress) if progress.examples == examples => Heard::Answer(progress),
            _ => Heard::Other,
        })
    }

    fn send_image(&mut self, pixels: &[u8]) -> Result<()> {
        self.store(pixels, |offset, bytes| Request::Pixels { offset, bytes }, "taking an image")
    }

    fn store(
        &mut self,
        all: &[u8],
        request: fn(u32, &[u8]) -> Request,
        doing: &'static str,
    ) -> Result<()> {
        (0..).step_by(CHUNK).zip(all.chunks(CHUNK)).try_for_each(|(offset, bytes)| {
            self.ask(&request(offset, bytes), doing, |reply| match reply {
                Reply::Stored { offset: stored } if stored == offset => Heard::Answer(()),
                _ => Heard::Other,
            })
        })
    }

    fn fetch(&mut self, request: &Request, doing: &'static str) -> Result<Vec<u8>> {
        let mut output = Vec::new();
        self.ask(request, doing, |reply| match reply {
            Reply::Bytes { offset, bytes }
                if offset as usize == output.len() && offset < 4 * MAX_VALUES =>
            {
                output.extend_from_slice(bytes);
                Heard::Part
            }
            Reply::Dumped { length } if length as usize == output.len() => Heard::Answer(()),
            _ => Heard::Other,
        })?;
        Ok(output)
    }

    /// Sends a request until it is answered. Every request can safely be carried out twice.
    fn ask<T>(
        &mut self,
        request: &Request,
        doing: &'static str,
        mut hear: impl FnMut(Reply) -> Heard<T>,
    ) -> Result<T> {
        let (mut deadline, mut damage) = (Instant::now() + self.timeout, 0);
        self.send(request)?;
        loop {
            match self.listen(deadline.min(Instant::now() + self.timeout / ATTEMPTS), &mut hear)? {
                Heard::Answer(answer) => return Ok(answer),
                Heard::Part => (deadline, damage) = (Instant::now() + self.timeout, 0),
                Heard::Other => {}
                Heard::Silence if Instant::now() < deadline => self.send(request)?,
                Heard::Silence if damage == 0 => {
                    return Err(BoardError::Timeout { waited: self.timeout, doing });
                }
                Heard::Damage if damage < MOST_DAMAGE => {
                    damage += 1;
                    self.send(request)?;
                }
                Heard::Silence | Heard::Damage => {
                    let advice = format!("the line must be {BAUD_RATE} baud, 8N1");
                    return Err(BoardError::Protocol(format!(
                        "the board's frames keep arriving damaged; {advice}"
                    )));
                }
            }
        }
    }

    /// Reads up to the end of the next frame that is not a log.
    fn listen<T>(
        &mut self,
        until: Instant,
        hear: &mut impl FnMut(Reply) -> Heard<T>,
    ) -> Result<Heard<T>> {
        while let Some(left) = until.checked_duration_since(Instant::now()) {
            while let Some(byte) = self.pending.pop_front() {
                if !self.receiver.push(byte) {
                    continue;
                }
                match self.receiver.decode() {
                    None | Some(Reply::Refused(Refusal::BadFrame)) => return Ok(Heard::Damage),
                    Some(Reply::Refused(refusal)) => return Err(BoardError::Refused(refusal)),
                    Some(Reply::Log(piece)) if self.log.len() < MAX_LOG_BYTES => {
                        self.log.extend(piece)
                    }
                    Some(reply) => return Ok(hear(reply)),
                }
            }
            match self.incoming.recv_timeout(left) {
                Ok(bytes) => self.pending.extend(bytes),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(BoardError::Closed(String::new()));
                }
            }
        }
        Ok(Heard::Silence)
    }

    /// The zero before the frame ends any half frame that the board holds.
    fn send(&mut self, request: &Request) -> Result<()> {
        let mut frame = [0; MAX_FRAME];
        let frame = protocol::encode(request, &mut frame).expect("a request that fits a frame");
        self.writer
            .write_all(&[&[0], frame].concat())
            .map_err(|error| BoardError::Closed(format!(": {error}")))
    }
}
