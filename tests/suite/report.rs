//! The page that `report` writes. Its figures are checked against those of other commands.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use image::RgbImage;
use ndarray::{Array1, Array2, Axis};
use retinula::data::{Images, Labels};
use retinula::model::Model;
use retinula::network::Stage;
use retinula::{Shape, fit};
use serde_json::{Value, json};

use crate::support::*;

const DBN: &str = "[[layer]]\nkind = 'rbm'\nhidden = 36\nepochs = 12\nbatch = 20\n\
                   [[layer]]\nkind = 'rbm'\nhidden = 21\nepochs = 3\n";
const TEST: &str = "test.npy --labels test.txt";
const HOSTILE: [&str; 4] = ["<b>x</b>", "=1+1", "a\"*/", "</style><script>alert(1)</script>"];

/// A page, or a piece of one.
#[derive(Clone, Copy)]
struct Html<'a>(&'a str);

impl<'a> Html<'a> {
    /// Whatever lies between each `start` and the next `end`.
    fn between(self, start: &str, end: &str) -> Vec<Self> {
        self.0.split(start).skip(1).map(|rest| Self(rest.split(end).next().unwrap())).collect()
    }

    fn section(self, id: &str) -> Self {
        self.between(&format!("<section id=\"{id}\">"), "</section>")[0]
    }

    /// The text of each element with this tag.
    fn texts(self, tag: &str) -> Vec<String> {
        let found = self.between(&format!("<{tag}"), &format!("</{tag}>")).into_iter();
        let text = |element: Self| {
            let pieces = element.0.split('<').map(|piece| piece.split_once('>').unwrap().1);
            let entities = [("&lt;", "<"), ("&gt;", ">"), ("&quot;", "\""), ("&amp;", "&")];
            entities.iter().fold(String::from_iter(pieces), |text, (a, b)| text.replace(a, b))
        };
        found.filter(|element| element.0.starts_with([' ', '>'])).map(text).collect()
    }

    /// The cells of a table that hold numbers.
    fn numbers(self, table: usize) -> Vec<Vec<f64>> {
        let rows = self.between("<tbody>", "</tbody>")[table].between("<tr", "</tr>").into_iter();
        rows.map(|row| row.texts("td").iter().filter_map(|cell| number(cell)).collect()).collect()
    }

    /// The large number that has this name.
    fn figure(self, name: &str) -> f64 {
        number(self.between(&format!("<dt>{name}</dt><dd>"), "<")[0].0).unwrap()
    }

    fn pictures(self) -> Vec<RgbImage> {
        let decode = |text: Self| image::load_from_memory(&BASE64_STANDARD.decode(text.0).unwrap());
        self.between("base64,", "\"").into_iter().map(|text| decode(text).unwrap().into()).collect()
    }

    /// The sections that say what they lack.
    fn lacking(self) -> String {
        let sections = self.between("<section id=\"", "</section>").into_iter();
        let lacking = sections.filter(|section| section.0.contains("class=\"lacking\""));
        Vec::from_iter(lacking.map(|section| section.0.split('"').next().unwrap())).join(" ")
    }
}

fn number(text: &str) -> Option<f64> {
    text.replace([',', '%'], "").parse().ok()
}

/// The first channel, in levels.
fn levels(picture: &RgbImage) -> Array1<f32> {
    picture.pixels().map(|pixel| f32::from(pixel[0])).collect()
}

#[track_caller]
fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!((found - expected).abs() <= tolerance, "{found} is not {expected}");
}

fn report(folder: &Folder, arguments: &str) -> String {
    folder.run(&format!("report {arguments} -o page.html"));
    let page = String::from_utf8(folder.read("page.html")).unwrap();
    let markup = Html(&page).between("<", ">");
    assert!(markup.iter().all(|tag| tag.0.contains("base64") || !tag.0.contains("NaN")));
    assert!(page.len() < 1 << 20, "`{arguments}` takes {} bytes", page.len());
    page
}

/// The figures, with `model` fitted on few of them.
fn with_model(recipe: &str) -> (Folder, Model) {
    let (folder, (images, labels)) = (Folder::with_figures(), figures(240, 1));
    let model = fitted(&images, &labels, recipe);
    model.save(&folder.path("model")).unwrap();
    (folder, model)
}

fn features(folder: &Folder, model: &str) -> Array2<f32> {
    folder.run(&format!("features {model} test.npy -o features.npy"));
    ndarray_npy::read_npy(folder.path("features.npy")).unwrap()
}

fn predictions(folder: &Folder, arguments: &str) -> Vec<Value> {
    let lines = folder.run(&format!("predict {arguments} --json"));
    let mut all = Vec::from_iter(lines.lines().map(|line| line.parse::<Value>().unwrap()));
    all.sort_by(|a, b| b["score"].as_f64().partial_cmp(&a["score"].as_f64()).unwrap());
    all
}

/// Checks that the section shows the first of these predictions, each with its own image.
fn assert_exhibits(section: Html, expected: &[Value], images: &Images) {
    let sources = Vec::from_iter(expected.iter().take(24).map(|found| &found["source"]));
    assert!(sources.len() > 5);
    assert_eq!(json!(section.texts("small")), json!(sources));
    for (figure, source) in section.between("<figure", "</figure>").iter().zip(sources) {
        let image = source.as_str().unwrap().split('#').nth(1).unwrap().parse().unwrap();
        assert_eq!(levels(&figure.pictures()[0]), images.bytes.row(image).mapv(f32::from));
    }
}

#[test]
fn answers_and_costs_are_those_of_eval_predict_and_inspect() {
    let (folder, _) = with_model(SMALL);
    folder.run("export model -o model.rtn");
    let (images, labels) = figures(300, 2);
    for model in ["model", "model.rtn"] {
        let page = report(&folder, &format!("{model} {TEST}"));
        let (page, eval) = (Html(&page), folder.json(&format!("eval {model} {TEST} --confusion")));
        let confusion: Vec<Vec<f64>> = serde_json::from_value(eval["confusion"].clone()).unwrap();
        assert_eq!(page.section("answers").numbers(0), confusion);
        assert_near(page.figure("Accuracy"), 100.0 * eval["accuracy"].as_f64().unwrap(), 0.006);

        let mut wrong = predictions(&folder, &format!("{model} test.npy"));
        wrong.retain(|found| {
            let image: usize = found["source"].as_str().unwrap()[9..].parse().unwrap();
            found["class"] != labels.names[labels.classes[image]]
        });
        assert_exhibits(page.section("answers"), &wrong, &images);

        let summary = folder.json(&format!("inspect {model}"));
        let costs = |part: &Value| {
            ["flash_bytes", "ram_bytes", "macs"].map(|key| part[key].as_f64().unwrap())
        };
        let [layer, head, all] = [&summary["layers"][0], &summary["head"], &summary].map(costs);
        let rows: [&[f64]; 4] = [&layer, &head, &[all[0] - layer[0] - head[0]], &all];
        assert_eq!(page.section("cost").numbers(0), rows);
    }
    let said = folder.json(&format!("report model {TEST} -o page.html"));
    let [float, integer] = ["model", "model.rtn"]
        .map(|model| folder.json(&format!("eval {model} {TEST}"))["accuracy"].clone());
    let bytes = folder.read("page.html").len();
    assert_eq!(
        said,
        json!({"bytes": bytes, "images": 300, "accuracy": float, "integer_accuracy": integer})
    );

    let page = report(&folder, "model test.npy");
    let mut unsure = predictions(&folder, "model test.npy");
    unsure.reverse();
    assert_exhibits(Html(&page).section("answers"), &unsure, &images);
    assert_eq!(page, report(&folder, "model test.npy --threads 1"));

    let pictures = Html(&page).section("reconstructions").pictures();
    for [input, rebuilt] in pictures.as_chunks().0.iter().map(|pair| pair.each_ref().map(levels)) {
        let error = (&input - &rebuilt).pow2().mean().unwrap();
        assert!(error > 0.0 && error < 0.7 * input.var(0.0), "{error} of {}", input.var(0.0));
    }
}

#[test]
fn errors_usage_and_curves_are_those_of_the_features_and_the_model() {
    let (folder, model) = with_model(DBN);
    folder.run("export model --generative -o model.rtn");
    let page = report(&folder, &format!("model {TEST}"));
    let page = Html(&page);
    let [floats, bytes] = ["model", "model.rtn"].map(|model| features(&folder, model) * 255.0);
    let (errors, row) = ((&floats - &bytes).abs(), &page.section("precision").numbers(0)[1]);
    assert_near(row[0], errors.pow2().mean().unwrap().sqrt().into(), 0.006);
    assert_near(row[1], errors.fold(0.0, |a: f32, &b| a.max(b)).into(), 0.06);

    let bars = page.section("usage").between("<svg", "</svg>")[1].texts("title");
    assert_eq!(bars.len(), 21);
    for (filter, mean) in bars.iter().map(|bar| bar["Filter ".len()..].split_once(": ").unwrap()) {
        let own = bytes.column(filter.parse::<usize>().unwrap() - 1).mean().unwrap();
        assert_near(mean.parse().unwrap(), own.into(), 0.01);
    }

    let dots = page.section("curves").texts("title");
    let dots = dots.iter().map(|dot| dot.split_once(": ").unwrap().1.parse::<f32>().unwrap());
    assert!(dots.eq(model.layers.iter().flat_map(|layer| layer.errors.clone())));

    // The float reconstructions are the chip's, and those have the errors that the kernel gives.
    let on_chip = report(&folder, "model.rtn test.npy");
    let [float, chip] =
        [page, Html(&on_chip)].map(|page| page.section("reconstructions").pictures());
    assert_eq!([float.len(), chip.len()], [24, 24]);
    for (float, chip) in float.iter().zip(&chip) {
        assert!((levels(float) - levels(chip)).iter().all(|error| error.abs() < 8.0));
    }
    folder.run("features model.rtn test.npy -o features.npy --errors errors.npy");
    let errors: Array1<f32> = ndarray_npy::read_npy(folder.path("errors.npy")).unwrap();
    let first = (levels(&chip[0]) - levels(&chip[1])).pow2().mean().unwrap();
    assert_near(first.into(), errors[0].into(), 0.05);
}

#[test]
fn filters_are_the_float_weights_in_any_packing() {
    let windows = "[[layer]]\nkind = 'rbm'\nhidden = 36\nstart = 'windows'\nkeep_windows = true\n\
                   merge_after = 1\nepochs = 2\n";
    let coded = format!("{CFA}passes = 2\n");
    let (folder, images) = (Folder::new(), figures(120, 1).0);
    for recipe in [DBN, SMALL, windows, &coded] {
        let model = trained(&images, recipe);
        model.save(&folder.path("model")).unwrap();
        let mut expected = Vec::<Array2<f32>>::new();
        for (_, stage) in model.network().unwrap().stages {
            let weights = match stage {
                Stage::Dense(dense) => dense.affine.weights,
                Stage::Conv(conv) => conv.affine.weights,
                _ => continue,
            };
            expected.push(expected.last().map_or(weights.clone(), |below| weights.dot(below)));
        }
        folder.run("export model --target cortex-m55 -o model.rtn");
        let pages = ["model", "model.rtn"].map(|model| report(&folder, model));
        let [shown, packed] = pages.each_ref().map(|page| Html(page).section("filters").pictures());
        assert!(shown == packed, "{recipe}");
        let filters = Vec::from_iter(expected.iter().flat_map(|weights| weights.outer_iter()));
        assert_eq!(shown.len(), filters.len(), "{recipe}");
        for (picture, filter) in shown.iter().zip(filters) {
            let largest = filter.abs().fold(0.0, |a: f32, &b| a.max(b));
            let errors = levels(picture) - (&filter * (127.0 / largest) + 128.0);
            assert!(errors.iter().all(|error| error.abs() < 4.0), "{recipe}");
        }
    }
}

#[test]
fn an_anomaly_head_shows_its_scores_and_the_strangest_images() {
    let (folder, _) = with_model(SMALL);
    let (images, labels) = figures(300, 2);
    let normal = &labels.names[0];
    folder.run(&format!(
        "fit model train.npy --labels train.txt --classes {normal} --head anomaly -o odd"
    ));
    let page = report(&folder, &format!("odd {TEST} --normal {normal}"));
    let (page, eval) = (Html(&page), folder.json(&format!("eval odd {TEST} --normal {normal}")));
    assert_near(page.figure("AUC"), eval["auc"].as_f64().unwrap(), 6e-5);
    for (name, key) in [("False alarms", "false_alarms"), ("Anomalies detected", "detected")] {
        assert_near(page.figure(name), 100.0 * eval[key].as_f64().unwrap(), 0.006);
    }
    let (all, answers) = (predictions(&folder, "odd test.npy"), page.section("answers"));
    assert_exhibits(answers, &all, &images);

    let place = |html: Html, key: &str| number(html.between(key, "\"")[0].0).unwrap();
    let threshold = place(answers, "class=\"threshold\" x1=\"");
    let mut sides = [0, 0];
    for bar in answers.between("<rect", "</rect>") {
        let count: usize = bar.texts("title")[0].split(' ').next().unwrap().parse().unwrap();
        sides[usize::from(place(bar, " x=\"") >= threshold)] += count;
    }
    let alarms = all.iter().filter(|found| found["class"] == "anomaly").count();
    assert!(0 < alarms && alarms < 300);
    assert_eq!(sides, [300 - alarms, alarms]);

    assert_mentions(&report(&folder, &format!("odd {TEST}")), &["--normal", "Strangest images"]);
    folder.fails(&format!("report odd {TEST} --normal nothing -o page.html"), &["`nothing`"]);
    folder.fails(&format!("report model {TEST} --normal {normal} -o page.html"), &["anomaly"]);
}

#[test]
fn each_kind_of_model_shows_what_it_can_and_says_what_it_lacks() {
    let small = "[[layer]]\nkind = 'patch-rbm'\nfilters = 5\nsize = 3\npatches = 500\nepochs = 1\n";
    let rbm = "[[layer]]\nkind = 'rbm'\nhidden = 7\nepochs = 1\n";
    let cfa = "[[layer]]\nkind = 'cfa'\nfilters = 6\nsize = 3\npool = 2\nwarm_up = 4\nepochs = 2\n";
    let (picture, pixels) = (Shape::new(12, 12, 1), "[[layer]]\nkind = 'pixels'\n");
    let folder = Folder::new();
    folder.write("labels.txt", "a\nb\n".repeat(20));
    for (shape, recipe, fitting, lacking) in [
        (
            picture,
            format!("{cfa}{cfa}inference = 'gibbs'\n[features]\nlayers = [1, 2]\n"),
            "--head svm",
            "",
        ),
        (picture, format!("{cfa}activation = 'largest'\n{rbm}"), "", "answers"),
        (picture, format!("{rbm}visible = 'gaussian'\nwhiten = true\n"), "--fine-tune", ""),
        (picture, pixels.into(), "--head linear", "filters curves usage reconstructions"),
        (picture, format!("{pixels}whiten = true\n"), "", "answers curves reconstructions"),
        (Shape::new(20, 20, 3), format!("{small}stride = 2\n{rbm}"), "--head linear", ""),
        (Shape::new(8, 10, 9), small.into(), "--head linear", ""),
        (Shape::new(1, 500, 2), small.into(), "--head linear", ""),
        (Shape::new(200, 130, 1), rbm.into(), "--head linear", ""),
    ] {
        let images = noise(40, shape, 1);
        trained(&images, &recipe).save(&folder.path("model")).unwrap();
        folder.save("images.npy", images);
        let data = "images.npy --channels last --labels labels.txt";
        if !fitting.is_empty() {
            folder.run(&format!("fit model {data} {fitting} -o model"));
        }
        let page = report(&folder, &format!("model {data}"));
        assert_eq!(Html(&page).lacking(), lacking, "{recipe}");
        assert!(Html(&page).pictures().iter().all(|tile| tile.width().max(tile.height()) < 100));
        assert_eq!(page.contains("class=\"tile signal\""), shape.height == 1);
        let errors = Html(&page).section("precision").numbers(0);
        assert!(errors.iter().all(|row| row.len() == 3 && row[0] < 20.0), "{recipe}{errors:?}");
    }
    folder.run("export model -o model.rtn");
    for (arguments, lacking) in [
        ("model", "answers usage reconstructions precision"),
        ("model.rtn", "answers curves usage reconstructions precision"),
        ("model.rtn images.npy --labels labels.txt", "curves reconstructions precision"),
    ] {
        assert_eq!(Html(&report(&folder, arguments)).lacking(), lacking, "{arguments}");
    }
    folder.write("others.txt", "a\nc\n".repeat(20));
    let page = report(&folder, "model images.npy --labels others.txt");
    assert_mentions(&page, &["the data has the class `c`", "Least sure answers"]);
}

/// A model of pixels whose head has these classes, and noise in `images.npy` and `labels.txt`.
fn with_classes(folder: &Folder, names: &[String], shape: Shape) {
    let images = noise(2 * names.len(), shape, 1);
    let mut model = trained(&images, "[[layer]]\nkind = 'pixels'\n");
    let labels =
        Labels { names: names.to_vec(), classes: (0..images.len()).map(|i| i / 2).collect() };
    let options = fit::Options { penalty: Some(10.0), ..Default::default() };
    fit::fit(&mut model, &images, &labels, options).unwrap();
    model.save(&folder.path("model")).unwrap();
    folder.save("images.npy", noise(images.len(), shape, 2));
    let lines =
        labels.classes.iter().map(|&class| format!("\"{}\"\n", names[class].replace('"', "\"\"")));
    folder.write("labels.txt", String::from_iter(lines));
}

#[test]
fn a_thousand_classes_make_a_small_page() {
    let folder = Folder::new();
    let names = Vec::from_iter((0..1000).map(|class| class.to_string()));
    with_classes(&folder, &names, Shape::new(2, 3, 1));
    let page = report(&folder, "model images.npy --labels labels.txt");
    assert!(page.len() < 100_000);
    assert_eq!(Html(&page).pictures()[0].dimensions(), (250, 250));
}

#[test]
fn data_that_is_too_large_to_hold_shows_the_same_images() {
    let (folder, shape) = (Folder::new(), Shape::new(16, 16, 1));
    with_classes(&folder, &["a".into(), "b".into()], shape);
    folder.run("export model -o model.rtn");
    let mut images = Images { shape, bytes: Array2::zeros((250_000, shape.values())) };
    images.bytes.append(Axis(0), noise(100, shape, 3).bytes.view()).unwrap();
    images.bytes.row_mut(0).fill(255);
    folder.save("many.npy", images.clone());
    let page = report(&folder, "model.rtn many.npy");
    let figures = Html(&page).section("answers").between("<figure", "</figure>");
    let shown = figures.iter().map(|figure| {
        let image: usize = figure.texts("small")[0]["many.npy#".len()..].parse().unwrap();
        assert_eq!(levels(&figure.pictures()[0]), images.bytes.row(image).mapv(f32::from));
        image
    });
    assert!(shown.max().unwrap() >= 250_000);
    assert_mentions(&page, &["250,100 images"]);
}

#[test]
fn a_report_never_replaces_an_input() {
    let folder = Folder::new();
    with_classes(&folder, &["a".into(), "b".into()], Shape::new(4, 4, 1));
    for input in ["model", "images.npy", "labels.txt"] {
        let before = folder.read(input);
        folder.fails(
            &format!("report model images.npy --labels labels.txt -o {input}"),
            &["is an input"],
        );
        assert_eq!(folder.read(input), before);
    }
    folder.fails("report model -o model", &["is an input"]);
    folder.fails("report model --labels labels.txt -o page.html", &["DATA"]);
    folder.fails("report model missing.npy -o page.html", &["missing.npy"]);
    assert!(!folder.path("page.html").exists());
}

/// Shows each page in frames of a phone's and a desktop's width, and writes what it finds as JSON.
const HARNESS: &str = "<pre></pre><script>onload = () => {
    const found = [...document.querySelectorAll('iframe')].map(({ contentDocument: page }) => ({
        overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
        pictures: page.images.length,
        broken: [...page.images].filter(image => !image.naturalWidth || !image.width).length,
        foreign: page.querySelectorAll('script, link, [src]:not([src^=data]), bdi *').length,
        classes: [...page.querySelectorAll('.matrix tbody th')].map(cell => cell.textContent),
        title: page.querySelector('h1').textContent,
    }));
    const json = JSON.stringify(found).replaceAll('\u{FFFD}', '?');
    document.querySelector('pre').textContent = btoa(json);
};</script>";

#[test]
fn in_a_browser_names_stay_text_and_nothing_scrolls_sideways() {
    let (folder, _) = with_model(SMALL);
    let mut pages = vec![report(&folder, &format!("model {TEST}"))];
    let names = HOSTILE.map(String::from).into_iter().chain((0..16).map(|n| format!("{n:W>70}")));
    let names = Vec::from_iter(names);
    with_classes(&folder, &names, Shape::new(4, 4, 1));
    let [model, data] = ["<img\tsrc=x>&amp;".to_owned(), format!("\"><i>{:W>200}.npy", "")];
    folder.write(&model, folder.read("model"));
    folder.write(&data, folder.read("images.npy"));
    pages.push(report(&folder, &format!("{model} {data} --labels labels.txt")));

    let frames = pages.iter().flat_map(|page| {
        let page = page.replace('&', "&amp;").replace('"', "&quot;");
        [375, 1280].map(|width| format!("<iframe width={width} srcdoc=\"{page}\"></iframe>"))
    });
    let harness = folder.write(
        "harness.html",
        format!("<!DOCTYPE html><meta charset=utf-8>{}{HARNESS}", String::from_iter(frames)),
    );
    let mut browser =
        Command::new(std::env::var_os("RETINULA_CHROMIUM").unwrap_or("chromium".into()));
    browser.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--dump-dom"]);
    browser.args([
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]);
    // Chromium does not start its sandbox for root.
    browser.args((harness.metadata().unwrap().uid() == 0).then_some("--no-sandbox"));
    browser.arg(format!("--user-data-dir={}", folder.path("profile").display())).arg(harness);
    let output = browser.output().expect("`chromium` on PATH, or its path in RETINULA_CHROMIUM");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let found = Html(str::from_utf8(&output.stdout).unwrap()).between("<pre>", "</pre>")[0].0;
    let found: Vec<Value> =
        serde_json::from_slice(&BASE64_STANDARD.decode(found).unwrap()).unwrap();
    assert_eq!(found.len(), 4);
    for frame in &found {
        assert_eq!(["overflow", "broken", "foreign"].map(|key| &frame[key]), [0; 3], "{frame}");
        assert!(frame["pictures"].as_u64().unwrap() >= 24, "{frame}");
    }
    assert_eq!(
        [&found[2]["classes"], &found[2]["title"]],
        [&json!(names), &json!("<img?src=x>&amp;")]
    );
}
