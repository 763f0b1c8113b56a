//! What a C program needs: the kernel as a static library, its header, and a model as an array.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;

use crate::bundle::{self, Build, Sources};
use crate::rtn::Rtn;
use crate::{Core, Error, Result};

/// The bytes on one line of an array.
const LINE_BYTES: usize = 24;

/// A build of `libretinula.a`.
#[derive(Clone, Debug)]
pub struct Library {
    /// The core that it is for.
    pub core: Core,
    /// As in [`Core::rust_target`].
    pub soft_float: bool,
    /// The kernel's features that it has, from [`Rtn::kernel_features`]. If there are none, it has all.
    pub features: BTreeSet<&'static str>,
    /// Whether a program links only if nothing that it calls can panic.
    pub forbids_panic: bool,
}

impl Library {
    /// The text of `retinula.h`.
    pub fn header() -> &'static str {
        bundle::text("kernel/c/retinula.h")
    }

    /// Builds it with Cargo, and gives its bytes.
    pub fn build(&self) -> Result<Vec<u8>> {
        let all = self.features.is_empty().then_some("all-layers");
        let kernels =
            self.features.iter().copied().chain(all).map(|name| format!("retinula-kernel/{name}"));
        let features =
            Vec::from_iter(kernels.chain(self.forbids_panic.then(|| "forbid-panic".into())));
        let build = Build {
            package: "kernel/c",
            core: self.core,
            soft_float: self.soft_float,
            features: &Vec::from_iter(features.iter().map(String::as_str)),
        };
        Sources::lock()?.build(
            &build,
            &format!("the library for {}", self.core.rust_target(self.soft_float)),
            "libretinula.a",
        )
    }
}

/// The C name for a model whose header is this file.
pub fn identifier(header: &Path) -> Result<String> {
    let stem = header.file_stem().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let name = stem.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
    if name == "retinula" {
        let advice = "retinula.h is the library's header; give the model's another name";
        return Err(Error::Setting(advice.into()));
    }
    Ok(match name.starts_with(|first: char| first.is_ascii_alphabetic()) {
        true => name,
        false => format!("model_{}", name.trim_start_matches('_')),
    })
}

/// A header with the model as the array `NAME_rtn`, and its sizes and class names. `name` is an [`identifier`].
pub fn array(rtn: &Rtn, name: &str) -> String {
    let (model, upper) = (rtn.model(), name.to_ascii_uppercase());
    let (input, classes) = (model.input(), rtn.classes());
    let mut text = format!(
        "/* A model for retinula_open, from `retinula export`. Include it in one source file. */\n\n\
         #ifndef {upper}_RTN_H\n#define {upper}_RTN_H\n\n#include <stdint.h>\n\n"
    );
    for (suffix, value) in [
        ("INPUT_HEIGHT", input.height as usize),
        ("INPUT_WIDTH", input.width as usize),
        ("INPUT_CHANNELS", input.channels as usize),
        ("INPUT_BYTES", input.values()),
        ("SCRATCH_BYTES", model.scratch_bytes()),
        ("FEATURE_BYTES", model.features().values()),
        ("CLASSES", classes.len()),
    ] {
        let _ = writeln!(text, "#define {upper}_{suffix} {value}");
    }
    if !classes.is_empty() {
        let literals = Vec::from_iter(classes.iter().map(|class| literal(class)));
        let _ = writeln!(text, "#define {upper}_CLASS_NAMES {{{}}}", literals.join(", "));
    }
    // Whole words have the alignment that the kernel needs, with any compiler.
    let words = rtn.bytes().as_chunks::<4>().0;
    let _ = writeln!(text, "\nstatic const uint32_t {name}_rtn[{}] = {{", words.len());
    for line in words.chunks(LINE_BYTES / 4) {
        let words = line.iter().map(|&word| format!(" 0x{:08x},", u32::from_le_bytes(word)));
        let _ = writeln!(text, "   {}", String::from_iter(words));
    }
    text + "};\n\n#endif\n"
}

/// A C string. Only plain characters stand as they are, so no name can end it or make a trigraph.
fn literal(text: &str) -> String {
    let escaped =
        text.bytes().map(|byte| match byte.is_ascii_alphanumeric() || b" _-.,".contains(&byte) {
            true => char::from(byte).to_string(),
            false => format!("\\{byte:03o}"),
        });
    format!("\"{}\"", String::from_iter(escaped))
}
