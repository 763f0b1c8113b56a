//! Learning classes in the kernel, and saved states.

use ndarray::{Array1, Array2, Axis};
use rand::RngExt;
use retinula::Shape;
use retinula::data::{Images, Labels};
use retinula::export::{export, with_learning};
use retinula::infer::AnyModel;
use retinula::learn::{Goal, Learned, Lesson};
use retinula::rtn::Rtn;
use retinula_kernel::{Classes, Error, Learner, Normal};

use crate::random_models::{Builder, hard_images};
use crate::reference;
use crate::support::{Folder, fitted, noise, stream, trained};

const PIXELS: &str = "[[layer]]\nkind = 'pixels'";
const SHAPE: Shape = Shape::new(1, 200, 1);
pub const GOALS: [Goal; 2] = [Goal::Classes, Goal::Normal { false_alarms: 50_000 }];

/// A faint pattern for each class, under light that changes far more.
fn lit(classes: std::ops::Range<u64>, each: usize, seed: u64) -> (Images, Labels) {
    let (mut random, mut bytes, mut names) = (stream(seed), Array2::zeros((0, 200)), Vec::new());
    for class in classes.cycle().zip(0..each).map(|(class, _)| class) {
        let (mut pattern, light) = (stream(!class), random.random_range(50.0..200.0));
        let value = |_| {
            (light + pattern.random_range(-12.0..12.0) + random.random_range(-15.0..15.0f32)) as u8
        };
        bytes.push_row(Array1::from_shape_fn(200, value).view()).unwrap();
        names.push(format!("class {class}"));
    }
    (Images { shape: SHAPE, bytes }, Labels::from_names(names))
}

fn taught(rtn: Rtn, (images, labels): &(Images, Labels)) -> AnyModel {
    let state = Lesson { goal: Goal::Classes, images, labels: Some(labels), buffer_bytes: None }
        .learn(&rtn)
        .unwrap();
    AnyModel::Learned(Learned::new(rtn, state).unwrap())
}

/// A model of random weights that can learn.
pub fn learner(seed: u64) -> Rtn {
    let shape = Shape::new(9, 11, 1);
    let model = Builder::new(shape, seed).conv(3, 1 + seed as u32 % 2, [3, 3, 1], [2, 2], 50);
    let model = if seed.is_multiple_of(3) { model } else { model.linear(3) };
    with_learning(&model.build(), &noise(100, shape, seed), seed).unwrap()
}

#[test]
fn new_classes_are_learned_beside_the_head_s_where_the_nearest_mean_of_pixels_fails() {
    let (old, examples, test) = (lit(0..3, 600, 0), lit(3..7, 12, 1), lit(0..7, 700, 2));
    let rtn = export(&fitted(&old.0, &old.1, PIXELS).network().unwrap()).unwrap();
    let model = taught(with_learning(&rtn, &old.0, 0).unwrap(), &examples);
    assert!(model.accuracy(&test.0, &test.1).unwrap() > 0.99);

    let rows = |images: &Images| images.bytes.mapv(f32::from);
    let means = [0, 1, 2, 3].map(|class| {
        rows(&examples.0.select(&[class, class + 4, class + 8])).mean_axis(Axis(0)).unwrap()
    });
    let nearest = |row: ndarray::ArrayView1<f32>| {
        (0..4).min_by_key(|&class| (&row - &means[class]).pow2().sum() as u32)
    };
    let new = rows(&lit(3..7, 400, 2).0);
    assert!(
        new.outer_iter()
            .zip((0..4).cycle())
            .filter(|&(row, class)| nearest(row) == Some(class))
            .count()
            < 300
    );

    let headless = export(&trained(&old.0, PIXELS).network().unwrap()).unwrap();
    let (model, new) =
        (taught(with_learning(&headless, &old.0, 0).unwrap(), &examples), lit(3..7, 400, 2));
    assert!(model.classes() == examples.1.names && model.accuracy(&new.0, &new.1).unwrap() > 0.99);
}

#[test]
fn classes_that_are_numbers_are_matched_by_name_in_whatever_order_they_were_learned() {
    let labels = Labels::from_names(["0", "1", "2"].map(str::to_owned).to_vec());
    assert_eq!(labels.indices_in(&["2", "0", "1"].map(str::to_owned)).unwrap(), [1, 2, 0]);
}

#[test]
fn a_saved_class_holds_its_examples_mean_and_gives_the_reference_s_distance() {
    let old = lit(0..3, 600, 0).0;
    let rtn = with_learning(&export(&trained(&old, PIXELS).network().unwrap()).unwrap(), &old, 0)
        .unwrap();
    for count in [1, 2, 5, 60] {
        let (images, labels) = lit(4..5, count, 1);
        let state = Lesson {
            goal: Goal::Classes,
            images: &images,
            labels: Some(&labels),
            buffer_bytes: None,
        };
        let mut state = state.learn(&rtn).unwrap();
        let errors = Array1::from_iter(state[24..224].iter().map(|&byte| f32::from(byte)))
            - images.bytes.mapv(f32::from).mean_axis(Axis(0)).unwrap();
        assert!(
            errors.mean().unwrap().abs() < 0.2 && errors.std(0.0) < 0.3 * (count as f32).sqrt(),
            "{errors}"
        );

        let (saved, mut scratch) = (state.clone(), vec![0; rtn.model().scratch_bytes()]);
        let classes = Classes::restore(rtn.model(), &mut state).unwrap();
        for pixels in hard_images(SHAPE).bytes.outer_iter() {
            let pixels = pixels.as_slice().unwrap();
            let found = classes.classify(&rtn.model().run(pixels, &mut scratch).unwrap()).unwrap();
            assert_eq!(
                i64::from(found.distance),
                reference::class_distance(rtn.bytes(), &saved, pixels)
            );
        }
    }
}

/// Teaches these of some random images, in three classes.
fn teach(rtn: &Rtn, learner: &mut Learner, examples: std::ops::Range<usize>) {
    let (images, mut scratch) =
        (noise(examples.end, rtn.input().shape, 9), vec![0; rtn.model().scratch_bytes()]);
    for example in examples {
        let output =
            rtn.model().run(images.bytes.row(example).to_slice().unwrap(), &mut scratch).unwrap();
        learner.learn(&output, ["a", "ß", "class 1"][example % 3]).unwrap();
    }
}

/// What is saved after so many examples.
pub fn state(rtn: &Rtn, goal: Goal, examples: usize) -> Vec<u8> {
    let mut buffer = vec![0x55; 2001];
    let mut learner = Learner::new(rtn.model(), &mut buffer[1..], goal).unwrap();
    teach(rtn, &mut learner, 0..examples);
    learner.save().to_vec()
}

#[test]
fn learning_goes_on_from_a_saved_state_as_if_unbroken() {
    for (seed, goal) in (0..6).zip(GOALS.into_iter().cycle()) {
        let rtn = learner(seed);
        for first in [0, 1, 7, 150] {
            let mut buffer = state(&rtn, goal, first);
            buffer.resize(2000, 0xEE);
            let mut learner = Learner::restore(rtn.model(), &mut buffer).unwrap();
            teach(&rtn, &mut learner, first..200);
            assert!(learner.examples() == 200 && learner.save() == state(&rtn, goal, 200));
        }
    }
}

#[test]
fn a_state_that_is_damaged_cut_short_or_of_another_model_is_refused() {
    let (rtn, other, plain) = (learner(0), learner(6), Builder::new(SHAPE, 0).dense(3).build());
    for goal in GOALS {
        let mut saved = state(&rtn, goal, 20);
        for index in 0..saved.len() {
            assert!(Learner::restore(rtn.model(), &mut saved[..index]).is_err());
            saved[index] ^= 4;
            let error = Learner::restore(rtn.model(), &mut saved).err();
            assert!(
                matches!(error, Some(Error::NotAState | Error::DamagedState)),
                "{index}: {error:?}"
            );
            saved[index] ^= 4;
        }
        for other in [&other, &plain] {
            assert_eq!(Learner::restore(other.model(), &mut saved).err(), Some(Error::OtherModel));
        }
        let errors = [
            Classes::restore(rtn.model(), &mut saved).err(),
            Normal::restore(rtn.model(), &mut saved).err(),
        ];
        assert_eq!(Vec::from_iter(errors.into_iter().flatten()), [Error::OtherGoal]);
    }
}

#[test]
fn a_full_buffer_or_a_bad_name_changes_nothing_and_forgetting_makes_room() {
    let (rtn, mut scratch) = (learner(0), vec![0; 2000]);
    let (model, output) = (rtn.model(), rtn.model().run(&[9; 99], &mut scratch).unwrap());
    let [two, three] = [2, 3].map(|classes| Classes::buffer_bytes(model, classes).unwrap() as u32);
    let mut buffer = vec![0; two as usize];
    let mut classes = Classes::new(model, &mut buffer).unwrap();
    assert_eq!(classes.classify(&output), Err(Error::TooFewExamples));
    ["a", "b", "a"].into_iter().for_each(|name| classes.learn(&output, name).unwrap());
    let before = classes.save().to_vec();
    assert_eq!(classes.learn(&output, "c"), Err(Error::StateSize { needed: three, found: two }));
    for name in ["", "a\0", &"x".repeat(33)] {
        assert_eq!(classes.learn(&output, name), Err(Error::BadName));
    }
    assert_eq!(classes.learn(&Default::default(), "a"), Err(Error::OtherModel));
    assert!(classes.save() == before && classes.forget("a") && !classes.forget("a"));
    classes.learn(&output, &"x".repeat(32)).unwrap();
    assert!(classes.names().eq(["b", &"x".repeat(32)]));

    assert!(matches!(Normal::new(model, &mut buffer, 10), Err(Error::StateSize { .. })));
    assert_eq!(Normal::new(model, &mut [0; 2000], 0).err(), Some(Error::BadRate));
    assert_eq!(
        Normal::new(model, &mut [0; 2000], 1).unwrap().judge(&output, &mut []),
        Err(Error::TooFewExamples)
    );
}

#[test]
fn the_commands_learn_what_eval_and_predict_then_use() {
    let folder = Folder::with_figures();
    folder.run("train train.npy --recipe small.toml -o model");
    folder.run("fit model train.npy --labels train.txt --classes bars,disc -o model");
    folder.run("export model -o plain.rtn");
    folder.run(
        "export model -o model.rtn --learning train.npy --labels train.txt --classes bars,disc",
    );
    assert_eq!(folder.run("predict plain.rtn test.npy"), folder.run("predict model.rtn test.npy"));

    let rings = "train.npy --labels train.txt --classes ring";
    folder.fails(&format!("learn classes plain.rtn {rings} -o state"), &["--learning"]);
    folder.fails(
        &format!("learn classes model.rtn {rings} --buffer 100 -o state"),
        &["1 classes need", "100"],
    );
    assert_eq!(
        folder.json(&format!("learn classes model.rtn {rings} --labels-per-class 10 -o state"))["images"],
        10
    );
    let eval = "test.npy --labels test.txt --classes bars,disc,ring --state state";
    let report = folder.json(&format!("eval model.rtn {eval} --confusion"));
    assert!(report["accuracy"].as_f64() > Some(0.7) && report["classes"][2] == "ring", "{report}");
    folder.fails(&format!("eval plain.rtn {eval}"), &["state", "different model"]);
    folder
        .fails("predict model.rtn test.npy --state test.txt", &["test.txt", "not a learned state"]);

    folder.run(&format!("learn normal plain.rtn {rings} -o state"));
    assert!(
        folder.json(&format!("eval plain.rtn {eval} --normal ring"))["auc"].as_f64() > Some(0.7)
    );
    folder
        .fails(&format!("learn normal plain.rtn {rings} --limit 9 -o state"), &["10 images", "9"]);
}
