//! Charts as inline SVG. Places are percentages, so a chart fills any width and its text keeps its
//! size.

use maud::{Html, html};

use crate::math;

/// The most points of a curve, and the most bars.
const POINTS: usize = 200;
/// A curve of up to this many points has a dot at each.
const DOTS: usize = 30;

/// A range of values, and the round ones among them that are marked.
pub struct Scale {
    pub low: f64,
    pub high: f64,
    step: f64,
}

impl Scale {
    /// From one round number to another, around some values.
    pub fn around(low: f64, high: f64) -> Self {
        // Values that hardly differ should look flat.
        let high = high.max(low + (low.abs() / 50.0).max(1e-4));
        let step = round_step(high - low);
        Self { low: (low / step).floor() * step, high: (high / step).ceil() * step, step }
    }

    /// The numbers from 1 to `count`, each in the middle of its share.
    pub fn counting(count: usize) -> Self {
        Self { low: 0.5, high: count as f64 + 0.5, step: round_step(count as f64).ceil() }
    }

    /// A value's place, from 0 to 100.
    pub fn place(&self, value: f64) -> f64 {
        100.0 * (value - self.low) / (self.high - self.low)
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.step.log10()).ceil().max(0.0) as usize;
        let [first, last] = [self.low, self.high].map(|end| end / self.step);
        ((first - 1e-6).ceil() as i64..=(last + 1e-6).floor() as i64).map(move |tick| {
            let value = tick as f64 * self.step;
            (self.place(value), format!("{value:.decimals$}"))
        })
    }
}

/// The 1, 2 or 5 times a power of ten that divides a span in at most five.
fn round_step(span: f64) -> f64 {
    let power = 10f64.powf((span / 5.0).log10().floor());
    let factor = [1.0, 2.0, 5.0].into_iter().find(|factor| 5.0 * factor * power >= span);
    factor.unwrap_or(10.0) * power
}

/// A place as an attribute.
pub fn at(place: f64) -> String {
    format!("{place:.2}%")
}

/// Axes around some marks. Each scale comes with what it measures.
pub fn frame(across: (&Scale, &str), up: (&Scale, &str), marks: Html) -> Html {
    html! {
        div.chart {
            p.up { (up.1) }
            svg role="img" aria-label={ (up.1) " by " (across.1) } {
                @for (place, text) in up.0.ticks() {
                    @let y = at(100.0 - place);
                    line.rule x2="100%" y1=(y) y2=(y) {}
                    text.left x="-8" y=(y) dy="4" { (text) }
                }
                @for (place, text) in across.0.ticks() {
                    text x=(at(place)) y="100%" dy="18" { (text) }
                }
                (marks)
            }
            p.across { (across.1) }
        }
    }
}

/// A bar between two places across, up to a place.
pub fn bar(class: &str, [left, right]: [f64; 2], top: f64, hint: &str) -> Html {
    html! {
        @let [x, y, width, height] = [left, 100.0 - top, right - left, top].map(at);
        rect class=(class) x=(x) y=(y) width=(width) height=(height) {
            title { (hint) }
        }
    }
}

/// Finite values in their order, from the first to the last. There must be some.
pub fn curve(values: &[f32], across: &str, up: &str) -> Html {
    let (low, high) = values
        .iter()
        .fold((f32::MAX, f32::MIN), |(low, high), &value| (value.min(low), value.max(high)));
    let (x, y) = (Scale::counting(values.len()), Scale::around(low.into(), high.into()));
    let place = |index: usize| (x.place(index as f64 + 1.0), 100.0 - y.place(values[index].into()));
    let points = ends_and_spread(values.len()).map(place).map(|(x, y)| format!("{x:.2},{y:.2} "));
    let marks = html! {
        svg viewBox="0 0 100 100" preserveAspectRatio="none" {
            polyline points=(String::from_iter(points)) {}
        }
        @for index in if values.len() > DOTS { values.len() - 1 } else { 0 }..values.len() {
            circle cx=(at(place(index).0)) cy=(at(place(index).1)) r="3.5" {
                title { (across) " " (index + 1) ": " (values[index]) }
            }
        }
    };
    frame((&x, across), (&y, up), marks)
}

/// A bar for each filter's value, the largest first. Many are shown by some that are evenly spread.
pub fn ranked(values: &[f64], up: &str) -> Html {
    let mut order = Vec::from_iter(0..values.len());
    order.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    let (x, y) = (Scale::counting(values.len()), Scale::around(0.0, values[order[0]]));
    let shown = Vec::from_iter(ends_and_spread(values.len()));
    let width = 100.0 / shown.len() as f64;
    let gap = if shown.len() > POINTS / 2 { 0.0 } else { width / 10.0 };
    let marks = html! {
        @for (slot, filter) in shown.into_iter().map(|rank| order[rank]).enumerate() {
            @let (left, value) = (slot as f64 * width, values[filter]);
            @let hint = format!("Filter {}: {value:.2}", filter + 1);
            (bar("good", [left + gap, left + width - gap], y.place(value), &hint))
        }
    };
    frame((&x, "Filters, the most used first"), (&y, up), marks)
}

fn ends_and_spread(count: usize) -> impl Iterator<Item = usize> {
    math::spread(count - 1, POINTS - 1).into_iter().chain([count - 1])
}
