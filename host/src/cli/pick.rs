use std::path::PathBuf;

use serde_json::json;

use super::Global;
use super::options::{self, Data};
use crate::data::{Split, picked};
use crate::infer::AnyModel;
use crate::{Error, Result, files, fit, progress};

#[derive(clap::Args)]
pub struct Args {
    /// A model (.safetensors or .rtn)
    model: PathBuf,
    /// How many images to pick; about ten a class is a good start
    #[arg(short = 'n', long, value_name = "N", value_parser = options::at_least_one)]
    count: usize,
    /// A new or empty folder to write them to
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    #[command(flatten)]
    data: Data,
}

impl Args {
    pub fn run(self, global: &Global) -> Result<()> {
        Error::check_limit("images to pick", self.count as u64, fit::MAX_PICKS)?;
        let folder = files::NewFolder::start(&self.output)?;
        let rtn = AnyModel::load(&self.model)?.into_extractor()?;
        let dataset = self.data.load(Split::Train, rtn.input().into())?;
        let images = dataset.clone().into_images(rtn.input(), self.data.reading.range)?;
        let picked = fit::pick(&rtn, &images, self.count, global.seed)?;

        let names = picked::write(&dataset, &images, &picked, folder.path())?;
        folder.finish()?;

        progress::note(
            "sort the pictures into a folder a class, and delete any that are of no class",
        );
        let sources = dataset.sources();
        let entry = |(&image, name)| json!({"index": image, "source": sources[image], "file": self.output.join(name).to_string_lossy()});
        let entries = Vec::from_iter(picked.iter().zip(names).map(entry));
        global.print(
            format!("picked {} of {} images", self.count, images.len()),
            json!({"images": images.len(), "picked": entries}),
        )
    }
}
