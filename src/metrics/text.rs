//! Writes Prometheus's text format, version 0.0.4.

use std::fmt::{self, Display, Write};

pub(super) type Labels<'a> = &'a [(&'static str, &'a dyn Display)];

#[derive(Default)]
pub(super) struct Text(pub String);

/// The samples of one name, which must stand together.
pub(super) struct Family<'a> {
    text: &'a mut String,
    name: &'a str,
}

impl Text {
    pub fn gauge<'a>(&'a mut self, name: &'a str, help: &str) -> Family<'a> {
        self.family(name, "gauge", help)
    }

    pub fn counter<'a>(&'a mut self, name: &'a str, help: &str) -> Family<'a> {
        self.family(name, "counter", help)
    }

    fn family<'a>(&'a mut self, name: &'a str, kind: &str, help: &str) -> Family<'a> {
        put(&mut self.0, format_args!("# HELP {name} {help}\n# TYPE {name} {kind}\n"));
        Family { text: &mut self.0, name }
    }
}

impl Family<'_> {
    pub fn value(&mut self, value: impl Display) {
        self.sample(&[], value);
    }

    pub fn sample(&mut self, labels: Labels<'_>, value: impl Display) {
        self.text.push_str(self.name);
        for (place, (name, label)) in labels.iter().enumerate() {
            self.text.extend([if place == 0 { "{" } else { "," }, name, "=\""]);
            put(&mut Escaping(self.text), format_args!("{label}"));
            self.text.push('"');
        }
        put(self.text, format_args!("{} {value}\n", if labels.is_empty() { "" } else { "}" }));
    }
}

fn put(text: &mut impl Write, arguments: fmt::Arguments<'_>) {
    text.write_fmt(arguments).expect("a string takes any text");
}

/// The format has escapes for three characters. The other controls are spelt out, since this is also read on terminals.
struct Escaping<'a>(&'a mut String);

impl Write for Escaping<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for character in text.chars() {
            match character {
                '\\' | '"' => self.0.extend(['\\', character]),
                '\n' => self.0.push_str("\\n"),
                _ if character.is_control() => write!(self.0, "\\{}", character.escape_unicode())?,
                _ => self.0.push(character),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_end_its_quotes_or_its_line_or_reach_a_terminal() {
        let mut text = Text::default();
        let mut family = text.gauge("lag", "How far behind.");
        family.sample(&[("group", &"a\"} 1\nb\\ \u{1b}[2J é"), ("partition", &3)], 7);
        family.value(0.5);
        let sample = r#"lag{group="a\"} 1\nb\\ \\u{1b}[2J é",partition="3"} 7"#;
        assert_eq!(text.0, format!("# HELP lag How far behind.\n# TYPE lag gauge\n{sample}\nlag 0.5\n"));
    }
}
