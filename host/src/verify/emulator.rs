//! QEMU as a child process, with the board's UART on its standard input and output.

use std::io::{Read, Seek};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

use super::{Board, BoardError, Link};
use crate::{Error, Result};

/// A running board. It is stopped when dropped.
pub struct Emulator {
    child: Child,
    messages: std::fs::File,
    /// Holds the flash image.
    folder: Option<TempDir>,
}

impl Emulator {
    /// Starts a board with an Intel HEX image in its flash.
    pub fn start(board: &Board, image: &[u8], timeout: Duration) -> Result<(Self, Link)> {
        let folder = tempfile::tempdir().map_err(Error::io(&std::env::temp_dir()))?;
        let failed = || Error::io(folder.path());
        std::fs::write(folder.path().join("flash.hex"), image).map_err(failed())?;
        let messages = tempfile::tempfile().map_err(failed())?;

        let mut command = Command::new(board.qemu);
        command.args(board.qemu_options.split(' ')).current_dir(folder.path());
        command.args(["-display", "none", "-monitor", "none", "-nic", "none", "-serial", "stdio"]);
        command.args(["-device", "loader,file=flash.hex"]);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(messages.try_clone().map_err(failed())?);
        stop_with_parent(&mut command);
        let mut child = command.spawn().map_err(Error::io(board.qemu.as_ref()))?;

        let (reader, writer) =
            child.stdout.take().zip(child.stdin.take()).expect("the pipes asked for");
        Ok((Self { child, messages, folder: Some(folder) }, Link::new(reader, writer, timeout)))
    }

    /// Deletes the image's file once QEMU has read it, so that a killed process leaves nothing behind.
    pub fn remove_image(&mut self) {
        self.folder = None;
    }

    /// Stops the board. If QEMU had already quit, adds its last words to an error.
    pub fn finish<T>(mut self, result: Result<T>) -> Result<T> {
        let Err(Error::Board(BoardError::Closed(_))) = result else { return result };
        let mut words = String::new();
        let _ = self.messages.rewind().and_then(|()| self.messages.read_to_string(&mut words));
        let cause =
            words.lines().find(|line| !line.contains("warning")).unwrap_or("no reason given");
        Err(BoardError::Closed(format!(": QEMU quit ({cause})")).into())
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        // Both fail only if the process is already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Has the system stop QEMU if this process is killed, when no destructor runs.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn stop_with_parent(command: &mut Command) {
    use std::os::unix::process::CommandExt;
    // SAFETY: the closure makes one system call, which is allowed between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            Ok(())
        });
    }
}

#[cfg(not(target_os = "linux"))]
fn stop_with_parent(_: &mut Command) {}
