//! Frames on the UART. Logs travel in them too, so a board needs no debug probe.

use retinula_kernel::protocol::{self, MAX_FRAME, Receiver, Refusal, Reply, Request};

use crate::boards::{Board, Chip};

#[inline(never)]
pub fn send(reply: &Reply) {
    if let Some(frame) = protocol::encode(reply, &mut [0; MAX_FRAME]) {
        frame.iter().copied().for_each(Chip::write);
    }
}

/// Sends bytes in as many messages as they need, and gives their length.
#[inline(never)]
pub fn send_bytes(all: &[u8]) -> u32 {
    for (bytes, offset) in all.chunks(protocol::CHUNK).zip((0..).step_by(protocol::CHUNK)) {
        send(&Reply::Bytes { offset, bytes });
    }
    all.len() as u32
}

/// Ends what [`send_bytes`] sent.
#[inline(never)]
pub fn send_dumped(length: u32) {
    send(&Reply::Dumped { length });
}

/// Puts bytes that have come into their place, and says so.
#[inline(never)]
pub fn store(buffer: &mut [u8], offset: u32, bytes: &[u8]) -> Result<(), Refusal> {
    let part = buffer.get_mut(offset as usize..).and_then(|rest| rest.get_mut(..bytes.len()));
    part.ok_or(Refusal::BadOffset)?.copy_from_slice(bytes);
    send(&Reply::Stored { offset });
    Ok(())
}

/// Waits for a frame. Gives `None` if it is damaged.
pub fn receive(receiver: &mut Receiver) -> Option<Request<'_>> {
    while !receiver.push(Chip::read()) {}
    receiver.decode()
}

/// Sends each piece of a log entry as it comes, and an empty piece to end the entry.
#[defmt::global_logger]
struct Logger;

// SAFETY: the logger has no state, and with no interrupts no two entries can interleave.
#[allow(unsafe_code)]
unsafe impl defmt::Logger for Logger {
    fn acquire() {}

    unsafe fn write(bytes: &[u8]) {
        bytes.chunks(protocol::CHUNK).for_each(|piece| send(&Reply::Log(piece)));
    }

    unsafe fn release() {
        send(&Reply::Log(&[]));
    }

    unsafe fn flush() {}
}
