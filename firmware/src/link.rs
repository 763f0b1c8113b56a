//! Frames on the UART. Logs travel in them too, so a board needs no debug probe.

use retinula_kernel::protocol::{self, MAX_FRAME, Receiver, Reply, Request};

use crate::boards::{Board, Chip};

#[inline(never)]
pub fn send(reply: &Reply) {
    if let Some(frame) = protocol::encode(reply, &mut [0; MAX_FRAME]) {
        frame.iter().copied().for_each(Chip::write);
    }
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
