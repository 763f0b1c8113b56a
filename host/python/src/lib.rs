//! The extension module under the Python package in `retinula/`, which is its only caller.
//!
//! `array` lends NumPy's memory to the library, `call` runs the library without the GIL, `model` has
//! what Python can ask for, and `options` its keywords. `retinula/_native.pyi` gives the signatures.

#![deny(unsafe_code)]

mod array;
mod call;
mod model;
mod options;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{array::Data, call::set_threads, model::Model};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the `retinula` command, and gives its exit status.
    #[pyfunction]
    fn command(py: Python, arguments: Vec<OsString>) -> u8 {
        py.detach(|| retinula::cli::main(arguments))
    }

    /// Turns on progress bars and notes on standard error, for this process.
    #[pyfunction]
    fn show_progress() {
        retinula::progress::enable();
    }
}
