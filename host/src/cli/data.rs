use std::path::PathBuf;

use serde_json::json;

use super::Global;
use super::options::{Data, Resizing};
use crate::data::{Sizing, Split, named, npy};
use crate::{Error, Result};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Download a public data set into RETINULA_DATA or the cache, and print its folder
    #[command(after_help = "Example: retinula data get fashion-mnist")]
    Get {
        #[arg(value_parser = named::SETS.map(|set| set.name))]
        name: String,
        /// Fetch the same files from under this address
        #[arg(long, value_name = "URL")]
        mirror: Option<String>,
    },
    /// Write images as an array of shape (N, height, width, channels)
    #[command(after_help = "Example: retinula data convert frames/ --size 32 -o frames.npy")]
    Convert {
        /// The array to write
        #[arg(short, long, value_name = "FILE.npy")]
        output: PathBuf,
        #[command(flatten)]
        resizing: Resizing,
        #[command(flatten)]
        data: Data,
    },
}

impl Command {
    pub fn run(self, global: &Global) -> Result<()> {
        match self {
            Self::Get { name, mirror } => {
                let set = named::find(name.as_ref())
                    .ok_or(Error::Setting(format!("unknown data set {name}")))?;
                let folder = set.get(mirror.as_deref())?.display().to_string();
                global.print(&folder, json!({"folder": folder}))
            }
            Self::Convert { output, resizing, data } => {
                data.check_output(&output, &[])?;
                let sizing = resizing.or(Sizing::default());
                let dataset = data.load(Split::Train, sizing)?.resized(sizing)?;
                npy::save(&output, &dataset.values)?;
                let (count, shape) = (dataset.len(), dataset.shape());
                global.print(
                    format!("wrote {count} images of {shape}"),
                    json!({"images": count, "shape": shape}),
                )
            }
        }
    }
}
