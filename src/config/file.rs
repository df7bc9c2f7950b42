//! Reads a settings file, TOML or Java properties, into keys and their text.
//!
//! No error quotes a line of the file, which might hold a secret.

use std::borrow::Cow;
use std::fs;
use std::io::{self, Read};
use std::path::Path;

use toml::de::{DeTable, DeValue};

use super::load::Entry;
use super::{Origin, Problem, properties};

/// Keys whose value is a list of `name:value` pairs, which TOML may write as a table.
const MAP_KEYS: [&str; 2] = ["listener.security.protocol.map", "max.connections.per.ip.overrides"];

/// For a file that a setting refers to.
const TEXT_MAX_BYTES: u64 = 8 << 20;

/// The error follows the path in a sentence.
pub(super) fn read_text(path: &Path) -> Result<String, String> {
    let bytes = read_at_most(path, TEXT_MAX_BYTES).map_err(|error| format!("cannot be read: {error}"))?;
    Ok(decode(&bytes).into_owned())
}

/// A whole file, unless it is larger than `max_bytes`.
pub fn read_at_most(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if fs::File::open(path)?.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 > max_bytes {
        return Err(io::Error::other(format!("it is larger than {max_bytes} bytes")));
    }
    Ok(bytes)
}

pub(super) fn is_toml(path: &str) -> bool {
    path.to_ascii_lowercase().ends_with(".toml")
}

/// A byte order mark names the encoding. Without one, what is not UTF-8 is Latin-1, as Java writes it.
fn decode(bytes: &[u8]) -> Cow<'_, str> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => text,
        _ => encoding_rs::WINDOWS_1252.decode(bytes).0,
    }
}

/// The file's entries, in the order written.
pub(super) fn entries(path: &str, bytes: &[u8]) -> Result<Vec<Entry>, Problem> {
    let text = decode(bytes);
    let file = File { path, text: &text };
    if text.contains('\0') {
        return Err(Problem::new("", &file.at(None), "is not text").hint("save it as UTF-8"));
    }
    if is_toml(path) { file.toml() } else { file.properties() }
}

struct File<'a> {
    path: &'a str,
    text: &'a str,
}

impl File<'_> {
    fn at(&self, line: Option<usize>) -> Origin {
        Origin::File { path: self.path.to_owned(), line }
    }

    fn line_of(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    fn properties(&self) -> Result<Vec<Entry>, Problem> {
        let properties = properties::parse(self.text).map_err(|line| {
            Problem::new("", &self.at(Some(line)), r"\u is not followed by the four hex digits of a character")
                .hint(r"write a backslash as \\")
        })?;
        // Read as properties, the keys under a section or inside an object would all be ignored.
        if let Some(section) = properties.iter().find(|property| property.key.starts_with(['[', '{', '<'])) {
            let problem =
                Problem::new("", &self.at(Some(section.line)), "a properties file has no sections or brackets");
            return Err(problem.hint("write one key=value to a line, or end the file's name in .toml if it is TOML"));
        }
        let entry = |property: properties::Property| Entry {
            has_comment: property.has_comment,
            ..Entry::new(&property.key, &property.value, self.at(Some(property.line)))
        };
        Ok(properties.into_iter().map(entry).collect())
    }

    fn toml(&self) -> Result<Vec<Entry>, Problem> {
        let table = DeTable::parse(self.text).map_err(|error| {
            let line = error.span().map(|span| self.line_of(span.start));
            let written = line.and_then(|line| self.text.lines().nth(line - 1)).unwrap_or_default();
            let key = written.split_once('=').map_or("", |(key, _)| key.trim().trim_matches('"'));
            let key = if super::table::find_with_listener_prefix(key).is_some() { key } else { "" };
            let subject = if key.is_empty() { "this" } else { key };
            let hint = if error.message().contains("extend") || error.message().contains("duplicate") {
                r#"set each key once, and quote one that continues another: "max.connections.per.ip" = 100"#
            } else {
                r#"key = 1, key = true, key = "text" or key = ["a", "b"]"#
            };
            Problem::new(key, &self.at(line), format!("{subject} is not valid TOML: {}", error.message())).hint(hint)
        })?;
        let mut leaves = Vec::new();
        flatten("", table.get_ref(), &mut leaves);
        leaves.sort_by_key(|&(offset, ..)| offset);
        let entry = |(offset, key, value): (usize, String, Option<String>)| {
            let origin = self.at(Some(self.line_of(offset)));
            match value {
                Some(value) => Ok(Entry::new(&key, &value, origin)),
                None => Err(Problem::new(
                    &key,
                    &origin,
                    format!("{key} is not text, a number, a boolean or a list of those"),
                )
                .hint("put the value, or each item, in quotes")),
            }
        };
        leaves.into_iter().map(entry).collect()
    }
}

/// Collects each value's offset, dotted key and text. The parser bounds the depth.
fn flatten(prefix: &str, table: &DeTable<'_>, leaves: &mut Vec<(usize, String, Option<String>)>) {
    for (name, value) in table {
        let key = format!("{prefix}{}", name.get_ref());
        let join = |items: Option<Vec<String>>| items.map(|items| items.join(","));
        let text = match value.get_ref() {
            DeValue::Table(pairs) if MAP_KEYS.contains(&key.as_str()) => join(
                pairs
                    .iter()
                    .map(|(name, value)| Some(format!("{}:{}", name.get_ref(), scalar(value.get_ref())?)))
                    .collect(),
            ),
            DeValue::Table(inner) => {
                flatten(&format!("{key}."), inner, leaves);
                continue;
            }
            DeValue::Array(items) => join(items.iter().map(|item| scalar(item.get_ref())).collect()),
            other => scalar(other),
        };
        leaves.push((value.span().start, key, text));
    }
}

fn scalar(value: &DeValue<'_>) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => {
            i128::from_str_radix(number.as_str(), number.radix()).ok().map(|number| number.to_string())
        }
        DeValue::Float(number) => Some(number.as_str().to_owned()),
        DeValue::Boolean(flag) => Some(flag.to_string()),
        DeValue::Datetime(_) | DeValue::Array(_) | DeValue::Table(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(path: &str, bytes: &[u8]) -> Vec<String> {
        entries(path, bytes)
            .unwrap()
            .iter()
            .map(|entry| format!("{} {}={}", entry.origin, entry.key, entry.value))
            .collect()
    }

    #[test]
    fn toml_keys_may_be_dotted_quoted_or_in_tables() {
        let text = r#"num.partitions = 0x10
            "log.dirs" = ["a", "b"]
            listener.security.protocol.map = { INSIDE = "PLAINTEXT" }
            [ringway]
            cpus = [0, "2-3"]
            memory.bytes = 1_000_000_000"#;
        assert_eq!(
            read("r.toml", text.as_bytes()),
            [
                "r.toml:1 num.partitions=16",
                "r.toml:2 log.dirs=a,b",
                "r.toml:3 listener.security.protocol.map=INSIDE:PLAINTEXT",
                "r.toml:5 ringway.cpus=0,2-3",
                "r.toml:6 ringway.memory.bytes=1000000000"
            ]
        );
    }

    #[test]
    fn every_encoding_that_editors_save_reads_the_same() {
        for (path, text) in
            [("s.properties", "#\r\nbroker.rack=Zürich\r\n"), ("s.toml", "#\r\nbroker.rack='Zürich'\r\n")]
        {
            let marked = format!("\u{feff}{text}");
            for bytes in [
                text.as_bytes().to_vec(),
                marked.as_bytes().to_vec(),
                marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
                text.chars().map(|each| each as u8).collect(),
            ] {
                assert_eq!(read(path, &bytes), [format!("{path}:2 broker.rack=Zürich")]);
            }
        }
    }

    #[test]
    fn a_file_that_cannot_be_read_is_refused_without_quoting_it() {
        for (path, text, words) in [
            ("r.toml", "\nssl.key.password = hunter2", "r.toml:2: ssl.key.password is not valid TOML"),
            ("r.toml", "max.connections = 1\nmax.connections.per.ip = 1", "quote one that continues another"),
            ("r.toml", "[[listeners]]\nport = 1", "listeners is not text"),
            ("r.conf", "[ringway]\nshards = 1", "end the file's name in .toml"),
            ("r.properties", "a\0=\0", "save it as UTF-8"),
        ] {
            let report = entries(path, text.as_bytes()).err().unwrap().to_string();
            assert!(report.contains(words) && !report.contains("hunter2"), "{report}");
        }
    }
}
