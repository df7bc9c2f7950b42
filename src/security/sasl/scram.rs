//! SCRAM, of RFC 5802, without channel binding. As on Apache, a password is its UTF-8 bytes, not normalised.

use std::fmt;
use std::num::NonZeroU32;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use ring::{digest, hmac, pbkdf2};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use super::{Directory, Entropy, Failure, harmless};
use crate::config::{InitialUser, Mechanism, ScramHash, ScramSecret, Secret};

/// Far above any real message. It bounds what a login keeps, and what a shard hashes.
const MESSAGE_MAX_BYTES: usize = 8 << 10;

/// What is stored of a password, which is not enough to log in with. Its fields are a stored form.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScramCredential {
    pub salt: Vec<u8>,
    pub iterations: u32,
    stored_key: Vec<u8>,
    server_key: Vec<u8>,
}

impl fmt::Debug for ScramCredential {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Secret::default().fmt(formatter)
    }
}

impl ScramCredential {
    pub fn from_salted(hash: ScramHash, salted_password: &[u8], salt: Vec<u8>, iterations: u32) -> Self {
        let stored_key = hashed(hash, &sign(hash, salted_password, b"Client Key"));
        Self { salt, iterations, stored_key, server_key: sign(hash, salted_password, b"Server Key") }
    }

    /// Takes milliseconds. `drawn_salt` is used if the user has none.
    pub fn of(user: &InitialUser, drawn_salt: &[u8]) -> Self {
        let salt = user.salt.as_deref().unwrap_or(drawn_salt);
        let salted = match &user.secret {
            ScramSecret::Password(password) => salted(user.hash, password, salt, user.iterations),
            ScramSecret::Salted(salted) => salted.clone(),
        };
        Self::from_salted(user.hash, &salted, salt.to_vec(), user.iterations)
    }
}

fn hmac_of(hash: ScramHash) -> hmac::Algorithm {
    match hash {
        ScramHash::Sha256 => hmac::HMAC_SHA256,
        ScramHash::Sha512 => hmac::HMAC_SHA512,
    }
}

fn sign(hash: ScramHash, key: &[u8], message: &[u8]) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(hmac_of(hash), key), message).as_ref().to_vec()
}

fn hashed(hash: ScramHash, bytes: &[u8]) -> Vec<u8> {
    digest::digest(hmac_of(hash).digest_algorithm(), bytes).as_ref().to_vec()
}

fn salted(hash: ScramHash, password: &Secret, salt: &[u8], iterations: u32) -> Vec<u8> {
    let algorithm = match hash {
        ScramHash::Sha256 => pbkdf2::PBKDF2_HMAC_SHA256,
        ScramHash::Sha512 => pbkdf2::PBKDF2_HMAC_SHA512,
    };
    let mut salted = vec![0; hmac_of(hash).digest_algorithm().output_len()];
    let iterations = NonZeroU32::new(iterations).expect("iterations are checked as they come in");
    pbkdf2::derive(algorithm, iterations, salt, password.reveal().as_bytes(), &mut salted);
    salted
}

fn xor(one: &[u8], other: &[u8]) -> Vec<u8> {
    one.iter().zip(other).map(|(one, other)| one ^ other).collect()
}

fn unescape(name: &str) -> Option<String> {
    let is_sound = name.split('=').skip(1).all(|after| after.starts_with("2C") || after.starts_with("3D"));
    is_sound.then(|| name.replace("=2C", ",").replace("=3D", "="))
}

/// Splits off `n,[a=<name>],`, and gives the name, which is empty if there is none.
pub(super) fn split_header(message: &str) -> Option<(String, &str)> {
    let (acting_as, rest) = message.strip_prefix("n,")?.split_once(',')?;
    Some((if acting_as.is_empty() { String::new() } else { unescape(acting_as.strip_prefix("a=")?)? }, rest))
}

/// A server that has sent its challenge.
pub(super) struct Challenge {
    hash: ScramHash,
    pub user: String,
    acting_as: String,
    credential: ScramCredential,
    nonce: String,
    /// The messages so far, as they are signed.
    transcript: String,
}

impl Challenge {
    /// Answers the client's first message.
    pub fn begin(
        hash: ScramHash,
        message: &str,
        entropy: &Entropy,
        directory: &dyn Directory,
    ) -> Result<(Self, String), Failure> {
        let mechanism = Mechanism::Scram(hash);
        let parse = || {
            let (acting_as, bare) = split_header(message).filter(|_| message.len() <= MESSAGE_MAX_BYTES)?;
            let mut parts = bare.split(',');
            let user = unescape(parts.next()?.strip_prefix("n=")?)?;
            let nonce = parts.next()?.strip_prefix("r=").filter(|nonce| !nonce.is_empty())?;
            Some((acting_as, bare, user, nonce, parts.any(|part| part.eq_ignore_ascii_case("tokenauth=true"))))
        };
        let (acting_as, bare, user, nonce, is_token) = parse().ok_or(Failure::BadMessage(mechanism))?;
        if is_token {
            return Err(Failure::DelegationToken);
        }
        let unknown = || Failure::UnknownUser { mechanism, user: harmless(&user) };
        let credential = directory.scram_credential(hash, &user).ok_or_else(unknown)?;
        let nonce = format!("{nonce}{}", URL_SAFE_NO_PAD.encode(entropy));
        let reply = format!("r={nonce},s={},i={}", STANDARD.encode(&credential.salt), credential.iterations);
        Ok((Self { hash, user, acting_as, credential, nonce, transcript: format!("{bare},{reply}") }, reply))
    }

    /// Checks the client's proof, and gives the server's.
    pub fn finish(&self, message: &str) -> Result<String, Failure> {
        let Self { hash, credential, .. } = self;
        let mechanism = Mechanism::Scram(*hash);
        let parse = || {
            let (signed, proof) = message.rsplit_once(",p=").filter(|_| message.len() <= 2 * MESSAGE_MAX_BYTES)?;
            let nonce = signed.strip_prefix("c=")?.split(',').nth(1)?.strip_prefix("r=")?;
            // Older librdkafka repeats its own part of the nonce, which Apache allows.
            Some((signed, STANDARD.decode(proof).ok()?)).filter(|_| nonce.ends_with(&self.nonce))
        };
        let (signed, proof) = parse().ok_or(Failure::BadMessage(mechanism))?;
        let transcript = format!("{},{signed}", self.transcript);
        let signature = sign(*hash, &credential.stored_key, transcript.as_bytes());
        let is_proven = bool::from(hashed(*hash, &xor(&proof, &signature)).ct_eq(&credential.stored_key));
        if !is_proven || proof.len() != signature.len() {
            return Err(Failure::WrongPassword { mechanism, user: harmless(&self.user) });
        }
        Failure::check_acting_as(&self.user, &self.acting_as)?;
        Ok(format!("v={}", STANDARD.encode(sign(*hash, &credential.server_key, transcript.as_bytes()))))
    }
}

/// A client's first message.
pub(super) fn greeting(user: &str, nonce: &str) -> String {
    format!("n,,n={},r={nonce}", user.replace('=', "=3D").replace(',', "=2C"))
}

/// A client's last message, and the answer that only a server with the credential can give. Takes milliseconds.
pub(super) fn prove(
    hash: ScramHash,
    user: &str,
    password: &Secret,
    own_nonce: &str,
    challenge: &str,
) -> Option<(String, Secret)> {
    let mut parts = challenge.split(',');
    let nonce = parts.next()?.strip_prefix("r=").filter(|it| it.starts_with(own_nonce) && *it != own_nonce)?;
    let salt = STANDARD.decode(parts.next()?.strip_prefix("s=")?).ok()?;
    let iterations = parts.next()?.strip_prefix("i=")?.parse().ok().filter(|it| ScramHash::ITERATIONS.contains(it))?;
    let salted = salted(hash, password, &salt, iterations);
    let credential = ScramCredential::from_salted(hash, &salted, salt, iterations);

    let signed = format!("c=biws,r={nonce}");
    let transcript = format!("{},{challenge},{signed}", split_header(&greeting(user, own_nonce))?.1);
    let proof = xor(&sign(hash, &salted, b"Client Key"), &sign(hash, &credential.stored_key, transcript.as_bytes()));
    let verdict = format!("v={}", STANDARD.encode(sign(hash, &credential.server_key, transcript.as_bytes())));
    Some((format!("{signed},p={}", STANDARD.encode(proof)), Secret::new(verdict)))
}
