//! A list of labels: a class a row, perhaps beside the file or the number of its image.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::{HEAD_ROWS, Row, Sheet, numbers, words};
use crate::data::Labels;
use crate::data::labels::composed;
use crate::data::picture::{Entry, is_picture};
use crate::{Error, Result, progress};

/// A row of a list.
struct Item {
    line: u64,
    /// Empty if the list has only classes.
    image: String,
    /// Empty if the image has not been labelled.
    class: String,
}

impl Item {
    fn error(&self, list: &Path, problem: impl std::fmt::Display) -> Error {
        Error::data(list, format!("line {}: {problem}", self.line))
    }
}

/// The labels of an array's images, in their order.
pub fn read(list: &Path, column: Option<&str>) -> Result<Labels> {
    let items = items(list, column)?;
    let first = items.first().map(|item| usize::from(item.image == "1")).unwrap_or_default();
    for (item @ Item { image, class, .. }, place) in items.iter().zip(first..) {
        if class.is_empty() {
            return Err(item.error(list, "there is no label"));
        } else if is_picture(image.as_ref()) {
            let advice = "give the folder of pictures, or a list without a file name";
            return Err(item.error(
                list,
                format!("`{image}` is a picture, but the data is an array; {advice}"),
            ));
        } else if !image.is_empty()
            && image.rsplit('#').next().and_then(|number| number.parse().ok()) != Some(place)
        {
            let advice = "an array's labels are one column, or are numbered in its order";
            return Err(item.error(list, format!("expected {place} for `{image}`; {advice}")));
        }
    }
    Labels::from_typed(items.into_iter().map(|item| item.class).collect(), list)
}

/// The class of each of a folder's `files` that the list has one for.
pub fn of_files(
    list: &Path,
    column: Option<&str>,
    folder: &Path,
    files: &[PathBuf],
) -> Result<HashMap<PathBuf, String>> {
    // The list may leave out the extension, and may come from a system that ignores case.
    let mut known: HashMap<String, Vec<&PathBuf>> = HashMap::new();
    for file in files {
        let forms = [file.clone(), file.with_extension("")];
        for ending in forms.iter().flat_map(|path| endings(&path.to_string_lossy())) {
            known.entry(ending).or_default().push(file);
        }
    }
    let depth = |file: &Path| file.strip_prefix(folder).map_or(0, |path| path.iter().count());

    let (items, mut classes) = (items(list, column)?, HashMap::new());
    for item @ Item { image, class, .. } in items.iter().filter(|item| !item.class.is_empty()) {
        // Its first folders may be those of another machine, but not those inside the data's own.
        let found = endings(image).into_iter().zip(0..).find_map(|(ending, dropped)| {
            let mut files = known.get(&ending)?.clone();
            files.retain(|file| dropped == 0 || ending.split('/').count() >= depth(file));
            Some(files)
        });
        let file = match found.unwrap_or_default()[..] {
            [file] => file,
            [] if image.is_empty() => {
                return Err(item.error(list, "pictures need a file name beside each class"));
            }
            // A header in other words than those that are known.
            [] if item.line == items[0].line
                && !is_picture(image.as_ref())
                && items.len() > 2
                && items[1..].iter().all(|other| other.class != *class) =>
            {
                continue;
            }
            [] => {
                return Err(item.error(
                    list,
                    format!("there is no picture `{image}` in {}", folder.display()),
                ));
            }
            [one, other, ..] => {
                let (one, other) = (one.display(), other.display());
                return Err(item.error(list, format!("`{image}` may be {one} or {other}")));
            }
        };
        if let Some(other) =
            classes.insert(file.clone(), class.clone()).filter(|other| other != class)
        {
            return Err(item.error(
                list,
                format!("{} is `{class}` here, but `{other}` above", file.display()),
            ));
        }
    }
    Labels::from_typed(items.into_iter().map(|item| item.class).collect(), list).map(|_| classes)
}

/// Keeps the entries that have one of these classes, with that, and class by class.
pub fn assign(
    mut entries: Vec<Entry>,
    mut classes: HashMap<PathBuf, String>,
    list: &Path,
) -> Result<Vec<Entry>> {
    let count = entries.len();
    entries.iter_mut().for_each(|entry| entry.class = classes.remove(&entry.file));
    entries.retain(|entry| entry.class.is_some());
    entries.sort_by(|a, b| a.class.cmp(&b.class));
    match entries.len() {
        0 => return Err(Error::data(list, format!("this labels none of the {count} pictures"))),
        kept if kept < count => {
            progress::note_once(format!(
                "reading the {kept} of {count} pictures that {} labels",
                list.display()
            ));
        }
        _ => {}
    }
    Ok(entries)
}

/// A path in lower case and without its first folder, its first two and so on, longest first.
fn endings(path: &str) -> Vec<String> {
    let path = composed(path).to_lowercase();
    let names = Vec::from_iter(path.split(['/', '\\']).filter(|name| !["", "."].contains(name)));
    (0..names.len()).map(|start| names[start..].join("/")).collect()
}

fn items(list: &Path, choice: Option<&str>) -> Result<Vec<Item>> {
    let rows = Sheet::open(list, b"\t;|,")?.rows().map(|row| row.map(split_after_picture));
    let mut rows = rows.collect::<Result<Vec<_>>>()?;
    let header = take_header(&mut rows, choice);
    let width = header.as_ref().map_or(usize::MAX, |header| header.cells.len());
    let filled = header.iter().chain(&rows).flat_map(Row::filled).filter(|&column| column < width);
    let mut used = Vec::from_iter(BTreeSet::from_iter(filled));
    // pandas and R leave the name of their index empty.
    let has_index =
        used.len() > 2 && header.as_ref().is_some_and(|header| header.text(used[0]).is_empty());
    used.drain(..usize::from(has_index));

    let has_pictures = |&column: &usize| {
        rows.iter().take(HEAD_ROWS).any(|row| is_picture(Path::new(&*row.text(column))))
    };
    let is_named =
        |&column: &usize| header.as_ref().is_some_and(|row| words::is_identity(&row.text(column)));
    let image = used.iter().copied().find(has_pictures).or(used.iter().copied().find(is_named));
    let image = image.or((used.len() == 2).then(|| used[0]));
    let others = Vec::from_iter(used.iter().copied().filter(|&column| Some(column) != image));
    let class = match choice {
        Some(choice) => words::chosen_column(choice, header.as_ref(), &used, list)?,
        None => header
            .as_ref()
            .and_then(words::label_column)
            .or(others.first().copied().filter(|_| others.len() == 1)),
    };
    let problem = match others.len() {
        0 => "there are no labels".to_owned(),
        _ => format!("there are {} columns; name the labels' with --label-column", used.len()),
    };
    let class = class.ok_or_else(|| Error::data(list, problem))?;
    let image = image
        .filter(|&image| image != class)
        .or(used.first().copied().filter(|&first| first != class && used.len() == 2));

    let item = |row: Row| {
        if let Some(column) = row.filled().find(|&column| column >= width) {
            let problem = "is in no column; put a name with a comma in double quotes";
            return Err(row.cell_error(list, column, problem));
        }
        let image = image.map(|column| words::name(&row, column, list)).transpose()?;
        let class = words::class(words::name(&row, class, list)?);
        Ok(Item { line: row.line, image: image.unwrap_or_default(), class })
    };
    rows.into_iter().map(item).collect()
}

/// Divides `cat/1.png 3`, as Caffe's lists have it.
fn split_after_picture(row: Row) -> Row {
    let text = row.text(0);
    let split = text.match_indices(' ').map(|(place, _)| text.split_at(place));
    match split.filter(|_| row.cells.len() == 1).find(|(name, _)| is_picture(name.as_ref())) {
        Some((name, class)) => Row { cells: vec![name, class].into(), line: row.line },
        None => row,
    }
}

/// Removes the rows above the first label, and gives the header among them.
fn take_header(rows: &mut Vec<Row>, choice: Option<&str>) -> Option<Row> {
    let head = &rows[..rows.len().min(HEAD_ROWS)];
    let is_wide = |row: &Row| row.filled().count() > 1;
    let has_picture = |row: &Row| row.texts().any(|text| is_picture(Path::new(&*text)));
    let has_name = |row: &Row| {
        row.texts().any(|text| words::is_surely_label(&text) || words::is_chosen(&text, choice))
            || is_wide(row) && row.texts().next().is_some_and(|text| words::is_identity(&text))
    };
    let is_header = |row: &Row| {
        has_name(row)
            && !has_picture(row)
            && !row.texts().any(|text| numbers::parse(&text).is_some())
    };
    let start = head.iter().position(is_header).map(|header| header + 1);
    let is_table = 2 * head.iter().filter(|row| is_wide(row)).count() > head.len();
    let start = start.or(head.iter().position(has_picture));
    let start = start.or(head.iter().position(is_wide).filter(|_| is_table));
    let mut above = rows.drain(..start.unwrap_or(0));
    above.next_back().filter(|row| is_wide(row) || has_name(row))
}
