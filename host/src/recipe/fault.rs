//! A mistake in a recipe, shown with its line and with what may have been meant.

use crate::Error;

/// A mistake at a place in a recipe's text.
pub struct Fault {
    pub offset: usize,
    pub problem: String,
}

impl From<toml::de::Error> for Fault {
    fn from(error: toml::de::Error) -> Self {
        Self { offset: error.span().map_or(0, |span| span.start), problem: error.message().into() }
    }
}

impl Fault {
    /// `origin` names the text.
    pub fn shown_in(self, text: &str, origin: &str) -> Error {
        let Self { offset, problem } = self;
        let before = text.as_bytes().get(..offset).unwrap_or_default();
        let line = before.iter().filter(|&&byte| byte == b'\n').count();
        let shown = text.lines().nth(line).unwrap_or_default().trim();
        let hint = hint(&problem, shown).map(|hint| format!("\n{hint}")).unwrap_or_default();
        Error::Recipe(format!("{origin}, line {}: {problem}\n    {shown}{hint}", line + 1))
    }
}

/// The words that a message has in backticks.
pub fn quoted(problem: &str) -> impl Iterator<Item = &str> {
    problem.split('`').skip(1).step_by(2)
}

/// What the writer of a faulty `line` may have meant.
fn hint(problem: &str, line: &str) -> Option<String> {
    // Serde's messages, and ours, quote the unknown word and then the known ones.
    let mut quoted = quoted(problem);
    if let Some(word) = quoted.next().filter(|_| problem.starts_with("unknown")) {
        let word = word.to_lowercase();
        let likeness = |known| (strsim::jaro_winkler(&word, known), known);
        let (likeness, nearest) = quoted.map(likeness).max_by(|a, b| a.0.total_cmp(&b.0))?;
        return (likeness > 0.8).then(|| format!("did you mean `{nearest}`?"));
    }
    let value = line.split('#').next()?.split_once('=').map(|(_, value)| value.trim());
    let is_number = |text: &str| text.parse::<f64>().is_ok();
    let hint = match value {
        _ if line.contains(['“', '”', '„', '‘', '’']) => "use straight quotes: \"",
        _ if line.contains(['\u{A0}', '\u{200B}']) => {
            "this line has a space that is not a plain one"
        }
        Some(value) if value.contains(',') && is_number(&value.replace(',', "")) => {
            "write a number with a decimal point, and without separators"
        }
        Some("True" | "False" | "TRUE" | "FALSE" | "yes" | "no") => "write true or false",
        None if line.contains(':') => "write key = value",
        _ => return None,
    };
    Some(hint.into())
}
