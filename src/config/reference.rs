//! Writes the generated half of `docs/settings.md`, and fails when that file is out of date.

use super::profile::PROFILES;
use super::rules::{GUARDS, INTERNAL_REPLICA_COUNTS};
use super::table::{Key, MISSING_FEATURES, Scope, keys};
use super::value::allowed;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/settings.md");
const REGENERATE: &str = "UPDATE_DOCS=1 cargo test --lib config::reference";
const MARKER: &str = "<!-- The rest is generated from src/config/keys.tsv by: ";

fn code_list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    names.into_iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

fn key_table(title: &str, keys: impl Iterator<Item = &'static Key>) -> String {
    let mut text = format!("\n## {title}\n\n| Key | Type | Default | Meaning |\n|---|---|---|---|\n");
    for key in keys.filter(|key| key.unsupported.is_none()) {
        let mut kind = format!("{:?}", key.config_type).to_lowercase();
        if !key.valid.is_empty() {
            kind += &format!(": {}", allowed(key));
        }
        let default = match key.default {
            None | Some("") => "none".to_owned(),
            Some("9223372036854775807") => "no limit".to_owned(),
            Some(value) => format!("`{value}`"),
        };
        let mut meaning = key.doc.unwrap_or_default().to_owned();
        if !key.inherits.is_empty() {
            meaning += &format!(" Broker default: {}.", code_list(key.inherits.iter().copied()));
        }
        text += &format!("| `{}` | {kind} | {default} | {meaning} |\n", key.name);
    }
    text
}

fn generated() -> String {
    let mut text = format!("{MARKER}{REGENERATE} -->\n\n## Profiles\n\n");
    text +=
        "A profile is a starting point. [Sizing](sizing.md#profiles) has the client settings that go with each.\n\n";
    text += "| `--profile` | For | Sets |\n|---|---|---|\n";
    for profile in PROFILES {
        let [in_cluster, alone] = [false, true].map(|is_one_node| {
            let entries = profile.entries(is_one_node);
            let pairs: Vec<_> = entries.iter().map(|entry| format!("{}={}", entry.key, entry.value)).collect();
            code_list(pairs.iter().map(String::as_str))
        });
        let sets = if alone == in_cluster { alone } else { format!("{in_cluster}. On one node: {alone}") };
        text += &format!("| `{}` | {} | {sets} |\n", profile.name, profile.purpose);
    }

    let is_ours = |key: &&Key| key.name.starts_with("ringway.");
    text += &key_table("Ringway's own keys", keys(Scope::Broker).iter().filter(is_ours));
    text += &key_table("Broker keys", keys(Scope::Broker).iter().filter(|key| !is_ours(key)));
    text += &key_table("Topic keys", keys(Scope::Topic).iter());

    text += "\n## Keys without effect\n\nThese are validated, stored and reported by DescribeConfigs. Setting one gives a warning.\n\n";
    text +=
        &format!("These stop the start instead, unless they are empty or at their default: {}.\n\n", code_list(GUARDS));
    text += &format!("These default to 1 when no quorum is set: {}.\n", code_list(INTERNAL_REPLICA_COUNTS));
    for (_, reason) in MISSING_FEATURES {
        let mut lists = String::new();
        for scope in [Scope::Broker, Scope::Topic] {
            let names = code_list(keys(scope).iter().filter(|key| key.unsupported == Some(reason)).map(|key| key.name));
            if !names.is_empty() {
                lists += &format!("\n{scope:?}: {names}\n");
            }
        }
        if !lists.is_empty() {
            text += &format!("\n### {}{}\n{lists}", reason[..1].to_uppercase(), &reason[1..]);
        }
    }
    text
}

#[test]
fn the_settings_page_matches_the_table() {
    let page = std::fs::read_to_string(PAGE).unwrap();
    let (written, _) = page.split_once(MARKER).expect("the page keeps its marker");
    let expected = format!("{written}{}", generated());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(PAGE, expected).unwrap();
    } else {
        assert!(page == expected, "docs/settings.md is out of date. Run: {REGENERATE}");
    }
}
