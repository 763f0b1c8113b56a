//! End-to-end and cross-check tests. `tests/run` installs what they need.

mod arrays;
mod boards;
mod boltzmann;
mod commands;
mod download;
mod export;
mod factor;
mod family;
mod formats;
mod heads;
mod kernel;
mod pictures;
mod planted;
mod random_models;
mod recipes;
mod reference;
mod streaming;
mod support;
mod tiles;
mod training;
