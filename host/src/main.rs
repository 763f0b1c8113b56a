//! The `retinula` command.

#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    retinula::cli::main(std::env::args_os()).into()
}
