//! Opens key stores and trust stores. An error names the key at fault, and quotes nothing secret.

use std::io;
use std::path::Path;

use jks::{Entry, KeyStoreError, decoder::Decoder};
use p12_keystore::{KeyStore, Pkcs12Archive, Pkcs12ImportPolicy};
use pkcs8::EncryptedPrivateKeyInfoRef;
use rustls::crypto::ring::sign::any_supported_type;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::der::{self, Element, OCTET_STRING, SEQUENCE};
use super::{certificate, pem};
use crate::config::{KEYSTORE, Problem, Secret, Store, StoreKeys, TRUSTSTORE, TlsConfig, read_at_most};

/// Ten times the size of a system's roots.
const FILE_MAX_BYTES: u64 = 4 << 20;
const JKS_MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];
const KEY_PASSWORD: &str = "ssl.key.password";

type Certificates = Vec<CertificateDer<'static>>;

/// What a store holds. Of a key store, `certificates` is the key's chain.
#[derive(Default)]
struct Contents {
    key: Option<PrivateKeyDer<'static>>,
    certificates: Certificates,
}

/// The key and its chain, which are known to belong together.
pub fn identity(config: &TlsConfig, store: &Store) -> Result<CertifiedKey, Problem> {
    let source = Source { config, store, keys: &KEYSTORE };
    let Contents { key, certificates } = source.read()?;
    let key = key.ok_or_else(|| source.key_problem("holds no private key"))?;
    let leaf = certificate::parse(&certificates[0]).expect("it was checked");
    let key = with_public_point(&key, &leaf.public_key().subject_public_key.data).unwrap_or(key);
    let signer = any_supported_type(&key).map_err(|_| {
        source.key_problem(
            "holds a key that does not match its certificate, or is not RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519",
        )
    })?;
    if signer.public_key().is_some_and(|public| public.as_ref() != leaf.public_key().raw) {
        let problem = source.key_problem("holds a key that does not match its certificate");
        return Err(problem.hint("put the key's own certificate first, and its issuers after it"));
    }
    Ok(CertifiedKey::new(certificates, signer))
}

/// Never empty.
pub fn trusted(config: &TlsConfig, store: &Store) -> Result<Certificates, Problem> {
    Source { config, store, keys: &TRUSTSTORE }.read().map(|contents| contents.certificates)
}

/// Java leaves the public point out of an EC key, and ring wants it there, to check it against the private part.
fn with_public_point(key: &PrivateKeyDer<'_>, point: &[u8]) -> Option<PrivateKeyDer<'static>> {
    let mut inner = Element::first(key.secret_der())?;
    if matches!(key, PrivateKeyDer::Pkcs8(_)) {
        inner = Element::first(inner.child(2)?.content)?;
    }
    let scalar = inner.child(1).filter(|scalar| inner.tag() == SEQUENCE && scalar.tag() == OCTET_STRING)?;
    let public = der::encode(0xa1, &[&der::encode(0x03, &[&[0], point])]);
    Some(PrivateKeyDer::Sec1(der::encode(SEQUENCE, &[inner.child(0)?.encoded, scalar.encoded, &public]).into()))
}

struct Source<'a> {
    config: &'a TlsConfig,
    store: &'a Store,
    keys: &'static StoreKeys,
}

impl Source<'_> {
    fn wants_key(&self) -> bool {
        self.keys.key.is_some()
    }

    fn problem_with(&self, inline_key: &str, cause: &str) -> Problem {
        match self.store.path() {
            Some(path) => self.config.problem(self.keys.location, format_args!("= {path:?} {cause}")),
            None => self.config.problem(inline_key, cause),
        }
    }

    fn problem(&self, cause: &str) -> Problem {
        self.problem_with(self.keys.certificates, cause)
    }

    fn key_problem(&self, cause: &str) -> Problem {
        self.problem_with(self.keys.key.unwrap_or(self.keys.certificates), cause)
    }

    fn wrong_password(&self, key: &str, is_set: bool) -> Problem {
        let what = self.store.path().map_or("the key".to_owned(), |path| format!("{path:?}"));
        let cause = if is_set { "is not the password of" } else { "is not set, and is needed to open" };
        self.config.problem(key, format_args!("{cause} {what}"))
    }

    fn wrong_type(&self, cause: &str, right: &str) -> Problem {
        self.problem(cause).hint(format!("{}={right}", self.config.name_of(self.keys.kind)))
    }

    fn read(&self) -> Result<Contents, Problem> {
        let bytes = self.store.path().map(|path| read_file(path)).transpose();
        let bytes = bytes.map_err(|error| self.problem(&format!("cannot be read: {error}")))?.unwrap_or_default();
        let contents = match self.store {
            Store::Inline { key, certificates } => Contents {
                key: self.pem_key(key.as_ref().map_or("", Secret::reveal))?,
                certificates: self.pem_certificates(certificates.reveal())?,
            },
            Store::Pem(_) if bytes.starts_with(&JKS_MAGIC) => return Err(self.wrong_type("is not PEM", "JKS")),
            Store::Pem(_) if bytes.starts_with(&[SEQUENCE, 0x82]) => {
                return Err(self.wrong_type("is not PEM", "PKCS12"));
            }
            Store::Pem(_) => {
                let text = String::from_utf8_lossy(&bytes);
                Contents { certificates: self.pem_certificates(&text)?, key: self.pem_key(&text)? }
            }
            Store::Binary { password, .. } if bytes.starts_with(&JKS_MAGIC) => self.jks(&bytes, password.as_ref())?,
            Store::Binary { password, .. } if bytes.starts_with(&[SEQUENCE]) => {
                self.pkcs12(&bytes, password.as_ref())?
            }
            Store::Binary { .. } => return Err(self.wrong_type("is neither JKS nor PKCS12", "PEM")),
        };
        if contents.certificates.is_empty() {
            let lacks_key = self.wants_key() && contents.key.is_none();
            return Err(if lacks_key {
                self.key_problem("holds no private key")
            } else {
                self.problem("holds no certificate")
            });
        }
        match contents.certificates.iter().all(|each| certificate::Summary::of(each).is_some()) {
            true => Ok(contents),
            false => Err(self.problem("holds a certificate that is malformed")),
        }
    }

    fn pem_certificates(&self, text: &str) -> Result<Certificates, Problem> {
        let blocks = pem::blocks(text).map_err(|cause| self.problem(cause))?;
        Ok(blocks.into_iter().filter(|block| block.label == "CERTIFICATE").map(|block| block.bytes.into()).collect())
    }

    fn pem_key(&self, text: &str) -> Result<Option<PrivateKeyDer<'static>>, Problem> {
        let blocks = pem::blocks(text).map_err(|cause| self.key_problem(cause))?;
        let found = blocks.into_iter().find(|block| self.wants_key() && block.label.ends_with("PRIVATE KEY"));
        let Some(pem::Block { label, bytes }) = found else { return Ok(None) };
        Ok(Some(match label {
            "RSA PRIVATE KEY" => PrivateKeyDer::Pkcs1(bytes.into()),
            "EC PRIVATE KEY" => PrivateKeyDer::Sec1(bytes.into()),
            "ENCRYPTED PRIVATE KEY" => PrivateKeyDer::Pkcs8(self.decrypt(&bytes)?.into()),
            _ => PrivateKeyDer::Pkcs8(bytes.into()),
        }))
    }

    fn decrypt(&self, encrypted: &[u8]) -> Result<Vec<u8>, Problem> {
        let password = self.config.key_password.as_ref().ok_or_else(|| self.wrong_password(KEY_PASSWORD, false))?;
        let key = match EncryptedPrivateKeyInfoRef::try_from(encrypted) {
            Ok(info) => info.decrypt(password.reveal()).ok().map(|key| key.as_bytes().to_vec()),
            Err(_) => Pkcs12Archive::from_pkcs12(&as_pkcs12(encrypted), password.reveal())
                .ok()
                .and_then(|archive| Some(archive.keys.first()?.key.as_der().to_vec())),
        };
        let hint = "if the password is right, encrypt the key anew with `openssl pkcs8 -topk8 -v2 aes256`";
        key.ok_or_else(|| self.wrong_password(KEY_PASSWORD, true).hint(hint))
    }

    fn pkcs12(&self, bytes: &[u8], password: Option<&Secret>) -> Result<Contents, Problem> {
        let refuse = |error| match error {
            p12_keystore::error::Error::MacError(_) => self.wrong_password(self.keys.password, password.is_some()),
            other => self.problem(&format!("cannot be read as PKCS12: {other}")),
        };
        let password = password.map_or("", Secret::reveal);
        let encoded = |certificate: &p12_keystore::Certificate| CertificateDer::from(certificate.as_der().to_vec());
        if self.wants_key() {
            let store = KeyStore::from_pkcs12(bytes, password, Pkcs12ImportPolicy::Strict).map_err(refuse)?;
            return Ok(store.private_key_chain().map_or_else(Contents::default, |(_, chain)| Contents {
                key: Some(PrivateKeyDer::Pkcs8(chain.key().as_der().to_vec().into())),
                certificates: chain.certs().iter().map(encoded).collect(),
            }));
        }
        // Of a key's chain Java trusts only the first certificate. Unlike keytool, openssl marks none as trusted.
        let Pkcs12Archive { keys, certs, .. } = Pkcs12Archive::from_pkcs12(bytes, password).map_err(refuse)?;
        let trusted = certs.iter().filter(|bag| keys.is_empty() || bag.trusted || bag.local_key_id.is_some());
        Ok(Contents { key: None, certificates: trusted.map(|bag| encoded(&bag.cert)).collect() })
    }

    fn jks(&self, bytes: &[u8], password: Option<&Secret>) -> Result<Contents, Problem> {
        let mut entries = jks_entries(bytes, password).map_err(|error| match error {
            KeyStoreError::InvalidDigest => self.wrong_password(self.keys.password, true),
            other => self.problem(&format!("cannot be read as JKS: {other}")),
        })?;
        entries.sort_by(|(one, _), (other, _)| one.cmp(other));
        let mut contents = Contents::default();
        for (_, entry) in entries {
            match entry {
                Entry::PrivateKey(entry) if self.wants_key() => {
                    let own = self.config.key_password.as_ref();
                    let password = own.or(password).ok_or_else(|| self.wrong_password(self.keys.password, false))?;
                    let key = jks::keyprotector::decrypt(&entry.private_key, &utf16(password), <[u8]>::to_vec);
                    let key = key.map_err(|_| self.wrong_password(KEY_PASSWORD, own.is_some()))?;
                    let certificates = entry.certificate_chain.into_iter().map(|it| it.content.into()).collect();
                    return Ok(Contents { key: Some(PrivateKeyDer::Pkcs8(key.into())), certificates });
                }
                _ if self.wants_key() => {}
                Entry::PrivateKey(entry) => {
                    contents
                        .certificates
                        .extend(entry.certificate_chain.into_iter().take(1).map(|it| it.content.into()));
                }
                Entry::TrustedCertificate(entry) => contents.certificates.push(entry.certificate.content.into()),
            }
        }
        Ok(contents)
    }
}

/// The pkcs8 crate lacks the PKCS #12 ciphers, such as `PBE-SHA1-3DES`, the one that Java has always read.
/// So such a key is wrapped in an archive of its own, for the crate that has them.
fn as_pkcs12(encrypted_key: &[u8]) -> Vec<u8> {
    const PKCS: &[u8] = &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 0x01];
    let typed = |oid: &[u8], value: &[u8]| {
        der::encode(SEQUENCE, &[&der::encode(0x06, &[PKCS, oid]), &der::encode(0xa0, &[value])])
    };
    let as_data = |item: &[u8]| typed(&[7, 1], &der::encode(OCTET_STRING, &[&der::encode(SEQUENCE, &[item])]));
    let shrouded_key_bag = typed(&[12, 10, 1, 2], encrypted_key);
    der::encode(SEQUENCE, &[&der::encode(0x02, &[&[3]]), &as_data(&as_data(&shrouded_key_bag))])
}

/// As in Java, the checksum is checked only if there is a password.
fn jks_entries(bytes: &[u8], password: Option<&Secret>) -> Result<Vec<(String, Entry)>, KeyStoreError> {
    check_jks_lengths(bytes).ok_or_else(|| KeyStoreError::Io(io::ErrorKind::UnexpectedEof.into()))?;
    let mut reader = bytes;
    let mut decoder = Decoder::new(&mut reader);
    decoder.update_digest(&password.map(utf16).unwrap_or_default());
    decoder.update_digest(jks::common::WHITENER_MESSAGE);
    let (_magic, version, count) = (decoder.read_u32()?, decoder.read_u32()?, decoder.read_u32()?);
    let entries = (0..count).map(|_| decoder.read_entry(version)).collect::<Result<_, _>>()?;
    password.map_or(Ok(()), |_| decoder.verify_digest()).map(|()| entries)
}

/// The jks crate allocates by the lengths in the file, so a damaged one could abort the process.
fn check_jks_lengths(mut rest: &[u8]) -> Option<()> {
    fn number(rest: &mut &[u8], width: usize) -> Option<usize> {
        Some(rest.split_off(..width)?.iter().fold(0, |number, digit| number << 8 | usize::from(*digit)))
    }
    fn skip(rest: &mut &[u8], width: usize) -> Option<()> {
        number(rest, width).and_then(|size_bytes| rest.split_off(..size_bytes)).map(drop)
    }
    let rest = &mut rest;
    let (_magic, version, count) = (number(rest, 4)?, number(rest, 4)?, number(rest, 4)?);
    for _ in 0..count {
        let (tag, _alias, _time) = (number(rest, 4)?, skip(rest, 2)?, number(rest, 8)?);
        let certificates = if tag == 1 { skip(rest, 4).and_then(|()| number(rest, 4))? } else { 1 };
        for _ in 0..certificates {
            if version == 2 {
                skip(rest, 2)?;
            }
            skip(rest, 4)?;
        }
    }
    Some(())
}

fn utf16(password: &Secret) -> Vec<u8> {
    password.reveal().encode_utf16().flat_map(u16::to_be_bytes).collect()
}

fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a pipe would wait for ever.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    read_at_most(path, FILE_MAX_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jks_file_that_declares_more_than_it_holds_is_refused_before_anything_is_allocated() {
        let head = [&JKS_MAGIC[..], &[0, 0, 0, 2, 0, 0, 0, 1], &[0, 0, 0, 1, 0, 0], &[0; 8], &[0; 4]].concat();
        assert!(jks_entries(&[&head[..], &[0; 4]].concat(), None).is_ok());
        assert!(jks_entries(&[&head[..], &[0xff; 4]].concat(), None).is_err());
    }
}
