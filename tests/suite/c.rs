//! The C interface: its header, its programs under QEMU, its size, and the proof that it cannot panic.

use std::collections::BTreeSet;
use std::process::{Command, Output};

use object::{Object, ObjectSection};
use retinula::c::Library;
use retinula::export::with_learning;
use retinula::rtn::Rtn;
use retinula::{Core, Shape};
use retinula_kernel::{Area, Classes, Frame, Normal};
use zerocopy::IntoBytes;

use crate::frames::{FORMATS, row_bytes};
use crate::random_models::{Builder, hard_images};
use crate::support::{Folder, assert_mentions, figures, noise, repository};

const CORES: [Core; 4] = [Core::CortexM0, Core::CortexM4, Core::CortexM55, Core::Riscv32];
const NAMES: [&str; 5] = ["<b>x</b>", "=1+1", "a\"*/", "??/\\", "größe1"];

/// Runs the example's Makefile in a folder.
fn make(folder: &Folder, settings: &[String]) -> Output {
    let mut make = Command::new("make");
    make.args(["-s", "-B", "run", "-f"]).arg(repository("examples/c/Makefile")).args(settings);
    make.current_dir(folder.path("")).stdin(std::process::Stdio::null()).output().unwrap()
}

#[track_caller]
fn printed(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// With `RETINULA_WRITE_HEADER` set, it writes the header anew.
#[test]
fn the_header_is_what_cbindgen_makes_of_the_crate() {
    let config = cbindgen::Config::from_file(repository("kernel/c/cbindgen.toml")).unwrap();
    let builder =
        cbindgen::Builder::new().with_config(config).with_src(repository("kernel/c/src/lib.rs"));
    let (mut header, path) = (Vec::new(), repository("kernel/c/retinula.h"));
    builder.generate().unwrap().write(&mut header);
    if std::env::var_os("RETINULA_WRITE_HEADER").is_some() {
        std::fs::write(&path, &header).unwrap();
    }
    assert!(std::fs::read(path).unwrap() == header, "run this test with RETINULA_WRITE_HEADER=1");
}

#[test]
fn the_example_prints_what_predict_prints_and_a_library_for_other_layers_says_so() {
    let folder = Folder::new();
    let (small, shape) = (figures(12, 5).0, Shape::new(45, 61, 3));
    let mut large = noise(12, shape, 0);
    for (small, mut large) in small.bytes.rows().into_iter().zip(large.bytes.rows_mut()) {
        let pixels = small.to_slice().unwrap();
        retinula_kernel::resize(
            pixels,
            Shape::new(28, 28, 1),
            large.as_slice_mut().unwrap(),
            shape,
        )
        .unwrap();
    }
    folder.save("frames.npy", large);
    for name in ["shapes", "sneakers"] {
        folder.write(
            &format!("{name}.rtn"),
            std::fs::read(repository(&format!("models/{name}.rtn"))).unwrap(),
        );
        folder.run(&format!("export {name}.rtn --c-header model.h"));
        if name == "sneakers" {
            let refused = make(&folder, &[]);
            assert!(!refused.status.success());
            assert_mentions(
                &String::from_utf8_lossy(&refused.stderr),
                &["built without a kind of layer"],
            );
        }
        folder.run(&format!("library --target cortex-m4 --for {name}.rtn -o retinula"));

        let line = |line: &str| {
            let found: serde_json::Value = serde_json::from_str(line).unwrap();
            (found["class"].as_str().unwrap().to_owned(), found["score"].as_f64().unwrap())
        };
        let (host, board) = (
            folder.run(&format!("predict {name}.rtn frames.npy --json")),
            printed(make(&folder, &[])),
        );
        assert_eq!(board.lines().count(), 12);
        for ((class, score), found) in host.lines().map(line).zip(board.lines()) {
            let (found_class, found_score) = found.split_once('\t').unwrap();
            assert!(
                class == found_class && (score - found_score.parse::<f64>().unwrap()).abs() < 1e-4,
                "{found}"
            );
        }
    }
}

/// `cases.h` for `checks.c`, and the lines that it should then print.
fn cases(rtn: &Rtn) -> (String, Vec<String>) {
    let (model, input) = (rtn.model(), rtn.model().input());
    let list = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{byte},")));
    let (mut arrays, mut frames, mut lines) =
        (String::new(), String::new(), NAMES.map(String::from).to_vec());
    let mut add = |frame: Frame, bytes: &[u8], fields: String| {
        let (mut pixels, name) = (vec![0; input.values()], format!("frame{}", lines.len()));
        model.resize(&frame, &mut pixels).unwrap();
        lines.push(hex::encode(pixels));
        arrays += &format!("static const uint8_t {name}[] = {{0,{}}};\n", list(bytes));
        frames += &format!("{{.bytes = {name} + 1, .length = {}, {fields}}},\n", bytes.len());
    };
    for (height, width) in [(96, 96), (97, 61)] {
        let board = hard_images(Shape::new(height, width, 1)).bytes.row(2).to_vec();
        let frame = Frame::new(&board, FORMATS[0].0, height, width);
        add(frame, &board, format!(".height = {height}, .width = {width}"));
    }
    for (seed, (format, name)) in FORMATS.into_iter().enumerate() {
        let stride = row_bytes(format, 47) + 3;
        let bytes = noise(1, Shape::new(40, stride as u32, 1), seed as u64).bytes.row(0).to_vec();
        let frame = Frame::new(&bytes, format, 40, 47).with_stride(stride);
        let (frame, crop) = match seed % 2 {
            0 => (frame.cropped(Area { rows: 2..39, columns: 3..20 }), ".crop = {2, 3, 37, 17}"),
            _ => (frame.centred(input), ".centred = true"),
        };
        add(
            frame,
            &bytes,
            format!(
                ".format = RETINULA_{name}, .height = 40, .width = 47, .stride = {stride}, {crop}"
            ),
        );
    }

    let (images, mut scratch) = (noise(12, input, 1).bytes, vec![0; model.scratch_bytes()]);
    let mut buffers = [Classes::buffer_bytes(model, 3).unwrap(), Normal::buffer_bytes(model, 3)]
        .map(|n| vec![0; n]);
    let [first, second] = &mut buffers;
    let (mut classes, mut normal) =
        (Classes::new(model, first).unwrap(), Normal::new(model, second, 50_000).unwrap());
    for (image, name) in images.rows().into_iter().zip(["a", "b", "c"].into_iter().cycle()) {
        let output = model.run(image.to_slice().unwrap(), &mut scratch).unwrap();
        let confidence = output.confidence(output.class().unwrap());
        lines.extend(
            [output.features(), output.scores().as_bytes(), confidence.as_bytes()].map(hex::encode),
        );
        classes.learn(&output, name).unwrap();
        normal.learn(&output).unwrap();
    }
    let (last, mut map) =
        (model.run(images.row(11).to_slice().unwrap(), &mut scratch).unwrap(), [0; 100]);
    assert!(classes.forget("b"));
    lines.push(hex::encode(classes.save()));
    lines.push(
        classes.classify(&last).map(|found| format!("{} {}", found.name, found.distance)).unwrap(),
    );
    lines.push(hex::encode(normal.save()));
    let odd = normal.judge(&last, &mut map).unwrap();
    lines.extend([
        format!("{} {} {}", u8::from(odd.is_alarm()), odd.score, odd.threshold),
        hex::encode(odd.map),
    ]);

    let images = String::from_iter(
        images.rows().into_iter().map(|row| format!("{{{}}},\n", list(&row.to_vec()))),
    );
    let tables = format!(
        "static const retinula_frame FRAMES[] = {{\n{frames}}};\nstatic const uint8_t IMAGES[][MODEL_INPUT_BYTES] = {{\n{images}}};\n"
    );
    (arrays + &tables, lines)
}

#[test]
fn every_function_gives_the_hosts_answers_on_each_arm_core_at_odd_addresses() {
    let (folder, input) = (Folder::new(), Shape::new(32, 32, 3));
    let rtn = Builder::new(input, 0)
        .conv(9, 2, [4, 4, 2], [3, 3], 0)
        .average([2, 2, 1])
        .named(&NAMES)
        .build();
    folder.write("plain.rtn", with_learning(&rtn, &noise(40, input, 0), 0).unwrap().bytes());
    for (core, float) in [
        ("cortex-m0", "soft"),
        ("cortex-m4", "hard"),
        ("cortex-m4", "soft"),
        ("cortex-m55", "hard"),
    ] {
        folder.run(&format!("export plain.rtn --target {core} -o model.rtn --c-header model.h"));
        // With soft floats the program leaves the floating-point unit off, and any use of it is a fault.
        let option = if float == "soft" { " --soft-float" } else { "" };
        folder.run(&format!("library --target {core} -o retinula{option}"));
        let (header, expected) = cases(&Rtn::load(&folder.path("model.rtn")).unwrap());
        folder.write("cases.h", header);
        let settings = [
            format!("CORE={core}"),
            format!("FLOAT={float}"),
            format!("SOURCES={}", repository("tests/c/checks.c").display()),
        ];
        assert_eq!(Vec::from_iter(printed(make(&folder, &settings)).lines()), expected, "{core}");
    }
}

/// Links a library with only these of its functions, and gives the bytes of flash that it takes.
fn linked(archive: &[u8], functions: &[&str]) -> Result<u64, String> {
    let folder = Folder::new();
    let sysroot =
        printed(Command::new("rustc").args(["--print", "target-libdir"]).output().unwrap());
    let mut linker = Command::new(format!("{}/../bin/rust-lld", sysroot.trim()));
    linker
        .args(["-flavor", "gnu", "--gc-sections", "-e", "retinula_open", "-o"])
        .arg(folder.path("linked"));
    linker.args(functions.iter().map(|name| format!("--undefined=retinula_{name}")));
    let output = linker.arg(folder.write("library.a", archive)).output().unwrap();
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    let elf = folder.read("linked");
    let elf = object::File::parse(&elf[..]).unwrap();
    Ok([".text", ".rodata"]
        .map(|name| elf.section_by_name(name).map_or(0, |part| part.size()))
        .iter()
        .sum())
}

#[test]
fn no_function_can_panic_on_any_core() {
    let declared =
        Library::header().split('(').filter_map(|before| before.rsplit_once("retinula_"));
    let is_name = |name: &&str| name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    let functions = Vec::from_iter(declared.map(|(_, name)| name).filter(is_name));
    assert!(functions.len() >= 20 && functions.contains(&"run") && functions.contains(&"judge"));
    for core in CORES {
        let library =
            Library { core, soft_float: false, features: BTreeSet::new(), forbids_panic: true };
        assert!(linked(&library.build().unwrap(), &functions).unwrap() > 20_000);
    }
}

#[test]
fn that_proof_fails_for_a_build_whose_arithmetic_may_panic() {
    let (folder, target) = (repository("target/chips"), Core::CortexM4.rust_target(false));
    let mut cargo = Command::new("cargo");
    cargo.args(["build", "--release", "--locked", "--target", target, "--no-default-features"]);
    cargo.args(["--features", "forbid-panic,retinula-kernel/dense", "--target-dir"]).arg(&folder);
    printed(
        cargo
            .env("RUSTFLAGS", "-Coverflow-checks")
            .current_dir(repository("kernel/c"))
            .output()
            .unwrap(),
    );
    let archive = std::fs::read(folder.join(target).join("release/libretinula.a")).unwrap();
    assert_mentions(
        &linked(&archive, &["run"]).unwrap_err(),
        &["undefined symbol: the_kernel_can_panic"],
    );
}

#[test]
fn a_library_for_a_shipped_model_takes_under_16_kb_on_cortex_m4() {
    let size = |features| {
        let library =
            Library { core: Core::CortexM4, soft_float: false, features, forbids_panic: false };
        linked(&library.build().unwrap(), &["self_test", "run"]).unwrap()
    };
    let all = size(BTreeSet::new());
    assert!(all < 26 << 10, "{all} bytes");
    for name in ["fashion-mnist", "mnist", "sneakers"] {
        let own =
            size(Rtn::load(&repository(&format!("models/{name}.rtn"))).unwrap().kernel_features());
        assert!(own <= 16 << 10, "{own} bytes for {name}");
    }
}

#[test]
fn a_header_takes_its_names_from_its_file_and_never_replaces_the_librarys() {
    let folder = Folder::new();
    folder.write("a.rtn", Builder::new(Shape::new(4, 5, 1), 0).dense(3).build().bytes());
    folder.run("export a.rtn --c-header 2-Parts.v1.h");
    let header = String::from_utf8(folder.read("2-Parts.v1.h")).unwrap();
    assert_mentions(
        &header,
        &["MODEL_2_PARTS_V1_INPUT_BYTES 20", "uint32_t model_2_parts_v1_rtn["],
    );
    folder.fails("export a.rtn --c-header retinula.h", &["library's header"]);
    folder.fails("export a.rtn --c-header a.rtn", &["a.rtn"]);
    folder.fails("export a.rtn -o b.rtn --flash 100", &["the limit is 100", "float model"]);
}
