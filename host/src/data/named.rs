//! The public data sets that can be named in place of a path.

use std::path::{Path, PathBuf};

use super::download::{self, File};
use super::{Dataset, Options, Parts, Split, folder};
use crate::{Error, Result, files};

/// A public data set.
pub struct Set {
    /// Its name on the command line, and its folder's.
    pub name: &'static str,
    /// Where its files are published, without a final slash.
    pub url: &'static str,
    /// Its files.
    pub files: &'static [File<'static>],
    /// Names for its numbered classes, if its files have none.
    classes: &'static [&'static str],
    /// If it is published without a split: how many pictures of each class count as `train`.
    train_per_class: Option<usize>,
}

const TRAIN_IMAGES: &str = "train-images-idx3-ubyte.gz";
const TRAIN_LABELS: &str = "train-labels-idx1-ubyte.gz";
const TEST_IMAGES: &str = "t10k-images-idx3-ubyte.gz";
const TEST_LABELS: &str = "t10k-labels-idx1-ubyte.gz";
const CIFAR_URL: &str = "https://www.cs.toronto.edu/~kriz";
const PLAIN: Set = Set { name: "", url: "", files: &[], classes: &[], train_per_class: None };

/// All of them.
#[rustfmt::skip]
pub const SETS: [Set; 5] = [
    Set {
        name: "mnist",
        url: "https://storage.googleapis.com/cvdf-datasets/mnist",
        files: &[
            File { name: TRAIN_IMAGES, sha256: "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609" },
            File { name: TRAIN_LABELS, sha256: "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c" },
            File { name: TEST_IMAGES, sha256: "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6" },
            File { name: TEST_LABELS, sha256: "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6" },
        ],
        ..PLAIN
    },
    Set {
        name: "fashion-mnist",
        url: "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        files: &[
            File { name: TRAIN_IMAGES, sha256: "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84" },
            File { name: TRAIN_LABELS, sha256: "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845" },
            File { name: TEST_IMAGES, sha256: "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073" },
            File { name: TEST_LABELS, sha256: "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5" },
        ],
        classes: &["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"],
        ..PLAIN
    },
    Set {
        name: "cifar-10",
        url: CIFAR_URL,
        files: &[File { name: "cifar-10-binary.tar.gz", sha256: "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd" }],
        ..PLAIN
    },
    Set {
        name: "cifar-100",
        url: CIFAR_URL,
        files: &[File { name: "cifar-100-binary.tar.gz", sha256: "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec" }],
        ..PLAIN
    },
    Set {
        name: "caltech-101",
        url: "https://data.caltech.edu/records/mzrjq-6wc02/files",
        files: &[File { name: "caltech-101.zip?download=1", sha256: "331234750fc7f77520e50d9565e8b6907b03565e30320da1401130db08c61f91" }],
        train_per_class: Some(30),
        ..PLAIN
    },
];

/// The data set of this name.
pub fn find(name: &Path) -> Option<&'static Set> {
    SETS.iter().find(|set| name == Path::new(set.name))
}

impl Set {
    /// The set's folder in `RETINULA_DATA`, or else in the cache.
    pub fn folder(&self) -> Result<PathBuf> {
        let root = std::env::var_os("RETINULA_DATA").filter(|root| !root.is_empty());
        Ok(root
            .map_or_else(
                || files::cache_folder().map(|cache| cache.join("data")),
                |root| Ok(root.into()),
            )?
            .join(self.name))
    }

    /// Downloads the set unless it is there, and gives its folder. `mirror` replaces [`Self::url`].
    pub fn get(&self, mirror: Option<&str>) -> Result<PathBuf> {
        let folder = self.folder()?;
        if !std::fs::read_dir(&folder).is_ok_and(|mut entries| entries.next().is_some()) {
            download::download(mirror.unwrap_or(self.url), self.files, &folder)?;
        }
        Ok(folder)
    }

    /// As [`Self::get`], with advice if the download fails.
    pub(super) fn fetch(&self) -> Result<PathBuf> {
        self.get(None).map_err(|error| match (error, self.folder()) {
            (Error::Download { url, problem }, Ok(folder)) => {
                let advice = format!("or put the set's files in {}", folder.display());
                Error::Download {
                    url,
                    problem: format!(
                        "{problem}. Try `retinula data get {} --mirror URL`, {advice}",
                        self.name
                    ),
                }
            }
            (error, _) => error,
        })
    }

    pub(super) fn load(&self, options: &Options, parts: &mut Parts) -> Result<Dataset> {
        let folder = self.fetch()?;
        let mut dataset = match self.train_per_class {
            None => super::load_path(&folder, options, parts)?,
            Some(count) => {
                let wants_train = options.split.unwrap_or(options.default_split) == Split::Train;
                let mut entries = folder::list(&folder, options)?;
                let mut ranks = folder::ranks_in_class(&entries).into_iter();
                entries.retain(|_| ranks.next().is_some_and(|rank| (rank < count) == wants_train));
                folder::load_entries(&folder, entries, options, parts)?
            }
        };
        if let (Some(labels), false) = (&mut dataset.labels, self.classes.is_empty()) {
            labels.rename(self.classes, &folder)?;
        }
        dataset.path = self.name.into();
        Ok(dataset)
    }
}
