use std::path::{Path, PathBuf};

use retinula::data::{Dataset, Images, Split, npy};
use retinula::infer::AnyModel;
use retinula::{Error, Result, files, fit, picture, progress};
use serde_json::json;

use super::Global;
use super::options::{self, Data};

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

        let (sources, digits) = (dataset.sources(), self.count.to_string().len());
        let is_shown = matches!(images.shape.channels, 1 | 3);
        if dataset.files.is_empty() {
            npy::save(&folder.path().join("picked.npy"), &dataset.select(&picked).values)?;
        }
        let mut entries = Vec::new();
        for (&image, place) in picked.iter().zip(1..) {
            let prefix = format!("{place:0digits$}-");
            let name = is_shown.then(|| write(&dataset, &images, image, &prefix, folder.path()));
            let file = name.transpose()?.map(|name| self.output.join(name).display().to_string());
            entries.push(json!({"index": image, "source": sources[image], "file": file}));
        }
        folder.finish()?;
        progress::note(match is_shown {
            true => "sort the pictures into a folder a class, and delete any that are of no class",
            false => {
                "no picture holds these channels; write a label a line for picked.npy, for --labels"
            }
        });
        global.print(
            format!("picked {} of {} images", self.count, images.len()),
            json!({"images": images.len(), "picked": entries}),
        )
    }
}

/// Copies an image's file or, if it has none to itself, saves it as the model takes it. Gives the name.
fn write(
    dataset: &Dataset,
    images: &Images,
    image: usize,
    prefix: &str,
    folder: &Path,
) -> Result<String> {
    let Some(file) = dataset.own_file(image) else {
        let name = format!("{prefix}image-{image}.png");
        return picture::save_image(images, image, &folder.join(&name)).map(|()| name);
    };
    let [stem, extension] =
        [file.file_stem(), file.extension()].map(|part| part.unwrap_or_default().to_string_lossy());
    // File systems take names of 255 bytes.
    let name = format!("{prefix}{}.{extension}", &stem[..stem.floor_char_boundary(200)]);
    files::write(&folder.join(&name), &std::fs::read(file).map_err(Error::io(file))?).map(|()| name)
}
