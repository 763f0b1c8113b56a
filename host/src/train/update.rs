//! Learning on from new images, a batch at a time.

use serde_json::Value;

use super::{Options, Session, complete, network};
use crate::data::{Images, Source};
use crate::layers::Settings;
use crate::model::{Layer, Model};
use crate::recipe::Recipe;
use crate::{Error, Result};

/// The keys that may change between updates.
const FREE: [&str; 8] =
    ["learning_rate", "half_life", "momentum", "weight_decay", "sparsity", "steps", "tau", "kappa"];
/// The keys whose defaults follow the number of images. An update leaves them as the model has them.
const COUNTS: [&str; 3] = ["epochs", "images", "merge_after"];

/// The model after one more pass, over `images`, which were prepared for its input.
///
/// The weights and the optimizer's state carry over, and each update has its own random streams. The
/// whitening and the choice of filters stay, so features keep their meaning. A head is dropped. The
/// model has one layer, which [`train`](super::train) can start with `epochs = 0`, and `recipe`
/// differs from that layer's at most in its rates.
pub fn update(mut model: Model, images: &Images, recipe: &Recipe) -> Result<Model> {
    let ([layer], [wanted]) = (&mut model.layers[..], &complete(recipe, images)?[..]) else {
        return Err(Error::Setting("only a model of one layer can learn on".into()));
    };
    if images.shape != model.input.shape {
        let (found, input) = (images.shape, model.input.shape);
        return Err(Error::Setting(format!("the images are {found}, but the model takes {input}")));
    }
    let settings = changed(&layer.settings, wanted)?;
    layer.settings = settings.clone();
    model.head = None;
    // No single set of images made this model, so `--resume` must not recognize any.
    let checksums = [model.data_checksum, images.checksum()?];
    model.data_checksum = crc32fast::hash(bytemuck::bytes_of(&checksums));

    let mut session = Session::new(&mut model, images, &Options::default());
    session.is_update = true;
    settings.kind().update(images, &mut session)?;
    let layer = &mut model.layers[0];
    layer.settings.output(0, images.shape)?;
    if settings.kind().has_ranges() {
        widen_ranges(layer, images)?;
    }
    Ok(model)
}

/// The old keys, with the new rates.
fn changed(old: &Settings, new: &Settings) -> Result<Settings> {
    let [mut keys, new] = [old, new].map(|keys| serde_json::to_value(keys).expect("plain data"));
    let names = [&new, &keys].into_iter().flat_map(Value::as_object).flat_map(|all| all.keys());
    for key in Vec::from_iter(names.cloned()) {
        if FREE.contains(&&*key) && new.get(&key).is_some() {
            keys[&key] = new[&key].clone();
        } else if keys[&key] != new[&key] && !COUNTS.contains(&&*key) {
            let (before, now) = (&keys[&key], &new[&key]);
            let problem = format!("cannot learn on: the model has {key} = {before}, not {now}");
            return Err(Error::Setting(problem));
        }
    }
    Ok(serde_json::from_value(keys).expect("the keys of one kind"))
}

/// Ranges only grow, since a few images say little of how far a response can reach.
fn widen_ranges(layer: &mut Layer, images: &Images) -> Result<()> {
    let mut network = network(std::slice::from_ref(layer), images.shape)?;
    network.calibrate(images);
    layer.ranges.iter_mut().zip(network.ranges()).for_each(|(old, new)| *old = old.max(new));
    Ok(())
}
