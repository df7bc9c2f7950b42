//! The doctor's report, for a terminal or as JSON. All that came from a node is made harmless first.

use serde_json::{Value, json};

use super::round::{Failure, Round};
use crate::doctor::words::{count, harmless, moment, percent};
use crate::doctor::{Chart, Finding, Happening, Severity};

const WIDTH: usize = 100;

pub fn as_text(round: &Round, findings: &[Finding], group: Option<&str>, has_colour: bool) -> String {
    let paint =
        |code: &str, text: &str| if has_colour { format!("\x1b[{code}m{text}\x1b[0m") } else { text.to_owned() };
    let mut out = String::new();
    for finding in findings {
        let colour = match finding.severity {
            Severity::Critical => "1;31",
            Severity::Warning => "1;33",
            Severity::Notice => "1;36",
        };
        let place = finding.node.map_or("the cluster".into(), |node| format!("node {node}"));
        let (change, command) = finding.change_and_command();
        out += &format!("{}: {} on {place}\n", paint(colour, finding.severity.name()), paint("1", finding.id.name()));
        out += &wrap("  ", "  ", &finding.evidence);
        out += &wrap("  try: ", "       ", change);
        // A command stays on one line, so that it can be copied.
        out += &format!("       {}\n\n", paint("32", command));
    }
    let idle_share = round.charts.iter().map(|chart| chart.figures.idle_share()).fold(1.0, f64::min);
    out += &format!(
        "{} on {}. The busiest is {} idle.\n",
        if findings.is_empty() { "Healthy: no findings".into() } else { count(findings.len(), "finding") },
        count(round.charts.len(), "node"),
        percent(idle_share)
    );
    if let Some(group) = group {
        out += &history_as_text(round, group);
    }
    out
}

fn history(round: &Round) -> Option<(&Chart, &[Happening])> {
    round.charts.iter().find_map(|chart| Some((chart, chart.history.as_deref()?)))
}

fn history_as_text(round: &Round, group: &str) -> String {
    let Some((chart, happenings)) = history(round) else {
        return format!("\nNo node that answered has a group {group:?}.\n");
    };
    let mut out = format!("\nGroup {group:?}, since node {} became its coordinator:\n", chart.figures.node);
    for Happening { wall_ms, event } in happenings {
        out += &format!("  {}: {}\n", moment(*wall_ms, chart.figures.wall_ms), harmless(event));
    }
    out + if happenings.is_empty() { "  no rebalances\n" } else { "" }
}

pub fn as_json(round: &Round, findings: &[Finding], group: Option<&str>) -> String {
    let mut report = json!({"findings": findings});
    if let Some(group) = group {
        let line = |happening: &Happening| json!({"time_ms": happening.wall_ms, "event": harmless(&happening.event)});
        let (node, lines): (_, Option<Value>) = history(round)
            .map(|(chart, happenings)| (chart.figures.node, happenings.iter().map(line).collect()))
            .unzip();
        report["group"] = json!({"id": harmless(group), "coordinator": node, "history": lines.unwrap_or(json!([]))});
    }
    format!("{report:#}\n")
}

pub fn failures_as_json(failures: &[Failure]) -> String {
    let entry = |Failure { error, hint }: &Failure| {
        let (address, cause) = (harmless(&error.address), harmless(&error.cause));
        json!({"address": address, "step": error.step.to_string(), "cause": cause, "advice": hint})
    };
    format!("{:#}\n", json!({"findings": [], "errors": failures.iter().map(entry).collect::<Value>()}))
}

fn wrap(first: &str, later: &str, text: &str) -> String {
    let (mut out, mut line, mut is_empty) = (String::new(), first.to_owned(), true);
    for word in text.split(' ') {
        if !is_empty && line.chars().count() + 1 + word.chars().count() > WIDTH {
            out += &(std::mem::replace(&mut line, later.to_owned()) + "\n");
        } else if !is_empty {
            line.push(' ');
        }
        line += word;
        is_empty = false;
    }
    out + &line + "\n"
}
