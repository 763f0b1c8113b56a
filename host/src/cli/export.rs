use std::path::PathBuf;

use retinula::data::Split;
use retinula::export::{export, export_generative, with_learning};
use retinula::inspect::Summary;
use retinula::model::Model;
use retinula::{Error, Result, files};

use super::Global;
use super::options::{self, Reading};

#[derive(clap::Args)]
pub struct Args {
    /// A trained model (.safetensors)
    model: PathBuf,
    /// The integer model to write
    #[arg(short, long, value_name = "FILE.rtn")]
    output: PathBuf,
    /// The core to pack the weights for. These four share one packing, so the file is the same
    #[arg(long, value_name = "CORE", value_parser = ["cortex-m0", "cortex-m4", "cortex-m55", "riscv32"])]
    target: Option<String>,
    /// Fail if the file is larger than this, such as 64K
    #[arg(long, value_name = "SIZE", value_parser = options::byte_count)]
    flash: Option<u64>,
    /// Fail if the scratch buffer is larger than this, such as 16K
    #[arg(long, value_name = "SIZE", value_parser = options::byte_count)]
    ram: Option<u64>,
    /// Choose the activations' ranges on these images [default: those from training]
    #[arg(long, value_name = "DATA")]
    calibrate: Option<PathBuf>,
    /// Also compute the free energy and the reconstruction of the rbm layers at the bottom
    #[arg(long)]
    generative: bool,
    /// Add what a chip needs to learn new classes, from these images. Their labels are not read
    #[arg(long, value_name = "DATA")]
    learning: Option<PathBuf>,
    #[command(flatten)]
    reading: Reading,
}

impl Args {
    pub fn run(self, global: &Global) -> Result<()> {
        files::check_output(
            &self.output,
            self.calibrate.iter().chain(&self.learning).chain([&self.model]).map(PathBuf::as_path),
        )?;
        let mut network = Model::load(&self.model)?.network()?;
        if let Some(data) = &self.calibrate {
            network.calibrate(&self.reading.images(data, Split::Train, network.input)?);
        }
        let mut rtn = if self.generative { export_generative(&network) } else { export(&network) }?;
        if let Some(data) = &self.learning {
            let images = self.reading.images(data, Split::Train, network.input)?;
            rtn = with_learning(&rtn, &images, global.seed)?;
        }
        let summary = Summary::of(&rtn);
        for (memory, found, limit) in
            [("flash", summary.flash_bytes, self.flash), ("RAM", summary.ram_bytes, self.ram)]
        {
            Error::check_limit(
                format!("bytes of {memory} that the model needs"),
                found as u64,
                limit.unwrap_or(u64::MAX),
            )?;
        }
        rtn.save(&self.output)?;
        global.print(summary.cost(), &summary)
    }
}
