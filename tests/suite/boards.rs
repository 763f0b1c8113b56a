//! The firmware on the emulated boards, and `verify` against boards that misbehave.

use std::time::{Duration, Instant};

use retinula::Shape;
use retinula::data::Labels;
use retinula::learn::Lesson;
use retinula::rtn::Rtn;
use retinula::verify::{self, BOARDS, Board, Firmware, Target};

use crate::kernel::resealed;
use crate::learning::{GOALS, learner};
use crate::random_models::{
    Builder, edge_models, hard_images, packings, random_factor_model, random_model,
    random_rbm_model,
};
use crate::reference;
use crate::support::{Folder, assert_mentions, noise, repository};

#[path = "../../benches/chip_cases.rs"]
mod chip_cases;

pub const SHAPE: Shape = Shape::new(20, 20, 1);

fn board(name: &str) -> &'static Board {
    Board::find(name).unwrap()
}

/// Models with the same seed differ only in their second layer, and only if `units` does.
pub fn model(units: u32) -> Rtn {
    Builder::new(SHAPE, 0).conv(4, 2, [3, 3, 1], [2, 2], 100).dense(units).linear(3).build()
}

/// With `model.rtn` and `images.npy`.
pub fn folder() -> Folder {
    let folder = Folder::new();
    folder.write("model.rtn", model(10).bytes());
    folder.save("images.npy", noise(6, SHAPE, 0));
    folder
}

/// The host's own outputs are compared with the reference on the same models and images. The board's
/// scratch buffer has exactly the stated size, between guard bytes.
fn assert_board_matches_host(name: &str) {
    let models = (0..30).map(random_model).chain((0..16).map(random_factor_model));
    for rtn in models.chain((0..12).map(random_rbm_model)).chain(edge_models()).flat_map(packings) {
        let target = Target::Emulated { board: board(name), image: None };
        let report = verify::verify(&rtn, &hard_images(rtn.model().input()), target, None).unwrap();
        assert_eq!((report.images, report.mismatches, &*report.board), (8, 0, name));
        assert!((200..1024).contains(&report.stack_bytes), "{} bytes of stack", report.stack_bytes);
        let macs: u64 = rtn.model().layers().map(|layer| layer.macs).sum();
        assert!(report.instructions.unwrap() > macs / 20);
    }
    for (seed, goal) in (0..4).zip(GOALS.into_iter().cycle()) {
        let (rtn, target) = (learner(seed), Target::Emulated { board: board(name), image: None });
        let (images, labels) = (
            noise(25, rtn.model().input(), 0),
            Labels::from_names((0..25).map(|image| format!("{}", image % 4)).collect()),
        );
        let lesson =
            Lesson { goal, images: &images, labels: Some(&labels), buffer_bytes: Some(1500) };
        let report =
            verify::verify_learning(&rtn, &hard_images(images.shape), Some(lesson), target, None)
                .unwrap();
        assert_eq!(report.failure(), None);
        let learning = report.learning.unwrap();
        assert!(learning.same_state && learning.state_bytes == lesson.learn(&rtn).unwrap().len());
        assert!(
            learning.cost > 1000 && (100..1536).contains(&learning.stack_bytes),
            "{learning:?}"
        );
    }
}

#[test]
fn cortex_m0_matches_the_host() {
    assert_board_matches_host("qemu-m0");
}

#[test]
fn cortex_m4_matches_the_host() {
    assert_board_matches_host("qemu-m4");
}

#[test]
fn cortex_m55_matches_the_host() {
    assert_board_matches_host("qemu-m55");
}

#[test]
fn risc_v_matches_the_host() {
    assert_board_matches_host("qemu-rv32");
}

#[test]
fn the_largest_patch_with_extreme_weights_gives_the_host_s_bytes_on_a_chip() {
    let shape = Shape::new(1, 65_537, 1);
    let rtn = Builder::new(shape, 3).conv(5, 2, [1, 65_536, 1], [1, 2], 0).build();
    let white = hard_images(shape).select(&[1]);
    let target = Target::Emulated { board: board("qemu-m4"), image: None };
    assert_eq!(verify::verify(&rtn, &white, target, None).unwrap().failure(), None);
}

#[test]
fn the_arm_cores_keep_their_lead_over_cmsis_nn_in_instructions_and_ram() {
    for (index, board) in BOARDS.iter().take(3).enumerate() {
        let ratios = chip_cases::CASES.each_ref().map(|case| {
            let (rtn, images) = case.model(board).unwrap();
            assert!(
                case.unpooled_bytes.is_none_or(|theirs| 4 * rtn.model().scratch_bytes() <= theirs)
            );
            case.cmsis_nn[index] as f64
                / chip_cases::instructions(&rtn, &images, board).unwrap() as f64
        });
        // These are counts, which no load on the machine changes. The margin is for other compilers.
        let least = if board.name == "qemu-m55" { 1.0 } else { 1.5 };
        assert!(
            ratios.iter().all(|&ratio| ratio > least) && ratios[2] > 1.9,
            "{}: {ratios:?}",
            board.name
        );
    }
}

#[test]
fn zero_inputs_are_skipped() {
    let shape = Shape::new(20, 20, 1);
    let dense = noise(1, shape, 0);
    let mut sparse = dense.clone();
    sparse
        .bytes
        .indexed_iter_mut()
        .for_each(|((_, at), byte)| *byte *= u8::from((170..200).contains(&at)));
    let model = || Builder::new(shape, 0);
    for rtn in [model().dense(64).build(), model().conv(32, 1, [5, 5, 1], [2, 2], 0).build()] {
        for board in ["qemu-m0", "qemu-m4", "qemu-rv32"].map(board) {
            let [full, few] = [&dense, &sparse]
                .map(|images| chip_cases::instructions(&rtn, images, board).unwrap());
            assert!(10 * few < 7 * full, "{few} of {full} on {}", board.name);
        }
    }
}

/// A board's image with each such instruction replaced.
fn patched(rtn: &Rtn, board: &'static Board, old: [u8; 4], new: [u8; 4]) -> String {
    let image = Firmware::build(board).unwrap().image(rtn).unwrap();
    let mut records: Vec<_> = ihex::Reader::new(&image).map(Result::unwrap).collect();
    let mut bytes = Vec::from_iter(records.iter_mut().flat_map(|record| match record {
        ihex::Record::Data { value, .. } => &mut value[..],
        _ => &mut [],
    }));
    for at in 0..bytes.len() - 4 {
        if (0..4).all(|i| *bytes[at + i] == old[i]) {
            (0..4).for_each(|i| *bytes[at + i] = new[i]);
        }
    }
    ihex::create_object_file_representation(&records).unwrap()
}

#[test]
fn a_kernel_that_writes_before_its_scratch_buffer_is_caught_by_the_guard_bytes() {
    // A load of two sums becomes a store to the eight bytes before them.
    let (rtn, board) = (Builder::new(SHAPE, 0).dense(4).dense(4).build(), board("qemu-m4"));
    let image = patched(&rtn, board, [0xD7, 0xE9, 0x00, 0x56], [0x47, 0xE9, 0x02, 0x56]);
    let target = Target::Emulated { board, image: Some(image.as_bytes()) };
    let error = verify::verify(&rtn, &noise(1, SHAPE, 0), target, None).unwrap_err();
    assert_mentions(&error.to_string(), &["outside its scratch buffer"]);
}

#[test]
fn the_default_model_fits_and_verifies_on_every_board() {
    let folder = Folder::with_figures();
    folder.run("train train.npy -o model");
    folder.run("fit model train.npy --labels train.txt -o model");
    folder.run("export model -o model.rtn");
    for board in BOARDS {
        let output = folder
            .command(&format!("verify model.rtn test.npy --limit 5 --json --board {}", board.name))
            .output()
            .unwrap();
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(output.status.success());
        assert_eq!([&report["images"], &report["mismatches"]], [5, 0]);
        assert!(
            report["instructions"].as_u64() > Some(100_000)
                && report["stack_bytes"].as_u64() > Some(0)
        );
        assert_mentions(
            &String::from_utf8_lossy(&output.stderr),
            &["board: INFO self-test passed"],
        );
    }
}

#[test]
fn each_kind_of_rbm_verifies_on_the_smallest_board() {
    let (folder, rbm) = (Folder::with_figures(), "[[layer]]\nkind = 'rbm'\nepochs = 4\n");
    for (keys, fit, export) in [
        ("hidden = 40\nvisible = 'gaussian'\nwhiten = true\ndelete = 200".to_owned(), "", ""),
        ("hidden = 40\nvisible = 'gaussian'\nlearn_sigma = true".to_owned(), "", " --generative"),
        ("start = 'windows'\nkeep_windows = true".to_owned(), " --fine-tune --epochs 1", ""),
        ("start = 'windows'\nkeep_windows = true".to_owned(), "", " --generative"),
        (format!("hidden = 40\n{rbm}start = 'transposed'"), " --fine-tune --epochs 1", ""),
    ] {
        folder.write("recipe.toml", format!("{rbm}{keys}"));
        folder.run("train train.npy --recipe recipe.toml -o model");
        folder.run(&format!("fit model train.npy --labels train.txt --penalty 0.01 -o model{fit}"));
        folder.run(&format!("export model -o model.rtn{export}"));
        let report = folder.json("verify model.rtn test.npy --limit 3 --board qemu-m0");
        assert_eq!([&report["images"], &report["mismatches"]], [3, 0]);
    }
}

#[test]
fn a_board_with_another_model_fails_at_the_first_image_layer_and_index_that_differ() {
    // One weight of the head differs. It meets a feature that black images leave at 0.
    let weights = |last: i8| {
        let mut rows = vec![vec![1; SHAPE.values()]; 6];
        rows[4][399] = last;
        let words = [
            6,
            1f32.to_bits(),
            0,
            1 << 28,
            0,
            1 << 28,
            0,
            1 << 28,
            0,
            1 << 28,
            0,
            1 << 28,
            0,
            1 << 28,
        ];
        let body = [
            zerocopy::IntoBytes::as_bytes(&words[..]),
            zerocopy::IntoBytes::as_bytes(&retinula::quantize::pack(&rows)[..]),
        ]
        .concat();
        let names: Vec<String> = (0..6).map(|class| class.to_string()).collect();
        retinula::export::assemble(
            crate::support::input(SHAPE),
            &names,
            [("linear", retinula::quantize::Record::new(4, body))],
        )
        .unwrap()
    };
    let mut images = noise(5, SHAPE, 0);
    images.bytes.column_mut(399).assign(&ndarray::arr1(&[0, 0, 3, 0, 3]));
    let folder = Folder::new();
    folder.save("images.npy", images);
    folder.write("ours.rtn", weights(1).bytes());
    folder.write("theirs.rtn", weights(2).bytes());
    folder.run("firmware theirs.rtn --board qemu-m4 -o theirs.hex");

    let command = "verify ours.rtn images.npy --board qemu-m4 --image theirs.hex --json";
    let output = folder.fails(command, &["different model", "image 2, layer 0 (linear), index 16"]);
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!([&report["images"], &report["mismatches"]], [5, 2]);
}

#[test]
fn a_mismatch_in_an_inner_layer_is_placed_where_the_reference_places_it() {
    let (ours, theirs, images) = (model(300), model(299), noise(2, SHAPE, 0));
    let image = Firmware::build(board("qemu-rv32")).unwrap().image(&theirs).unwrap();
    let target = Target::Emulated { board: board("qemu-rv32"), image: Some(image.as_bytes()) };
    let found = verify::verify(&ours, &images, target, None).unwrap().first_mismatch.unwrap();

    let [host, board] = [&ours, &theirs]
        .map(|rtn| reference::run(rtn.bytes(), images.bytes.row(0).as_slice().unwrap()));
    let index = (0..300).find(|&index| host[1].get(index) != board[1].get(index)).unwrap();
    assert_eq!(host[0], board[0]);
    assert_eq!((found.image, found.layer, found.kind, found.index), (0, 1, "dense", index));
    assert_eq!(
        (found.host, found.board),
        (host[1].get(index).copied(), board[1].get(index).copied())
    );
}

#[test]
fn a_board_whose_model_takes_other_images_says_so() {
    let folder = folder();
    folder.write("other.rtn", Builder::new(Shape::new(4, 4, 1), 0).dense(2).build().bytes());
    folder.run("firmware other.rtn --board qemu-m0 -o other.hex");
    folder.fails(
        "verify model.rtn images.npy --board qemu-m0 --image other.hex",
        &["different model", "4x4x1"],
    );
}

#[test]
fn a_chip_that_computes_wrongly_fails_its_self_test_and_is_still_compared() {
    // One SMLAD becomes an SMLADX, which crosses its halfwords.
    let (rtn, board) = (model(10), board("qemu-m4"));
    let image = patched(&rtn, board, [0x25, 0xFB, 0x0A, 0x33], [0x25, 0xFB, 0x1A, 0x33]);
    let report = verify::verify(
        &rtn,
        &noise(2, SHAPE, 0),
        Target::Emulated { board, image: Some(image.as_bytes()) },
        None,
    )
    .unwrap();
    assert!(report.same_model);
    assert_mentions(&report.failure().unwrap(), &["self-test", "image 0, layer 1 (dense)"]);
}

#[test]
fn a_chip_that_learns_wrongly_is_found_out() {
    // The step of the dither, which only learning uses, is changed where the program loads it from.
    let (rtn, board) = (learner(0), board("qemu-m0"));
    let image = patched(&rtn, board, 0x91E1_0DA5u32.to_le_bytes(), 0xE1_0DA5u32.to_le_bytes());
    let folder = Folder::new();
    folder.write("model.rtn", rtn.bytes());
    folder.write("wrong.hex", image);
    folder.save("images.npy", noise(5, rtn.model().input(), 0));
    folder.write("labels.txt", "a\nb\nc\nb\na");
    let verify = "verify model.rtn images.npy --labels labels.txt --board qemu-m0 --learn classes";
    assert_eq!(folder.json(verify)["learning"]["same_state"], true);
    folder.fails(&format!("{verify} --image wrong.hex"), &["differ from example 3 on"]);
    folder.fails(&format!("{verify} --buffer 16K"), &["16384 bytes of RAM", "leaves"]);
}

#[test]
fn another_model_file_fails_even_if_its_outputs_agree() {
    let folder = folder();
    folder.write("renamed.rtn", &resealed(&model(10), |file| file[52] = b'C')[..]);
    folder.run("firmware renamed.rtn --board qemu-m0 -o renamed.hex");
    folder.fails(
        "verify model.rtn images.npy --board qemu-m0 --image renamed.hex -q",
        &["different model"],
    );
}

#[test]
fn a_model_too_large_for_the_board_is_refused_with_the_sizes() {
    let folder = folder();
    folder.write("flash.rtn", Builder::new(SHAPE, 0).dense(700).build().bytes());
    folder
        .write("ram.rtn", Builder::new(SHAPE, 0).conv(50, 1, [3, 3, 1], [1, 1], 0).build().bytes());
    folder.fails(
        "verify flash.rtn images.npy --board qemu-m0",
        &["too large for qemu-m0", "bytes of flash"],
    );
    folder.fails(
        "verify ram.rtn images.npy --board qemu-m0",
        &["too large for qemu-m0", "bytes of RAM"],
    );
    assert_eq!(folder.json("verify ram.rtn images.npy --board qemu-m4")["mismatches"], 0);
}

#[test]
fn a_model_that_fills_the_micro_bit_to_the_last_bytes_runs() {
    let firmware = Firmware::build(board("qemu-m0")).unwrap();
    let sized = |width| {
        Builder::new(Shape::new(1, width, 1), 0)
            .conv(2, 1, [1, 3, 1], [1, 1], 7)
            .average([1, 9, 9])
            .linear(2)
            .build()
    };
    let widths: Vec<u32> = (100..8000).collect();
    let rtn =
        sized(widths[widths.partition_point(|&width| firmware.spare(&sized(width)).is_ok()) - 1]);
    assert!(firmware.spare(&rtn).unwrap().1 < 8);
    let target = Target::Emulated { board: board("qemu-m0"), image: None };
    assert_eq!(
        verify::verify(&rtn, &noise(2, rtn.model().input(), 0), target, None).unwrap().mismatches,
        0
    );
}

#[test]
fn a_board_that_hangs_or_never_starts_is_an_error() {
    let folder = folder();
    // A stack pointer, a reset vector, and a branch to itself.
    folder.write("hang.hex", ":0A0000000040002009000000FEE7A8\n:00000001FF\n");
    let start = Instant::now();
    folder.fails(
        "verify model.rtn images.npy --board qemu-m0 --image hang.hex --timeout 1",
        &["did not answer within 1s", "hangs"],
    );
    assert!(start.elapsed() < Duration::from_secs(9));
    folder.fails("verify model.rtn images.npy --board qemu-m0 --image model.rtn", &["QEMU quit"]);
    folder.fails(
        "verify model.rtn images.npy --port no-such-port",
        &["cannot open the serial port no-such-port"],
    );
}

#[test]
fn the_host_s_build_fetches_every_crate_of_the_firmware_so_that_verify_works_offline() {
    let packages = |lock: &str| {
        let lock: toml::Table = std::fs::read_to_string(repository(lock)).unwrap().parse().unwrap();
        let published = lock["package"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|package| package.get("source").is_some());
        published
            .map(|package| format!("{} {}", package["name"], package["version"]))
            .collect::<Vec<_>>()
    };
    let (host, mut firmware) = (packages("Cargo.lock"), packages("firmware/Cargo.lock"));
    firmware.extend(packages("kernel/c/Cargo.lock"));
    firmware.retain(|package| !host.contains(package));
    assert_eq!(firmware, [""; 0]);
}
