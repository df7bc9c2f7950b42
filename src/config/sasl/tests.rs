use super::*;
use crate::config::{Loaded, Sources};

const PLAIN: &str = "org.apache.kafka.common.security.plain.PlainLoginModule required";
const LINE: &str = "listener.name.a.plain.sasl.jaas.config";
const JWKS: &str = "sasl.oauthbearer.jwks.endpoint.url=https://provider.test/keys";

/// A node whose listener A has SASL.
fn node(settings: &[&str], environment: Vec<(String, String)>) -> Result<Loaded, String> {
    let usual = [
        "listeners=PLAINTEXT://:1,A://:2",
        "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,A:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT",
    ];
    let overrides = usual.iter().chain(settings).map(ToString::to_string).collect();
    Sources { overrides, environment, ..Sources::default() }.load().map_err(|problems| problems.to_string())
}

fn offers(settings: &[&str]) -> Vec<Offer> {
    node(settings, Vec::new()).unwrap().config.sasl.listener("A").unwrap().offers.clone()
}

#[test]
fn what_ringway_lacks_stops_the_start_by_name_but_only_where_a_listener_would_use_it() {
    let (scram, oauth) = ("sasl.enabled.mechanisms=SCRAM-SHA-256", "sasl.enabled.mechanisms=OAUTHBEARER");
    let cases: [(&[&str], &str); 13] = [
        (&[], "GSSAPI"),
        (&["listener.name.a.sasl.enabled.mechanisms=SCRAM-SHA-256,AWS_MSK_IAM"], "AWS_MSK_IAM"),
        (&["sasl.enabled.mechanisms="], "without a mechanism"),
        (&["sasl.enabled.mechanisms=PLAIN"], LINE),
        (&[scram, "listener.name.a.scram-sha-256.sasl.jaas.config=a.Ldap required p=hunter2;"], "a.Ldap"),
        (&[scram, "listener.name.a.scram-sha-256.sasl.jaas.config=hunter2 hunter2"], "not a JAAS line"),
        (&[scram, "listener.name.a.scram-sha-256.sasl.server.callback.handler.class=a.Ldap"], "a.Ldap"),
        (&[scram, "sasl.login.class=a.Login"], "a.Login"),
        (&[scram, "ringway.sasl.jaas.file=/no/such/file"], "/no/such/file cannot be read"),
        (&[oauth], "OAuthBearerUnsecuredValidatorCallbackHandler"),
        (&[oauth, JWKS], "sasl.oauthbearer.expected.audience"),
        (&[oauth, JWKS, "sasl.oauthbearer.allow.unverified.audience=true"], "sasl.oauthbearer.expected.issuer"),
        (&[oauth, JWKS, "sasl.oauthbearer.jwt.validator.class=a.Trusting"], "a.Trusting"),
    ];
    for (settings, words) in cases {
        let report = node(settings, Vec::new()).unwrap_err();
        assert!(report.contains(words) && !report.contains("hunter2"), "{report}");
        node(&[settings, &["listeners=PLAINTEXT://:1"]].concat(), Vec::new()).unwrap();
    }
}

#[test]
fn a_mechanisms_key_beats_its_listeners_which_beats_the_nodes() {
    let limits = |settings: &[&str]| {
        let settings = [&["sasl.enabled.mechanisms=SCRAM-SHA-256,scram-sha-512"], settings].concat();
        offers(&settings).iter().map(|offer| offer.session_max_ms).collect::<Vec<_>>()
    };
    let own = "listener.name.a.scram-sha-512.connections.max.reauth.ms=0";
    assert_eq!(limits(&["connections.max.reauth.ms=1", own]), [Some(1), None]);
    assert_eq!(limits(&["connections.max.reauth.ms=1", "listener.name.a.connections.max.reauth.ms=2"]), [Some(2); 2]);
}

#[test]
fn a_line_without_a_mechanism_is_warned_of() {
    let settings =
        ["sasl.enabled.mechanisms=SCRAM-SHA-256", "sasl.jaas.config=x", "listener.name.a.sasl.jaas.config=x"];
    let warnings = node(&settings, Vec::new()).unwrap().warnings;
    assert_eq!(warnings.iter().filter(|warning| warning.message.ends_with("names no mechanism")).count(), 2);
}

#[test]
fn a_file_gives_users_and_the_nodes_own_login_beside_an_unused_kerberos_module() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let kerberos = "com.sun.security.auth.module.Krb5LoginModule required;";
    let text = format!("\u{feff}KafkaServer {{ {kerberos} {PLAIN} username=node password=p user_node=p; }};");
    std::fs::write(&file, text).unwrap();
    let options = ("KAFKA_OPTS".into(), format!("-Djava.security.auth.login.config={}", file.path().display()));
    let settings =
        ["sasl.enabled.mechanisms=PLAIN", "inter.broker.listener.name=A", "sasl.mechanism.inter.broker.protocol=PLAIN"];
    let sasl = node(&settings, vec![options]).unwrap().config.sasl;
    assert_eq!(sasl.offers().next().unwrap().check, Check::Plain([("node".into(), Secret::new("p"))].into()));
    let credentials = Credentials::Password { user: "node".into(), password: Secret::new("p") };
    assert_eq!(sasl.inter_broker.unwrap().credentials, credentials);
}

#[test]
fn a_node_needs_a_login_of_its_own_only_if_it_has_peers() {
    let line = format!("{LINE}={PLAIN} user_a=b;");
    let mut settings = vec!["sasl.enabled.mechanisms=PLAIN", &line, "listeners=A://:2"];
    assert_eq!(node(&settings, Vec::new()).unwrap().warnings, []);
    settings.push("inter.broker.listener.name=A");
    assert!(node(&settings, Vec::new()).unwrap_err().contains("GSSAPI"));
    settings.push("sasl.mechanism.inter.broker.protocol=SCRAM-SHA-256");
    assert!(node(&settings, Vec::new()).unwrap_err().contains("is not among"));
    settings.push("sasl.mechanism.inter.broker.protocol=PLAIN");
    assert!(node(&settings, Vec::new()).unwrap().warnings[0].message.contains("no username"));
    settings.extend(["process.roles=broker", "controller.quorum.voters=9@a:1"]);
    assert!(node(&settings, Vec::new()).unwrap_err().contains("no username"));
}

#[test]
fn initial_users_are_written_as_for_apaches_format_command() {
    let users = |text: &str| {
        let loaded = node(&["listeners=PLAINTEXT://:1", &format!("{INITIAL_USERS}={text}")], Vec::new());
        loaded.map(|loaded| loaded.config.sasl.initial_users)
    };
    let text = r#"SCRAM-SHA-256=[name=a,password="x,]=y"] SCRAM-SHA-512=[iterations=8192,name="b",salt=cw==,saltedpassword=cA==]"#;
    let [one, two] = &users(text).unwrap()[..] else { panic!("two users") };
    assert!(matches!(&one.secret, ScramSecret::Password(password) if password.reveal() == "x,]=y"));
    assert!(matches!(&two.secret, ScramSecret::Salted(salted) if salted == b"p"));
    assert_eq!((&*one.name, one.hash, one.iterations, &one.salt), ("a", ScramHash::Sha256, 4096, &None));
    assert_eq!(
        (&*two.name, two.hash, two.iterations, two.salt.as_deref()),
        ("b", ScramHash::Sha512, 8192, Some(&b"s"[..]))
    );
    for bad in [
        "hunter2",
        "SCRAM-SHA-1=[name=a,password=hunter2]",
        "SCRAM-SHA-256=[name=a,password=hunter2",
        "SCRAM-SHA-256=[password=hunter2]",
        "SCRAM-SHA-256=[name=a,password=x,hunter2=y]",
        "SCRAM-SHA-256=[name=a,password=hunter2,iterations=0]",
        "SCRAM-SHA-256=[name=a,saltedpassword=cA==]",
    ] {
        let report = users(bad).unwrap_err();
        assert!(report.contains(INITIAL_USERS) && !report.contains("hunter2"), "{report}");
    }
}

#[test]
fn a_client_gets_its_token_with_keys_or_jaas_options() {
    let properties = BTreeMap::from([
        ("sasl.mechanism", "OAUTHBEARER"),
        ("sasl.oauthbearer.token.endpoint.url", "https://me:hunter2@provider.test/token?key=hunter2"),
        ("sasl.oauthbearer.client.credentials.client.id", "newer"),
        (
            "sasl.jaas.config",
            "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required clientId=older clientSecret=s;",
        ),
    ]);
    let login = SaslLogin::for_client(&|key| properties.get(key).map(ToString::to_string), "").unwrap();
    let Credentials::Token(source) = login.credentials else { panic!("a token") };
    assert_eq!((source.client_id.as_str(), source.client_secret.reveal(), source.reuse_factor), ("newer", "s", 0.8));
    assert_eq!(source.location.to_string(), "https://[hidden]@provider.test/token?[hidden]");
    assert!(SaslLogin::for_client(&|_| None, "").unwrap_err().message.contains("GSSAPI"));
}
