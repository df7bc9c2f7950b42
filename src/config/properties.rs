//! Java's properties format.
//!
//! The `java-properties` crate is not used: it refuses a comment that holds `C:\users` and
//! escaped surrogate pairs, drops a last line that ends in a backslash, and cannot tell `\#` from `#`.

use std::str::Chars;

/// One key and its value, unescaped.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Property {
    /// Where it starts, from 1.
    pub line: usize,
    pub key: String,
    pub value: String,
    /// Whether the value holds what looks like a comment: a bare `#` that starts a word.
    pub has_comment: bool,
}

/// Reads every property, or gives the line of a malformed `\u` escape.
pub(super) fn parse(text: &str) -> Result<Vec<Property>, usize> {
    let text = text.replace("\r\n", "\n");
    // A byte order mark is left in the middle when two files are joined.
    let lines = text.split(['\n', '\r']).map(|line| line.trim_start_matches('\u{feff}').trim_start());
    let mut lines = lines.zip(1..);
    let mut properties = Vec::new();
    while let Some((first, line)) = lines.next() {
        if first.is_empty() || first.starts_with(['#', '!']) {
            continue;
        }
        let mut logical = first.to_owned();
        let mut last = first;
        let mut has_comment = false;
        while (last.len() - last.trim_end_matches('\\').len()) % 2 == 1 {
            logical.pop();
            last = lines.next().map_or("", |(next, _)| next);
            has_comment |= last.starts_with('#');
            logical.push_str(last);
        }
        let (key, value) = split(&logical);
        has_comment |= value.split_whitespace().any(|word| word.starts_with('#'));
        if !logical.is_empty() {
            properties.push(Property {
                line,
                key: unescape(key).ok_or(line)?,
                value: unescape(value).ok_or(line)?,
                has_comment,
            });
        }
    }
    Ok(properties)
}

/// The key ends at the first `=`, `:` or space that is not escaped.
fn split(line: &str) -> (&str, &str) {
    let mut is_escaped = false;
    let end = line.find(|each: char| {
        let ends_key = !is_escaped && (each == '=' || each == ':' || each.is_whitespace());
        is_escaped = !is_escaped && each == '\\';
        ends_key
    });
    let (key, rest) = line.split_at(end.unwrap_or(line.len()));
    let rest = rest.trim_start();
    (key, rest.strip_prefix(['=', ':']).unwrap_or(rest).trim_start())
}

fn unescape(text: &str) -> Option<String> {
    // Escapes are UTF-16 units, and two of them may make one character.
    let mut units = Vec::with_capacity(text.len());
    let mut rest = text.chars();
    while let Some(mut next) = rest.next() {
        if next == '\\' {
            next = match rest.next()? {
                'u' => {
                    units.push(hex_unit(&mut rest)?);
                    continue;
                }
                't' => '\t',
                'n' => '\n',
                'r' => '\r',
                'f' => '\x0c',
                other => other,
            };
        }
        units.extend_from_slice(next.encode_utf16(&mut [0; 2]));
    }
    String::from_utf16(&units).ok()
}

fn hex_unit(rest: &mut Chars<'_>) -> Option<u16> {
    (0..4).try_fold(0, |unit, _| Some(unit << 4 | rest.next()?.to_digit(16)? as u16))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn pairs(text: &str) -> Vec<String> {
        parse(text).unwrap().iter().map(|each| format!("{}:{}|{}", each.line, each.key, each.value)).collect()
    }

    #[test]
    fn every_separator_and_line_end_is_read() {
        assert_eq!(pairs("a=1\r\n b : 2\rc\t3\n\nd\ne==5"), ["1:a|1", "2:b|2", "3:c|3", "5:d|", "6:e|=5"]);
    }

    #[test]
    fn only_an_odd_backslash_outside_a_comment_continues_a_line() {
        assert_eq!(pairs("# C:\\users \\\na=1,\\\n   2\nb=x\\\\\nc=last\\"), ["2:a|1,2", "4:b|x\\", "5:c|last"]);
    }

    #[test]
    fn escapes_may_form_a_surrogate_pair() {
        assert_eq!(pairs(r"a\ b\=c=\u00FC\t\uD83D\uDE00\q"), ["1:a b=c|ü\t😀q"]);
        assert_eq!(parse("a=1\nb=C:\\users"), Err(2));
    }

    #[test]
    fn a_bare_hash_that_starts_a_word_looks_like_a_comment() {
        let found = parse("a=x # note\nb=x \\# kept\nc=x#y\nd=x,\\\n#y,\\\nz").unwrap();
        assert_eq!(found.iter().map(|each| each.has_comment).collect::<Vec<_>>(), [true, false, false, true]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_escaped_pair_reads_back(key in ".{1,8}", value in ".{0,12}", separator in " ?[=: ] ?") {
            let escape = |text: &str| text.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect::<String>();
            let text = format!("{}{separator}\\\r\n  {}", escape(&key), escape(&value));
            prop_assert_eq!(parse(&text), Ok(vec![Property { line: 1, key, value, has_comment: false }]));
        }

        #[test]
        fn any_text_is_read_or_refused_at_one_of_its_lines(text in "[\\\\u0dD8=:# é\r\n]{0,24}") {
            if let Err(line) = parse(&text) {
                prop_assert!(line <= text.split(['\r', '\n']).count());
            }
        }
    }
}
