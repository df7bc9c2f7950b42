//! Checks one value against its key's type and range.
//!
//! A valid value has one canonical text, the one that Apache reports: trimmed, booleans in
//! lower case, lists without spaces or repeats, and numbers as Java prints them.

use std::num::IntErrorKind;

use indexmap::IndexSet;

use super::ConfigType;
use super::table::Key;

/// The most of a value or an unknown name that a message quotes.
const QUOTED_MAX_BYTES: usize = 200;

/// A word further than this from every valid one is no typo, and gets the default as its suggestion.
const TYPO_MAX_EDITS: usize = 2;

/// Endings of keys, each with its unit's name and its size in milliseconds.
const TIME_UNITS: [(&str, &str, i64); 4] = [
    (".ms", "milliseconds", 1),
    (".seconds", "seconds", 1000),
    (".minutes", "minutes", 60_000),
    (".hours", "hours", 3_600_000),
];

/// The canonical text of a value, or the cause of its refusal, worded to follow `key = "value"`.
pub(super) fn canonical(key: &Key, text: &str) -> Result<String, String> {
    let text = text.trim();
    match key.config_type {
        ConfigType::Boolean => match text.to_ascii_lowercase() {
            word if word == "true" || word == "false" => Ok(word),
            _ => Err("is neither true nor false".to_owned()),
        },
        ConfigType::Short => whole_number(key, text, i16::MAX.into()),
        ConfigType::Int => whole_number(key, text, i32::MAX.into()),
        ConfigType::Long => whole_number(key, text, i64::MAX),
        ConfigType::Double => {
            let number = text.parse::<f64>().ok().filter(|number| number.is_finite()).ok_or("is not a number")?;
            check_range(key, number).map(|()| java_double(number))
        }
        ConfigType::List => list(key, text),
        ConfigType::String | ConfigType::Class | ConfigType::Password | ConfigType::Unknown => {
            if is_allowed_word(key, text) { Ok(text.to_owned()) } else { Err(format!("is not {}", allowed(key))) }
        }
    }
}

fn whole_number(key: &Key, text: &str, largest: i64) -> Result<String, String> {
    let too_large = || format!("does not fit in this setting, whose largest value is {largest}");
    let number = text.parse::<i64>().map_err(|error| match error.kind() {
        IntErrorKind::PosOverflow | IntErrorKind::NegOverflow => too_large(),
        _ if key.name.ends_with(".bytes") => "is not a whole number of bytes".to_owned(),
        _ => match TIME_UNITS.iter().find(|(ending, ..)| key.name.ends_with(ending)) {
            Some((_, unit, _)) => format!("is not a whole number of {unit}"),
            None => "is not a whole number".to_owned(),
        },
    })?;
    if !(-largest - 1..=largest).contains(&number) {
        return Err(too_large());
    }
    // Every bound in the table is small enough for a double to hold exactly.
    check_range(key, number as f64).map(|()| number.to_string())
}

fn check_range(key: &Key, number: f64) -> Result<(), String> {
    let admits = |range: &str| {
        let (low, high) = range.split_once("..").unwrap_or((range, range));
        low.parse().ok().is_none_or(|low: f64| low <= number)
            && high.parse().ok().is_none_or(|high: f64| number <= high)
    };
    if key.valid.split('|').any(admits) { Ok(()) } else { Err(format!("is out of range: it must be {}", allowed(key))) }
}

fn java_double(number: f64) -> String {
    if number == 0.0 || (1e-3..1e7).contains(&number.abs()) {
        return format!("{number:?}");
    }
    let text = format!("{number:E}");
    if text.contains('.') { text } else { text.replace('E', ".0E") }
}

fn list(key: &Key, text: &str) -> Result<String, String> {
    if text.is_empty() {
        return Ok(String::new());
    }
    let items = text.split(',').map(str::trim);
    if key.valid == "replicas" {
        let is_number = |digits: &str| !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
        let is_replica =
            |item: &str| item.split_once(':').is_some_and(|(left, right)| is_number(left) && is_number(right));
        if text != "*" && !items.clone().all(|item| item.is_empty() || is_replica(item)) {
            return Err(format!("is not {}", allowed(key)));
        }
        return Ok(items.collect::<Vec<_>>().join(","));
    }
    let items: IndexSet<&str> = items.collect();
    if items.contains("") {
        return Err("has an empty item".to_owned());
    }
    match items.iter().find(|item| !is_allowed_word(key, item)) {
        Some(item) => Err(format!("holds {:?}, which is not {}", shortened(item), allowed(key))),
        None => Ok(Vec::from_iter(items).join(",")),
    }
}

fn is_allowed_word(key: &Key, text: &str) -> bool {
    match key.valid.strip_prefix("anycase:") {
        Some(words) => words.split('|').any(|word| word.eq_ignore_ascii_case(text)),
        None => key.valid.is_empty() || key.valid.split('|').any(|word| word == text),
    }
}

/// The key's valid values in words. Empty when its type is the only limit.
pub(super) fn allowed(key: &Key) -> String {
    if key.valid == "replicas" {
        return "* or a list of partition:broker pairs".to_owned();
    }
    let choices = key.valid.trim_start_matches("anycase:").split('|').map(|choice| match choice.split_once("..") {
        Some((low, "")) => format!("at least {low}"),
        Some((low, high)) => format!("from {low} to {high}"),
        None if choice.is_empty() => "empty".to_owned(),
        None => choice.to_owned(),
    });
    choices.collect::<Vec<_>>().join(" or ")
}

/// The milliseconds in one unit of a key that holds a time.
pub(super) fn unit_ms(name: &str) -> Option<i64> {
    TIME_UNITS.iter().find(|(ending, ..)| name.ends_with(ending)).map(|&(.., size_ms)| size_ms)
}

/// As much of some input as a message should quote.
pub(super) fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(QUOTED_MAX_BYTES)]
}

/// A valid value to offer for a refused one: what the writer seems to have meant, or else an example.
pub(super) fn suggestion(key: &Key, text: &str) -> Option<String> {
    let text = text.trim();
    let lower = shortened(text).to_lowercase();
    let meant = match key.config_type {
        ConfigType::Boolean => match lower.as_str() {
            "yes" | "y" | "on" | "1" | "enabled" => Some("true".to_owned()),
            "no" | "n" | "off" | "0" | "disabled" => Some("false".to_owned()),
            _ => None,
        },
        ConfigType::Short | ConfigType::Int | ConfigType::Long => quantity(key.name, &lower),
        ConfigType::Double => Some(text.replace(',', ".")),
        ConfigType::List if key.valid.is_empty() => Some(text.trim_matches([',', ' ']).to_owned()),
        _ => {
            let words = key.valid.trim_start_matches("anycase:").split('|');
            let closest = words.map(|word| (strsim::osa_distance(&word.to_lowercase(), &lower), word)).min();
            closest.filter(|&(edits, _)| edits <= TYPO_MAX_EDITS).map(|(_, word)| word.to_owned())
        }
    };
    let lowest = key.valid.split_once("..").map(|(low, _)| low);
    [meant.as_deref(), key.default, lowest].into_iter().flatten().find_map(|value| canonical(key, value).ok())
}

/// Reads `512MB`, `7d` or `1,000,000` in the unit of the key.
fn quantity(name: &str, text: &str) -> Option<String> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let number: f64 = digits.replace([',', '_', ' '], "").parse().ok()?;
    let scale = match (unit_ms(name), &text[digits.len()..]) {
        (_, "") => 1.0,
        (Some(key_ms), unit) => {
            let written_ms = match unit.trim_end_matches('s') {
                "m" if unit == "ms" => 1.0,
                "" | "sec" | "second" => 1e3,
                "m" | "min" | "minute" => 60e3,
                "h" | "hour" => 3600e3,
                "d" | "day" => 86_400e3,
                "w" | "week" => 604_800e3,
                _ => return None,
            };
            written_ms / key_ms as f64
        }
        (None, unit) => {
            let prefix = unit.trim_end_matches(['i', 'b']);
            let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix)?;
            (1u64 << (10 * power)) as f64
        }
    };
    Some((number * scale).to_string())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::config::table::{Scope, keys, known};

    fn topic(name: &str, text: &str) -> Result<String, String> {
        canonical(known(Scope::Topic, name), text)
    }

    #[test]
    fn values_are_reported_as_apache_prints_them() {
        for (name, text, expected) in [
            ("preallocate", " TRUE ", "true"),
            ("retention.ms", "+007", "7"),
            ("min.cleanable.dirty.ratio", "0", "0.0"),
            ("min.cleanable.dirty.ratio", "0.0001", "1.0E-4"),
            ("cleanup.policy", "compact , delete,compact", "compact,delete"),
            ("cleanup.policy", "", ""),
            ("compression.gzip.level", "-1", "-1"),
            ("leader.replication.throttled.replicas", "0:1, 1:2", "0:1,1:2"),
            ("leader.replication.throttled.replicas", "*", "*"),
        ] {
            assert_eq!(topic(name, text).as_deref(), Ok(expected), "{name}");
        }
    }

    #[test]
    fn a_refusal_says_what_is_allowed() {
        for (name, text, cause) in [
            ("segment.bytes", "1048575", "at least 1048576"),
            ("segment.bytes", "2147483648", "largest value is 2147483647"),
            ("retention.ms", "99999999999999999999", "largest value"),
            ("retention.ms", "1.5", "whole number of milliseconds"),
            ("compression.gzip.level", "0", "from 1 to 9 or -1"),
            ("compression.type", "LZ4", "or lz4 or"),
            ("min.cleanable.dirty.ratio", "NaN", "not a number"),
            ("cleanup.policy", "delete,", "empty item"),
            ("cleanup.policy", "delete,purge", "\"purge\""),
            ("leader.replication.throttled.replicas", "*,0:1", "partition:broker"),
        ] {
            let found = topic(name, text).unwrap_err();
            assert!(found.contains(cause), "{name}: {found}");
        }
    }

    #[test]
    fn a_suggestion_is_what_the_writer_meant() {
        for (name, text, expected) in [
            ("log.retention.hours", "7d", "168"),
            ("log.retention.ms", "90 s", "90000"),
            ("log.retention.ms", "250ms", "250"),
            ("log.segment.bytes", "512MB", "536870912"),
            ("message.max.bytes", "2,000,000", "2000000"),
            ("delete.topic.enable", "no", "false"),
            ("ringway.log.io.mode", "DIRECT", "direct"),
            ("ringway.shards", "0", "1"),
            ("log.cleanup.policy", "foo", "delete"),
        ] {
            assert_eq!(suggestion(known(Scope::Broker, name), text).as_deref(), Some(expected), "{name}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_text_is_refused_or_has_a_stable_canonical_form(text in "[-+0-9.,:*eE é]{0,8}(ms|GiB|delete)?") {
            for key in keys(Scope::Topic) {
                if let Some(value) = canonical(key, &text).ok().or_else(|| suggestion(key, &text)) {
                    prop_assert_eq!(canonical(key, &value), Ok(value));
                }
            }
        }
    }
}
