//! Figures and names as an operator reads them.

use std::fmt::Write;

/// How many items a list names before it counts the rest.
const LISTED_MAX: usize = 5;

/// Escapes whatever a terminal could act on or hide: control characters, and those that reorder or join text.
pub fn harmless(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => out.push(character),
            _ => out.extend(character.escape_debug()),
        }
    }
    out
}

/// One word of a shell command, whatever it holds.
pub fn shell_word(text: &str) -> String {
    let is_plain = |character: char| character.is_ascii_alphanumeric() || "._-:,/".contains(character);
    if !text.is_empty() && text.chars().all(is_plain) {
        return text.to_owned();
    }
    format!("'{}'", harmless(text).replace('\'', r"'\''"))
}

pub fn size(size_bytes: f64) -> String {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|(unit, _)| size_bytes >= *unit) {
        Some((unit, name)) => format!("{:.1} {name}", size_bytes / unit),
        None => format!("{size_bytes:.0} bytes"),
    }
}

pub fn time(ms: f64) -> String {
    let units = [(172_800_000.0, 86_400_000.0, "days"), (7_200_000.0, 3_600_000.0, "h"), (120_000.0, 60_000.0, "min")];
    let (_, unit, name) = units.into_iter().find(|(from, ..)| ms >= *from).unwrap_or(match ms >= 1000.0 {
        true => (0.0, 1000.0, "s"),
        false => (0.0, 1.0, "ms"),
    });
    format!("{} {name}", (ms / unit * 10.0).round() / 10.0)
}

/// A moment by the clock, and how long before `now_ms` it was.
pub fn moment(wall_ms: i64, now_ms: i64) -> String {
    let second = wall_ms.div_euclid(1000).rem_euclid(86_400);
    let ago = time(now_ms.saturating_sub(wall_ms).max(0) as f64);
    format!("{:02}:{:02}:{:02} UTC ({ago} ago)", second / 3600, second / 60 % 60, second % 60)
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

/// A number with its noun, which must take a plain `s`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The first few of `total` items.
pub fn list(items: impl IntoIterator<Item = impl AsRef<str>>, total: usize) -> String {
    let (mut out, mut listed) = (String::new(), 0);
    for item in items.into_iter().take(LISTED_MAX) {
        out += if listed == 0 { "" } else { ", " };
        out += item.as_ref();
        listed += 1;
    }
    if total > listed {
        write!(out, " and {} more", total - listed).expect("a string takes any text");
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_a_terminal_acts_on_survives() {
        assert_eq!(harmless("a\x1b[2J\n\u{9b}\u{202e}\"é\""), r#"a\u{1b}[2J\n\u{9b}\u{202e}"é""#);
    }

    #[test]
    fn a_shell_takes_any_name_as_one_word() {
        assert_eq!(shell_word("orders.v2"), "orders.v2");
        assert_eq!(shell_word("a'; $(b)"), r"'a'\''; $(b)'");
    }

    #[test]
    fn figures_take_the_unit_that_suits_them() {
        assert_eq!([time(0.44), time(45_000.0), time(300_000.0)], ["0.4 ms", "45 s", "5 min"]);
        assert_eq!([size(170.0), size(62.5e6)], ["170 bytes", "62.5 MB"]);
        assert_eq!(moment(3_723_000, 3_725_000), "01:02:03 UTC (2 s ago)");
        assert_eq!(list(["a", "b"], 7), "a, b and 5 more");
    }
}
