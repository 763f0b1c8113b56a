//! What people call a table's columns, and the class that a cell names.

use std::path::Path;

use super::{Row, numbers};
use crate::{Error, Result};

/// The names of a column of labels, best first. All but the first three may also be a class.
const LABEL: [&str; 9] =
    ["label", "labels", "class", "classname", "classid", "target", "category", "digit", "y"];

/// The names of a column that says which image a row is.
const IDENTITY: &str = "file filename filepath path source image imagename imagepath imageid img \
                        id index idx unnamed0 name time timestamp date";

/// A name without its case, spaces and punctuation.
fn plain(name: &str) -> String {
    name.to_lowercase().replace(|letter: char| !letter.is_alphanumeric(), "")
}

/// Whether a cell can hardly be anything but the name of the labels' column.
pub fn is_surely_label(name: &str) -> bool {
    LABEL[..3].contains(&&*plain(name))
}

pub fn is_identity(name: &str) -> bool {
    let name = plain(name);
    IDENTITY.split(' ').any(|known| known == name)
}

/// The column that a header names as the labels'. Beside an `x`, a `y` is an axis.
pub fn label_column(header: &Row) -> Option<usize> {
    let names = Vec::from_iter((0..header.cells.len()).map(|column| plain(&header.text(column))));
    let find = |wanted: &str| names.iter().position(|name| name == wanted);
    LABEL.into_iter().filter(|&name| name != "y" || find("x").is_none()).find_map(find)
}

/// Whether a cell is the name that `--label-column` gives.
pub fn is_chosen(text: &str, choice: Option<&str>) -> bool {
    let is_name = |choice: &&str| {
        !["first", "last", "none"].contains(choice) && choice.parse::<usize>().is_err()
    };
    choice.filter(is_name).is_some_and(|choice| text.eq_ignore_ascii_case(choice))
}

/// Whether a cell is empty, or says that it is as R, pandas or a spreadsheet do.
pub fn is_missing(text: &str) -> bool {
    ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?"].contains(&text)
}

/// The number in each name such as `pixel7`, if it has the stem of the middle one.
pub fn places(names: &[String]) -> Vec<Option<usize>> {
    let middle = names.get(names.len() / 2).map_or("", String::as_str);
    let stem = middle.trim_end_matches(|letter: char| letter.is_ascii_digit());
    names.iter().map(|name| name.strip_prefix(stem)?.parse().ok()).collect()
}

/// The one of the `used` columns that `--label-column` names, or `None` for `none`.
pub fn chosen_column(
    choice: &str,
    header: Option<&Row>,
    used: &[usize],
    path: &Path,
) -> Result<Option<usize>> {
    let is_named = |column: &&usize| {
        header.is_some_and(|header| is_chosen(&header.text(**column), Some(choice)))
    };
    let found = match (choice, choice.parse::<usize>()) {
        ("none", _) => return Ok(None),
        ("first", _) => used.first(),
        ("last", _) => used.last(),
        (_, Ok(number)) => used.iter().find(|&column| column + 1 == number),
        _ => used.iter().find(is_named),
    };
    let expected = "expected a name in the header, a number from 1, first, last or none";
    let problem = || Error::data(path, format!("there is no column `{choice}`; {expected}"));
    found.map(|&column| Some(column)).ok_or_else(problem)
}

/// A name that a cell holds, without the apostrophe that keeps a spreadsheet from computing it.
pub fn name(row: &Row, column: usize, path: &Path) -> Result<String> {
    let text = row.text(column);
    if text.contains(char::REPLACEMENT_CHARACTER) {
        return Err(row.cell_error(path, column, "is not UTF-8; save the file as that"));
    } else if text.contains(char::is_control) {
        return Err(row.cell_error(
            path,
            column,
            "holds a line break or a control character; check its quotes",
        ));
    }
    let guarded = text.strip_prefix('\'').filter(|rest| super::is_formula(rest));
    Ok(guarded.unwrap_or(&text).to_owned())
}

/// The class that a name stands for, or nothing if it is missing. NumPy's `savetxt` writes 3 as 3.000000000000000000e+00.
pub fn class(name: String) -> String {
    match numbers::parse(&name).filter(|_| name.contains(['.', ','])) {
        _ if is_missing(&name) => String::new(),
        Some(number) if number.fract() == 0.0 => (number as i64).to_string(),
        _ => name,
    }
}
