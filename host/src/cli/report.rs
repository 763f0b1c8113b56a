//! The command that writes a page about a model.

use std::path::PathBuf;

use indicatif::HumanBytes;
use serde_json::json;

use super::Global;
use super::options::{Data, Reading};
use crate::report::{Findings, Subject};
use crate::{Result, data, files};

#[derive(clap::Args)]
#[command(mut_group("Reading", |options| options.requires("data")))]
pub struct Args {
    /// A model (.safetensors or .rtn). The float model shows more
    model: PathBuf,
    /// Images to try it on, with or without labels: a file, a folder, or a data set's name
    data: Option<PathBuf>,
    /// The page to write
    #[arg(short, long, value_name = "FILE.html")]
    output: PathBuf,
    /// For anomalies: the classes that are normal, such as good or 0,1 [default: `normal`]
    #[arg(long, value_name = "CLASSES", value_delimiter = ',', requires = "data")]
    normal: Vec<String>,
    #[command(flatten)]
    reading: Reading,
}

impl Args {
    pub fn run(self, global: &Global) -> Result<()> {
        let data = self.data.map(|data| Data { data, reading: self.reading });
        match &data {
            Some(data) => data.check_output(&self.output, &[&self.model])?,
            None => files::check_output(&self.output, [&*self.model])?,
        }
        let subject = Subject::load(&self.model)?;
        let findings = data.map(|data| try_on(&subject, data, &self.normal)).transpose()?;
        let page = subject.page(findings.as_ref())?;
        files::write(&self.output, page.as_bytes())?;

        let findings = findings.as_ref();
        global.print(
            format!("wrote {} ({})", self.output.display(), HumanBytes(page.len() as u64)),
            json!({
                "bytes": page.len(),
                "images": findings.map_or(0, Findings::images),
                "accuracy": findings.and_then(Findings::accuracy),
                "integer_accuracy": findings.and_then(Findings::integer_accuracy),
            }),
        )
    }
}

fn try_on(subject: &Subject, mut data: Data, normal: &[String]) -> Result<Findings> {
    data.reading.clip_anomalies(subject.model());
    Findings::gather(subject, &data.data, normal, &|labelled, visit| {
        let ask: fn(&mut data::Options) = match labelled {
            true => |options| (options.sourced, options.labelled) = (true, true),
            false => |options| options.sourced = true,
        };
        data.each_input(subject.model(), "reading", ask, visit)
    })
}
