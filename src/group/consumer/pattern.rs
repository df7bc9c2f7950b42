//! A subscription's regular expression. It must match a topic's whole name, and does so in linear time.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use regex::bytes::{Regex, RegexBuilder};

use crate::group::limits::PATTERN_MAX_BYTES;
use crate::group::{Text, Topics, keep};
use crate::protocol::ApiError;

pub struct Pattern(Regex);

impl Pattern {
    pub fn compile(pattern: &str) -> Result<Self, ApiError> {
        let pattern = expand_quotes(pattern);
        // It is checked bare as well, since the brackets around it could complete one like `a)(b`.
        build(&pattern).and_then(|_| build(&format!("^(?:{pattern})$"))).map(Self).map_err(|error| {
            ApiError::new(ResponseError::InvalidRegularExpression, format!("the subscription cannot be used: {error}"))
        })
    }

    pub fn select(&self, topics: &dyn Topics) -> BTreeSet<Text> {
        topics.names().filter(|name| self.0.is_match(name.as_bytes())).map(keep).collect()
    }
}

/// Topic names are ASCII, and `\w` is a hundred times smaller without Unicode. Only classes like `\pL` need it.
fn build(pattern: &str) -> Result<Regex, regex::Error> {
    let mut builder = RegexBuilder::new(pattern);
    builder.size_limit(PATTERN_MAX_BYTES).dfa_size_limit(PATTERN_MAX_BYTES);
    builder.unicode(false).build().or_else(|_| builder.unicode(true).build())
}

/// Rewrites `\Q...\E`, which RE2 has and Java's `Pattern.quote` produces, but which the `regex` crate lacks.
fn expand_quotes(pattern: &str) -> String {
    let (mut expanded, mut rest) = (String::new(), pattern);
    while let Some((before, after)) = rest.split_once('\\') {
        expanded.push_str(before);
        if let Some(quoted) = after.strip_prefix('Q') {
            let (literal, after) = quoted.split_once("\\E").unwrap_or((quoted, ""));
            expanded.push_str(&regex::escape(literal));
            rest = after;
        } else {
            let (escaped, after) = after.split_at(after.ceil_char_boundary(1));
            expanded.extend(["\\", escaped]);
            rest = after;
        }
    }
    expanded + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, name: &str) -> bool {
        Pattern::compile(pattern).unwrap().0.is_match(name.as_bytes())
    }

    #[test]
    fn a_pattern_matches_whole_names() {
        assert!(matches(r"a|logs-\d+", "logs-12") && matches(r"\w{1,249}", "a_1") && matches(r"\pL+", "abc"));
        assert!(!matches(r"a|logs-\d+", "logs-12-old") && !matches(r"a|logs-\d+", "ab"));
    }

    #[test]
    fn quoted_text_is_literal() {
        assert!(matches(r"\Qa.b\E.*", "a.bc") && !matches(r"\Qa.b\E.*", "axbc") && matches(r"\Qa.b", "a.b"));
    }

    #[test]
    fn a_broken_or_huge_pattern_is_refused() {
        for pattern in ["[", "a)(b", "a\\", r"(?=a)", "((a{1000}){1000}){1000}"] {
            assert_eq!(Pattern::compile(pattern).err().unwrap().kind, ResponseError::InvalidRegularExpression);
        }
    }
}
