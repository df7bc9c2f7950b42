//! Both ends of a login, tokens and their keys, JAAS, mapping rules, certificates and key stores.
#![no_main]

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use bytes::Bytes;
use kafka_protocol::messages::ApiVersionsResponse;
use ring::signature::{Ed25519KeyPair, KeyPair};
use ringway::config::fuzzing::{Module, jaas_file, jaas_line};
use ringway::config::{Check, InitialUser, Location, Mechanism, Offer, SaslListener, ScramHash, ScramSecret, Secret};
use ringway::config::{Store, TlsConfig, TokenRules};
use ringway::security::sasl::{self, Bearer, Client, ClientStep, Directory, KeySet, Proof, ScramCredential};
use ringway::security::sasl::{Server, Step, TokenError};
use ringway::security::{Acl, Operation, PrincipalRules, ResourceKind};
use ringway::transport::Summary;
use ringway::transport::fuzzing::{Trust, blocks, identity, trusted};
use ringway_fuzz::{SCRATCH, Seeds, after, holds, joined, parts, target, texts, two_texts};
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;

const USER: &str = "alice";
const PASSWORD: &str = "secret";
const NOW_MS: i64 = 1_000_000;
/// In 2100, when the seeds' certificates are valid, whenever they were made.
const CERTIFICATE_TIME: Duration = Duration::from_secs(4_110_000_000);
const HASHES: [ScramHash; 2] = [ScramHash::Sha256, ScramHash::Sha512];
const HEADER: &str = r#"{"alg":"EdDSA","kid":"k"}"#;
const CLAIMS: &str = r#"{"sub":"alice","aud":["kafka"],"iss":"i","scope":["a","b"],"iat":1,"nbf":1,"exp":2000}"#;
const MODULE: &str = r#"a.B required /* c */ user="a\101\n${a}${/}" word=b-c other='d'; // e"#;

static KEY: LazyLock<Ed25519KeyPair> = LazyLock::new(|| Ed25519KeyPair::from_seed_unchecked(&[7; 32]).unwrap());
static KEYS: LazyLock<KeySet> = LazyLock::new(|| KeySet::parse(key_set().as_bytes()).unwrap());
static CREDENTIALS: LazyLock<[ScramCredential; 2]> = LazyLock::new(|| {
    let secret = || ScramSecret::Password(Secret::new(PASSWORD));
    let user = |hash| InitialUser { name: USER.into(), hash, iterations: 4096, salt: None, secret: secret() };
    HASHES.map(|hash| ScramCredential::of(&user(hash), b"salt"))
});
static LISTENER: LazyLock<Arc<SaslListener>> = LazyLock::new(|| {
    let plain = Check::Plain([(USER.to_owned(), Secret::new(PASSWORD))].into());
    let checks = [plain, Check::Scram(HASHES[0]), Check::Scram(HASHES[1]), Check::OAuthBearer(rules())];
    let offers = checks.map(|check| Offer { check, session_max_ms: Some(60_000) }).into();
    Arc::new(SaslListener { name: "A".into(), offers, frame_max_bytes: 1 << 19, failure_delay_ms: 0, timeout_ms: 1 })
});

target! {
    server: server_seeds,
    client: || (0..4).map(|choice| after(&[choice], joined(logged_in(choice).1))).collect(),
    signed_token: || vec![joined([HEADER, CLAIMS])],
    keys: || vec![joined([key_set(), signed(HEADER, CLAIMS)])],
    jaas: jaas_seeds,
    mapping: || vec![joined([r"RULE:^CN=(.*?),OU=(\w+).*$/$1@$2\//L, RULE:(a*)/$10/U, DEFAULT", "CN=a,OU=b,O=c"])],
    acl_host: || texts(&["10.0.0.0/8", "2001:db8::/32", "*"]),
    pem: || vec![made("leaf.pem"), made("pbes2.key")],
    chain: || ["leaf", "old"].map(|leaf| joined(["root", leaf, "issuer"].map(|it| made(&format!("{it}.der"))))).into(),
    store: store_seeds,
}

struct World;

impl Directory for World {
    fn scram_credential(&self, hash: ScramHash, user: &str) -> Option<ScramCredential> {
        (user == USER).then(|| CREDENTIALS[hash as usize].clone())
    }

    fn check_token(&self, token: &str, rules: &TokenRules) -> Result<Bearer, TokenError> {
        KEYS.check(token, rules, NOW_MS)
    }

    fn wall_ms(&self) -> i64 {
        NOW_MS
    }
}

/// Nobody gets in without the password, the one proof or the one token. No failure can forge a line of the log.
fn server(input: &[u8]) {
    static EVIDENCE: LazyLock<Seeds> = LazyLock::new(|| {
        let tails = (1..4).map(|choice| logged_in(choice).0.pop().unwrap().split_off(16));
        tails.map(|frame| frame[frame.len() - 40..][..32].to_vec()).collect()
    });
    let mut server = Server::new(LISTENER.clone(), [1; 24], None);
    for frame in parts(input) {
        match server.step(Bytes::copy_from_slice(frame), &World) {
            Step::ApiVersions(head, _) => drop(server.answer_versions(&head, &ApiVersionsResponse::default())),
            Step::Reply(_) => {}
            Step::Failed(_, failure) => return assert!(!failure.to_string().contains(char::is_control), "{failure:?}"),
            Step::Done(_, session) => {
                assert_eq!(session.principal.name(), USER);
                let is_plain = session.mechanism == Mechanism::Plain && holds(frame, PASSWORD.as_bytes());
                return assert!(is_plain || EVIDENCE.iter().any(|evidence| holds(frame, evidence)));
            }
        }
    }
}

fn client(input: &[u8]) {
    let [choice, input @ ..] = input else { return };
    let (mut client, _) = Client::begin(proof(*choice), "", [2; 24]);
    for reply in parts(input) {
        match client.step(Bytes::copy_from_slice(reply)) {
            Ok(ClientStep::Send(_)) => {}
            Ok(ClientStep::Done { .. }) => return,
            Err(error) => return assert!(!error.to_string().contains(char::is_control)),
        }
    }
}

/// The target signs it, so that the claims are reached.
fn signed_token(input: &[u8]) {
    let Some((header, claims)) = two_texts(input) else { return };
    let token = signed(header, claims);
    match KEYS.check(&token, &rules(), NOW_MS) {
        Ok(bearer) => {
            assert!(!bearer.user.is_empty() && bearer.expires_wall_ms > NOW_MS - rules().clock_skew_ms);
            assert_eq!(sasl::expiry_ms(&token), Some(bearer.expires_wall_ms));
        }
        Err(error) => assert!(!error.to_string().contains(char::is_control)),
    }
}

fn keys(input: &[u8]) {
    let Some((keys, token)) = two_texts(input) else { return };
    let _ = (KeySet::parse(keys.as_bytes()).map(|keys| keys.check(token, &rules(), NOW_MS)), sasl::expiry_ms(token));
}

/// What was read is read the same from a line in which it is all quoted.
fn jaas(input: &[u8]) {
    let Some((text, java_options)) = two_texts(input) else { return };
    let path = SCRATCH.join("jaas.conf");
    fs::write(&path, text).unwrap();
    let quoted = |text: &str| format!("\"{}\"", String::from_iter(text.chars().map(escaped)));
    let line = |(class, options): &Module| {
        let options = options.iter().map(|(name, value)| format!("{}={} ", quoted(name), quoted(value.reveal())));
        format!("{} required {};", quoted(class), String::from_iter(options))
    };
    for modules in jaas_line(text).into_iter().chain(jaas_file(path.to_str().unwrap(), java_options)) {
        assert_eq!(jaas_line(&String::from_iter(modules.iter().map(line))), Some(modules));
    }
}

fn escaped(each: char) -> String {
    if "\"\\\r\n".contains(each) { format!("\\{:03o}", each as u8) } else { each.into() }
}

fn mapping(input: &[u8]) {
    let Some((rules, subject)) = two_texts(input) else { return };
    let _ = PrincipalRules::parse(rules).map(|rules| rules.principal(subject));
}

fn acl_host(input: &[u8]) {
    let Ok(host) = str::from_utf8(input) else { return };
    let (kind, operation, name, principal) = (ResourceKind::Topic, Operation::Read, "a".into(), "User:a".into());
    let _ = Acl { kind, is_prefixed: false, name, principal, host: host.into(), operation, is_allowed: true }.check();
}

fn pem(input: &[u8]) {
    for block in str::from_utf8(input).ok().and_then(|text| blocks(text).ok()).into_iter().flatten() {
        assert_eq!(blocks(&as_pem("A", &block.bytes)).unwrap()[0].bytes, block.bytes);
    }
}

/// A trusted certificate, and then the other end's own and its issuers.
fn chain(input: &[u8]) {
    let certificates = Vec::from_iter(parts(input).into_iter().map(|part| CertificateDer::from(part.to_vec())));
    let [root, leaf, issuers @ ..] = &certificates[..] else { return };
    let (trust, now) = (Trust::new(Some(vec![root.clone()]), true, true), UnixTime::since_unix_epoch(CERTIFICATE_TIME));
    let _ = trust.verify_server_cert(leaf, issuers, &"a.example".try_into().unwrap(), &[], now);
    let _ = (trust.verify_client_cert(leaf, issuers, now), Summary::of(leaf));
}

fn store(input: &[u8]) {
    for chain in chains_in(input) {
        assert!(!chain.is_empty() && chain.iter().all(|it| Summary::of(it).is_some()));
    }
}

/// Opens it as a key store and as a trust store. The first byte says whether it is a file, or DER to put into PEM.
fn chains_in(input: &[u8]) -> Vec<Vec<CertificateDer<'static>>> {
    let [kind, input @ ..] = input else { return Vec::new() };
    let (path, password) = (SCRATCH.join("store"), Some(Secret::new(PASSWORD)));
    let label = ["PRIVATE KEY", "EC PRIVATE KEY", "RSA PRIVATE KEY", "ENCRYPTED PRIVATE KEY"].get(usize::from(*kind));
    let store = match (label, &parts(input)[..]) {
        (Some(label), [key, certificate, ..]) => Store::Inline {
            key: Some(Secret::new(as_pem(label, key))),
            certificates: Secret::new(as_pem("CERTIFICATE", certificate)),
        },
        _ => {
            fs::write(&path, input).unwrap();
            // Without a password, a JKS file's checksum is not checked.
            let password = password.clone().filter(|_| *kind != 5);
            if *kind == 4 { Store::Pem(path) } else { Store::Binary { path, password } }
        }
    };
    let mut config = TlsConfig::default();
    config.key_password = password;
    [identity(&config, &store).map(|key| key.cert), trusted(&config, &store)].into_iter().flatten().collect()
}

fn as_pem(label: &str, bytes: &[u8]) -> String {
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", STANDARD.encode(bytes))
}

fn rules() -> TokenRules {
    TokenRules {
        jwks: Location::File(String::new()),
        jwks_refresh_ms: 0,
        jwks_retry_backoff_ms: 0,
        jwks_retry_backoff_max_ms: 0,
        expected_audience: vec!["kafka".into()],
        expected_issuer: Some("i".into()),
        clock_skew_ms: 30_000,
        sub_claim_name: "sub".into(),
        scope_claim_name: "scope".into(),
    }
}

fn key_set() -> String {
    let x = URL_SAFE_NO_PAD.encode(KEY.public_key());
    format!(
        r#"{{"keys":[{{"kty":"OKP","crv":"Ed25519","kid":"k","use":"sig","x":"{x}"}},
        {{"kty":"EC","crv":"P-256","x":"{x}","y":"{x}"}},{{"kty":"RSA","n":"{x}","e":"AQAB"}}]}}"#
    )
}

fn signed(header: &str, claims: &str) -> String {
    let text = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part)).join(".");
    format!("{text}.{}", URL_SAFE_NO_PAD.encode(KEY.sign(text.as_bytes())))
}

fn proof(choice: u8) -> Proof {
    let (user, password) = (USER.to_owned(), Secret::new(PASSWORD));
    match choice % 4 {
        0 => Proof::Plain { user, password },
        3 => Proof::Token(Secret::new(signed(HEADER, CLAIMS))),
        hash => Proof::Scram { hash: HASHES[usize::from(hash) - 1], user, password },
    }
}

/// The requests and the replies of a login that succeeds.
fn logged_in(choice: u8) -> (Seeds, Seeds) {
    let (mut client, mut request) = Client::begin(proof(choice), "", [2; 24]);
    let (mut server, mut requests, mut replies) = (Server::new(LISTENER.clone(), [1; 24], None), vec![], vec![]);
    loop {
        let (Step::Reply(reply) | Step::Done(reply, _)) = server.step(request.slice(4..), &World) else { panic!() };
        requests.push(request[4..].to_vec());
        replies.push(reply[4..].to_vec());
        match client.step(reply.slice(4..)).unwrap() {
            ClientStep::Send(next) => request = next,
            ClientStep::Done { .. } => return (requests, replies),
        }
    }
}

/// After version 0 of the handshake, tokens come bare, so that a mutation may change their length.
fn server_seeds() -> Seeds {
    let versions = b"\0\x12\0\x03\0\0\0\x01\xff\xff\0\x02a\x02b\0".to_vec();
    let both = |choice| {
        let (mut requests, _) = logged_in(choice);
        let wrapped = joined([&versions].into_iter().chain(&requests));
        requests[0][3] = 0;
        requests[1..].iter_mut().for_each(|request| drop(request.drain(..14)));
        [wrapped, joined(requests)]
    };
    (0..4).flat_map(both).collect()
}

fn jaas_seeds() -> Seeds {
    let java_options = "-Da=b '-Djava.security.auth.login.config==file:///a%20b'";
    vec![joined([MODULE, ""]), joined([&format!("KafkaServer {{\n{MODULE}\n}};"), java_options])]
}

fn store_seeds() -> Seeds {
    let keys = [(0, "pkcs8.key"), (1, "leaf.key"), (3, "pbes2.key"), (3, "des.key")].map(|(kind, name)| {
        let key = blocks(str::from_utf8(&made(name)).unwrap()).unwrap().remove(0).bytes;
        after(&[kind], joined([key, made("leaf.der")]))
    });
    let files = [(4, "both.pem"), (5, "store.jks"), (6, "store.jks"), (6, "store.p12"), (6, "bare.p12")];
    let seeds = keys.into_iter().chain(files.map(|(kind, name)| after(&[kind], made(name))));
    seeds.inspect(|seed| assert_eq!(chains_in(seed).len(), 2, "a seed of kind {} does not open", seed[0])).collect()
}

/// One of the files that `make-certificates` writes.
fn made(name: &str) -> Vec<u8> {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let (script, folder) = (ringway_fuzz::in_project("fuzz/make-certificates"), SCRATCH.join("certificates"));
        assert!(Command::new(script).arg(&folder).arg(PASSWORD).status().unwrap().success());
        folder
    });
    fs::read(FOLDER.join(name)).unwrap()
}
