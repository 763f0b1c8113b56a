//! Runs Retinula's integer models in a fixed buffer, with the same bytes on every target.
//!
//! ```
//! use retinula_kernel::{Model, include_model, scratch_bytes};
//!
//! const SHAPES: &[u8] = include_model!("../../models/shapes.rtn");
//! let model = Model::open(SHAPES)?;
//! let mut scratch = [0; scratch_bytes(SHAPES)];
//! let pixels = [0; 28 * 28]; // one byte a pixel and channel, row by row
//! let class = model.run(&pixels, &mut scratch)?.class();
//! let name = class.and_then(|class| model.class_names().nth(class));
//! # assert!(name.is_some());
//! # Ok::<(), retinula_kernel::Error>(())
//! ```
//!
//! The crate has three levels. [`Model`] checks a file and walks its layers. Each kind of layer
//! reads its record in place ([`mod@format`]) and reduces its work to products of weights and
//! columns. Those products, the tiles, are the only code that differs between cores.
//!
//! [`Classes`] and [`Normal`] go on learning from a model's [`Output`], in a buffer of their own.

#![no_std]
#![deny(unsafe_code, missing_docs)]

#[cfg(target_endian = "big")]
compile_error!("a .rtn file is read in place, which needs a little-endian target");

pub mod anomaly;
mod contrast;
mod cover;
mod error;
pub mod format;
mod frame;
mod layers;
mod learn;
mod model;
mod output;
mod packing;
#[cfg(feature = "protocol")]
pub mod protocol;
mod resize;
mod run;
mod shape;
mod tile;
mod wide;

pub use anomaly::Anomaly;
pub use error::Error;
pub use frame::{Frame, PixelFormat};
pub use learn::{Classes, Goal, Learner, Match, Normal};
pub use model::{LayerInfo, Model, input_bytes, required_scratch, scratch_bytes};
pub use output::Output;
pub use resize::{Area, resize, resize_padded};
pub use shape::{Pooling, Shape, Window};

/// Embeds a `.rtn` file as a `&'static [u8]` with the alignment that [`Model::open`] needs.
#[macro_export]
macro_rules! include_model {
    ($path:expr) => {{
        #[repr(C, align(4))]
        struct Aligned<Bytes: ?Sized>(Bytes);
        const ALIGNED: &Aligned<[u8]> = &Aligned(*include_bytes!($path));
        &ALIGNED.0
    }};
}
