//! The commands that write what goes onto a chip.

use std::path::{Path, PathBuf};

use retinula_kernel::format::Packing;
use serde_json::json;

use super::Global;
use super::options::Reading;
use crate::budget::{Budget, Job, Report};
use crate::c::{self, Library};
use crate::data::{self, Images, Input, Labels, Split};
use crate::export::{self, repacked, with_learning};
use crate::infer::is_integer_model;
use crate::inspect::Summary;
use crate::model::Model;
use crate::network::{Network, Stage};
use crate::quantize::Bits;
use crate::rtn::Rtn;
use crate::{Core, Error, Result, files, progress};

#[derive(clap::Args)]
pub struct Args {
    /// A trained model (.safetensors), or an integer one to pack for another core or to write for C
    model: PathBuf,
    /// The integer model to write. It may be left out with --c-header
    #[arg(short, long, value_name = "FILE.rtn", required_unless_present = "c_header")]
    output: Option<PathBuf>,
    /// Write the model as a C array, with its buffer sizes. The file's name gives theirs
    #[arg(long, value_name = "FILE.h")]
    c_header: Option<PathBuf>,
    /// The core to pack the weights for. Any other gives the same bytes, perhaps more slowly
    #[arg(long, value_name = "CORE")]
    target: Option<Core>,
    /// Shrink the model until its file is no larger than this, such as 64K
    #[arg(long, value_name = "SIZE", value_parser = crate::budget::byte_count)]
    flash: Option<u64>,
    /// Shrink the model until its scratch buffer is no larger than this, such as 16K
    #[arg(long, value_name = "SIZE", value_parser = crate::budget::byte_count)]
    ram: Option<u64>,
    /// The bits of all weights [default: 8, or 4 where that is the best way to fit --flash]
    #[arg(long)]
    bits: Option<Bits>,
    /// Choose the activations' ranges on these images, and refit and measure a smaller model on them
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

#[derive(serde::Serialize)]
struct Printed<'a> {
    #[serde(flatten)]
    summary: &'a Summary,
    fitting: Option<Report>,
}

impl Args {
    pub fn run(self, global: &Global) -> Result<()> {
        let outputs = || self.output.iter().chain(&self.c_header).map(PathBuf::as_path);
        files::check_distinct(outputs())?;
        for output in outputs() {
            let inputs = self.calibrate.iter().chain(&self.learning).chain([&self.model]);
            files::check_output(output, inputs.map(PathBuf::as_path).chain(self.reading.labels()))?;
        }
        let name = self.c_header.as_deref().map(c::identifier).transpose()?;
        let budget = Budget { flash: self.flash, ram: self.ram, bits: self.bits };
        let (rtn, fitting) = match is_integer_model(&self.model)? {
            true => (self.repack(budget, global.seed)?, None),
            false => self.quantize(budget, global.seed)?,
        };

        self.output.iter().try_for_each(|path| rtn.save(path))?;
        if let Some((path, name)) = self.c_header.as_ref().zip(name) {
            files::write(path, c::array(&rtn, &name).as_bytes())?;
        }
        let summary = Summary::of(&rtn);
        let cost = fitting.as_ref().map(|report| format!("{report}\n")).unwrap_or_default();
        global.print(cost + &summary.cost(), Printed { summary: &summary, fitting })
    }

    fn quantize(&self, budget: Budget, seed: u64) -> Result<(Rtn, Option<Report>)> {
        let model = Model::load(&self.model)?;
        let mut network = model.network()?;
        let examples = self.calibrate.as_deref().map(|data| self.examples(data, &network));
        let (images, labels) = examples.transpose()?.unzip();
        images.iter().for_each(|images| network.calibrate(images));
        let learning = self.learning_images(network.input)?;
        let job = Job {
            network: &network,
            budget,
            options: export::Options {
                target: self.target,
                generative: self.generative,
                coarse: vec![],
            },
            images: images.as_ref(),
            labels: labels.as_ref().and_then(Option::as_ref),
            learning: learning.as_ref(),
            false_alarms: model.head.and_then(|head| head.false_alarms),
            seed,
        };
        job.run()
    }

    /// An integer model has lost what it would take to shrink it.
    fn repack(&self, budget: Budget, seed: u64) -> Result<Rtn> {
        if self.bits.is_some() || self.calibrate.is_some() || self.generative {
            let problem =
                "--bits, --calibrate and --generative need the float model (.safetensors)";
            return Err(Error::Setting(problem.into()));
        }
        let mut rtn = Rtn::load(&self.model)?;
        if let Some(core) = self.target {
            rtn = repacked(&rtn, |old| if old == Packing::Nibbles { old } else { core.packing() })?;
        }
        if let Some(images) = self.learning_images(rtn.input())? {
            rtn = with_learning(&rtn, &images, seed)?;
        }
        let advice = |error| {
            Error::Setting(format!("{error}; export the float model (.safetensors) to make it fit"))
        };
        budget.check(&rtn).map_err(advice).map(|()| rtn)
    }

    /// The data's own labels are a help to a smaller classifier, but it can do without them.
    fn examples(&self, data: &Path, network: &Network) -> Result<(Images, Option<Labels>)> {
        let may_shrink = self.flash.or(self.ram).is_some() || self.bits == Some(Bits::Four);
        let is_classifier = matches!(network.stages.last(), Some((_, Stage::Linear(_))));
        let load = |labelled| {
            let options = self.reading.options(Split::Train, network.input.into());
            let dataset = data::load(data, &data::Options { labelled, ..options })?;
            if let Some(labels) = dataset.labels.as_ref().filter(|_| labelled) {
                labels.indices_in(&network.classes)?;
            }
            Ok::<_, Error>(dataset)
        };
        let mut dataset = match load(may_shrink && is_classifier) {
            Err(error) if may_shrink && is_classifier && self.reading.labels().is_none() => {
                let mut dataset = load(false)?;
                progress::note(format!("going on without labels: {error}"));
                dataset.labels = None;
                dataset
            }
            loaded => loaded?,
        };
        let labels = dataset.labels.take();
        Ok((dataset.into_images(network.input, self.reading.range)?, labels))
    }

    /// With --calibrate, the options that choose images are for that.
    fn learning_images(&self, input: Input) -> Result<Option<Images>> {
        let read = |data| match self.calibrate {
            Some(_) => self.reading.unlabelled(data, input),
            None => self.reading.images(data, Split::Train, input),
        };
        self.learning.as_deref().map(read).transpose()
    }
}

#[derive(clap::Args)]
pub struct LibraryArgs {
    /// The core to build for
    #[arg(long, value_name = "CORE")]
    target: Core,
    /// The folder for libretinula.a and retinula.h
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Leave out the kinds of layer that these integer models lack [default: have all]
    #[arg(long = "for", value_name = "FILE.rtn", num_args = 1..)]
    models: Vec<PathBuf>,
    /// For firmware that is compiled with -mfloat-abi=soft or softfp, on Cortex-M4 or M55
    #[arg(long)]
    soft_float: bool,
}

impl LibraryArgs {
    pub fn run(self, global: &Global) -> Result<()> {
        let models = self.models.iter().map(|path| Rtn::load(path)).collect::<Result<Vec<_>>>()?;
        let features = models.iter().flat_map(Rtn::kernel_features).collect();
        let library = Library {
            core: self.target,
            soft_float: self.soft_float,
            features,
            forbids_panic: false,
        };
        let [archive, header] = ["libretinula.a", "retinula.h"].map(|name| self.output.join(name));
        for path in [&archive, &header] {
            files::check_output(path, self.models.iter().map(PathBuf::as_path))?;
        }
        files::write(&archive, &library.build()?)?;
        files::write(&header, Library::header().as_bytes())?;
        global.print(
            format!("wrote {} and {}", archive.display(), header.display()),
            json!({"library": archive.to_string_lossy(), "header": header.to_string_lossy()}),
        )
    }
}
