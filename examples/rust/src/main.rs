//! Runs a Retinula model on each frame of a stand-in camera, and prints its answers.

#![no_std]
#![no_main]

#[cfg(target_arch = "arm")]
use cortex_m_rt::entry;
use retinula_kernel::{Error, Frame, Model, Output, include_model, input_bytes, scratch_bytes};
#[cfg(target_arch = "riscv32")]
use riscv_rt::entry;
use semihosting::{println, process};

const MODEL: &[u8] = include_model!("../model.rtn");
const FRAMES: &[u8] = include_bytes!("../frames.bin");

#[entry]
fn main() -> ! {
    if let Err(error) = run() {
        println!("error: {error}");
        process::exit(1);
    }
    process::exit(0)
}

fn run() -> Result<(), Error> {
    let model = Model::open(MODEL)?;
    let (mut pixels, mut scratch) = ([0; input_bytes(MODEL)], [0; scratch_bytes(MODEL)]);
    model.self_test(&mut pixels, &mut scratch)?;

    let mut count = 0;
    while let Some(frame) = capture(&model, count) {
        model.resize(&frame, &mut pixels)?;
        answer(&model, &model.run(&pixels, &mut scratch)?);
        count += 1;
    }
    Ok(())
}

/// The next frame. A camera's would be, say, `Frame::new(buffer, PixelFormat::Rgb565Be, 120, 160)`.
fn capture(model: &Model, count: usize) -> Option<Frame<'static>> {
    let bytes = FRAMES.chunks_exact(input_bytes(MODEL)).nth(count)?;
    Some(Frame::of_channels(bytes, model.input()))
}

fn answer(model: &Model, output: &Output) {
    let class = output.class().and_then(|class| Some((class, model.class_names().nth(class)?)));
    match (class, output.anomaly()) {
        (Some((_, name)), Some(anomaly)) => {
            println!("{name}\t{} against a threshold of {}", anomaly.score, anomaly.threshold);
        }
        (Some((class, name)), None) => {
            println!("{name}\t{}%", (100.0 * output.confidence(class) + 0.5) as u32);
        }
        (None, _) => println!("{} features", output.features().len()),
    }
}
