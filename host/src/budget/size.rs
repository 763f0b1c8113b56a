//! Sizes of memory, as people write them.

/// `65536`, `65,536`, `64K`, `64KB`, `64KiB`, `1.5M` or `8G`. A K is always 1,024 bytes, as on data sheets.
pub fn byte_count(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match unit.to_ascii_lowercase().as_str() {
        "" | "b" => Some(1.0),
        "k" | "kb" | "kib" => Some(1024.0),
        "m" | "mb" | "mib" => Some(1024.0 * 1024.0),
        "g" | "gb" | "gib" => Some(1024.0 * 1024.0 * 1024.0),
        _ => None,
    };
    // As `inspect` prints them. Elsewhere a comma may be a decimal point.
    let is_grouped =
        unit == Some(1.0) && number.trim().split(',').skip(1).all(|group| group.len() == 3);
    let number = if is_grouped { number.replace(',', "") } else { number.to_owned() };
    let bytes = number.trim().parse::<f64>().ok().zip(unit).map(|(number, unit)| number * unit);
    bytes
        .filter(|&bytes| bytes >= 1.0)
        .map(|bytes| bytes as u64)
        .ok_or("expected a size such as 65536, 64K or 64KiB".into())
}
