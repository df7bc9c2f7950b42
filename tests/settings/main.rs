//! Runs `ringway check` on settings files as people write them.
//!
//! The samples' bytes matter (CRLF, a byte order mark, trailing spaces), so do not reformat them.
//! For each, `expected.json` gives either `settings`, with the keys that it `warns` of, or the key
//! that its refusal must name. `apache` notes where Apache Kafka 4.4.0 refuses or misreads the file.

use std::process::{Command, Output};

use serde_json::Value;

fn check(arguments: &[&str], environment: &[(&str, &str)]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ringway"));
    command.current_dir(env!("CARGO_MANIFEST_DIR")).env_clear().envs(environment.iter().copied());
    command.arg("check").args(arguments).output().unwrap()
}

fn report(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap()
}

fn printed(output: &Output) -> String {
    String::from_utf8([&output.stdout[..], &output.stderr].concat()).unwrap()
}

#[test]
fn each_sample_gives_its_expected_settings_or_error() {
    let cases: Value = serde_json::from_str(include_str!("expected.json")).unwrap();
    for (name, expected) in cases.as_object().unwrap() {
        let output = check(&["--json", &format!("tests/settings/{name}")], &[]);
        let report = report(&output);
        if let Some(key) = expected.get("error_names") {
            assert_eq!((output.status.code(), &report["errors"][0]["key"]), (Some(2), key), "{name}");
            continue;
        }
        assert!(output.status.success(), "{name}: {}", printed(&output));
        for (key, value) in expected["settings"].as_object().unwrap() {
            assert_eq!(&report["settings"][key], value, "{name}: {key}");
        }
        for key in expected["warns"].as_array().into_iter().flatten() {
            assert!(
                report["warnings"].as_array().unwrap().iter().any(|warning| warning["key"] == *key),
                "{name}: {key}"
            );
        }
    }
}

#[test]
fn the_two_examples_agree_and_give_no_warning() {
    let [toml, properties] =
        ["config/ringway.toml", "config/server.properties"].map(|path| report(&check(&["--json", path], &[])));
    assert_eq!(toml, properties);
    assert_eq!(toml["warnings"], Value::Array(Vec::new()));
    assert_eq!(toml.get("errors"), None);
}

#[test]
fn each_setting_is_printed_with_its_source_and_no_secret_is() {
    let environment = [("KAFKA_NODE_ID", "5"), ("KAFKA_SSL_KEY_PASSWORD", "hunter2"), ("KAFKA_HEAP_OPTS", "-Xmx1G")];
    let arguments = ["config/ringway.toml", "--profile", "high-durability", "--set", "num.partitions=9"];
    let text = printed(&check(&arguments, &environment));
    for (setting, source) in [
        ("queued.max.requests = 500 ", "# default"),
        ("log.flush.interval.messages = 1 ", "# --profile high-durability"),
        ("log.dirs = ./ringway-data ", "# config/ringway.toml:"),
        ("node.id = 5 ", "# KAFKA_NODE_ID"),
        ("num.partitions = 9 ", "# --set"),
    ] {
        assert!(text.lines().any(|line| line.starts_with(setting) && line.contains(source)), "{setting}\n{text}");
    }
    assert!(!text.contains("hunter2") && !text.contains("heap"), "{text}");
    assert!(!printed(&check(&["--json"], &environment)).contains("hunter2"));
}

#[test]
fn a_file_that_cannot_be_read_exits_2_and_is_named() {
    let large = tempfile::NamedTempFile::new().unwrap();
    large.as_file().set_len(2 << 20).unwrap();
    for path in ["no-such.toml", "config", large.path().to_str().unwrap()] {
        let output = check(&[path], &[]);
        assert_eq!(output.status.code(), Some(2));
        assert!(printed(&output).starts_with(&format!("error: {path}: cannot read")), "{}", printed(&output));
    }
}
