//! A model's `.safetensors` file. Of several ranks only the first touches it, and none holds all of a
//! matrix that they share.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use ndarray::{Array2, ArrayD};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use super::Model;
use crate::math::fixed::COLUMNS;
use crate::math::{flat, simd};
use crate::ranks::{Purpose, Ranks};
use crate::tensors::{Share, Tensors};
use crate::{Error, Result, files};

/// The version of the description in a file's metadata. Every earlier one is read too.
const VERSION: u32 = 4;
/// The metadata key of that description.
const KEY: &str = "retinula";
/// The last layer's matrices whose rows are shared out among ranks as they are read.
const LARGE: [&str; 4] = ["weights", "velocity.weights", "chain.weights", "chain.residuals"];

type Problem = Box<dyn std::error::Error>;

#[derive(Serialize, Deserialize)]
struct Description<M> {
    version: u32,
    /// The CRC-32 of the tensors' bytes, in the order of [`Model::named_tensors`].
    checksum: u32,
    model: M,
}

impl Model {
    /// Writes the model, replacing any file at `path` only once the new one is whole.
    pub fn save(&self, path: &Path) -> Result<()> {
        self.save_together(path, Ranks::ALONE)
    }

    /// [`Self::save`] for the ranks that have trained it, which must all call this.
    pub fn save_together(&self, path: &Path, ranks: Ranks) -> Result<()> {
        if ranks.is_alone() && self.named_tensors().any(|(_, _, share)| share.is_some()) {
            return Err(Error::Model(
                "it is shared among ranks, which must save it together".into(),
            ));
        }
        let write = |file: &mut dyn Write| self.write(file, ranks).map_err(Error::io(path));
        match ranks.is_first() {
            true => files::write_with(path, |file| write(file)),
            false => write(&mut io::sink()),
        }
    }

    /// The bytes of the file, for a model that is not shared among ranks.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write(&mut bytes, Ranks::ALONE).expect("writing to memory");
        bytes
    }

    /// Reads what [`Self::to_bytes`] gave.
    pub fn from_bytes(mut bytes: &[u8]) -> Result<Self> {
        let length = bytes.len() as u64;
        Self::read(&mut bytes, length, Ranks::ALONE)
            .map_err(|problem| Error::Model(problem.to_string()))
    }

    fn write(&self, file: &mut dyn Write, ranks: Ranks) -> io::Result<()> {
        let (ranks, checksum) = (ranks.sending(Purpose::Files), self.checksum(ranks));
        let description = Description { version: VERSION, checksum, model: self };
        let description = serde_json::to_string(&description).expect("plain data");
        let mut end = 0;
        let places = self.named_tensors().map(|(name, array, share)| {
            let (start, mut shape) = (end, array.shape().to_vec());
            share.inspect(|share| shape[0] = share.total);
            end += shape.iter().product::<usize>() * size_of::<f32>();
            (name, TensorInfo { dtype: Dtype::F32, shape, data_offsets: (start, end) })
        });
        let header =
            Metadata::new(Some(HashMap::from([(KEY.to_owned(), description)])), places.collect());
        let mut header =
            serde_json::to_vec(&header.expect("tensors end to end")).expect("plain data");
        header.resize(header.len().next_multiple_of(8), b' ');
        // The crate's own writers would copy all tensors, or replace the file before it is on disk.
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        self.named_tensors().try_for_each(|(_, array, share)| {
            Share::holders(share, ranks)
                .collect(flat(array), |piece| file.write_all(piece.as_bytes()))
        })
    }

    /// Reads a finished model.
    pub fn load(path: &Path) -> Result<Self> {
        let model = Self::load_checkpoint(path)?;
        if !model.is_complete {
            let advice = "this is a checkpoint of unfinished training; go on with `train --resume`";
            return Err(Error::model_file(path, advice));
        }
        model.network().map_err(|error| Error::model_file(path, error))?;
        Ok(model)
    }

    /// Reads a model, finished or not.
    pub fn load_checkpoint(path: &Path) -> Result<Self> {
        Self::load_together(path, Ranks::ALONE)
    }

    /// [`Self::load_checkpoint`] for the ranks that will resume it, which must all call this.
    pub fn load_together(path: &Path, ranks: Ranks) -> Result<Self> {
        let (mut file, length): (Box<dyn Read>, _) = match ranks.is_first() {
            true => {
                let file = File::open(path).map_err(Error::io(path))?;
                let length = file.metadata().map_err(Error::io(path))?.len();
                (Box::new(file), length)
            }
            false => (Box::new(io::empty()), 0),
        };
        Self::read(&mut file, length, ranks.sending(Purpose::Files))
            .map_err(|problem| Error::model_file(path, problem))
    }

    /// Reads one tensor at a time, so that none is held twice.
    fn read(file: &mut dyn Read, length: u64, ranks: Ranks) -> Result<Self, Problem> {
        let header = ranks.ask_first(|| read_header(file, length))?;
        let description = header.metadata().as_ref().and_then(|metadata| metadata.get(KEY));
        let description = description.ok_or("a safetensors file, but not a Retinula model")?;
        let Description::<serde_json::Value> { version, checksum, model } =
            serde_json::from_str(description)?;
        if !(1..=VERSION).contains(&version) {
            return Err(
                format!("format version {version}, but this program reads 1 to {VERSION}").into()
            );
        }

        let mut model: Self = serde_json::from_value(model)?;
        if !model.input.shape.is_valid() || model.layers.is_empty() {
            return Err("the model has no layers, or no valid input shape".into());
        }
        let large = LARGE.map(|key| format!("layer{}.{key}", model.layers.len() - 1));
        for name in header.offset_keys() {
            let TensorInfo { dtype, shape, data_offsets: (start, end) } =
                header.info(&name).expect("a listed name");
            let mut read = |count: usize| {
                let mut values = vec![0f32; count];
                file.read_exact(values.as_mut_bytes())?;
                if *dtype != Dtype::F32 || !simd::largest(&values).is_finite() {
                    return Err(format!("`{name}` is not all finite 32-bit floats").into());
                }
                Ok::<_, Problem>(values)
            };
            let (owner, key) =
                model.owner_of(&name).ok_or(format!("`{name}` belongs to no layer"))?;
            if let (&[total, columns @ 1..=usize::MAX], true, Dtype::F32) =
                (&shape[..], large.contains(&name), dtype)
            {
                let (rows, own) = (|rank| ranks.share_of(rank, total, COLUMNS), ranks.index());
                let values = ranks.deal(true, |rank| read(rows(rank).len() * columns))?;
                let values = Array2::from_shape_vec((rows(own).len(), columns), values)?;
                owner.set_share(key, values, Share { first: rows(own).start, total }, ranks);
            } else {
                let values = ranks.deal(false, |_| read((end - start) / size_of::<f32>()))?;
                owner.set(key, ArrayD::from_shape_vec(&shape[..], values)?);
            }
        }
        if model.checksum(ranks) != checksum {
            return Err("the model is damaged: its weights do not match their checksum".into());
        }
        Ok(model)
    }

    fn checksum(&self, ranks: Ranks) -> u32 {
        let mut crc = crc32fast::Hasher::new();
        for (_, array, share) in self.named_tensors() {
            let bytes = flat(array).as_bytes();
            let own = [crc32fast::hash(bytes).into(), bytes.len() as u64];
            for [piece, length] in Share::holders(share, ranks).gather(&[own]) {
                crc.combine(&crc32fast::Hasher::new_with_initial_len(piece as u32, length));
            }
        }
        crc.finalize()
    }

    fn named_tensors(&self) -> impl Iterator<Item = (String, &ArrayD<f32>, Option<Share>)> {
        let layers = self.layers.iter().enumerate().map(|(i, l)| (format!("layer{i}"), &l.tensors));
        let owners = layers.chain(self.head.iter().map(|head| ("head".to_owned(), &head.tensors)));
        owners.flat_map(|(owner, tensors)| {
            let arrays = tensors.0.iter();
            arrays.map(move |(key, array)| (format!("{owner}.{key}"), array, tensors.share(key)))
        })
    }

    fn owner_of<'n>(&mut self, name: &'n str) -> Option<(&mut Tensors, &'n str)> {
        let (owner, key) = name.split_once('.')?;
        let tensors = match owner.strip_prefix("layer") {
            Some(index) => &mut self.layers.get_mut(index.parse::<usize>().ok()?)?.tensors,
            None => &mut self.head.as_mut().filter(|_| owner == "head")?.tensors,
        };
        Some((tensors, key))
    }
}

fn read_header(file: &mut dyn Read, file_length: u64) -> Result<Metadata, Problem> {
    let unreadable = |cause: &dyn Display| format!("not a model file, or a damaged one ({cause})");
    let mut start = [0; 8];
    file.read_exact(&mut start).map_err(|error| unreadable(&error))?;
    if start.starts_with(&retinula_kernel::format::MAGIC) {
        return Err("this is an integer model, but the float model (.safetensors) is needed".into());
    }
    let length = u64::from_le_bytes(start);
    let header: Metadata = serde_json::from_reader(BufReader::new(file.take(length)))
        .map_err(|error| unreadable(&error))?;
    if file_length.checked_sub(8 + header.data_len() as u64) != Some(length) {
        return Err(unreadable(&"its length is not the one that its header states").into());
    }
    Ok(header)
}
