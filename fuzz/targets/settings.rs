//! Settings from files, variables, flags and admin requests, and the units of `ringway size`.
#![no_main]

use std::collections::BTreeMap;
use std::sync::LazyLock;

use ringway::config::{self, BrokerConfig, ClientConfig, Sources, fuzzing};
use ringway::sizing::units::{Rate, Size, parse_time};
use ringway_fuzz::{Seeds, after, files_under, holds, in_project, joined, parts, target, texts};

const PASSWORD: &str = "kT9-vq27-xLm4";
const PROFILES: [Option<&str>; 4] = [None, Some("high-durability"), Some("low-latency"), Some("high-throughput")];
const SECURED: &str = r#"listeners=A://:1,B://[::1]:2,CONTROLLER://:3
advertised.listeners=A://a:1,B://b:2
listener.security.protocol.map=A:SASL_SSL,B:SSL,CONTROLLER:SASL_PLAINTEXT
inter.broker.listener.name=A
node.id=1
controller.quorum.voters=1@a:3,2@b:3,3@c:3
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:a;User:b
ssl.keystore.location=a.p12
ssl.keystore.password=a
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,OAUTHBEARER
sasl.mechanism.inter.broker.protocol=PLAIN
sasl.mechanism.controller.protocol=PLAIN
sasl.oauthbearer.jwks.endpoint.url=file:///keys
sasl.oauthbearer.expected.audience=kafka
sasl.oauthbearer.expected.issuer=i
listener.name.a.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required username="a" password="b" user_a="b";
listener.name.controller.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required username="a" password="b" user_a="b";
ringway.sasl.scram.initial.users=SCRAM-SHA-256=[name=a,password=b,iterations=4096]
config.providers=env
config.providers.env.class=org.apache.kafka.common.config.provider.EnvVarConfigProvider
ssl.truststore.password=${env:KAFKA_SSL_KEY_PASSWORD}
max.connections.per.ip.overrides=a:1,[::1]:2"#;
const CLIENT: &str = r#"security.protocol=SASL_SSL
ssl.truststore.location=a.jks
sasl.mechanism=OAUTHBEARER
sasl.oauthbearer.token.endpoint.url=file:///token
sasl.jaas.config=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required clientId="a" clientSecret="b";"#;

/// The scope, name and default of each key.
static KEYS: LazyLock<Vec<[&str; 3]>> = LazyLock::new(|| {
    let rows = include_str!("../../src/config/keys.tsv").lines().skip(1).map(|row| Vec::from_iter(row.split('\t')));
    rows.map(|cells| [cells[0], cells[1], cells.get(4).unwrap_or(&"")]).collect()
});
static BROKER: LazyLock<BrokerConfig> = LazyLock::new(|| BrokerConfig::from_pairs(&[]).unwrap());

target! {
    properties_file: || files(".properties").into_iter().chain([secured()]).collect(),
    toml_file: || files(".toml"),
    variables: || vec![joined(SECURED.lines().map(as_variable)), joined(["CLUSTER_ID=a", "KAFKA_A___B__C_PORT=a://b"])],
    flags: || pair_seeds("broker"),
    dynamic: || pair_seeds("broker"),
    topic: || pair_seeds("topic"),
    client_file: || texts(&[CLIENT]),
    properties_syntax: || files(".properties"),
    units: || texts(&["1.5GiB/s", "10Gbps", "16KiB", "200us"]),
}

/// Such a setting has a file read, and a target reads none that its input names.
fn names_a_file((key, value): &(String, String)) -> bool {
    let key = key.to_lowercase();
    ["FileConfigProvider", "DirectoryConfigProvider"].iter().any(|class| value.contains(class))
        || key.contains("jaas") && key.contains("file")
        || key.ends_with("_opts")
        || key.ends_with("_credentials")
}

fn is_harmless(path: &str, bytes: &[u8]) -> bool {
    !fuzzing::entries(path, bytes).is_some_and(|entries| entries.iter().any(names_a_file))
}

/// A refusal has a reason, and nothing that is shown holds a password.
fn load(input: &[u8], mut sources: Sources) {
    sources.environment.push(("KAFKA_SSL_KEY_PASSWORD".into(), PASSWORD.into()));
    let shown = match sources.load() {
        Ok(loaded) => {
            let values = loaded.config.settings.effective().into_iter().map(|it| it.value);
            let described = loaded.config.describe_broker().into_iter().filter_map(|it| it.value);
            values.chain(described).chain(loaded.warning_lines()).collect::<String>()
        }
        Err(problems) => {
            assert!(!problems.errors.is_empty());
            problems.errors.iter().chain(&problems.warnings).map(ToString::to_string).collect()
        }
    };
    assert!(!shown.contains(PASSWORD) || holds(input, &PASSWORD.as_bytes()[..3]));
}

fn load_file(path: &str, input: &[u8]) {
    if is_harmless(path, input) {
        load(input, Sources { file: Some((path.into(), input.into())), ..Sources::default() });
    }
}

fn properties_file(input: &[u8]) {
    load_file("a.properties", input);
}

fn toml_file(input: &[u8]) {
    load_file("a.toml", input);
}

fn variables(input: &[u8]) {
    let pairs = parts(input).into_iter().filter_map(|part| str::from_utf8(part).ok()?.split_once('='));
    let environment = pairs.map(|(name, value)| (name.into(), value.into())).filter(|it| !names_a_file(it)).collect();
    load(input, Sources { environment, ..Sources::default() });
}

/// Each part is a row of the table in two bytes and then a value, so that no time goes to misspelt keys.
fn pairs(input: &[u8]) -> BTreeMap<String, String> {
    let pair = |part: &[u8]| {
        let [high, low, value @ ..] = part else { return None };
        let prefix =
            ["", "listener.name.plaintext.", "listener.name.a.", "listener.name.a.plain."][usize::from(high >> 6)];
        let [_, name, _] = KEYS[usize::from(u16::from_be_bytes([high & 0x3f, *low])) % KEYS.len()];
        Some((format!("{prefix}{name}"), str::from_utf8(value).ok()?.to_owned()))
    };
    parts(input).into_iter().filter_map(pair).filter(|pair| !names_a_file(pair)).collect()
}

fn flags(input: &[u8]) {
    let [choice, input @ ..] = input else { return };
    let overrides = pairs(input).iter().map(|(key, value)| format!("{key}={value}")).collect();
    let profile = PROFILES[usize::from(choice & 3)].map(str::to_owned);
    let file = (choice & 4 != 0).then(|| ("a.properties".into(), SECURED.into()));
    load(input, Sources { overrides, profile, file, ..Sources::default() });
}

fn dynamic(input: &[u8]) {
    let [choice, input @ ..] = input else { return };
    let (mut written, none, is_for_one_node) = (pairs(input), BTreeMap::new(), choice & 1 == 0);
    written.retain(|name, value| config::check_dynamic_key(name, value, is_for_one_node).is_ok());
    let (cluster, node) = if is_for_one_node { (&none, &written) } else { (&written, &none) };
    let changed = BROKER.with_dynamic(cluster, node);
    assert!(BROKER.check_dynamic(cluster, node).is_err() || changed.ignored.is_empty(), "what is accepted counts");
    written.keys().for_each(|name| drop(config::dynamic_caveat(&changed, name)));
}

fn topic(input: &[u8]) {
    let overrides = pairs(input.get(1..).unwrap_or_default());
    if let Ok(accepted) = BROKER.topic_config(&overrides) {
        assert_eq!(BROKER.stored_topic_config(&overrides), Ok(accepted));
        BROKER.describe_topic(&overrides);
    }
}

fn client_file(input: &[u8]) {
    if is_harmless("a.properties", input) {
        let _ = ClientConfig::parse("a.properties", input, &[]);
    }
}

/// Any text is read back once it is escaped.
fn properties_syntax(input: &[u8]) {
    let Some(properties) = str::from_utf8(input).ok().and_then(fuzzing::properties) else { return };
    let escaped = |text: &str| String::from_iter(text.encode_utf16().map(|unit| format!("\\u{unit:04x}")));
    let lines = properties.iter().map(|(key, value)| format!("{}={}\n", escaped(key), escaped(value)));
    assert_eq!(fuzzing::properties(&lines.collect::<String>()), Some(properties));
}

fn units(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    let _ = (text.parse::<Rate>().map(|it| it.to_string()), text.parse::<Size>().map(|it| it.to_string()));
    assert!(parse_time(text).ok().is_none_or(|time| !time.is_zero()));
}

fn secured() -> Vec<u8> {
    let environment = vec![("KAFKA_SSL_KEY_PASSWORD".into(), PASSWORD.into())];
    let sources = Sources { file: Some(("a.properties".into(), SECURED.into())), environment, ..Sources::default() };
    sources.load().expect("the seed is valid");
    SECURED.into()
}

fn files(suffix: &str) -> Seeds {
    let paths = ["tests/settings", "config"].into_iter().flat_map(|folder| files_under(&in_project(folder)));
    paths.filter(|path| path.to_string_lossy().ends_with(suffix)).map(|path| std::fs::read(path).unwrap()).collect()
}

fn as_variable(line: &str) -> String {
    let (key, value) = line.split_once('=').unwrap();
    format!("KAFKA_{}={value}", key.replace('.', "_").to_uppercase())
}

/// Each key with its default, and with the edges of the number types.
fn pair_seeds(scope: &str) -> Seeds {
    let edges = ["-1", "0", "32767", "2147483647", "-2147483648", "9223372036854775807", "-9223372036854775808"];
    let rows = (0u16..).zip(&*KEYS).filter(|(_, key)| key[0] == scope);
    let pairs =
        rows.flat_map(|(row, key)| edges.into_iter().chain([key[2]]).map(move |it| after(&row.to_be_bytes(), it)));
    pairs.zip([0, 0, 4].into_iter().cycle()).map(|(pair, choice)| after(&[choice], pair)).collect()
}
