//! Progress and notes on standard error. They are off until [`enable`] is called.

use std::collections::BTreeSet;
use std::io::{IsTerminal, Write, stderr};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

static ENABLED: AtomicBool = AtomicBool::new(false);

/// How often a line is written when standard error is a file or a pipe.
const LOG_INTERVAL: Duration = Duration::from_secs(5);

/// Turns progress and notes on for this process.
pub fn enable() {
    ENABLED.store(true, Ordering::Relaxed);
}

/// Writes one line.
pub fn note(text: impl std::fmt::Display) {
    if ENABLED.load(Ordering::Relaxed) {
        // Work goes on even if nobody reads the notes any more.
        let _ = writeln!(stderr(), "{text}");
    }
}

/// As [`note`], for work that is repeated.
pub(crate) fn note_once(text: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if ENABLED.load(Ordering::Relaxed)
        && SAID.lock().is_ok_and(|mut said| said.insert(text.clone()))
    {
        note(text);
    }
}

/// A bar with the time left, which disappears when dropped.
pub struct Bar {
    bar: ProgressBar,
    last_line: Mutex<Instant>,
}

impl Bar {
    /// Starts to show a task of this many steps.
    pub fn new(task: impl Into<String>, steps: usize) -> Self {
        let shown = ENABLED.load(Ordering::Relaxed) && stderr().is_terminal();
        let bar = if shown { ProgressBar::no_length() } else { ProgressBar::hidden() };
        let template = "{prefix} {wide_bar} {percent:>3}%, {eta} left {msg}";
        bar.set_style(ProgressStyle::with_template(template).expect("a valid template"));
        bar.set_prefix(task.into());
        bar.set_length(steps as u64);
        Self { bar: bar.with_finish(ProgressFinish::AndClear), last_line: Instant::now().into() }
    }

    /// Counts some steps as done. A job whose [`Workers`](crate::workers::Workers) are gone ends here.
    pub fn advance(&self, steps: usize) {
        crate::workers::check();
        self.bar.inc(steps as u64);
        if self.bar.is_hidden()
            && let Ok(mut last_line) = self.last_line.try_lock()
            && last_line.elapsed() > LOG_INTERVAL
        {
            *last_line = Instant::now();
            let percent = 100 * self.bar.position() / self.bar.length().unwrap_or(1).max(1);
            let (task, left) = (self.bar.prefix(), HumanDuration(self.bar.eta()));
            note(format!("{task}: {percent}%, {left} left {}", self.bar.message()).trim_end());
        }
    }

    /// Shows a text beside the bar.
    pub fn describe(&self, state: String) {
        self.bar.set_message(state);
    }
}
