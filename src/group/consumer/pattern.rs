//! A subscription's regular expression. It must match a topic's whole name, and does so in linear time.

use std::collections::BTreeSet;
use std::fmt::Display;

use kafka_protocol::ResponseError;
use regex::bytes::{Regex, RegexBuilder};

use super::re2;
use crate::group::limits::PATTERN_MAX_BYTES;
use crate::group::{Text, Topics, keep};
use crate::protocol::ApiError;

#[derive(Debug)]
pub struct Pattern(Regex);

impl Pattern {
    pub fn compile(pattern: &str) -> Result<Self, ApiError> {
        let refuse = |why: &dyn Display| {
            ApiError::new(ResponseError::InvalidRegularExpression, format!("the subscription cannot be used: {why}"))
        };
        let pattern = re2::translate(pattern).map_err(|why| refuse(&why))?;
        // It is checked bare as well, since the brackets around it could complete one like `a)(b`.
        build(&pattern).and_then(|_| build(&format!("^(?:{pattern})$"))).map(Self).map_err(|error| refuse(&error))
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.is_match(name.as_bytes())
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
    fn a_pattern_means_what_it_does_in_re2() {
        for (pattern, name) in [
            (r"[\w-.]+", "a-b.c"),
            (r"[\w-_]+", "a-b"),
            ("[a-c-e]+", "b-e"),
            ("[a&&b]+", "ab"),
            ("[a~~a]", "a"),
            ("[+--]", "-"),
            ("[--/a-]+", ".a-"),
            ("[[a]", "a"),
            ("[]a][^]a]", "ab"),
            ("[[:alpha:]-.]+", "a-."),
            (r"[\x61-\x{63}]\p{Ll}{2}", "bxy"),
            (r"[\pN-z]+", "1-z"),
            ("a{|a{,3}|${x}|b{2,}?", "bbb"),
            (r"\101\x42", "AB"),
            ("(?i)a(?:b)??(?P<n>c)*", "Ac"),
        ] {
            assert!(matches(pattern, name), "{pattern}");
        }
        assert!(!matches(r"\<a\>", "a") && !matches("[a-c-e]", "d") && !matches("a{,3}", "aa"));
    }

    #[test]
    fn no_text_makes_the_translation_panic() {
        let (mut random, alphabet) = (fastrand::Rng::with_seed(1), Vec::from_iter(r"\\[]{}()^-:,*?Qpx017é".chars()));
        for _ in 0..20_000 {
            let pattern: String = (0..random.usize(..8)).filter_map(|_| random.choice(&alphabet)).collect();
            drop(re2::translate(&pattern));
        }
    }

    #[test]
    fn a_broken_or_huge_pattern_is_refused() {
        for pattern in ["[", "a)(b", "a\\", r"(?=a)", "((a{1000}){1000}){1000}", "a**", "a++", "a{1001}", r"(a)\1"] {
            assert_eq!(Pattern::compile(pattern).err().unwrap().kind, ResponseError::InvalidRegularExpression);
        }
    }
}
