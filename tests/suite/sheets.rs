//! CSV files of images, and lists of labels for pictures.

use image::GrayImage;
use rand::RngExt;
use retinula::Shape;
use retinula::data::{Options, Values};

use crate::arrays::{classes, gzip, values};
use crate::support::{Folder, assert_mentions, figures, stream};

/// A table's lines, from each row's cells.
fn table(rows: &[Vec<String>], delimiter: &str) -> String {
    String::from_iter(rows.iter().map(|row| row.join(delimiter) + "\n"))
}

#[test]
fn a_table_gives_the_same_images_and_labels_however_it_was_saved() {
    let (folder, mut stream) = (Folder::new(), stream(3));
    for is_bytes in [true, false] {
        let mut value = |place| match is_bytes {
            true => f64::from(stream.random::<u8>()),
            // The first rows pass for bytes.
            false if place < 16 => 7.0,
            false => f64::from(stream.random::<i16>()) / 64.0,
        };
        let expected = Vec::from_iter((0..12 * 16).map(&mut value));
        let labels = Vec::from_iter((0..12).map(|image| (image * 5 % 3).to_string()));
        let rows = |order: fn(usize, String, Vec<String>) -> Vec<String>| {
            let cells = expected.chunks(16).map(|row| row.iter().map(f64::to_string).collect());
            Vec::from_iter(cells.zip(0..).map(|(cells, at)| order(at, labels[at].clone(), cells)))
        };
        let first = rows(|_, label, cells| [vec![label], cells].concat());
        let last = rows(|_, label, cells| [cells, vec![label]].concat());
        let indexed = rows(|at, label, cells| [vec![at.to_string()], cells, vec![label]].concat());
        let names = |name: fn(usize) -> String| Vec::from_iter((0..16).map(name)).join(",");
        let (pixels, numbers) = (names(|at| format!("pixel{at}")), names(|at| at.to_string()));
        let kaggle = format!("label,{pixels}\n{}", table(&first, ","));
        let german = kaggle.replace(',', ";").replace('.', ",");
        let texts = [
            kaggle.clone(),
            table(&first, ","),
            table(&last, ", "),
            table(&first, "\t"),
            format!("# label {}\n{}", pixels.replace(',', " "), table(&first, "   ")),
            format!(",{numbers},target\n{}", table(&indexed, ",")),
            format!("Nr,{pixels},Klasse\n{}", table(&indexed, ",")),
            format!(
                "Sample,{},Kind\n{}",
                names(|at| (400 + 2 * at).to_string()),
                table(&indexed, ",")
            ),
            format!("id,{pixels},Class\n{}", table(&indexed, ",")),
            format!("\u{FEFF}{}", kaggle.replace('\n', "\r\n")),
            kaggle.replace('\n', "\r"),
            kaggle.replace('\n', ",\n\n") + ",,,\n",
            format!("\"{}", kaggle.replace(',', "\",\"").replace('\n', "\"\r\n\"") + "\""),
            format!("sep=;\nDigits, as scanned;;;\n2026\n\n{}", german.trim_end()),
        ];
        let wide = format!("\u{FEFF}{german}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let files =
            texts.map(String::into_bytes).into_iter().chain([wide, gzip(kaggle.as_bytes())]);
        for (file, number) in files.zip(0..) {
            folder.write("digits.csv", file);
            let found = folder.load_labelled("digits.csv", Options::default());
            let found = found.unwrap_or_else(|error| panic!("form {number}: {error}"));
            assert_eq!(values(&found), expected, "form {number}");
            assert_eq!(classes(&found), labels, "form {number}");
            assert_eq!(matches!(found.values, Values::Bytes(_)), is_bytes);
            assert!(!is_bytes || found.shape() == Shape::new(4, 4, 1));
        }
    }
}

#[test]
fn labels_are_told_from_values_or_asked_about() {
    let folder = Folder::new();
    let load = |text: &str, column: Option<&str>| {
        folder.write("rows.csv", text);
        let options = Options { label_column: column.map(Into::into), ..Options::default() };
        let found = folder.load_labelled("rows.csv", options).unwrap();
        let labels = found.labels.is_some().then(|| classes(&found).concat());
        (values(&found), labels.unwrap_or_default())
    };
    let plain = vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
    for (text, column, labels) in [
        ("1,2,3\n4,5,6", None, ""),
        ("x,y,z\n1,2,3\n4,5,6", None, ""),
        ("0,1,2\n1,2,3\n4,5,6", None, ""),
        ("n,1,2,3\ny,4,5,6", None, "ny"),
        ("file,a,b,c,y\n1.png,1,2,3,7\n2.png,4,5,6,8", None, "78"),
        ("a,Sort,b,c\n1,7,2,3\n4,8,5,6", Some("sort"), "78"),
        ("1,7,2,3\n4,8,5,6", Some("2"), "78"),
        ("p10,p9,label,p2,remark\n3,2,7,1,\n6,5,8,4,blurred", None, "78"),
        ("1,2,3,7\n4,5,6,8", Some("last"), "78"),
    ] {
        assert_eq!(load(text, column), (plain.clone(), labels.to_owned()), "{text}");
    }
    assert_eq!(load("0,1,2\n3,4,5", None).0.len(), 6);
    assert_eq!(
        load("-1\t.5\t.25\t.5\n1\t.5\t.75\t1", None),
        (vec![0.5, 0.25, 0.5, 0.5, 0.75, 1.0], "-11".into())
    );

    let doubtful = format!("1{0},1\n2{0},2", ",9".repeat(15));
    assert_eq!(load(&doubtful, Some("none")).0.len(), 34);
    folder.fails("data convert rows.csv -o out.npy", &["17 columns", "--label-column"]);
    assert_eq!(folder.json("data convert rows.csv --shape 1x17 -o out.npy")["images"], 2);
}

#[test]
fn a_flaw_in_a_table_is_an_error_that_names_its_place() {
    let folder = Folder::new();
    for (text, said) in [
        ("a,b,c\r\n1,2,3\r\n\r\n4,,6\r\n", "line 4, column 2: an empty cell"),
        ("1,,3\n4,5,6", "line 1, column 2: an empty cell"),
        ("1,2,3\n\n\n4,NaN,6", "line 4, column 2: `NaN`"),
        ("1,2,3\r4,#N/A,6", "line 2, column 2: `#N/A`"),
        ("1,2,3\n4,5", "line 2: line 1 has 3 cells, but this has 2"),
        ("1,2,3\n4,5,6,7", "but this has 4"),
        ("a,b,c,d\n1,2,3", "line 2: the header has 4 cells"),
        ("label,a,b\n1,7,2,3", "line 1: this header has fewer columns"),
        ("1,2,3\n4,\"5,6\n7,8,9\n", "line 2"),
        ("label,a,b\ncat,1,2\nTotal,1,2", "line 3: remove this row"),
        ("1,5;2,5\n1.5;2", "line 2, column 1: `1.5` has another decimal mark"),
        ("999;1.024\n2.048;3", "line 1, column 2: `1.024` may have"),
        ("999,\"1,024\"\n5,3", "thousands separator"),
        ("label,a,b\n", "no images"),
        ("a,b,c,d\n1,NA,3,4\n4,NA,6,7", "line 2, column 2: `NA`"),
        ("emotion,pixels\n0,1 2 3 4 5 6 7 8 9", "give each number a column"),
        ("", "no images"),
        ("a.png,cat\nb.png,dog", "--labels"),
        ("1\0,\0", "not text"),
    ] {
        folder.write("bad.csv", text);
        folder.fails("data convert bad.csv -o out.npy", &["bad.csv", said]);
    }
    folder.write("book.xlsx", "PK");
    folder.fails("data convert book.xlsx -o out.npy", &["as CSV"]);
}

#[test]
fn a_long_table_has_the_numbers_that_its_text_means_and_a_late_flaw_has_its_line() {
    let (folder, mut stream) = (Folder::new(), stream(1));
    let mut cell = |_| {
        let number = stream.random_range(-1.0..1.0) * 10f64.powi(stream.random_range(0..12));
        format!("{number:.*}", stream.random_range(0..8))
    };
    let rows = Vec::from_iter((0..30_000).map(|_| Vec::from_iter((0..3).map(&mut cell))));
    let expected = Vec::from_iter(rows.iter().flatten().map(|cell| cell.parse::<f64>().unwrap()));
    let text = format!("label,a,b,c\n{}", table(&rows, ",")).replace('\n', ",\"two\nlines\"\n7,");
    folder.write("long.csv", text.trim_end_matches("7,"));
    assert!(values(&folder.load("long.csv")) == expected);
    folder.write("long.csv", text + "1,\"2,5\",3,");
    folder.fails("data convert long.csv -o out.npy", &["line 60003, column 3", "decimal mark"]);
    assert_eq!(folder.json("data convert long.csv --limit 30000 -o out.npy")["images"], 30_000);
}

#[test]
fn a_table_trains_and_scores_as_the_array_does() {
    let (folder, (images, labels)) = (Folder::with_figures(), figures(900, 1));
    let rows = images.bytes.outer_iter().zip(&labels.classes).map(|(pixels, &class)| {
        Vec::from_iter(pixels.iter().map(u8::to_string).chain([labels.names[class].clone()]))
    });
    folder.write("train.csv", table(&Vec::from_iter(rows), ";"));
    let results = ["train.csv", "train.npy --labels train.txt"].map(|data| {
        folder.run(&format!("train {data} --limit 200 --recipe small.toml -o model"));
        folder.run(&format!("fit model {data} --limit 200 --penalty 0.01 -o model"));
        (folder.read("model"), folder.run(&format!("eval model {data} --confusion")))
    });
    assert!(results[0] == results[1]);

    folder.run("predict model train.csv -o answers.csv");
    assert_eq!(folder.json("eval model train.npy --labels answers.csv")["accuracy"], 1.0);
    folder.write("signals.csv", "1,2,3,4,5,6,0\n6,5,4,3,2,1,1\n");
    folder.run("train signals.csv -o model");
    folder.fails("fit model signals.csv --label-column last -o model", &["6 values", "1x7x1"]);
}

/// With pictures of these names, each of one grey: 10 times its place.
fn with_pictures(names: &[&str]) -> Folder {
    let folder = Folder::new();
    for (name, grey) in names.iter().zip((0..).step_by(10)) {
        let path = folder.write(&format!("frames/{name}"), "");
        GrayImage::from_pixel(8, 8, [grey].into()).save(path).unwrap();
    }
    folder
}

#[test]
fn a_list_pairs_pictures_with_classes_in_any_form_and_leaves_out_the_rest() {
    let folder = with_pictures(&["1.png", "day 2/e\u{301}.png", "day 2/3.PNG", "4.png"]);
    for text in [
        "day 2/é.png,\"nut, big\"\n3.PNG,7\n1.png,bolt",
        "\u{FEFF}Sorted on Monday;\r\n\r\nDatei;Klasse\r\n1.png;bolt\r\né.png;nut, big\r\n3.png;7,0\r\n4.png;\r\n",
        "label\tnote\tfilename\nbolt\t\t./1.png\n7\tdark\tC:\\old\\day 2\\3.png\nnut, big\t\tframes/day 2/é.png",
        "id,label\n1,bolt\né,\"nut, big\"\n3,7\n3,7",
        "id,breed\n1,bolt\né,\"nut, big\"\n3,7\n4,NA",
        "Datei;Klasse\n1;bolt\né;nut, big\n3;7",
        ",file,kind\n0,1.png,bolt\n1,é.png,\"nut, big\"\n2,3.png,7",
        "bolt,1.png\n7,3.png\n\"nut, big\", \"é.png\"",
        "1.png bolt\nday 2/3.png 7\n\"day 2/é.png nut, big\"",
    ] {
        let options = Options { labels: Some(folder.write("list", text)), ..Options::default() };
        let found = folder.load_labelled("frames", options);
        let found = found.unwrap_or_else(|error| panic!("{text}: {error}"));
        assert_eq!(classes(&found), ["7", "bolt", "nut, big"], "{text}");
        assert_eq!(Vec::from_iter(values(&found).into_iter().step_by(64)), [20.0, 0.0, 10.0]);
    }
}

#[test]
fn a_list_that_is_wrong_or_ambiguous_is_an_error_that_names_its_line() {
    let folder = with_pictures(&["a/1.png", "b/1.png", "b/2.png"]);
    for (text, said) in [
        (&b"2.png,x\n9.png,y"[..], "line 2: there is no picture `9.png`"),
        (b"a/2.png,x", "no picture `a/2.png`"),
        (b"1.png,x", "may be frames/a/1.png or frames/b/1.png"),
        (b"2.png,x\nb/2.png,y", "line 2: frames/b/2.png is `y` here, but `x` above"),
        (b"2.png,Bolt\na/1.png,bolt.", "both `Bolt` and `bolt.`"),
        (b"x\ny\nz", "need a file name"),
        (b"2.png,x,0.9", "--label-column"),
        (b"file,label\n2.png,", "labels none of the 3"),
        (b"2.png,gr\xFCn", "line 1, column 2: `gr\u{FFFD}n` is not UTF-8"),
    ] {
        folder.write("list", text);
        folder.fails("data convert frames --labels list -o out.npy", &["list", said]);
    }
}

#[test]
fn answers_stay_text_in_a_spreadsheet_and_read_back_as_labels() {
    let (folder, names) = (Folder::with_figures(), ["<b>x</b>", "=1+1", "a\"*/"]);
    let (images, labels) = figures(60, 1);
    let mut list = String::new();
    for (image, (pixels, &class)) in images.bytes.outer_iter().zip(&labels.classes).enumerate() {
        let picture = GrayImage::from_raw(images.shape.width, images.shape.height, pixels.to_vec());
        picture.unwrap().save(folder.write(&format!("@frames/{image}.png"), "")).unwrap();
        list += &format!("{image}.png\t{}\n", names[class % 3]);
    }
    folder.write("list.txt", list);
    folder.run("train @frames --recipe small.toml -o model");
    folder.run("fit model @frames --labels list.txt --penalty 0.0001 -o model");
    folder.run("predict model @frames -o answers.csv");

    let mut answers = csv::Reader::from_path(folder.path("answers.csv")).unwrap();
    let cells =
        answers.records().map(|row| row.map(|row| format!("{} {}", &row[0], &row[1])).unwrap());
    let cells = Vec::from_iter(cells).join("\n");
    assert_mentions(&cells, &["'@frames/59.png ", " <b>x</b>", " '=1+1", " a\"*/"]);
    let marked = folder.json("eval model @frames --labels answers.csv");
    assert_eq!((&marked["images"], &marked["accuracy"]), (&60.into(), &1.0.into()));
}
