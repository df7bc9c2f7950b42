//! Checks a signed JSON Web Token against a key set.
//!
//! - Only signatures by a public key count. `none` and the HMACs never do, whatever the key set holds.
//! - A key comes only from the set, never from the token's own header.
//! - No claim is believed, or quoted, before the signature has been checked.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::Algorithm;
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use ring::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::harmless;
use crate::config::TokenRules;

/// A token without a `kid` is tried against each.
const KEYS_MAX: usize = 100;
/// Parsed JSON takes many times its size.
const TOKEN_MAX_BYTES: usize = 128 << 10;

type Claims = Map<String, Value>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("the token is not a JWT signed with RS*, PS*, ES256, ES384 or EdDSA, of at most {TOKEN_MAX_BYTES} bytes")]
    Unreadable,
    #[error("the token's key, {0}, is not among those at sasl.oauthbearer.jwks.endpoint.url")]
    UnknownKey(String),
    #[error("the token's signature is wrong")]
    Signature,
    #[error("the token lacks a valid {0} claim")]
    Claim(String),
    #[error("the token of {user} expired {seconds} s ago")]
    Expired { user: String, seconds: i64 },
    #[error("the token of {user} is not valid for another {seconds} s; are the clocks right?")]
    Early { user: String, seconds: i64 },
    #[error("the token of {user} has the {claim} {given}, which sasl.oauthbearer.expected.{claim} does not admit")]
    Unexpected { user: String, claim: &'static str, given: String },
}

/// Whose a valid token is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bearer {
    pub user: String,
    pub expires_wall_ms: i64,
}

enum Material {
    Rsa(RsaPublicKeyComponents<Vec<u8>>),
    /// An uncompressed point.
    Ecdsa(Vec<u8>),
    EdDsa(Vec<u8>),
}

struct Key {
    id: Option<String>,
    material: Material,
}

/// The signing keys of a JWKS.
#[derive(Default)]
pub struct KeySet(Vec<Key>);

impl KeySet {
    /// Keys of other kinds and uses are skipped. The error follows the set's name in a sentence.
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Document {
            keys: Vec<Value>,
        }
        let document: Document = serde_json::from_slice(json)
            .map_err(|error| format!("is not a JWKS, which is {{\"keys\": [...]}}: see its line {}", error.line()))?;
        let keys: Vec<_> = document.keys.into_iter().filter_map(Key::parse).collect();
        if keys.len() > KEYS_MAX {
            return Err(format!("holds more than {KEYS_MAX} signing keys"));
        }
        Ok(Self(keys))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn check(&self, token: &str, rules: &TokenRules, wall_ms: i64) -> Result<Bearer, TokenError> {
        let parse = || {
            let (signed, signature) = token.rsplit_once('.').filter(|_| token.len() <= TOKEN_MAX_BYTES)?;
            let header = jsonwebtoken::decode_header(token).ok().filter(|header| header.crit.is_none())?;
            let is_hmac = matches!(header.alg, Algorithm::HS256 | Algorithm::HS384 | Algorithm::HS512);
            Some((header, signed, decode(signature)?)).filter(|_| !is_hmac)
        };
        let (header, signed, signature) = parse().ok_or(TokenError::Unreadable)?;
        let mut keys = self.0.iter().filter(|key| header.kid.is_none() || key.id == header.kid).peekable();
        if keys.peek().is_none() {
            return Err(TokenError::UnknownKey(harmless(header.kid.as_deref().unwrap_or_default())));
        }
        if !keys.any(|key| key.has_signed(header.alg, signed.as_bytes(), &signature)) {
            return Err(TokenError::Signature);
        }
        check_claims(&claims(token).ok_or(TokenError::Unreadable)?, rules, wall_ms)
    }
}

impl Key {
    fn parse(json: Value) -> Option<Self> {
        let Jwk { common, algorithm } = serde_json::from_value(json).ok()?;
        // Java's BigInteger puts a zero before a modulus, and some providers leave it there.
        let number = |text| Some(decode(text)?.into_iter().skip_while(|byte| *byte == 0).collect());
        let material = match &algorithm {
            AlgorithmParameters::RSA(key) => {
                Material::Rsa(RsaPublicKeyComponents { n: number(&key.n)?, e: number(&key.e)? })
            }
            AlgorithmParameters::EllipticCurve(key) => {
                let (x, y): (Vec<u8>, Vec<u8>) = (number(&key.x)?, number(&key.y)?);
                let size_bytes = if key.curve == jsonwebtoken::jwk::EllipticCurve::P256 { 32usize } else { 48 };
                let padded = |part: Vec<u8>| Some([vec![0; size_bytes.checked_sub(part.len())?], part].concat());
                Material::Ecdsa([vec![4], padded(x)?, padded(y)?].concat())
            }
            AlgorithmParameters::OctetKeyPair(key) => Material::EdDsa(decode(&key.x)?),
            _ => return None,
        };
        let is_for_signing = common.public_key_use.is_none_or(|purpose| purpose == PublicKeyUse::Signature);
        is_for_signing.then_some(Self { id: common.key_id, material })
    }

    fn has_signed(&self, algorithm: Algorithm, message: &[u8], signature: &[u8]) -> bool {
        let by_point = |scheme, point| UnparsedPublicKey::new(scheme, point).verify(message, signature).is_ok();
        match (&self.material, algorithm) {
            (Material::Ecdsa(point), Algorithm::ES256) => by_point(&signature::ECDSA_P256_SHA256_FIXED, point),
            (Material::Ecdsa(point), Algorithm::ES384) => by_point(&signature::ECDSA_P384_SHA384_FIXED, point),
            (Material::EdDsa(point), Algorithm::EdDSA) => by_point(&signature::ED25519, point),
            (Material::Rsa(key), _) => {
                let scheme = match algorithm {
                    Algorithm::RS256 => &signature::RSA_PKCS1_2048_8192_SHA256,
                    Algorithm::RS384 => &signature::RSA_PKCS1_2048_8192_SHA384,
                    Algorithm::RS512 => &signature::RSA_PKCS1_2048_8192_SHA512,
                    Algorithm::PS256 => &signature::RSA_PSS_2048_8192_SHA256,
                    Algorithm::PS384 => &signature::RSA_PSS_2048_8192_SHA384,
                    Algorithm::PS512 => &signature::RSA_PSS_2048_8192_SHA512,
                    _ => return false,
                };
                key.verify(scheme, message, signature).is_ok()
            }
            _ => false,
        }
    }
}

/// When a token says that it expires. Nothing is checked, so this is only for a client's own token.
pub fn expiry_ms(token: &str) -> Option<i64> {
    time_ms(claims(token)?.get("exp")?)
}

fn decode(text: &str) -> Option<Vec<u8>> {
    URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')).ok()
}

fn claims(token: &str) -> Option<Claims> {
    serde_json::from_slice(&decode(token.split('.').nth(1)?)?).ok()
}

fn time_ms(seconds: &Value) -> Option<i64> {
    seconds.as_f64().filter(|seconds| *seconds >= 0.0).map(|seconds| (seconds as i64).saturating_mul(1000))
}

/// A claim that is one string or a list of them.
fn texts(claim: Option<&Value>) -> Vec<&str> {
    match claim {
        Some(Value::Array(items)) => items.iter().filter_map(Value::as_str).collect(),
        other => other.and_then(Value::as_str).into_iter().collect(),
    }
}

fn check_claims(claims: &Claims, rules: &TokenRules, wall_ms: i64) -> Result<Bearer, TokenError> {
    let invalid = |name: &str| TokenError::Claim(name.to_owned());
    let time = |name| claims.get(name).and_then(time_ms).ok_or_else(|| invalid(name));
    let subject = claims.get(&rules.sub_claim_name).and_then(Value::as_str).map(str::trim);
    let subject = subject.filter(|name| !name.is_empty()).ok_or_else(|| invalid(&rules.sub_claim_name))?;
    let user = harmless(subject);

    let expires_wall_ms = time("exp")?;
    if wall_ms - rules.clock_skew_ms >= expires_wall_ms {
        return Err(TokenError::Expired { user, seconds: (wall_ms - expires_wall_ms) / 1000 });
    }
    if time("iat")? > expires_wall_ms {
        return Err(invalid("iat"));
    }
    if claims.contains_key("nbf") && wall_ms + rules.clock_skew_ms < time("nbf")? {
        return Err(TokenError::Early { user, seconds: (time("nbf")? - wall_ms) / 1000 });
    }
    let issuer = Vec::from_iter(claims.get("iss").and_then(Value::as_str));
    let audience = texts(claims.get("aud"));
    for (claim, given, expected) in
        [("issuer", issuer, rules.expected_issuer.as_slice()), ("audience", audience, &rules.expected_audience)]
    {
        if !expected.is_empty() && !expected.iter().any(|expected| given.contains(&expected.as_str())) {
            return Err(TokenError::Unexpected { user, claim, given: harmless(&given.join(",")) });
        }
    }
    // Scopes grant nothing, but Apache refuses a blank or a repeated one.
    let mut scopes: Vec<_> = texts(claims.get(&rules.scope_claim_name)).into_iter().map(str::trim).collect();
    scopes.sort_unstable();
    if scopes.first() == Some(&"") || scopes.array_windows().any(|[one, next]| one == next) {
        return Err(invalid(&rules.scope_claim_name));
    }
    Ok(Bearer { user: subject.to_owned(), expires_wall_ms })
}
