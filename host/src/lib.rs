//! Learns image features without labels, and exports them for microcontrollers.
//!
//! Data flows one way, and the modules follow it:
//!
//! 1. [`data`] reads files and brings them to bytes of one shape.
//! 2. [`train`] learns the [`layers`] that a [`recipe`] lists, and gives a float [`model`]. Several
//!    [`ranks`] may share that work.
//! 3. [`fit`] adds a head, fitted on the features that the chip will compute.
//! 4. [`export`] writes the integer model, which `retinula-kernel` runs on the host and the chip.
//!    [`budget`] first shrinks it if need be, and [`c`] hands it and the kernel to C.
//! 5. [`verify`] proves that both give the same bytes.
//!
//! Whatever its kind, a trained layer reduces to a few stages of a [`network`], each of which
//! [`quantize`] turns into one of the kernel's records. [`infer`] runs either kind of model,
//! [`evaluate`] marks its answers, [`learn`] learns as a chip does, and [`boltzmann`] scores and samples an RBM.
//! [`report`] shows a model as a page of HTML.

#![deny(unsafe_code, missing_docs)]

pub mod boltzmann;
pub mod budget;
mod bundle;
pub mod c;
pub mod cli;
mod cores;
pub mod data;
mod error;
pub mod evaluate;
pub mod export;
mod factor;
pub mod features;
pub mod files;
pub mod fit;
pub mod infer;
pub mod inspect;
pub mod layers;
pub mod learn;
mod math;
pub mod model;
pub mod network;
pub mod picture;
pub mod progress;
pub mod project;
pub mod quantize;
pub mod ranks;
pub mod recipe;
pub mod report;
pub mod rtn;
pub mod tensors;
pub mod train;
pub mod verify;
pub mod workers;

pub use cores::Core;
pub use error::{Error, Result};
pub use retinula_kernel::Shape;
