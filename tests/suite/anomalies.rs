//! The anomaly head, and a normal that is learned on a chip.

use ndarray::{Array2, s};
use rand::RngExt;
use retinula::Shape;
use retinula::data::Images;
use retinula::export::export;
use retinula::fit::{self, Options};
use retinula::infer::{AnyModel, Prediction};
use retinula::learn::{Goal, Learned, Lesson};
use retinula::model::Model;
use retinula::rtn::Rtn;
use retinula_kernel::anomaly::USUAL_LEVEL;

use crate::support::{Folder, SMALL, stream, trained};

const SHAPE: Shape = Shape::new(28, 28, 1);

/// Noisy stripes at any phase, across or down.
fn cloth(count: usize, is_turned: bool, seed: u64) -> Images {
    let (mut stream, mut bytes) = (stream(seed), Array2::zeros((count, SHAPE.values())));
    for mut row in bytes.outer_iter_mut() {
        let phase = stream.random_range(0.0..6.3);
        for (index, byte) in row.iter_mut().enumerate() {
            let along = if is_turned { index % 28 } else { index / 28 } as f32;
            *byte = (128.0 + 50.0 * (along + phase).sin() + stream.random_range(-20.0..20.0)) as u8;
        }
    }
    Images { shape: SHAPE, bytes }
}

/// With a hole near the top right corner.
fn holed(mut images: Images) -> Images {
    let count = images.len();
    let mut pictures = images.bytes.view_mut().into_shape_with_order((count, 28, 28)).unwrap();
    pictures.slice_mut(s![.., 4..8, 20..24]).fill(0);
    images
}

fn alarms(predictions: &[Prediction]) -> f64 {
    assert!(predictions.iter().all(|found| (found.class == 1) == (found.score > 1.0)));
    predictions.iter().map(|found| found.class as f64).sum::<f64>() / predictions.len() as f64
}

fn detector(mut model: Model, normal: &Images, false_alarms: f64) -> Rtn {
    fit::fit_normal(
        &mut model,
        normal,
        Options { false_alarms: Some(false_alarms), ..Default::default() },
    )
    .unwrap();
    export(&model.network().unwrap()).unwrap()
}

fn learned(rtn: Rtn, images: &Images, false_alarms: u32) -> AnyModel {
    let lesson =
        Lesson { goal: Goal::Normal { false_alarms }, images, labels: None, buffer_bytes: None };
    let state = lesson.learn(&rtn).unwrap();
    AnyModel::Learned(Learned::new(rtn, state).unwrap())
}

#[test]
fn false_alarms_come_at_the_stated_rate() {
    let (normal, fresh) = (cloth(2000, false, 0), cloth(4000, false, 1));
    let model = trained(&normal, SMALL);
    for rate in [0.02, 0.2] {
        let found = alarms(
            &AnyModel::Integer(detector(model.clone(), &normal, rate)).predict(&fresh).unwrap(),
        );
        assert!((0.6 * rate..1.4 * rate).contains(&found), "{found} for {rate}");
    }
    // With few images, or on a chip, only the mean over many tries can be held to the rate.
    let mean = |make: &dyn Fn(u64) -> AnyModel| {
        (2..12)
            .map(|seed| alarms(&make(seed).predict(&cloth(500, false, !seed)).unwrap()))
            .sum::<f64>()
            / 10.0
    };
    let found =
        mean(&|seed| AnyModel::Integer(detector(model.clone(), &cloth(25, false, seed), 0.01)));
    assert!(found < 0.02, "{found}");
    let found = mean(&|seed| {
        learned(export(&model.network().unwrap()).unwrap(), &cloth(300, false, seed), 100_000)
    });
    assert!((0.05..0.14).contains(&found), "{found}");
}

#[test]
fn a_small_defect_raises_the_alarm_and_shows_in_the_map() {
    let normal = cloth(400, false, 0);
    let model = trained(&normal, SMALL);
    let features = export(&model.network().unwrap()).unwrap();
    for judge in
        [AnyModel::Integer(detector(model, &normal, 0.01)), learned(features, &normal, 10_000)]
    {
        let (found, shape) =
            (judge.predict(&holed(cloth(100, false, 1))).unwrap(), judge.map_shape().unwrap());
        assert!(alarms(&found) > 0.97 && shape == Shape::new(6, 6, 1), "{}", alarms(&found));
        for Prediction { map, .. } in found {
            let oddest = (0..36).max_by_key(|&cell| map[cell]).unwrap();
            assert!(oddest / 6 <= 1 && oddest % 6 >= 3 && map[30] < 3 * USUAL_LEVEL, "{map:?}");
        }
        let levels =
            judge.predict(&cloth(100, false, 1)).unwrap().into_iter().flat_map(|found| found.map);
        let mean = levels.map(f64::from).sum::<f64>() / 3600.0;
        assert!((mean / f64::from(USUAL_LEVEL) - 1.0).abs() < 0.15, "{mean}");
    }
}

#[test]
fn a_new_normal_replaces_the_old_and_keeps_a_kind_of_image_that_came_only_early_or_late() {
    let (old, new) = (cloth(300, false, 0), cloth(300, true, 1));
    let rtn = || detector(trained(&old, SMALL), &old, 0.01);
    let rates = |judge: &AnyModel| {
        [false, true].map(|is_turned| alarms(&judge.predict(&cloth(200, is_turned, 2)).unwrap()))
    };
    assert!(matches!(rates(&AnyModel::Integer(rtn())), [..0.05, 1.0]));
    assert!(matches!(rates(&learned(rtn(), &new, 10_000)), [1.0, ..0.05]));

    let both = Images {
        shape: SHAPE,
        bytes: ndarray::concatenate![ndarray::Axis(0), old.bytes, new.bytes],
    };
    let judge = learned(rtn(), &both, 10_000);
    let scores = judge.predict(&cloth(200, false, 2)).unwrap().into_iter().map(|found| found.score);
    let worst = scores.fold(0.0, f32::max);
    assert!(rates(&judge)[1] < 0.05 && worst < 3.0, "{worst}");
}

#[test]
fn stray_frames_among_the_normal_ones_do_not_hide_defects() {
    for (count, strays) in [(14, &[0][..]), (30, &[0, 255])] {
        let mut normal = cloth(count, false, 0);
        strays
            .iter()
            .zip([3, 11])
            .for_each(|(&level, image)| normal.bytes.row_mut(image).fill(level));
        let judge =
            AnyModel::Integer(detector(trained(&cloth(100, false, 0), SMALL), &normal, 0.01));
        assert_eq!(alarms(&judge.predict(&cloth(100, true, 1)).unwrap()), 1.0);
    }

    let (model, mut normal) = (trained(&cloth(100, false, 0), SMALL), cloth(80, false, 0));
    normal.bytes.row_mut(70).fill(0);
    let features = export(&model.network().unwrap()).unwrap();
    for judge in
        [AnyModel::Integer(detector(model, &normal, 0.01)), learned(features, &normal, 10_000)]
    {
        assert!(alarms(&judge.predict(&holed(cloth(100, false, 1))).unwrap()) > 0.9);
        assert!(alarms(&judge.predict(&cloth(100, false, 1)).unwrap()) < 0.1);
    }
}

#[test]
fn a_signal_far_outside_the_normal_range_is_an_anomaly_and_no_error() {
    let (folder, mut stream) = (Folder::new(), stream(0));
    for (name, count, amplitude) in [("normal.npy", 200, 1.0), ("loud.npy", 5, 4.0)] {
        let sample = |at: ndarray::IxDyn| {
            amplitude * ((at[0] + at[2]) as f32 / 3.0).sin() + stream.random_range(-0.1..0.1)
        };
        folder.save(
            name,
            retinula::data::Values::Floats(ndarray::ArrayD::from_shape_fn(
                vec![count, 1, 96, 1],
                sample,
            )),
        );
    }
    folder.run("train normal.npy -o model");
    folder.run("fit model normal.npy --head anomaly -o model");
    assert_eq!(folder.run("predict model loud.npy").matches("\tanomaly\t").count(), 5);
}

#[test]
fn frames_that_never_change_make_any_change_an_anomaly() {
    let (model, still) =
        (trained(&cloth(100, false, 0), SMALL), cloth(1, false, 0).select(&[0; 200]));
    let features = export(&model.network().unwrap()).unwrap();
    for judge in
        [AnyModel::Integer(detector(model, &still, 0.01)), learned(features, &still, 10_000)]
    {
        assert_eq!(alarms(&judge.predict(&still).unwrap()), 0.0);
        assert_eq!(alarms(&judge.predict(&holed(still.clone())).unwrap()), 1.0);
    }
}

#[test]
fn eval_gives_the_auc_that_counting_pairs_of_predicted_scores_does() {
    let folder = Folder::with_figures();
    folder.run("train train.npy --labels train.txt --classes disc --recipe small.toml -o features");
    let fit = "fit features train.npy --labels train.txt --classes disc --head anomaly";
    let report =
        folder.json(&format!("{fit} --false-alarms 5% --prototypes 20 -o model --threads 1"));
    assert_eq!(
        [&report["images"], &report["prototypes"], &report["false_alarms"]],
        [150.0, 20.0, 0.05]
    );
    folder.run(&format!("{fit} --false-alarms 0.05 --prototypes 20 -o again --threads 3"));
    assert!(folder.read("model") == folder.read("again"));
    folder.run("export model -o model.rtn");

    let lines = folder.run("predict model.rtn test.npy --json");
    assert_eq!(lines, folder.run("predict model test.npy --json"));
    let lines = Vec::from_iter(
        lines.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()),
    );
    assert!(lines[0]["map"][5][5].is_u64());
    let scores = lines.iter().map(|line| line["score"].as_f64().unwrap());
    let (normal, odd): (Vec<_>, Vec<_>) = scores.enumerate().partition(|(image, _)| image % 6 == 2);
    let wins = odd
        .iter()
        .flat_map(|a| normal.iter().map(|b| (a.1.total_cmp(&b.1) as i8 + 1) as f64 / 2.0));
    let expected = wins.sum::<f64>() / (odd.len() * normal.len()) as f64;

    let eval = "eval model.rtn test.npy --labels test.txt";
    let report = folder.json(&format!("{eval} --normal disc"));
    assert!(
        (report["auc"].as_f64().unwrap() - expected).abs() < 1e-9 && expected > 0.8,
        "{report}"
    );
    let raised = normal.iter().filter(|(_, score)| *score > 1.0).count();
    assert!((report["false_alarms"].as_f64().unwrap() - raised as f64 / 50.0).abs() < 1e-9);
    assert!(folder.json(&format!("{eval} --normal disc --classes disc"))["auc"].is_null());

    let float = Model::load(&folder.path("model")).unwrap().network().unwrap();
    let outputs = float.forward(crate::support::figures(300, 2).0.floats(&[0]));
    assert!((f64::from(outputs[[0, 1]] / outputs[[0, 0]]) / odd[0].1 - 1.0).abs() < 0.05);

    folder.fails(eval, &["--normal", "bars, cross"]);
    folder.fails(&format!("{eval} --normal disk"), &["`disk`"]);
    folder.fails(&format!("{fit} --false-alarms 5 -o model"), &["0.01 or 1%"]);
    folder.fails(&format!("{fit} --shift 1 -o model"), &["--shift needs --head linear"]);
    folder.fails(&format!("{fit} --limit 9 -o model"), &["10 normal images", "9"]);
    folder.fails("fit features train.npy --prototypes 3 -o model", &["--head anomaly"]);
}
