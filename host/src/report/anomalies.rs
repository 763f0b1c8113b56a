//! An anomaly head's answers: how its scores lie around the threshold, and the strangest images.

use image::{Rgb, RgbImage};
use maud::{Html, html};
use retinula_kernel::Shape;

use super::answers::{exhibits, unmarked};
use super::chart::{self, Scale};
use super::html::{count, figures, plural};
use super::{Findings, Subject, tile};
use crate::evaluate::percent;
use crate::{Result, math};

/// About how many bars the scores are counted in.
const BINS: f64 = 50.0;
/// The most cells a side of a map's picture.
const MAP_SIDE: usize = 64;

pub fn section(subject: &Subject, findings: &Findings) -> Result<Html> {
    let alarms = findings.answers.iter().filter(|(class, _)| *class == 1).count();
    let detection = findings.evaluation().and_then(|found| found.detection);
    let rates = detection.into_iter().flat_map(|found| {
        [("Anomalies detected", found.detected), ("False alarms", found.false_alarms)]
    });
    let rates = rates.filter_map(|(name, share)| Some((name, percent(share?))));
    let truths = findings.marks.as_ref().map(|marks| &marks.truths[..]);
    let found = subject.model.predict(&findings.exhibit_images)?;
    let grid = subject.model.map_shape().filter(|grid| grid.pixels() > 1);
    let caption = |place: usize, image: usize| {
        let (class, score) = findings.answers[image];
        html! {
            @if let Some(grid) = grid { (heat(&found[place].map, grid)) }
            em { (format!("{score:.2}")) }
            @if class == 1 { b.wrong { "alarm" } } @else { b { "no alarm" } }
            @if let Ok(truths) = truths { span { "is " (["normal", "odd"][truths[image]]) } }
        }
    };
    Ok(html! {
        (figures([("Alarms", count(alarms))].into_iter().chain(rates)))
        @if let Err(reason) = truths { (unmarked("the AUC and the false alarms", reason)) }
        h3 { "Scores of " (plural(findings.images(), "image")) }
        (histogram(findings, truths.ok()))
        h3 { "Strangest images" }
        p {
            "Each has its score, which raises an alarm above 1."
            @if grid.is_some() {
                " The map under it is orange where the image is unlike the normal ones."
            }
        }
        (exhibits(findings, caption))
    })
}

/// With labels, the normal images and the anomalies each add up to 100%.
fn histogram(findings: &Findings, truths: Option<&[usize]>) -> Html {
    let mut scores = Vec::from_iter(findings.answers.iter().map(|&(_, score)| f64::from(score)));
    let high = scores.len() * 99 / 100;
    let x =
        Scale::around(0.0, scores.select_nth_unstable_by(high, f64::total_cmp).1.clamp(1.2, 10.0));
    // The scale ends at a multiple of a half, so the threshold falls between two bars.
    let halves = (2.0 * x.high).round();
    let bins = (halves * (BINS / halves).round()) as usize;
    let mut counts = [vec![0; bins], vec![0; bins]];
    for (image, &(class, score)) in findings.answers.iter().enumerate() {
        let bin = ((f64::from(score) / x.high * bins as f64).ceil() as usize).clamp(1, bins) - 1;
        counts[truths.map_or(class, |truths| truths[image])][bin] += 1;
    }
    let totals = counts.each_ref().map(|counts| match truths {
        Some(_) => counts.iter().sum::<usize>().max(1),
        None => findings.images(),
    });
    let share = |group: usize, bin: usize| 100.0 * counts[group][bin] as f64 / totals[group] as f64;
    let cells = || (0..2).flat_map(|group| (0..bins).map(move |bin| (group, bin)));
    let y = Scale::around(0.0, cells().map(|(group, bin)| share(group, bin)).fold(0.0, f64::max));
    let threshold = chart::at(x.place(1.0));
    let marks = html! {
        @for (group, bin) in cells().filter(|&(group, bin)| counts[group][bin] > 0) {
            @let edges = [bin, bin + 1].map(|edge| 100.0 * edge as f64 / bins as f64);
            @let class = ["good faint", "bad faint"][group];
            @let hint = plural(counts[group][bin], "image");
            (chart::bar(class, edges, y.place(share(group, bin)), &hint))
        }
        line.threshold x1=(threshold) x2=(threshold) y2="100%" {}
        text x=(threshold) dy="-6" { "threshold" }
    };
    let names =
        if truths.is_some() { ["labelled normal", "anomalies"] } else { ["no alarm", "alarm"] };
    html! {
        (chart::frame((&x, "Score; the last bar includes all above it"), (&y, "Images, %"), marks))
        p.key { i.good {} (names[0]) i.bad {} (names[1]) }
    }
}

/// From dark, where a cell is as usual or less, to orange.
fn heat(map: &[u8], grid: Shape) -> Html {
    let [rows, columns] = [grid.height, grid.width]
        .map(|side| math::split(side as usize, (side as usize).div_ceil(MAP_SIDE)));
    let picture = RgbImage::from_fn(columns.len() as u32, rows.len() as u32, |x, y| {
        let lines = rows[y as usize].clone().map(|row| &map[grid.offset(row, 0)..]);
        let worst = lines.flat_map(|line| &line[columns[x as usize].clone()]).max();
        let level = f32::from(worst.map_or(0, |worst| worst.saturating_sub(32))) / 223.0;
        Rgb([(27.0, 245.0), (32.0, 134.0), (36.0, 80.0)]
            .map(|(cold, hot)| (cold + (hot - cold) * level) as u8))
    });
    tile::picture(&picture, "Where the image is odd")
}
