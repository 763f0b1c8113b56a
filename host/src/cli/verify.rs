use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;

use super::Global;
use super::learn::{Examples, Settings, Subject};
use super::options::{self, Data};
use crate::data::Split;
use crate::rtn::Rtn;
use crate::verify::{self, Board, BoardError, Firmware, Target};
use crate::{Error, Result, files};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("where").args(["board", "port"]).required(true))]
pub struct Args {
    /// The integer model
    #[arg(value_name = "FILE.rtn")]
    model: PathBuf,
    /// Build the firmware for this board and run it under QEMU
    #[arg(long, value_parser = options::board())]
    board: Option<&'static Board>,
    /// Talk to a board that runs the image from `retinula firmware`
    #[arg(long, value_name = "PATH")]
    port: Option<String>,
    /// With --board: run this flash image, and not one made from the model
    #[arg(long, value_name = "FILE.hex", conflicts_with = "port")]
    image: Option<PathBuf>,
    /// How long to wait for each answer [default: 10, and more for a large model]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    timeout: Option<u32>,
    /// Also teach both sides from the images, and compare what they learn
    #[arg(long, value_name = "SUBJECT", help_heading = "Learning")]
    learn: Option<Subject>,
    #[command(flatten, next_help_heading = "Learning")]
    settings: Settings,
    #[command(flatten)]
    data: Data,
}

impl Args {
    pub fn run(self, global: &Global) -> Result<()> {
        let rtn = Rtn::load(&self.model)?;
        let images = self.data.images(Split::Test, rtn.input())?;
        let Settings { labels_per_class, false_alarms, buffer } = self.settings;
        if self.learn.is_none() && (labels_per_class, false_alarms, buffer) != (None, None, None) {
            return Err(Error::Setting(
                "--labels-per-class, --false-alarms and --buffer need --learn".into(),
            ));
        }
        let examples =
            |subject| self.settings.examples(subject, &rtn, &self.data, Split::Test, global.seed);
        let examples = self.learn.map(examples).transpose()?;
        let image = self
            .image
            .as_ref()
            .map(|path| std::fs::read(path).map_err(Error::io(path)))
            .transpose()?;
        let target = match self.board {
            Some(board) => Target::Emulated { board, image: image.as_deref() },
            None => Target::Port(self.port.as_deref().unwrap_or_default()),
        };
        let timeout = self.timeout.map(|seconds| Duration::from_secs(seconds.into()));
        let lesson = examples.as_ref().map(Examples::lesson);
        let report = verify::verify_learning(&rtn, &images, lesson, target, timeout)?;
        let printed = global.print(&report, &report);
        report.failure().map_or(printed, |failure| Err(BoardError::Unproven(failure).into()))
    }
}

#[derive(clap::Args)]
pub struct FirmwareArgs {
    /// The integer model
    #[arg(value_name = "FILE.rtn")]
    model: PathBuf,
    /// The board
    #[arg(long, value_parser = options::board())]
    board: &'static Board,
    /// The image to write, in Intel HEX
    #[arg(short, long, value_name = "FILE.hex")]
    output: PathBuf,
}

impl FirmwareArgs {
    pub fn run(self, global: &Global) -> Result<()> {
        files::check_output(&self.output, [&*self.model])?;
        let rtn = Rtn::load(&self.model)?;
        let firmware = Firmware::build(self.board)?;
        files::write(&self.output, firmware.image(&rtn)?.as_bytes())?;
        let (flash, ram) = firmware.spare(&rtn)?;
        global.print(
            format!("wrote the image, with {flash} bytes of flash and {ram} of RAM to spare"),
            json!({"board": self.board.name, "spare_flash_bytes": flash, "spare_ram_bytes": ram}),
        )
    }
}
