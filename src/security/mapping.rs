//! `ssl.principal.mapping.rules`: from a certificate's subject to a principal.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::Principal;

/// One rule at the start of a list, with the comma after it. What follows a rule's flag is ignored, as on Apache.
static RULE: LazyLock<Regex> = LazyLock::new(|| {
    let part = r"((?:\\.|[^\\/])*)";
    Regex::new(&format!(r"^(?:DEFAULT|RULE:{part}/{part}/([LU]?)[^,]*)\s*(?:,|$)")).expect("the pattern is valid")
});
static REFERENCE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\\(.)|\$([0-9]+)").expect("the pattern is valid"));

/// The first rule that matches the whole of a subject gives its name.
#[derive(Debug)]
pub struct PrincipalRules(Vec<Rule>);

#[derive(Debug)]
enum Rule {
    Default,
    Replace { whole: Regex, pattern: Regex, replacement: String, case: Option<char> },
}

impl PrincipalRules {
    /// The error is worded to follow the key's name.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (mut rules, mut rest) = (Vec::new(), text);
        loop {
            rest = rest.trim_start_matches(|each: char| each == ',' || each.is_whitespace());
            if rest.is_empty() {
                return Ok(Self(if rules.is_empty() { vec![Rule::Default] } else { rules }));
            }
            let malformed = || format!("has {rest:?}, which is neither DEFAULT nor RULE:pattern/replacement/[L|U]");
            let found = RULE.captures(rest).ok_or_else(malformed)?;
            rules.push(Rule::new(&found)?);
            rest = &rest[found[0].len()..];
        }
    }

    /// `subject` is in the form of RFC 2253. `None` when no rule matches.
    pub fn principal(&self, subject: &str) -> Option<Principal> {
        self.0.iter().find_map(|rule| rule.apply(subject)).map(|name| Principal::user(&name))
    }
}

impl Rule {
    fn new(found: &Captures<'_>) -> Result<Self, String> {
        let Some(pattern) = found.get(1).map(|it| it.as_str()) else { return Ok(Self::Default) };
        let compile = |text: &str| {
            Regex::new(text).map_err(|error| {
                let cause = error.to_string();
                format!(
                    "has the pattern {pattern:?}, which cannot be used: {}",
                    cause.lines().last().unwrap_or_default()
                )
            })
        };
        let (whole, pattern) = (compile(&format!("^(?:{pattern})$"))?, compile(pattern)?);
        let replacement = REFERENCE.replace_all(&found[2], |it: &Captures<'_>| translate(it, pattern.captures_len()));
        Ok(Self::Replace { replacement: replacement.into_owned(), whole, pattern, case: found[3].chars().next() })
    }

    fn apply(&self, subject: &str) -> Option<String> {
        let Self::Replace { whole, pattern, replacement, case } = self else { return Some(subject.to_owned()) };
        let mut name = whole.is_match(subject).then(|| pattern.replace_all(subject, replacement).into_owned())?;
        // Java also replaces an empty match right after the last one, and ACLs hold the names that Java made.
        if pattern.find_iter(subject).last().is_some_and(|last| !last.is_empty() && last.end() == subject.len())
            && let Some(empty) = pattern.captures_at(subject, subject.len())
        {
            empty.expand(replacement, &mut name);
        }
        Some(match case {
            Some('L') => name.to_lowercase(),
            Some(_) => name.to_uppercase(),
            None => name,
        })
    }
}

/// Rewrites Java's `\x` or `$12` for the regex crate. A reference takes as many digits as still name a group.
fn translate(found: &Captures<'_>, groups: usize) -> String {
    let Some(digits) = found.get(2).map(|it| it.as_str()) else { return found[1].replace('$', "$$") };
    match (1..=digits.len()).rev().find(|&end| digits[..end].parse().is_ok_and(|group: usize| group < groups)) {
        Some(end) => format!("${{{}}}{}", &digits[..end], &digits[end..]),
        None => format!("$${digits}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(rules: &str, subject: &str) -> Option<String> {
        PrincipalRules::parse(rules).unwrap().principal(subject).map(|principal| principal.name().to_owned())
    }

    #[test]
    fn the_first_rule_that_matches_the_whole_subject_names_it() {
        let rules = "RULE:^CN=(.*?),OU=Apps$/$1/L,\n RULE:CN=([a-z]{1,3}),O=(.*)/$1_at_$2/U , DEFAULT";
        assert_eq!(name(rules, "CN=Billing,OU=Apps").unwrap(), "billing");
        assert_eq!(name(rules, "CN=bob,O=Shop").unwrap(), "BOB_AT_SHOP");
        assert_eq!(name(rules, "UID=1,CN=bob,O=Shop").unwrap(), "UID=1,CN=bob,O=Shop");
        assert_eq!(name("RULE:CN=(.*)/$1/", "OU=x,CN=bob"), None);
        assert_eq!(name("", "CN=bob").unwrap(), "CN=bob");
    }

    #[test]
    fn a_replacement_is_read_as_java_reads_it() {
        assert_eq!(name(r"RULE:^CN=a\/(.*)$/$1\/$12\$$7/", "CN=a/b").unwrap(), "b/b2$$7");
        assert_eq!(name("RULE:(.*)/$1@x/", "CN=a").unwrap(), "CN=a@x@x");
        assert_eq!(name("RULE:^(.*)$/$1@x/", "CN=a").unwrap(), "CN=a@x");
    }

    #[test]
    fn a_malformed_rule_is_quoted() {
        for bad in ["default", "DEFAULT/L", "RULE:a/b", "RULE:(/b/", "RULE:(?=a)/b/", "DEFAULT,rule:a/b/"] {
            assert!(PrincipalRules::parse(bad).is_err(), "{bad}");
        }
    }
}
