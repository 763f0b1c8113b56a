//! Pieces of text that the sections share. Maud escapes all of it.

use std::path::Path;

use indicatif::HumanCount;
use maud::{Html, html};
use retinula_kernel::Shape;

/// The most characters of a name that are shown.
const LONGEST_NAME: usize = 80;

/// Says in one line why something is not shown.
pub fn lacking(advice: &str) -> Html {
    html! { p.lacking { (advice) } }
}

/// A user's text, whose direction of writing stays its own.
pub fn name(text: &str) -> Html {
    html! { bdi { (shortened(text)) } }
}

/// Without control characters, and without its middle if it is long.
pub fn shortened(text: &str) -> String {
    let mut letters = Vec::from_iter(crate::files::printable(text).chars());
    if letters.len() > LONGEST_NAME {
        letters.splice(LONGEST_NAME / 2..=letters.len() - LONGEST_NAME / 2, ['…']);
    }
    String::from_iter(letters)
}

/// The last part of a path.
pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

pub fn count(count: usize) -> String {
    HumanCount(count as u64).to_string()
}

pub fn plural(number: usize, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

pub fn bytes(bytes: usize) -> String {
    match bytes as f64 / 1024.0 {
        ..1.0 => plural(bytes, "byte"),
        kib @ ..1024.0 => format!("{kib:.1} KiB"),
        kib => format!("{:.1} MiB", kib / 1024.0),
    }
}

pub fn shape(shape: Shape) -> String {
    match shape.pixels() {
        1 => count(shape.values()),
        _ => shape.to_string().replace('x', "×"),
    }
}

/// A row of large numbers, each with its name.
pub fn figures<'a>(figures: impl IntoIterator<Item = (&'a str, String)>) -> Html {
    html! { dl.figures { @for (name, value) in figures { div { dt { (name) } dd { (value) } } } } }
}

/// A table's cell with a bar under its text. `share` runs from 0 to 1.
pub fn gauge(text: &str, share: f64) -> Html {
    html! { td.gauge style={ "--share:" (format!("{:.0}%", 100.0 * share)) } { (text) } }
}

/// A table that scrolls by itself if it is too wide.
pub fn table(heads: &[&str], rows: Html) -> Html {
    html! {
        div.scroll { table.list {
            thead { tr { @for head in heads { th scope="col" { (head) } } } }
            tbody { (rows) }
        } }
    }
}
