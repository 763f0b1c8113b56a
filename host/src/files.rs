//! Plumbing for files: writing so that a failure loses nothing, decoding text, finding the cache.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use atomic_write_file::AtomicWriteFile;
use tempfile::TempDir;

use crate::{Error, Result};

const SYNC_INTERVAL: Duration = Duration::from_millis(15);

/// Writes a file beside `path`, and moves it there once it is whole and on disk. It takes the permissions
/// of the file that it replaces. On Linux it has no name until then, so a kill leaves no part of it.
pub fn write_with(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>,
) -> Result<()> {
    // A link is written through, as a plain write would.
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let file = create_beside(&target)?;
    let (handle, (is_done, wait)) = (file.as_file(), mpsc::channel::<()>());
    std::thread::scope(|scope| {
        // The disk starts on a long file while the rest is being made.
        let syncing = scope.spawn(move || {
            while wait.recv_timeout(SYNC_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                handle.sync_data()?;
            }
            Ok(())
        });
        let mut writer = BufWriter::with_capacity(1 << 16, handle);
        let written = write(&mut writer).and_then(|()| writer.flush().map_err(Error::io(path)));
        drop(is_done);
        written.and(syncing.join().expect("no panic in a sync").map_err(Error::io(path)))
    })?;
    file.commit().map_err(Error::io(path))
}

/// [`write_with`] for bytes that are at hand.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    write_with(path, |file| file.write_all(bytes).map_err(Error::io(path)))
}

/// A folder that is written beside its place, and moved there once it is whole.
pub struct NewFolder {
    temporary: TempDir,
    target: PathBuf,
}

impl NewFolder {
    /// Fails if anything but an empty folder is at `path`.
    pub fn start(path: &Path) -> Result<Self> {
        if path.exists() && !fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none()) {
            return Err(Error::Setting(format!(
                "{} is in the way; name a new or empty folder",
                path.display()
            )));
        }
        let target = fs::canonicalize(path)
            .or_else(|_| std::path::absolute(path))
            .map_err(Error::io(path))?;
        let parent = target.parent().unwrap_or(&target);
        let temporary = fs::create_dir_all(parent).and_then(|()| TempDir::new_in(parent));
        Ok(Self { temporary: temporary.map_err(Error::io(path))?, target })
    }

    /// Where to write meanwhile.
    pub fn path(&self) -> &Path {
        self.temporary.path()
    }

    /// Moves the folder to its place.
    pub fn finish(self) -> Result<()> {
        let move_entries = || {
            fs::read_dir(self.path())?.try_for_each(|entry| {
                entry
                    .and_then(|entry| fs::rename(entry.path(), self.target.join(entry.file_name())))
            })
        };
        // An empty folder that is there already may be some shell's current one.
        let moved = if self.target.exists() {
            move_entries()
        } else {
            fs::rename(self.path(), &self.target)
        };
        moved.map_err(Error::io(&self.target))
    }
}

/// Fails now, before any long work, if `output` cannot be written, or is one of `inputs` or a
/// file of their data.
pub fn check_output<'a>(output: &Path, inputs: impl IntoIterator<Item = &'a Path>) -> Result<()> {
    let target = place_of(output)?;
    if target.exists() && inputs.into_iter().any(|input| crate::data::includes(input, &target)) {
        let output = output.display();
        return Err(Error::Setting(format!("{output} is an input; choose another output file")));
    }
    Ok(())
}

/// Where a file would be written, if it can be. Its folders are made, as only then can `..` be followed.
fn place_of(output: &Path) -> Result<PathBuf> {
    create_beside(output)?;
    let new = || {
        let whole = std::path::absolute(output)?;
        let (folder, name) =
            whole.parent().zip(whole.file_name()).ok_or(io::ErrorKind::InvalidFilename)?;
        Ok(folder.canonicalize()?.join(name))
    };
    fs::canonicalize(output).or_else(|_| new()).map_err(Error::io(output))
}

/// Fails if two of a command's outputs are the same file.
pub fn check_distinct<'a>(outputs: impl IntoIterator<Item = &'a Path>) -> Result<()> {
    let mut seen = HashSet::new();
    for output in outputs {
        if !seen.insert(place_of(output)?) {
            return Err(Error::Setting(format!("{} is named for two outputs", output.display())));
        }
    }
    Ok(())
}

/// The user's cache folder for this program.
pub fn cache_folder() -> Result<PathBuf> {
    let folder = std::env::var_os("RETINULA_CACHE").filter(|folder| !folder.is_empty());
    let folder = folder.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("retinula")));
    let folder =
        folder.ok_or_else(|| Error::Setting("no cache folder: set RETINULA_CACHE".into()))?;
    std::path::absolute(&folder).map_err(Error::io(&folder))
}

/// A file whose bytes are read in any order.
pub(crate) struct DataFile {
    file: Mutex<File>,
    /// What errors name: the file, or the folder of one that has no name.
    place: PathBuf,
}

impl DataFile {
    /// One without a name in the cache folder. It is gone when this is dropped, or the process ends.
    pub fn temporary() -> Result<Self> {
        let place = cache_folder()?;
        let file = fs::create_dir_all(&place).and_then(|()| tempfile::tempfile_in(&place));
        Ok(Self { file: file.map_err(Self::unwritable(&place))?.into(), place })
    }

    /// One that is only read.
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self { file: File::open(path).map_err(Error::io(path))?.into(), place: path.to_owned() })
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.at(SeekFrom::End(0), |file| file.write_all(bytes))
            .map_err(Self::unwritable(&self.place))
    }

    pub fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.at(SeekFrom::Start(offset), |file| file.read_exact(bytes))
            .map_err(Error::io(&self.place))
    }

    fn at(&self, place: SeekFrom, act: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(place).and_then(|_| act(&mut file))
    }

    fn unwritable(folder: &Path) -> impl Fn(io::Error) -> Error {
        move |error| {
            let advice = "make room there, or set RETINULA_CACHE to another folder";
            let problem = format!("cannot write a temporary copy of the data: {error}; {advice}");
            Error::io(folder)(io::Error::new(error.kind(), problem))
        }
    }
}

fn create_beside(path: &Path) -> Result<AtomicWriteFile> {
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        let path = path.display();
        return Err(Error::Setting(format!(
            "{path} is a folder or a device; name a file to write"
        )));
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    let folder = folder.unwrap_or(Path::new("."));
    if folder.is_file() {
        return Err(Error::Setting(format!("{} is a file, not a folder", folder.display())));
    }
    fs::create_dir_all(folder).map_err(Error::io(folder))?;
    AtomicWriteFile::open(path).map_err(Error::io(path))
}

/// Keeps a name with a tab or a line break inside its column or line.
pub(crate) fn printable(name: &str) -> String {
    name.replace(char::is_control, "\u{FFFD}")
}

/// Decodes a typed file: UTF-8, or whatever its byte order mark says.
pub(crate) fn text(bytes: &[u8], path: &Path) -> Result<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err(Error::data(path, "the text is not UTF-8; save it as that"));
    }
    Ok(text.into_owned())
}
