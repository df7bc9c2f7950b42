//! The broker's own log: lines of text or of JSON on standard output, and levels that change while it runs.
//!
//! - Loggers have Apache's names, so that its runbooks work. One without a level of its own has its parent's.
//! - A message that its level rules out costs one load.
//! - No name that a client chose can begin a line, or reach a terminal as a control character.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::sync::{Mutex, OnceLock};

use serde_json::Value;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::FmtContext;
use tracing_subscriber::fmt::format::{self, FormatEvent, FormatFields};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Registry, reload};

use crate::config::Settings;

pub const ROOT: &str = "root";
/// The target of the line that each request gets at the level DEBUG.
pub const REQUESTS: &str = "ringway::requests";

/// Each logger, and the modules that write to it. A name's parent is the logger whose name it continues.
const LOGGERS: &[(&str, &[&str])] = &[
    ("kafka", &["ringway"]),
    ("kafka.authorizer.logger", &["ringway::api::access"]),
    ("kafka.controller", &["ringway::quorum", "ringway::controller"]),
    ("kafka.coordinator", &["ringway::shard::coordinators", "ringway::shard::transactions"]),
    ("kafka.log", &["ringway::log"]),
    ("kafka.log.LogCleaner", &["ringway::log::cleaner", "ringway::log::live::compaction"]),
    ("kafka.network", &["ringway::network"]),
    ("kafka.request.logger", &[REQUESTS]),
    ("kafka.server", &["ringway::api", "ringway::broker", "ringway::shard"]),
    ("kafka.server.ReplicaFetcherThread", &["ringway::shard::fetcher", "ringway::peer"]),
    ("state.change.logger", &["ringway::shard::role", "ringway::shard::leaders"]),
];

/// Nothing is logged as FATAL: what ends the process goes to standard error.
const LEVELS: [Level; 6] = [
    Level("TRACE", LevelFilter::TRACE),
    Level("DEBUG", LevelFilter::DEBUG),
    Level("INFO", LevelFilter::INFO),
    Level("WARN", LevelFilter::WARN),
    Level("ERROR", LevelFilter::ERROR),
    Level("FATAL", LevelFilter::OFF),
];

/// The levels that were set, by logger.
static SET: Mutex<BTreeMap<&str, Level>> = Mutex::new(BTreeMap::new());
static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level(pub &'static str, LevelFilter);

impl Level {
    /// Takes only upper case, as Apache does.
    pub fn parse(name: &str) -> Option<Self> {
        LEVELS.into_iter().find(|level| level.0 == name)
    }

    /// `ringway.logging.level`.
    pub fn configured(settings: &Settings) -> Self {
        Self::parse(&settings.get::<String>("ringway.logging.level").to_ascii_uppercase()).expect("the key was checked")
    }
}

pub fn is_json(settings: &Settings) -> bool {
    settings.text("ringway.logging.format") == Some("json")
}

/// Starts the process's log.
pub fn start(settings: &Settings) {
    let (filter, handle) = reload::Layer::new(Targets::new());
    // A closed or full standard output is no reason to stop serving.
    let lines = || tracing_subscriber::fmt::layer().log_internal_errors(false);
    let json = is_json(settings).then(|| lines().event_format(Json));
    let text = json.is_none().then(|| {
        let lines = tracing_subscriber::fmt::layer().log_internal_errors(false);
        lines.with_target(false).fmt_fields(format::debug_fn(write_field))
    });
    Registry::default().with(filter).with(json).with(text).init();
    FILTER.get_or_init(|| handle);
    set_level(ROOT, Some(Level::configured(settings)));
}

/// The logger of this name, if there is one.
pub fn find_logger(name: &str) -> Option<&'static str> {
    LOGGERS.iter().map(|(name, _)| *name).chain([ROOT]).find(|known| *known == name)
}

/// Every logger, with the level in force.
pub fn levels() -> Vec<(&'static str, Level)> {
    let set = SET.lock().expect("a panic aborts");
    LOGGERS.iter().map(|(name, _)| *name).chain([ROOT]).map(|name| (name, level_in(&set, name))).collect()
}

/// Gives a logger a level of its own until the process ends, or with `None`, its parent's.
pub fn set_level(logger: &'static str, level: Option<Level>) {
    let mut set = SET.lock().expect("a panic aborts");
    match level {
        Some(level) => set.insert(logger, level),
        None => set.remove(logger),
    };
    let mut targets = Targets::new().with_default(level_in(&set, ROOT).1);
    for (name, modules) in LOGGERS {
        targets = targets.with_targets(modules.iter().map(|module| (*module, level_in(&set, name).1)));
    }
    // That fails only if the log was never started.
    let _ = FILTER.get().map(|filter| filter.reload(targets));
}

fn level_in(set: &BTreeMap<&str, Level>, logger: &str) -> Level {
    let lineage = std::iter::successors(Some(logger), |name| Some(name.rsplit_once('.')?.0));
    lineage.chain([ROOT]).find_map(|name| set.get(name)).copied().unwrap_or(LEVELS[2])
}

fn logger_of(target: &str) -> &'static str {
    let modules = LOGGERS.iter().flat_map(|(name, modules)| modules.iter().map(move |module| (*name, *module)));
    let matching = modules.filter(|(_, module)| target.starts_with(module));
    matching.max_by_key(|(_, module)| module.len()).map_or(ROOT, |(name, _)| name)
}

fn write_field(writer: &mut format::Writer<'_>, field: &Field, value: &dyn fmt::Debug) -> fmt::Result {
    if field.name() != "message" {
        write!(writer, " {field}=")?;
    }
    write_escaped(writer, &format!("{value:?}"))
}

/// A line break stays only before a hint.
fn write_escaped(writer: &mut impl Write, text: &str) -> fmt::Result {
    text.char_indices().try_for_each(|(at, character)| match character {
        '\n' if text[at + 1..].starts_with("  try: ") => writer.write_char(character),
        _ if is_steering(character) => write!(writer, "{}", character.escape_default()),
        _ => writer.write_char(character),
    })
}

/// Controls, Unicode's line separators, and the marks that reorder or hide text.
fn is_steering(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}')
}

/// JSON itself asks only for the controls below a space to be escaped.
fn json_string(text: &str) -> String {
    let mut quoted = String::with_capacity(text.len() + 2);
    for character in Value::from(text).to_string().chars() {
        match is_steering(character) {
            true => quoted += &format!("\\u{:04x}", u32::from(character)),
            false => quoted.push(character),
        }
    }
    quoted
}

/// One object on each line.
struct Json;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Json {
    fn format_event(&self, _: &FmtContext<'_, S, N>, mut writer: format::Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let (level, logger) = (event.metadata().level(), logger_of(event.metadata().target()));
        writer.write_str(r#"{"timestamp":""#)?;
        SystemTime.format_time(&mut writer)?;
        let thread = Value::from(std::thread::current().name());
        write!(writer, r#"","level":"{level}","logger":"{logger}","thread":{thread}"#)?;
        let mut written = Ok(());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            written = written.and_then(|()| write!(writer, r#","{field}":{}"#, json_string(&format!("{value:?}"))));
        });
        written.and_then(|()| writer.write_str("}\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_logger_has_the_level_of_its_nearest_parent_that_has_one() {
        let [trace, debug, _, warn, ..] = LEVELS;
        let set = BTreeMap::from([(ROOT, warn), ("kafka", debug), ("kafka.log", trace)]);
        let loggers = ["kafka.log.LogCleaner", "kafka.request.logger", "state.change.logger"];
        assert_eq!(loggers.map(|logger| level_in(&set, logger)), [trace, debug, warn]);
        assert_eq!(logger_of("ringway::shard::fetcher::copy"), "kafka.server.ReplicaFetcherThread");
    }

    #[test]
    fn every_module_of_a_logger_exists() {
        let source = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
        let modules = LOGGERS.iter().flat_map(|(_, modules)| *modules).filter(|module| **module != REQUESTS);
        for module in modules.filter_map(|module| module.strip_prefix("ringway::")) {
            let path = source.join(module.replace("::", "/"));
            assert!(path.is_dir() || path.with_extension("rs").is_file(), "{module} has moved");
        }
    }

    #[test]
    fn json_has_no_raw_control_and_reads_back_the_same() {
        let name = "é\"\x1b\x7f\u{9b}\u{2028}";
        assert_eq!(json_string(name), r#""é\"\u001b\u007f\u009b\u2028""#);
        assert_eq!(serde_json::from_str::<String>(&json_string(name)).unwrap(), name);
    }

    #[test]
    fn a_name_cannot_forge_a_line_or_steer_a_terminal() {
        let mut line = String::new();
        write_escaped(&mut line, "a\n2026 ERROR \x1b[2J\n  2026\u{2028}\u{202e}\n  try: b").unwrap();
        assert_eq!(line, "a\\n2026 ERROR \\u{1b}[2J\\n  2026\\u{2028}\\u{202e}\n  try: b");
    }
}
