//! `verify` over a serial line, which may lose and damage bytes.

use std::io::{Read, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::Duration;

use serialport::{SerialPort, TTYPort};

use crate::boards::{SHAPE, folder, model};
use crate::support::{Folder, noise};

/// Sees each byte with its place in its direction, and may change or drop it.
trait Meddle: FnMut(usize, u8) -> Option<u8> + Send + 'static {}

impl<F: FnMut(usize, u8) -> Option<u8> + Send + 'static> Meddle for F {}

/// A micro:bit under QEMU with no instruction counting. It is stopped when dropped.
pub struct MicroBit(Child);

impl MicroBit {
    /// With the folder's `model.rtn`. Also gives the two ends of its UART.
    pub fn start(folder: &Folder) -> (Self, ChildStdin, ChildStdout) {
        folder.run("firmware model.rtn --board microbit -o microbit.hex");
        let mut qemu = Command::new("qemu-system-arm");
        qemu.args("-M microbit -display none -monitor none -serial stdio".split(' '));
        qemu.args(["-device", "loader,file=microbit.hex"]).current_dir(folder.path(""));
        let mut qemu = qemu.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (input, output) = qemu.stdin.take().zip(qemu.stdout.take()).unwrap();
        (Self(qemu), input, output)
    }
}

impl Drop for MicroBit {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// One behind a pseudo-terminal.
struct Wired {
    _board: MicroBit,
    terminal: TTYPort,
}

impl Wired {
    fn new(folder: &Folder, meddle: impl Meddle + Copy) -> Self {
        let (board, input, output) = MicroBit::start(folder);
        let (mut wire, terminal) = TTYPort::pair().unwrap();
        wire.set_timeout(Duration::from_secs(120)).unwrap();
        relay(output, wire.try_clone_native().unwrap(), meddle);
        relay(wire, input, meddle);
        Self { _board: board, terminal }
    }

    fn verify(&self) -> String {
        format!("verify model.rtn images.npy --timeout 2 --port {}", self.terminal.name().unwrap())
    }
}

fn relay(
    from: impl Read + Send + 'static,
    mut to: impl Write + Send + 'static,
    mut meddle: impl Meddle,
) {
    std::thread::spawn(move || {
        let bytes = std::io::BufReader::new(from).bytes().map_while(Result::ok);
        bytes
            .enumerate()
            .filter_map(|(place, byte)| meddle(place, byte))
            .try_for_each(|byte| to.write_all(&[byte]))
    });
}

#[test]
fn the_micro_bit_image_verifies_over_a_serial_port_again_and_again() {
    let folder = folder();
    let board = Wired::new(&folder, |_, byte| Some(byte));
    for _ in 0..2 {
        let report = folder.json(&board.verify());
        assert_eq!([&report["images"], &report["mismatches"]], [6, 0]);
        assert!(report["instructions"].is_null() && report["ticks"].is_u64(), "{report}");
    }
    folder.write("model.rtn", model(11).bytes());
    folder.fails(&board.verify(), &["image 0, layer 1 (dense)"]);
}

#[test]
fn damaged_and_lost_bytes_on_the_line_are_sent_again() {
    let folder = folder();
    let mut zeros = 0;
    let board = Wired::new(&folder, move |place, byte| {
        zeros += usize::from(byte == 0);
        match (place, byte, zeros) {
            (150 | 900 | 901, _, _) => Some(!byte),
            // One of two zeros in a row ends a frame.
            (260 | 1700, _, _) | (_, 0, 33 | 34) => None,
            _ => Some(byte),
        }
    });
    assert_eq!(folder.json(&board.verify().replace("timeout 2", "timeout 4"))["mismatches"], 0);
}

#[test]
fn an_example_that_is_sent_twice_is_learned_once() {
    let folder = folder();
    folder.save("images.npy", noise(12, SHAPE, 0));
    // Every seventh frame is damaged, answers too, so the board gets requests that it has carried out.
    let mut frames = 0;
    let board = Wired::new(&folder, move |_, byte| {
        frames += usize::from(byte == 0);
        Some(if frames % 7 == 6 && byte > 1 { byte ^ 1 } else { byte })
    });
    let report = folder.json(&format!("{} --learn normal", board.verify()));
    assert!(report["learning"]["same_state"] == true && report["learning"]["examples"] == 12);
}

#[test]
fn a_line_full_of_noise_is_an_error() {
    let (mut wire, terminal) = TTYPort::pair().unwrap();
    let chatter = std::thread::spawn(move || {
        (0..600).try_for_each(|_| {
            std::thread::sleep(Duration::from_millis(5));
            wire.write_all(b"hello\0")
        })
    });
    folder().fails(
        &format!("verify model.rtn images.npy --timeout 1 --port {}", terminal.name().unwrap()),
        &["damaged", "115200"],
    );
    let _ = chatter.join();
}

#[test]
fn a_board_that_falls_silent_midway_is_an_error() {
    let folder = folder();
    let board = Wired::new(&folder, |place, byte| (place < 1200).then_some(byte));
    folder.fails(&board.verify(), &["did not answer within 2s"]);
}
