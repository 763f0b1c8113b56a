//! End-to-end and cross-check tests. `tests/run` installs what they need.

mod arrays;
mod boards;
mod commands;
mod download;
mod export;
mod factor;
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
