//! `export` within a budget of flash and RAM.

use retinula::budget::{Budget, Job, Measure, Report};
use retinula::data::{Images, Labels};
use retinula::export::{self, export};
use retinula::infer::AnyModel;
use retinula::model::Layer;
use retinula::network::Network;
use retinula::quantize::Bits;
use retinula::rtn::Rtn;

use crate::support::{CFA, Folder, SMALL, assert_mentions, figures, fitted, trained};

const RBM: &str = "[[layer]]\nkind = 'rbm'\nvisible = 'gaussian'\nhidden = 48\nepochs = 20\n";

fn job<'a>(
    network: &'a Network,
    budget: Budget,
    images: Option<&'a Images>,
    labels: Option<&'a Labels>,
) -> Job<'a> {
    let options = export::Options::default();
    Job { network, budget, options, images, labels, learning: None, false_alarms: None, seed: 0 }
}

fn accuracy(rtn: Rtn) -> f64 {
    let (images, labels) = figures(600, 9);
    AnyModel::Integer(rtn).accuracy(&images, &labels).unwrap()
}

/// A budget with these shares of what the whole model takes.
fn share(whole: &Rtn, flash: f64, ram: f64) -> Budget {
    let [flash, ram] =
        [flash * whole.bytes().len() as f64, ram * whole.model().scratch_bytes() as f64];
    Budget { flash: Some(flash as u64), ram: Some(ram as u64), bits: None }
}

#[test]
fn every_kind_of_network_is_made_to_fit_and_still_tells_the_figures_apart() {
    let (images, labels) = figures(900, 0);
    let upper = format!("{SMALL}size = 2\npool = 1\naverage = 1\n");
    for recipe in [
        SMALL.to_owned(),
        format!("{SMALL}{upper}"),
        format!("{SMALL}{upper}contrast = false\n[features]\nlayers = [1, 2]"),
        format!("{CFA}activation = 'largest'\npasses = 3\naverage = 3\n{CFA}size = 2\npool = 1"),
        format!("{SMALL}{RBM}"),
        format!("{RBM}start = 'windows'\nkeep_windows = true").replace("hidden = 48\n", ""),
    ] {
        let network = fitted(&images, &labels, &recipe).network().unwrap();
        let whole = export(&network).unwrap();
        let budget = Budget { ram: None, ..share(&whole, 0.75, 1.0) };
        let before = accuracy(whole);
        for images in [Some(&images), None] {
            let (rtn, report) = match job(&network, budget, images, images.and(Some(&labels))).run()
            {
                Err(error) if images.is_none() && recipe != SMALL => {
                    assert_mentions(&error.to_string(), &["cannot fit", "--calibrate"]);
                    continue;
                }
                fitted => fitted.unwrap(),
            };
            let (size, report) = (rtn.bytes().len() as u64, report.unwrap());
            // Four bits may leave room with nothing dropped.
            let is_narrower = report.changes.iter().any(|change| change.width.is_some());
            let least = if is_narrower && images.is_some() { 8 } else { 0 };
            let most = budget.flash.unwrap();
            assert!((least * most / 10..=most).contains(&size), "{size}: {recipe}");
            assert!(!report.changes.is_empty() && report.quality.is_some() == images.is_some());
            let after = accuracy(rtn);
            assert!(
                after > before - if images.is_some() { 0.08 } else { 0.15 },
                "{before} to {after}: {report}\n{recipe}"
            );
        }
    }
}

#[test]
fn copies_of_a_filter_and_dead_filters_go_first_and_cost_nothing() {
    let (images, labels) = figures(900, 0);
    let mut model = trained(&images, SMALL);
    let Layer { tensors, ranges, .. } = &mut model.layers[0];
    let mut weights = tensors.take("weights", (12, 25)).unwrap();
    for (copy, original) in [(0, 7), (3, 9), (10, 9)] {
        let row = weights.row(original).to_owned();
        weights.row_mut(copy).assign(&row);
        ranges.copy_within(2 * original..2 * original + 2, 2 * copy);
    }
    weights.row_mut(5).fill(0.0);
    tensors.set("weights", weights);
    retinula::fit::fit(&mut model, &images, &labels, Default::default()).unwrap();
    let network = model.network().unwrap();

    // Eight filters take this much, and nine or ten more.
    let whole = export(&network).unwrap();
    let budget = Budget { ram: Some(8 * 2 * (144 + 12) + 263), ..Budget::default() };
    let (rtn, report) = job(&network, budget, Some(&images), None).run().unwrap();
    let Report { changes, quality } = report.unwrap();
    assert_eq!((changes.len(), changes[0].width), (1, Some([12, 8])));
    let quality = quality.unwrap();
    assert!(quality.measure == Measure::Agreement && quality.after > 0.97, "{quality:?}");
    assert!(rtn.model().scratch_bytes() < whole.model().scratch_bytes());
}

#[test]
fn four_bits_halve_the_weights_and_lose_less_with_images_than_without() {
    let (images, labels) = figures(900, 0);
    let network =
        fitted(&images, &labels, &format!("{RBM}whiten = true")).network().unwrap().without_head();
    let (whole, unseen) = (export(&network).unwrap(), figures(200, 3).0);
    let error = |images| {
        let budget = Budget { bits: Some(Bits::Four), ..Budget::default() };
        let rtn = job(&network, budget, images, None).run().unwrap().0;
        assert_eq!(whole.bytes().len() - rtn.bytes().len(), 48 * 784 / 2);
        let [ours, theirs] =
            [&rtn, &whole].map(|rtn| rtn.features(&unseen).unwrap().bytes.mapv(f32::from));
        ((ours - &theirs).pow2().mean().unwrap() / theirs.var(0.0)).sqrt()
    };
    let (with, without) = (error(Some(&images)), error(None));
    assert!(with < 0.9 * without && without < 0.4, "{with} and {without}");
}

#[test]
fn passes_go_when_their_weights_do_not_fit_the_ram() {
    let (images, labels) = figures(600, 0);
    let network =
        fitted(&images, &labels, &format!("{CFA}passes = 4\naverage = 3")).network().unwrap();
    let whole = export(&network).unwrap();
    let budget = share(&whole, 1.0, 0.3);
    let (rtn, report) = job(&network, budget, Some(&images), Some(&labels)).run().unwrap();
    assert_eq!(report.unwrap().changes[0].dropped_passes, Some(4));
    assert!(rtn.model().layers().all(|layer| layer.kind != "factor"));
    assert!(accuracy(rtn) > accuracy(whole) - 0.06);
}

#[test]
fn a_model_without_a_head_keeps_its_distances_and_a_generative_layer_stays_whole() {
    let images = figures(600, 0).0;
    let network = trained(&images, SMALL).network().unwrap();
    let budget = share(&export(&network).unwrap(), 1.0, 0.7);
    let quality =
        job(&network, budget, Some(&images), None).run().unwrap().1.unwrap().quality.unwrap();
    assert!(
        quality.measure == Measure::Distances && (0.8..0.9999).contains(&quality.after),
        "{quality:?}"
    );

    let network = trained(&images, &format!("{RBM}{RBM}whiten = true")).network().unwrap();
    let whole = export::export_generative(&network).unwrap();
    let budget = Budget { flash: Some(whole.bytes().len() as u64 - 1500), ..Budget::default() };
    let options = export::Options { generative: true, ..Default::default() };
    let rtn = Job { options, ..job(&network, budget, Some(&images), None) }.run().unwrap().0;
    let energies =
        |rtn: &Rtn| rtn.map(images.bytes.view(), |output| output.free_energy().unwrap()).unwrap();
    assert_eq!(energies(&rtn), energies(&whole));
}

#[test]
fn the_command_prints_the_cost_and_the_least_size_is_one_that_fits() {
    let folder = Folder::with_figures();
    folder.run("train train.npy --recipe small.toml -o model");
    folder.run("fit model train.npy --labels train.txt -o model");
    assert!(folder.json("export model -o whole.rtn --flash 64KiB --ram 16K")["fitting"].is_null());

    let fit = "export model --flash 5K --ram 3K --calibrate train.npy --labels train.txt";
    let said = folder.run(&format!("{fit} -o a.rtn"));
    assert_mentions(
        &said,
        &["layer 1 keeps", "of 12 filters", "on 180 held-out images, the accuracy goes from"],
    );
    let cost = folder.json(&format!("{fit} -o b.rtn --threads 1"));
    assert!(
        folder.read("a.rtn") == folder.read("b.rtn") && cost["ram_bytes"].as_u64() <= Some(3072)
    );
    assert_eq!(cost["fitting"]["quality"]["measure"], "accuracy");
    assert_mentions(
        &folder.run("export model --ram 3K -o c.rtn"),
        &["not measured", "--calibrate"],
    );
    let learning =
        folder.json("export model --flash 12K --learning train.npy --target cortex-m55 -o d.rtn");
    assert!((9000..=12 << 10).contains(&learning["flash_bytes"].as_u64().unwrap()));

    let said =
        folder.fails("export model -o e.rtn --flash 1K", &["cannot fit", "bytes of flash"]).stderr;
    let least = String::from_utf8(said).unwrap().replace(',', "");
    let least: u64 = least.split(' ').find_map(|word| word.parse().ok()).unwrap();
    assert!(!folder.path("e.rtn").exists());
    folder.fails(&format!("export model -o e.rtn --flash {}", least - 1), &["cannot fit"]);
    assert_eq!(
        folder.json(&format!("export model -o e.rtn --flash {least}"))["flash_bytes"],
        least
    );
    folder.fails("export model -o e.rtn --ram lots", &["64K"]);
    folder.fails("export model -o e.rtn --ram 3K --calibrate train.npy --limit 5", &["20 images"]);

    let parts = folder.json("inspect a.rtn");
    assert_eq!(parts["layers"][0]["ram_bytes"], parts["ram_bytes"]);
    assert_mentions(
        &folder.run("inspect a.rtn"),
        &["RAM", "100%", "kernel features: average, conv"],
    );
}

#[test]
fn images_that_lack_a_class_and_labels_in_another_order_are_refused() {
    let (images, labels) = figures(900, 0);
    let network = fitted(&images, &labels, SMALL).network().unwrap();
    let budget = share(&export(&network).unwrap(), 0.75, 1.0);
    let error = |images, labels| {
        job(&network, budget, Some(images), labels).run().err().unwrap().to_string()
    };

    let two = Vec::from_iter((0..900).filter(|&image| labels.classes[image] < 2));
    let (some, their_labels) = (images.select(&two), labels.select(&two));
    assert_mentions(&error(&some, Some(&their_labels)), &["too little of 4 of the 6 classes"]);
    let same = images.select(&[0; 100]);
    assert_mentions(&error(&same, None), &["too little of", "the 6 classes"]);
    let mixed = labels.select(&Vec::from_iter((0..900).map(|image| image * image % 899)));
    assert_mentions(&error(&images, Some(&mixed)), &["labels", "agree with the model on only"]);
}

#[test]
fn the_labels_of_class_folders_are_used_if_they_are_the_models() {
    let (folder, (images, labels)) = (Folder::with_figures(), figures(300, 4));
    for (index, (pixels, &class)) in
        images.bytes.rows().into_iter().zip(&labels.classes).enumerate()
    {
        let picture = [b"P5 28 28 255\n", pixels.as_slice().unwrap()].concat();
        folder.write(&format!("sorted/{}/{index}.pgm", labels.names[class]), &picture);
        folder.write(&format!("days/day-{}/{index}.pgm", index % 2), &picture);
    }
    folder.run("train train.npy --recipe small.toml -o model");
    folder.run("fit model train.npy --labels train.txt -o model");
    for (data, measure) in [("sorted", "accuracy"), ("days", "agreement")] {
        let cost = folder.json(&format!("export model --ram 3K --calibrate {data} -o a.rtn"));
        assert_eq!(cost["fitting"]["quality"]["measure"], measure);
    }

    // Few images give few directions, and the filters get the room.
    let cost = folder.json("export model --flash 8K --learning sorted --limit 40 -o b.rtn");
    assert!(cost["learning_bytes"].as_u64() > Some(0));
    assert!((6500..=8 << 10).contains(&cost["flash_bytes"].as_u64().unwrap()), "{cost}");
}

#[test]
fn an_anomaly_model_keeps_its_rate_of_false_alarms_and_needs_normal_images() {
    let folder = Folder::new();
    for (name, count, seed) in [("train", 3000, 1), ("test", 3000, 2)] {
        let (images, labels) = figures(count, seed);
        folder.save(&format!("{name}.npy"), images);
        let lines = Vec::from_iter(labels.classes.iter().map(|&class| &*labels.names[class]));
        folder.write(&format!("{name}.txt"), lines.join("\n"));
    }
    let normal = "train.npy --labels train.txt --classes bars";
    folder.write("small.toml", SMALL);
    folder.run(&format!("train {normal} --recipe small.toml -o model"));
    folder.run(&format!("fit model {normal} --head anomaly --false-alarms 10% -o model"));
    folder.fails("export model --flash 24K -o a.rtn", &["threshold", "--calibrate"]);
    folder.fails(
        "export model --flash 24K --calibrate train.npy -o a.rtn",
        &["must be normal", "--classes"],
    );
    let said = folder.run(&format!("export model --flash 24K --calibrate {normal} -o a.rtn"));
    assert_mentions(&said, &["prototypes", "scores correlate"]);

    let eval =
        |model| folder.json(&format!("eval {model} test.npy --labels test.txt --normal bars"));
    let (whole, small) = (eval("model"), eval("a.rtn"));
    assert!((0.05..0.16).contains(&small["false_alarms"].as_f64().unwrap()), "{small}");
    assert!(
        small["auc"].as_f64().unwrap() > whole["auc"].as_f64().unwrap() - 0.08,
        "{whole} {small}"
    );
}
