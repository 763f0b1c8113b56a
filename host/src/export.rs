//! Writing the integer model.

use rand::RngExt;
use retinula_kernel::format::{Header, LayerHeader, MAGIC, RbmRecord, VERSION};
use zerocopy::{FromBytes, IntoBytes};

use crate::data::{Images, Input};
use crate::math::random::Key;
use crate::network::{Dense, Network, Stage};
use crate::quantize::{self, Record, quantize};
use crate::rtn::{Aligned, Rtn};
use crate::{Error, Result};

/// The length of the test pattern. It is prime, so that it repeats out of step with an image's rows.
const PATTERN_BYTES: usize = 251;

/// Quantizes a network. It fails on an SVM head.
pub fn export(network: &Network) -> Result<Rtn> {
    let records =
        network.stages.iter().map(|(origin, stage)| Ok((origin.unwrap_or(""), quantize(stage)?)));
    assemble(network.input, &network.classes, records.collect::<Result<Vec<_>>>()?)
}

/// As [`export`], with the visible halves of the RBMs at the bottom. The chip then also gives their
/// free energy and reconstructs their inputs.
pub fn export_generative(network: &Network) -> Result<Rtn> {
    let mut records = Vec::new();
    for (origin, stage) in &network.stages {
        let Stage::Dense(dense @ Dense { visible: Some(visible), .. }) = stage else { break };
        Error::check_limit(
            "visible units",
            visible.bias.len() as u64,
            RbmRecord::MAX_VISIBLE as u64,
        )?;
        records.push((origin.unwrap_or(""), quantize::rbm(dense, Some(visible))));
    }
    if records.is_empty() {
        let needs = "a model that starts with an `rbm` layer, which has no `whiten` or `delete` and is not fine-tuned";
        return Err(Error::Setting(format!(
            "free energy and reconstruction on a chip need {needs}"
        )));
    }
    for (origin, stage) in &network.stages[records.len()..] {
        records.push((origin.unwrap_or(""), quantize(stage)?));
    }
    assemble(network.input, &network.classes, records)
}

/// The same model, able to learn classes on a chip. `images` are like those that it will see there.
pub fn with_learning(rtn: &Rtn, images: &Images, seed: u64) -> Result<Rtn> {
    let classes = Vec::from_iter(rtn.model().class_names().map(str::to_owned));
    write(rtn.input(), &classes, &crate::fit::basis(rtn, images, seed)?, rtn.records())
}

/// Makes a file of records, each with its [`LayerHeader::origin`].
pub fn assemble<'a>(
    input: Input,
    classes: &[String],
    records: impl IntoIterator<Item = (&'a str, Record)>,
) -> Result<Rtn> {
    write(input, classes, &[], records)
}

fn write<'a>(
    input: Input,
    classes: &[String],
    basis: &[u8],
    records: impl IntoIterator<Item = (&'a str, Record)>,
) -> Result<Rtn> {
    let names: String = classes.iter().flat_map(|name| [name, "\0"]).collect();
    let mut pattern = [0u8; PATTERN_BYTES];
    Key::new(0).named("test pattern").stream().fill(&mut pattern);

    let mut file = vec![0; size_of::<Header>()];
    for part in [names.as_bytes(), &pattern, basis] {
        file.extend_from_slice(part);
        file.resize(file.len().next_multiple_of(4), 0);
    }
    for (name, Record { kind, body }) in records {
        let origin = std::array::from_fn(|i| name.as_bytes().get(i).copied().unwrap_or(0));
        file.extend_from_slice(
            LayerHeader { kind, body_bytes: body.len() as u32, origin }.as_bytes(),
        );
        file.extend(body);
    }
    Error::check_limit("bytes in the integer model", file.len() as u64, u32::MAX.into())?;

    let mut file = Aligned::new(&file);
    *header(&mut file) = Header {
        magic: MAGIC,
        checksum: 0,
        version: VERSION,
        flags: if input.pad { Header::PADS } else { 0 }
            | if basis.is_empty() { 0 } else { Header::LEARNS },
        file_bytes: file.len() as u32,
        scratch_bytes: 0,
        input: input.shape,
        input_range: [input.range.low, input.range.high],
        names_bytes: names.len() as u32,
        pattern_bytes: PATTERN_BYTES as u32,
        test_checksum: 0,
    };
    header(&mut file).scratch_bytes = retinula_kernel::required_scratch(&file)? as u32;
    seal(&mut file);

    let model = retinula_kernel::Model::open(&file)?;
    let (mut frame, mut scratch) = (vec![0; input.shape.values()], vec![0; model.scratch_bytes()]);
    let test_checksum = model.test_checksum(&mut frame, &mut scratch)?;
    drop(model);
    header(&mut file).test_checksum = test_checksum;
    seal(&mut file);
    Rtn::new(file)
}

fn header(file: &mut [u8]) -> &mut Header {
    Header::mut_from_prefix(file).expect("an aligned file with room for its header").0
}

fn seal(file: &mut [u8]) {
    header(file).checksum = crc32fast::hash(&file[Header::CHECKED_FROM..]);
}
