//! End-to-end and cross-check tests. `tests/run` installs what they need.

mod anomalies;
mod arrays;
mod boards;
mod boltzmann;
mod budget;
mod c;
mod commands;
mod download;
mod export;
mod factor;
mod family;
#[cfg(target_os = "linux")]
mod faults;
mod few_labels;
mod formats;
mod frames;
mod fuzz;
mod heads;
mod installed;
mod kernel;
mod learning;
mod limits;
mod pictures;
mod planted;
mod random_models;
#[cfg(feature = "mpi")]
mod ranks;
mod recipes;
mod reference;
mod report;
mod serial;
mod sheets;
mod streaming;
mod support;
mod tiles;
mod training;
