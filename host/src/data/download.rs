//! Downloading a data set, so that its folder appears whole or not at all.

use std::error::Error as StdError;
use std::fs;
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use flate2::read::GzDecoder;
use sha2::{Digest, Sha256};

use crate::progress::Bar;
use crate::{Error, Result};

/// More than any of the published files.
const MAX_FILE_BYTES: u64 = 1 << 30;

/// A published file.
pub struct File<'a> {
    /// The end of its address, perhaps with a query.
    pub name: &'a str,
    /// Its SHA-256, in hexadecimal.
    pub sha256: &'a str,
}

type Outcome = Result<(), Box<dyn StdError>>;

/// Fetches files from under `url`, checks their sums, unpacks archives, and moves the result to
/// `folder`, which must be absent or empty.
pub fn download(url: &str, files: &[File], folder: &Path) -> Result<()> {
    let parent = folder.parent().unwrap_or(folder);
    fs::create_dir_all(parent).map_err(Error::io(parent))?;
    let staging = tempfile::tempdir_in(parent).map_err(Error::io(parent))?;
    let staged = staging.path().join("set");
    fs::create_dir(&staged).map_err(Error::io(&staged))?;

    for file in files {
        let url = format!("{}/{}", url.trim_end_matches('/'), file.name);
        let name = file.name.split('?').next().unwrap_or(file.name);
        let fetched = staging.path().join(name);
        let outcome =
            fetch(&url, file.sha256, &fetched).and_then(|()| unpack(&fetched, name, &staged));
        outcome.map_err(|problem| Error::Download { url, problem: problem.to_string() })?;
    }
    // If another process got there first, its copy is as good.
    let _ = fs::remove_dir(folder);
    fs::rename(&staged, folder)
        .or_else(|error| if folder.is_dir() { Ok(()) } else { Err(Error::io(folder)(error)) })
}

fn fetch(url: &str, sha256: &str, path: &Path) -> Outcome {
    // An error means that the program has chosen its cryptography already.
    #[allow(deprecated, reason = "it lacks post-quantum secrecy, which public files need not have")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let agent = ureq::Agent::config_builder()
        .timeout_connect(Some(Duration::from_secs(20)))
        .timeout_recv_response(Some(Duration::from_secs(60)))
        .timeout_recv_body(Some(Duration::from_secs(3600)));
    let body = agent.build().new_agent().get(url).call()?.into_body();
    let is_page = body.mime_type() == Some("text/html");
    let bar = Bar::new(format!("downloading {url}"), body.content_length().unwrap_or(0) as usize);

    let mut reader = body.into_with_config().limit(MAX_FILE_BYTES).reader();
    let (mut file, mut hash, mut buffer) =
        (fs::File::create(path)?, Sha256::new(), vec![0; 1 << 16]);
    loop {
        let count = reader
            .read(&mut buffer)
            .map_err(|error| format!("the transfer broke off ({error})"))?;
        if count == 0 {
            break;
        }
        hash.update(&buffer[..count]);
        file.write_all(&buffer[..count])?;
        bar.advance(count);
    }
    match hex::encode(hash.finalize()) {
        found if found == sha256 => Ok(file.sync_all()?),
        _ if is_page => Err("the server sent an HTML page, not the file".into()),
        found => {
            Err(format!("the file's SHA-256 checksum is {found}, but should be {sha256}").into())
        }
    }
}

fn unpack(path: &Path, name: &str, folder: &Path) -> Outcome {
    if name.ends_with(".tar.gz") {
        untar(fs::File::open(path)?, folder)
    } else if name.ends_with(".zip") {
        // Caltech 101's zip holds the pictures as a tar file, beside others that are not needed.
        let mut zip = zip::ZipArchive::new(io::BufReader::new(fs::File::open(path)?))?;
        let is_pictures =
            |name: &str| name.split('/').next_back() == Some("101_ObjectCategories.tar.gz");
        let inner = zip.file_names().position(|name| name.is_ok_and(|name| is_pictures(&name)));
        untar(
            zip.by_index(inner.ok_or("the zip archive lacks 101_ObjectCategories.tar.gz")?)?,
            folder,
        )
    } else {
        Ok(fs::rename(path, folder.join(name))?)
    }
}

fn untar(compressed: impl Read, folder: &Path) -> Outcome {
    let mut total = 0u64;
    for entry in tar::Archive::new(GzDecoder::new(compressed)).entries()? {
        let mut entry = entry?;
        total = total.saturating_add(entry.size());
        Error::check_limit("bytes in the archive", total, super::MAX_BYTES)?;
        if entry.header().entry_type().is_file() && !entry.unpack_in(folder)? {
            return Err(format!(
                "the entry {} points outside the archive's folder",
                entry.path()?.display()
            )
            .into());
        }
    }
    Ok(())
}
