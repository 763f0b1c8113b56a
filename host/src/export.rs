//! Writing the integer model.

use rand::RngExt;
use retinula_kernel::format::{Header, LayerHeader, MAGIC, Packing, RbmRecord, VERSION};
use zerocopy::{FromBytes, IntoBytes};

use crate::data::{Images, Input};
use crate::math::random::Key;
use crate::network::{Network, Stage};
use crate::quantize::{self, Bits, quantize};
use crate::rtn::{Aligned, Record, Rtn};
use crate::{Core, Error, Result};

/// The length of the test pattern. It is prime, so that it repeats out of step with an image's rows.
const PATTERN_BYTES: usize = 251;

/// How a network becomes a file.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The core to pack the weights for. Any other gives the same bytes, perhaps more slowly.
    pub target: Option<Core>,
    /// Whether the RBMs at the bottom keep their visible halves. The chip then also gives their free
    /// energy and reconstructs their inputs.
    pub generative: bool,
    /// The stages whose weights get 4 bits.
    pub coarse: Vec<usize>,
}

/// Quantizes a network. It fails on an SVM head.
pub fn export(network: &Network) -> Result<Rtn> {
    export_with(network, &Options::default())
}

/// As [`export`], with [`Options::generative`].
pub fn export_generative(network: &Network) -> Result<Rtn> {
    export_with(network, &Options { generative: true, ..Options::default() })
}

/// As [`export`], with options.
pub fn export_with(network: &Network, options: &Options) -> Result<Rtn> {
    let generative = if options.generative { generative_stages(network)? } else { 0 };
    let (mut records, mut input) = (Vec::new(), network.input.shape);
    for (index, (origin, stage)) in network.stages.iter().enumerate() {
        let (bits, packing) = match options.coarse.contains(&index) {
            true => (Bits::Four, Packing::Nibbles),
            false => (Bits::Eight, options.target.map_or(Packing::Quads, Core::packing)),
        };
        let record = match stage {
            Stage::Dense(dense) if index < generative => {
                quantize::rbm(dense, dense.visible.as_ref(), bits)
            }
            _ => quantize(stage, bits)?,
        };
        records.push((origin.unwrap_or(""), record.packed(input, packing)));
        input = stage.output();
    }
    assemble(network.input, &network.classes, records)
}

/// The number of stages at the bottom that a chip can run both ways. It fails if there are none.
pub(crate) fn generative_stages(network: &Network) -> Result<usize> {
    let halves = network.stages.iter().map_while(|(_, stage)| match stage {
        Stage::Dense(dense) => dense.visible.as_ref(),
        _ => None,
    });
    let units = Vec::from_iter(halves.map(|visible| visible.bias.len() as u64));
    let needs = "a model that starts with an `rbm` layer, which has no `whiten` or `delete` and is not fine-tuned";
    let none = || Error::Setting(format!("free energy and reconstruction on a chip need {needs}"));
    let most = *units.iter().max().ok_or_else(none)?;
    Error::check_limit("visible units", most, RbmRecord::MAX_VISIBLE as u64).map(|()| units.len())
}

/// The same model, with each layer's weights in the packing that `choose` gives for its present one, if
/// the layer allows that.
pub fn repacked(rtn: &Rtn, choose: impl Fn(Packing) -> Packing) -> Result<Rtn> {
    let inputs =
        [rtn.model().input()].into_iter().chain(rtn.model().layers().map(|layer| layer.output));
    let records = rtn.records().zip(inputs).map(|((origin, record), input)| {
        let packing = choose(record.packing);
        (origin, record.packed(input, packing))
    });
    write(rtn.input(), &rtn.classes(), rtn.basis(), records)
}

/// The same model, able to learn classes on a chip. `images` are like those that it will see there.
pub fn with_learning(rtn: &Rtn, images: &Images, seed: u64) -> Result<Rtn> {
    write(rtn.input(), &rtn.classes(), &crate::fit::basis(rtn, images, seed)?, rtn.records())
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
    for (name, Record { kind, packing, body }) in records {
        let origin = std::array::from_fn(|i| name.as_bytes().get(i).copied().unwrap_or(0));
        file.extend_from_slice(
            LayerHeader { kind, packing: packing as u16, body_bytes: body.len() as u32, origin }
                .as_bytes(),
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
    let (mut frame, mut scratch) =
        (vec![0; input.shape.values()], vec![0; model.fastest_scratch_bytes()]);
    let test_checksum = model.test_checksum(&mut frame, &mut scratch)?;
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
