//! The host's end of the protocol, over any stream of bytes.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use retinula_kernel::Shape;
use retinula_kernel::format::MAX_VALUES;
use retinula_kernel::protocol::{self, CHUNK, MAX_FRAME, Receiver, Refusal, Reply, Request, Run};

use super::BoardError;

type Result<T> = std::result::Result<T, BoardError>;

const BAUD_RATE: u32 = 115_200;
/// How often a request is sent before a damaged line is given up on.
const ATTEMPTS: usize = 4;
/// How long to wait for a board that may still be starting, before greeting it again.
const GREETING_INTERVAL: Duration = Duration::from_millis(250);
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
    /// Something that has no bearing on the request, or is only part of its answer.
    Other,
    Damage,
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
        let deadline = Instant::now() + self.timeout;
        let (version, board) =
            loop {
                // The zero ends any half frame that the board holds from before.
                self.write(&[0])?;
                self.send(&Request::Hello)?;
                let heard =
                    self.listen(Instant::now() + GREETING_INTERVAL, "starting", &mut |reply| {
                        match reply {
                            Reply::Hello { version, board } => {
                                Heard::Answer((version, board.to_owned()))
                            }
                            _ => Heard::Other,
                        }
                    });
                match heard {
                    Ok(Some(hello)) => break hello,
                    Ok(None) | Err(BoardError::Timeout { .. }) if Instant::now() < deadline => {}
                    Ok(None) => return Err(garbled()),
                    Err(error) => return Err(error),
                }
            };
        if version != protocol::VERSION {
            let problem = format!(
                "the board speaks protocol {version}, and this program {}; flash it again",
                protocol::VERSION
            );
            return Err(BoardError::Protocol(problem));
        }
        Ok(self.board.insert(board).clone())
    }

    /// The checksum and input of the board's model.
    pub(super) fn describe(&mut self) -> Result<(u32, Shape)> {
        self.ask(&Request::Describe, "describing its model", |reply| match reply {
            Reply::Model { checksum, input } => Heard::Answer((checksum, input)),
            _ => Heard::Other,
        })
    }

    pub(super) fn run(&mut self, pixels: &[u8]) -> Result<Run> {
        for (offset, bytes) in (0..).step_by(CHUNK).zip(pixels.chunks(CHUNK)) {
            self.ask(&Request::Pixels { offset, bytes }, "taking an image", |reply| match reply {
                Reply::Stored { offset: stored } if stored == offset => Heard::Answer(()),
                _ => Heard::Other,
            })?;
        }
        self.ask(&Request::Run, "running an image", |reply| match reply {
            Reply::Ran(run) => Heard::Answer(run),
            _ => Heard::Other,
        })
    }

    /// One layer's output for the last image.
    pub(super) fn dump(&mut self, layer: usize) -> Result<Vec<u8>> {
        let mut output = Vec::new();
        self.ask(&Request::Dump { layer: layer as u8 }, "sending a layer", |reply| match reply {
            Reply::Bytes { offset, bytes }
                if offset as usize == output.len() && offset < 4 * MAX_VALUES =>
            {
                output.extend_from_slice(bytes);
                Heard::Other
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
        for _ in 0..ATTEMPTS {
            self.send(request)?;
            if let Some(answer) = self.listen(Instant::now() + self.timeout, doing, &mut hear)? {
                return Ok(answer);
            }
            // The rest of a damaged answer must not be taken for a part of the next.
            while self
                .incoming
                .recv_timeout(Duration::from_millis(50))
                .is_ok_and(|bytes| !bytes.is_empty())
            {}
            (self.pending, self.receiver) = Default::default();
        }
        Err(garbled())
    }

    /// Reads frames up to the answer. Gives `None` if a frame was damaged on the way, in either direction.
    fn listen<T>(
        &mut self,
        deadline: Instant,
        doing: &'static str,
        hear: &mut impl FnMut(Reply) -> Heard<T>,
    ) -> Result<Option<T>> {
        loop {
            while let Some(byte) = self.pending.pop_front() {
                if !self.receiver.push(byte) {
                    continue;
                }
                let heard = match self.receiver.decode() {
                    None | Some(Reply::Refused(Refusal::BadFrame)) => Heard::Damage,
                    Some(Reply::Refused(refusal)) => return Err(BoardError::Refused(refusal)),
                    Some(Reply::Log(piece)) => {
                        self.log.extend(
                            piece.iter().take(MAX_LOG_BYTES.saturating_sub(self.log.len())),
                        );
                        Heard::Other
                    }
                    Some(reply) => hear(reply),
                };
                match heard {
                    Heard::Answer(answer) => return Ok(Some(answer)),
                    Heard::Damage => return Ok(None),
                    Heard::Other => {}
                }
            }
            let left =
                deadline.checked_duration_since(Instant::now()).ok_or(RecvTimeoutError::Timeout);
            match left.and_then(|left| self.incoming.recv_timeout(left)) {
                Ok(bytes) => self.pending.extend(bytes),
                Err(RecvTimeoutError::Timeout) => {
                    return Err(BoardError::Timeout { waited: self.timeout, doing });
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(BoardError::Closed(String::new()));
                }
            }
        }
    }

    fn send(&mut self, request: &Request) -> Result<()> {
        self.write(
            protocol::encode(request, &mut [0; MAX_FRAME]).expect("a request that fits a frame"),
        )
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.writer.write_all(bytes).map_err(|error| BoardError::Closed(format!(": {error}")))
    }
}

fn garbled() -> BoardError {
    BoardError::Protocol(format!(
        "the board's frames keep arriving damaged; the line must be {BAUD_RATE} baud, 8N1"
    ))
}
