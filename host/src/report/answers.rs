//! A classifier's answers: the confusion matrix and the worst mistakes.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use image::{Rgb, RgbImage};
use maud::{Html, html};
use ndarray::Array2;

use super::findings::Marks;
use super::html::{count, file_name, gauge, lacking, name, plural, shortened, table};
use super::{Findings, Subject, anomalies, tile};
use crate::Result;
use crate::evaluate::percent;

/// The most classes whose matrix is a table. That of more is a picture, of at most this many pixels
/// a side.
const TABLE_CLASSES: usize = 20;
const PICTURE_SIDE: usize = 250;
/// The rows of a list of classes.
const LISTED: usize = 10;
/// The most characters of a message, which may list classes.
const LONGEST_REASON: usize = 400;

/// The number of images for each label and answer that occur together.
type Confusion = BTreeMap<(usize, usize), usize>;

pub fn section(subject: &Subject, findings: Option<&Findings>) -> Result<Html> {
    let classes = &subject.summary.classes;
    if classes.is_empty() {
        return Ok(lacking(
            "The model has no head. Add one with retinula fit, to see its answers.",
        ));
    }
    let Some(findings) = findings else {
        return Ok(lacking("Give DATA after the model, with labels, to see where it goes wrong."));
    };
    if subject.model.map_shape().is_some() {
        return anomalies::section(subject, findings);
    }
    let caption = |image: usize, truth: Option<usize>| {
        let (class, score) = findings.answers[image];
        html! {
            em { (format!("{:.1}%", 100.0 * score)) }
            @if let Some(truth) = truth {
                b.wrong { "✗ " (name(&classes[class])) }
                span { "✓ " (name(&classes[truth])) }
            } @else {
                b { (name(&classes[class])) }
            }
        }
    };
    Ok(match &findings.marks {
        Ok(Marks { truths, evaluation }) => html! {
            @let (confusion, all) = (&evaluation.confusion, findings.images());
            @let wrong: usize = mistakes(confusion).iter().map(|(_, count)| count).sum();
            p {
                (count(all - wrong)) " of " (plural(all, "answer")) " match their labels. "
                @let balanced = percent(evaluation.balanced_accuracy);
                @if balanced != percent(evaluation.accuracy) {
                    "The mean of the classes' accuracies is " (balanced) "."
                }
            }
            div.pair {
                div { h3 { "Confusion matrix" } (matrix(classes, confusion)) }
                @if wrong > 0 {
                    div { h3 { "Most often confused" } (confused(classes, confusion)) }
                }
            }
            @if wrong > 0 {
                h3 { "Worst mistakes" }
                p {
                    "The answers (✗) that the model is surest of, against their labels (✓). "
                    "Some of the labels may be wrong."
                }
                (exhibits(findings, |_, image| caption(image, Some(truths[image]))))
            }
        },
        Err(reason) => html! {
            (unmarked("a confusion matrix", reason))
            h3 { "Most frequent answers" }
            (frequent(classes, findings))
            h3 { "Least sure answers" }
            (exhibits(findings, |_, image| caption(image, None)))
        },
    })
}

/// Says why there are no labels to compare with.
pub fn unmarked(lost: &str, reason: &str) -> Html {
    let reason = String::from_iter(reason.chars().take(LONGEST_REASON));
    html! { p.lacking { "For " (lost) ", give labels that suit the head (" bdi { (reason) } ")." } }
}

/// The findings' exhibits. `caption` gets the place of each among them, and among all images.
pub fn exhibits(findings: &Findings, caption: impl Fn(usize, usize) -> Html) -> Html {
    let images = &findings.exhibit_images;
    html! {
        div.exhibits.wide[tile::is_signal(images.shape)] {
            @for (place, (image, source)) in findings.exhibits.iter().enumerate() {
                figure title=(shortened(source)) {
                    (tile::image(images, place, &format!("Image {}", image + 1)))
                    figcaption {
                        (caption(place, *image))
                        small { (name(&file_name(source.as_ref()))) }
                    }
                }
            }
        }
        @let legend = tile::legend(images.shape);
        @if !legend.is_empty() { p { (legend) } }
    }
}

fn matrix(classes: &[String], confusion: &Confusion) -> Html {
    let group = classes.len().div_ceil(PICTURE_SIDE);
    let mut counts = Array2::<usize>::zeros([classes.len().div_ceil(group); 2]);
    for (&(truth, found), count) in confusion {
        counts[[truth / group, found / group]] += count;
    }
    let totals = counts.sum_axis(ndarray::Axis(1));
    // The root lets rare mistakes be seen.
    let shade = |row, column| (counts[[row, column]] as f64 / totals[row].max(1) as f64).sqrt();
    if classes.len() > TABLE_CLASSES {
        let picture = RgbImage::from_fn(totals.len() as u32, totals.len() as u32, |x, y| {
            let ink = if x == y { [15.0, 118.0, 110.0] } else { [194.0, 65.0, 12.0] };
            Rgb(ink.map(|ink| (250.0 + (ink - 250.0) * shade(y as usize, x as usize)) as u8))
        });
        return html! {
            div.map { (tile::picture(&picture, "Confusion matrix")) }
            p {
                "Labels run down and answers across, for " (count(classes.len())) " classes"
                @if group > 1 { ", " (group) " to a cell" } "."
            }
        };
    }
    let are_short = classes.iter().all(|name| name.len() <= 3);
    html! {
        div.scroll { table.matrix {
            thead { tr {
                td { "label ↓" br; "answer →" }
                @for class in classes {
                    th.upright[are_short] scope="col" { (name(class)) }
                }
            } }
            tbody { @for (row, class) in classes.iter().enumerate() { tr {
                th scope="row" title=(shortened(class)) { (name(class)) }
                @for (column, found) in counts.row(row).indexed_iter() {
                    @let tint = format!("--share:{:.0}%", 60.0 * shade(row, column));
                    td.right[row == column].none[*found == 0] style=(tint) { (found) }
                }
            } } }
        } }
    }
}

/// The most frequent first.
fn mistakes(confusion: &Confusion) -> Vec<((usize, usize), usize)> {
    let all = confusion.iter().map(|(&pair, &count)| (pair, count));
    let mut wrong = Vec::from_iter(all.filter(|((truth, found), _)| truth != found));
    wrong.sort_by_key(|&(_, count)| Reverse(count));
    wrong
}

fn confused(classes: &[String], confusion: &Confusion) -> Html {
    let wrong = mistakes(confusion);
    let rows = html! {
        @for &((truth, found), images) in wrong.iter().take(LISTED) { tr {
            td.name { (name(&classes[truth])) " → " (name(&classes[found])) }
            (gauge(&count(images), images as f64 / wrong[0].1 as f64))
        } }
    };
    table(&["Label → answer", "Images"], rows)
}

fn frequent(classes: &[String], findings: &Findings) -> Html {
    let mut counts = Vec::from_iter(classes.iter().map(|class| (class, 0)));
    findings.answers.iter().for_each(|&(class, _)| counts[class].1 += 1);
    counts.sort_by_key(|&(_, count)| Reverse(count));
    let rows = html! {
        @for &(class, images) in counts.iter().take(LISTED) { tr {
            td.name { (name(class)) }
            (gauge(&count(images), images as f64 / counts[0].1 as f64))
        } }
    };
    table(&["Answer", "Images"], rows)
}
