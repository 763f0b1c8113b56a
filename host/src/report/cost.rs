//! Flash, RAM and MACs of each layer.

use indicatif::HumanCount;
use maud::{Html, html};

use super::Subject;
use super::html::{count, gauge, name, plural, table};
use crate::inspect::Part;

pub fn section(subject: &Subject) -> Html {
    let summary = &subject.summary;
    let layers = subject.layers().into_iter().map(|layer| (layer.title, layer.part));
    let head = summary.head.iter().map(|head| (format!("Head · {}", head.kind), head));
    let parts = Vec::from_iter(layers.chain(head));
    let rest = summary.flash_bytes - parts.iter().map(|(_, part)| part.flash_bytes).sum::<usize>();
    let share =
        |own: u64, all: u64| gauge(&HumanCount(own).to_string(), own as f64 / all.max(1) as f64);
    let flash = |bytes: usize| share(bytes as u64, summary.flash_bytes as u64);
    let rows = html! {
        @for (title, part @ Part { bits, .. }) in parts { tr {
            td {
                (name(&title))
                small { (part.steps.join(", ")) @if *bits > 0 { " · " (bits) "\u{A0}bits" } }
            }
            (flash(part.flash_bytes))
            (share(part.ram_bytes as u64, summary.ram_bytes as u64))
            (share(part.macs, summary.macs))
        } }
        tr {
            td {
                "Header"
                small { "names, self-test" @if summary.learning_bytes > 0 { ", learning" } }
            }
            (flash(rest)) td {} td {}
        }
        tr.total {
            td { "Model" }
            td { (count(summary.flash_bytes)) }
            td { (count(summary.ram_bytes)) }
            td { (HumanCount(summary.macs)) }
        }
    };
    html! {
        (table(&["Part", "Flash, bytes", "RAM, bytes", "MACs"], rows))
        p {
            "The layers share one buffer, so the model's RAM is the most that any needs. "
            "The image's " (plural(summary.input.values(), "byte"))
            ", the stack and the kernel's code come on top."
            @if let Some(vectors) = summary.head.as_ref().and_then(|head| head.support_vectors) {
                " The head has " (plural(vectors, "support vector"))
                ", runs only on the host, and is not in these costs."
            }
        }
    }
}
