use std::path::PathBuf;

use serde_json::json;

use super::Global;
use super::options::{self, Reading};
use crate::data::{self, Split};
use crate::rtn::Rtn;
use crate::verify::Board;
use crate::{Result, project};

/// The images that a project gets without `--limit`.
const FRAMES: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// The integer model
    #[arg(value_name = "FILE.rtn")]
    model: PathBuf,
    /// Images that stand in for a camera. Four are taken, or --limit [default: a ramp of greys]
    data: Option<PathBuf>,
    /// The board whose core and memory the project is set up for
    #[arg(long, value_parser = options::board(), default_value = "qemu-m4")]
    board: &'static Board,
    /// A new or empty folder
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    #[command(flatten)]
    reading: Reading,
}

impl Args {
    pub fn run(self, global: &Global) -> Result<()> {
        let rtn = Rtn::load(&self.model)?;
        let frames = self.data.as_deref().map(|path| {
            let mut options = self.reading.options(Split::Test, rtn.input().into());
            options.limit.get_or_insert(FRAMES);
            data::load(path, &options)?.into_images(rtn.input(), self.reading.range)
        });
        project::write(&rtn, frames.transpose()?.as_ref(), self.board, &self.output)?;
        let (folder, target) = (self.output.display(), self.board.core.rust_target(false));
        global.print(
            format!("wrote {folder}; in it, `cargo run --release` runs the model under QEMU"),
            json!({"folder": folder.to_string(), "board": self.board.name, "target": target}),
        )
    }
}
