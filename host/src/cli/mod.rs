//! The command line. Each command parses its options, calls the library and prints the result.

mod answer;
mod boltzmann;
mod data;
mod demo;
mod export;
mod fit;
mod infer;
mod learn;
mod options;
mod pick;
mod project;
mod report;
mod train;
mod verify;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{ErrorKind, Write, stdout};
use std::time::Duration;

use clap::{CommandFactory, Parser, Subcommand};

use crate::ranks::{Launch, Ranks};
use crate::{Error, Result, progress};

/// Learns image features without labels, and runs them on microcontrollers.
#[derive(Parser)]
#[command(name = "retinula", version, after_help = "Start with: retinula demo")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(clap::Args)]
#[command(next_help_heading = "General options", next_display_order = 100)]
struct Global {
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    /// The seed of all random choices
    #[arg(long, global = true, default_value_t = 0)]
    seed: u64,
    /// The number of threads, which never changes a result [default: all cores, or a rank's share of them]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Print no progress or notes
    #[arg(short, long, global = true)]
    quiet: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Train, fit, export and verify a model, on generated images or on your own
    #[command(after_help = "Example: retinula demo --data fashion-mnist -o out")]
    Demo(demo::Args),
    /// Learn features from images, without labels
    #[command(after_help = "Example: retinula train frames/ -o features.safetensors")]
    Train(train::Args),
    /// Pick the images that are most worth labelling
    #[command(
        after_help = "Example: retinula pick features.safetensors frames/ -n 50 -o labelled/"
    )]
    Pick(pick::Args),
    /// Fit a classifier or an anomaly detector on a model's features
    #[command(
        after_help = "Example: retinula fit features.safetensors labelled/ -o model.safetensors"
    )]
    Fit(fit::Args),
    /// Write the integer model that runs on a chip
    #[command(
        after_help = "Example: retinula export model.safetensors --flash 64K --ram 16K --calibrate frames/ -o model.rtn"
    )]
    Export(export::Args),
    /// Measure a model's accuracy, or its AUC for anomalies
    #[command(after_help = "Example: retinula eval model.rtn fashion-mnist")]
    Eval(answer::Eval),
    /// Classify images, or score how odd they are
    #[command(after_help = "Example: retinula predict model.rtn frames/")]
    Predict(answer::Predict),
    /// Learn new classes or a new normal, as a chip would
    #[command(after_help = "Example: retinula learn classes model.rtn examples/ -o learned.state")]
    Learn(learn::Args),
    /// Write the features of images as an array of shape (N, features)
    #[command(after_help = "Example: retinula features model.rtn frames/ -o features.npy")]
    Features(infer::Features),
    /// Show a model's layers and its cost on a chip
    #[command(after_help = "Example: retinula inspect model.safetensors --filters filters.png")]
    Inspect(infer::Inspect),
    /// Write a page of HTML that shows a model's answers, filters, precision and cost
    #[command(after_help = "Example: retinula report model.safetensors labelled/ -o report.html")]
    Report(report::Args),
    /// Draw a sheet of samples from an RBM or a deep belief network
    #[command(after_help = "Example: retinula sample model.safetensors -o samples.png")]
    Sample(boltzmann::Sample),
    /// Measure an RBM's free energy, pseudo-likelihood and log-likelihood
    #[command(after_help = "Example: retinula score model.safetensors mnist --likelihood")]
    Score(boltzmann::Score),
    /// Prove that a board computes the same bytes as this machine
    #[command(after_help = "Example: retinula verify model.rtn frames/ --board qemu-m4")]
    Verify(verify::Args),
    /// Write a flash image: the firmware that `verify` talks to, with a model
    #[command(after_help = "Example: retinula firmware model.rtn --board microbit -o microbit.hex")]
    Firmware(verify::FirmwareArgs),
    /// Write a small Rust firmware project that runs a model
    #[command(
        after_help = "Example: retinula project model.rtn frames/ --board qemu-m4 -o my-firmware/"
    )]
    Project(project::Args),
    /// Build the kernel as a static library for C, with its header
    #[command(
        after_help = "Example: retinula library --target cortex-m4 --for model.rtn -o retinula/"
    )]
    Library(export::LibraryArgs),
    /// Download or convert data
    #[command(subcommand, after_help = "Example: retinula data get fashion-mnist")]
    Data(data::Command),
    /// Print the script that completes these commands in a shell
    #[command(after_help = "Example: retinula completions bash > retinula.bash")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// The commands and their options, as for generating completions or manual pages.
pub fn command() -> clap::Command {
    Cli::command()
}

/// Runs the `retinula` command, whose name is the first argument, and gives its exit status.
///
/// It sets up the process's threads and may exit, so it is for a process that does nothing else.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let Cli { command, global } = Cli::parse_from(arguments);
    let launch =
        if let Command::Train(_) = command { Launch::join() } else { Ok(Launch::default()) };
    let launch = match launch {
        Ok(launch) => launch,
        Err(error) => return fail(error, Ranks::ALONE),
    };
    match run(command, &global, &launch) {
        Ok(()) => {}
        // The reader of a pipe has seen enough.
        Err(Error::Io { source, .. }) if source.kind() == ErrorKind::BrokenPipe => {}
        Err(error) => return fail(error, launch.ranks()),
    }
    launch.finish();
    0
}

fn fail(error: Error, ranks: Ranks) -> u8 {
    if ranks.is_first() {
        eprintln!("error: {error}");
    } else {
        // Most errors befall all ranks. The first then says it once, and ends the others.
        std::thread::sleep(Duration::from_secs(2));
        eprintln!("error on rank {}: {error}", ranks.index());
    }
    1
}

fn run(command: Command, global: &Global, launch: &Launch) -> Result<()> {
    if !global.quiet && launch.ranks().is_first() {
        progress::enable();
    }
    let threads = launch.threads(global.threads.map(usize::from));
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0));
    pool.build_global()
        .map_err(|error| Error::Setting(format!("cannot start threads: {error}")))?;
    match command {
        Command::Demo(args) => args.run(global),
        Command::Verify(args) => args.run(global),
        Command::Train(args) => args.run(global, launch.ranks()),
        Command::Pick(args) => args.run(global),
        Command::Learn(args) => args.run(global),
        Command::Fit(args) => args.run(global),
        Command::Export(args) => args.run(global),
        Command::Eval(args) => args.run(global),
        Command::Predict(args) => args.run(global),
        Command::Features(args) => args.run(global),
        Command::Inspect(args) => args.run(global),
        Command::Report(args) => args.run(global),
        Command::Sample(args) => args.run(global),
        Command::Score(args) => args.run(global),
        Command::Firmware(args) => args.run(global),
        Command::Library(args) => args.run(global),
        Command::Project(args) => args.run(global),
        Command::Data(command) => command.run(global),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut self::command(), "retinula", &mut script);
            print_line(String::from_utf8_lossy(&script).trim_end())
        }
    }
}

impl Global {
    /// Prints a result in the form that was asked for.
    fn print(&self, text: impl Display, json: impl serde::Serialize) -> Result<()> {
        match self.json {
            true => print_line(serde_json::to_string(&json).expect("plain data")),
            false => print_line(text),
        }
    }
}

fn print_line(text: impl Display) -> Result<()> {
    writeln!(stdout(), "{text}").map_err(Error::io("standard output".as_ref()))
}
