use std::sync::{Arc, LazyLock};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::Bytes;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::{Value, json};

use super::*;
use crate::config::{Check, InitialUser, Location, Offer, SaslListener, ScramHash, ScramSecret, Secret, TokenRules};

const NOW_S: i64 = 1_000_000;
const HASHES: [ScramHash; 2] = [ScramHash::Sha256, ScramHash::Sha512];

static KEY: LazyLock<Ed25519KeyPair> = LazyLock::new(|| Ed25519KeyPair::from_seed_unchecked(&[7; 32]).unwrap());
static CREDENTIALS: LazyLock<[ScramCredential; 2]> =
    LazyLock::new(|| HASHES.map(|hash| credential(hash, "secret", b"salt")));

fn credential(hash: ScramHash, password: &str, salt: &[u8]) -> ScramCredential {
    let secret = ScramSecret::Password(Secret::new(password));
    ScramCredential::of(&InitialUser { name: String::new(), hash, iterations: 4096, salt: None, secret }, salt)
}

/// It knows alice and bob, whose password is "secret", and one key.
struct World;

impl Directory for World {
    fn scram_credential(&self, hash: ScramHash, user: &str) -> Option<ScramCredential> {
        ["alice", "bob"].contains(&user).then(|| CREDENTIALS[hash as usize].clone())
    }

    fn check_token(&self, token: &str, rules: &TokenRules) -> Result<Bearer, TokenError> {
        let key = json!({"kty": "OKP", "crv": "Ed25519", "kid": "k", "x": URL_SAFE_NO_PAD.encode(KEY.public_key())});
        let keys = json!({"keys": [{"kty": "oct", "kid": "k", "k": "c2VjcmV0"}, {"kty": 1}, key]});
        KeySet::parse(keys.to_string().as_bytes()).unwrap().check(token, rules, self.wall_ms())
    }

    fn wall_ms(&self) -> i64 {
        NOW_S * 1000
    }
}

fn rules() -> TokenRules {
    TokenRules {
        jwks: Location::File(String::new()),
        jwks_refresh_ms: 0,
        jwks_retry_backoff_ms: 0,
        jwks_retry_backoff_max_ms: 0,
        expected_audience: vec!["kafka".into()],
        expected_issuer: None,
        clock_skew_ms: 30_000,
        sub_claim_name: "sub".into(),
        scope_claim_name: "scope".into(),
    }
}

fn server(renewed: Option<Session>) -> Server {
    let plain = Check::Plain(["alice", "bob"].map(|user| (user.to_owned(), Secret::new("secret"))).into());
    let checks = [plain, Check::Scram(HASHES[0]), Check::Scram(HASHES[1]), Check::OAuthBearer(rules())];
    let offers = checks.map(|check| Offer { check, session_max_ms: Some(60_000) }).into();
    let listener = SaslListener { name: "A".into(), offers, frame_max_bytes: 1000, failure_delay_ms: 0, timeout_ms: 1 };
    Server::new(Arc::new(listener), [1; 24], renewed)
}

fn signed(header: &Value, claims: &Value) -> String {
    let text = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    format!("{text}.{}", URL_SAFE_NO_PAD.encode(KEY.sign(text.as_bytes())))
}

fn token(user: &str, expires_s: i64) -> String {
    signed(&json!({"alg": "EdDSA", "kid": "k"}), &json!({"sub": user, "aud": "kafka", "iat": 1, "exp": expires_s}))
}

/// One for each mechanism. The token has expired unless the password is right.
fn proofs(user: &str, password: &str) -> [Proof; 4] {
    let token = Secret::new(token(user, if password == "secret" { NOW_S + 10 } else { NOW_S - 30 }));
    let scram = |hash| Proof::Scram { hash, user: user.into(), password: Secret::new(password) };
    let plain = Proof::Plain { user: user.into(), password: Secret::new(password) };
    [plain, scram(HASHES[0]), scram(HASHES[1]), Proof::Token(token)]
}

#[derive(Debug, Default)]
struct Ending {
    server: Option<Result<Session, Failure>>,
    client: Option<Result<Option<u64>, ClientError>>,
}

/// Runs a login, in which `meddle` may change each frame, by its number.
fn converse(mut server: Server, proof: Proof, mut meddle: impl FnMut(usize, &mut Vec<u8>)) -> Ending {
    let (mut client, mut frame) = Client::begin(proof, "test", [2; 24]);
    let (mut ending, mut numbers) = (Ending::default(), 0..);
    let mut carry = |frame: Bytes| {
        let mut bytes = frame[4..].to_vec();
        meddle(numbers.next().unwrap(), &mut bytes);
        Bytes::from(bytes)
    };
    while ending.server.is_none() {
        let reply;
        (reply, ending.server) = match server.step(carry(frame), &World) {
            Step::ApiVersions(..) => break,
            Step::Reply(reply) => (reply, None),
            Step::Done(reply, session) => (reply, Some(Ok(session))),
            Step::Failed(reply, failure) => (reply, Some(Err(failure))),
        };
        ending.client = match (!reply.is_empty()).then(|| client.step(carry(reply))) {
            Some(Ok(ClientStep::Send(next))) => {
                frame = next;
                continue;
            }
            Some(Ok(ClientStep::Done { lifetime_ms })) => Some(Ok(lifetime_ms)),
            other => other.and_then(Result::err).map(Err),
        };
        break;
    }
    ending
}

fn log_in(renewed: Option<Session>, proof: Proof) -> Ending {
    converse(server(renewed), proof, |_, _| {})
}

#[test]
fn both_ends_agree_on_a_session_that_ends_with_its_limit_or_its_token() {
    for (proof, lifetime_ms) in proofs("alice", "secret").into_iter().zip([60_000, 60_000, 60_000, 10_000]) {
        let ending = log_in(None, proof);
        let session = ending.server.unwrap().unwrap();
        assert_eq!((session.principal.name(), session.lifetime_ms), ("alice", Some(lifetime_ms)));
        assert_eq!(ending.client, Some(Ok(Some(lifetime_ms))));
    }
}

#[test]
fn only_the_log_tells_an_unknown_user_from_a_wrong_password() {
    for (wrong, unknown) in proofs("alice", "hunter2").into_iter().zip(proofs("eve\n", "hunter2")).take(3) {
        let (wrong, unknown) = (log_in(None, wrong), log_in(None, unknown));
        assert!(matches!(wrong.client, Some(Err(ClientError::Refused { .. }))));
        assert_eq!(wrong.client, unknown.client);
        let logged = |ending: Ending| ending.server.unwrap().unwrap_err().to_string();
        assert!(logged(wrong).ends_with(r#"login as "alice" failed: wrong password"#));
        assert!(logged(unknown).ends_with(r#"login as "eve\n" failed: unknown user"#));
    }
}

#[test]
fn a_renewal_keeps_its_user_and_its_mechanism() {
    for (index, proof) in proofs("alice", "secret").into_iter().enumerate() {
        let session = log_in(None, proof.clone()).server.unwrap().unwrap();
        let renew = |proof: &Proof| log_in(Some(session.clone()), proof.clone()).server.unwrap();
        assert_eq!(renew(&proof), Ok(session.clone()));
        assert!(matches!(renew(&proofs("bob", "secret")[index]), Err(Failure::ChangedUser { .. })));
        assert!(matches!(renew(&proofs("alice", "secret")[(index + 1) % 4]), Err(Failure::ChangedMechanism { .. })));
    }
}

#[test]
fn a_scram_client_gives_the_proof_of_rfc_7677() {
    let challenge = "r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096";
    let prove = |challenge| scram::prove(HASHES[0], "user", &Secret::new("pencil"), "rOprNGfwEbeRWgbNEkqO", challenge);
    let (message, verdict) = prove(challenge).unwrap();
    assert!(message.ends_with(",p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="));
    assert_eq!(verdict.reveal(), "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
    let weakened = challenge.replace("4096", "1");
    assert!(prove(&weakened).is_none());
}

#[test]
fn a_scram_proof_cannot_be_replayed_and_a_server_must_prove_itself_too() {
    let proof = || proofs("alice", "secret")[1].clone();
    let flip = |number, back| {
        move |seen, frame: &mut Vec<u8>| {
            let at = frame.len().saturating_sub(back);
            frame[at] ^= u8::from(seen == number);
        }
    };
    assert_eq!(converse(server(None), proof(), flip(5, 20)).client, Some(Err(ClientError::Impostor)));

    let (first, _) = scram::Challenge::begin(HASHES[0], "n,,n=alice,r=x", &[1; 24], &World).unwrap();
    let (second, challenge) = scram::Challenge::begin(HASHES[0], "n,,n=alice,r=x", &[2; 24], &World).unwrap();
    let (message, _) = scram::prove(HASHES[0], "alice", &Secret::new("secret"), "x", &challenge).unwrap();
    assert!(second.finish(&message).is_ok() && first.finish(&message).is_err());
}

#[test]
fn a_token_is_judged_by_its_header_and_its_times() {
    let check = |token: &str| World.check_token(token, &rules());
    assert!(check(&token("alice", NOW_S - 29)).is_ok());
    assert_eq!(check(&token("alice", NOW_S - 30)), Err(TokenError::Expired { user: "\"alice\"".into(), seconds: 30 }));
    assert!(check(&token("alice", i64::MAX)).is_ok());
    let claims = json!({"sub": "alice", "aud": "kafka", "iat": 1, "exp": NOW_S});
    assert!(check(&signed(&json!({"alg": "EdDSA"}), &claims)).is_ok());
    for (header, error) in [
        (json!({"alg": "none"}), TokenError::Unreadable),
        (json!({"alg": "HS256", "kid": "k"}), TokenError::Unreadable),
        (json!({"alg": "EdDSA", "crit": ["b64"]}), TokenError::Unreadable),
        (json!({"alg": "ES256", "kid": "k"}), TokenError::Signature),
        (json!({"alg": "EdDSA", "kid": "new"}), TokenError::UnknownKey("\"new\"".into())),
    ] {
        assert_eq!(check(&signed(&header, &claims)), Err(error));
    }
}

#[test]
fn a_size_is_refused_before_anything_is_read() {
    let check = |size: i32| server(None).check_size(size.to_be_bytes());
    assert_eq!((check(1000), check(0x1603_0100)), (Ok(1000), Err(Failure::Tls)));
    assert!(matches!((check(1001), check(-1)), (Err(Failure::TooLarge { .. }), Err(Failure::TooLarge { .. }))));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_damage_to_a_frame_panics_either_end_or_admits_a_stranger(
        mechanism in 0..4usize,
        is_genuine: bool,
        damaged in 0..6usize,
        (start, end) in any::<(Index, Index)>(),
        filling in prop::collection::vec(prop_oneof![any::<u8>(), prop::sample::select(&b"\0\x01\x7f\xff,=."[..])], 0..5),
    ) {
        let proof = proofs("alice", if is_genuine { "secret" } else { "guessed" })[mechanism].clone();
        let ending = converse(server(None), proof, |number, frame| {
            if number == damaged {
                let start = start.index(frame.len());
                let end = frame.len().min(start + if end.index(4) == 0 { frame.len() } else { filling.len() });
                frame.splice(start..end, filling.iter().copied());
            }
        });
        if let Some(Ok(session)) = ending.server {
            prop_assert!(is_genuine && session.principal.name() == "alice");
        }
    }

    #[test]
    fn no_bare_token_panics_a_server(
        mechanism in prop::sample::select(&["PLAIN", "SCRAM-SHA-256", "OAUTHBEARER"][..]),
        tokens in prop::collection::vec(r"(n,,|n,a=|n=alice|,r=|c=|,p=|=2C|auth=Bearer |e30|[\x00\x01,=. é]){0,12}", 1..4),
    ) {
        let mut server = server(None);
        let handshake = [b"\0\x11\0\0\0\0\0\x01\xff\xff\0", &[mechanism.len() as u8][..], mechanism.as_bytes()].concat();
        prop_assert!(matches!(server.step(handshake.into(), &World), Step::Reply(_)));
        for token in tokens {
            prop_assert!(!matches!(server.step(token.into(), &World), Step::Done(..)));
        }
    }
}
