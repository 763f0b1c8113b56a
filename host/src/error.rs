use std::io;
use std::path::{Path, PathBuf};

use crate::verify::BoardError;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Each message names the file or setting, and what was found and expected.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each field is explained by its variant")]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written.
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    /// Images or labels are damaged, ambiguous or unfit for the job.
    #[error("{}: {problem}", path.display())]
    Data { path: PathBuf, problem: String },
    /// The job needs labels, and the images have none.
    #[error(
        "{}: the images have no labels; sort them into a folder a class, or give --labels or --label-column",
        path.display()
    )]
    Unlabelled { path: PathBuf },
    /// A data set could not be downloaded. Nothing of it is cached.
    #[error("cannot download {url}: {problem}")]
    Download { url: String, problem: String },
    /// A recipe cannot be read, or does not suit the data.
    #[error("{0}")]
    Recipe(String),
    /// The keys of a recipe's layer, which is counted from 0, cannot work on the data.
    #[error("layer {} ({kind}): {problem}", index + 1)]
    Layer { index: usize, kind: &'static str, problem: String },
    /// A file is not a model, or is damaged.
    #[error("{}: {problem}", path.display())]
    ModelFile { path: PathBuf, problem: String },
    /// A float model's tensors contradict its recipe.
    #[error("the model is inconsistent: {0}")]
    Model(String),
    /// The kernel refused a model or an image.
    #[error(transparent)]
    Kernel(#[from] retinula_kernel::Error),
    /// Settings contradict each other, the model or the data.
    #[error("{0}")]
    Setting(String),
    /// Something exceeds a documented limit, or the given budget.
    #[error("{what}: {found}, but the limit is {limit}")]
    Limit { what: String, found: u64, limit: u64 },
    /// Training blew up.
    #[error(
        "training diverged in epoch {epoch}: lower `learning_rate` from {learning_rate} to a tenth of that \
         or less in the recipe"
    )]
    Diverged { epoch: u32, learning_rate: f32 },
    /// A board could not be built for, reached or run.
    #[error(transparent)]
    Board(#[from] BoardError),
}

impl Error {
    /// For `map_err`: names the file of an I/O error.
    pub fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Io { path: path.to_owned(), source }
    }

    pub(crate) fn data(path: &Path, problem: impl ToString) -> Self {
        Self::Data { path: path.to_owned(), problem: problem.to_string() }
    }

    pub(crate) fn model_file(path: &Path, problem: impl ToString) -> Self {
        Self::ModelFile { path: path.to_owned(), problem: problem.to_string() }
    }

    /// Fails with [`Error::Limit`] if `found` exceeds `limit`.
    pub fn check_limit(what: impl ToString, found: u64, limit: u64) -> Result<()> {
        if found > limit {
            return Err(Self::Limit { what: what.to_string(), found, limit });
        }
        Ok(())
    }
}
