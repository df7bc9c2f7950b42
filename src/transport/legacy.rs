//! Follows the issuers of a certificate that webpki refuses only for its form: one of X.509 version 1, as
//! `openssl x509 -req` makes, or one marked as an authority, as `openssl req -x509 -CA` makes.
//!
//! The issuers get no such leniency, and the signatures are webpki's. A chain with name constraints, or with
//! a critical extension that is not checked here, is refused.

use rustls::CertificateError;
use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, UnixTime};
use x509_parser::prelude::{GeneralName, ParsedExtension, X509Certificate, X509Version};

use super::certificate::{alternative_names, parse};
use super::der::Element;
use super::trust::ALGORITHMS;

/// The most issuers that the other end may send, which bounds the signatures to check.
const ISSUERS_MAX: usize = 8;

#[derive(Clone, Copy)]
pub enum Purpose {
    Server,
    Client,
}

pub fn is_legacy(leaf: &X509Certificate<'_>) -> bool {
    leaf.version() == X509Version::V1 || leaf.is_ca()
}

pub fn verify(
    leaf: &[u8],
    issuers: &[CertificateDer<'_>],
    trusted: &[CertificateDer<'_>],
    purpose: Purpose,
    now: UnixTime,
) -> Result<(), CertificateError> {
    let mut unused: Vec<_> = parse_all(issuers).take(ISSUERS_MAX).collect();
    let roots: Vec<_> = parse_all(trusted).collect();
    let mut current = parse(leaf).ok_or(CertificateError::BadEncoding)?;
    let mut depth = 0;
    loop {
        check_dates(&current, now)?;
        check_extensions(&current, purpose, depth)?;
        if roots.iter().any(|root| !is_constrained(root) && has_issued(root, &current)) {
            return Ok(());
        }
        let issuer = unused.iter().position(|issuer| issuer.is_ca() && has_issued(issuer, &current));
        current = unused.remove(issuer.ok_or(CertificateError::UnknownIssuer)?);
        depth += 1;
    }
}

pub fn check_dates(certificate: &X509Certificate<'_>, now: UnixTime) -> Result<(), CertificateError> {
    match now.as_secs().cast_signed() {
        now if now < certificate.validity().not_before.timestamp() => Err(CertificateError::NotValidYet),
        now if now > certificate.validity().not_after.timestamp() => Err(CertificateError::Expired),
        _ => Ok(()),
    }
}

/// `depth` counts the certificates below this one, so it is zero for the leaf.
fn check_extensions(certificate: &X509Certificate<'_>, purpose: Purpose, depth: u32) -> Result<(), CertificateError> {
    for extension in certificate.extensions() {
        let is_allowed = match extension.parsed_extension() {
            ParsedExtension::BasicConstraints(limits) => {
                limits.path_len_constraint.is_none_or(|most| depth <= most.saturating_add(1))
            }
            ParsedExtension::KeyUsage(usage) if depth == 0 => usage.digital_signature(),
            ParsedExtension::KeyUsage(usage) => usage.key_cert_sign(),
            ParsedExtension::ExtendedKeyUsage(usage) => match purpose {
                Purpose::Server => usage.any || usage.server_auth,
                Purpose::Client => usage.any || usage.client_auth,
            },
            ParsedExtension::SubjectAlternativeName(_) => true,
            ParsedExtension::ParseError { .. } => return Err(CertificateError::BadEncoding),
            other if extension.critical || matches!(other, ParsedExtension::NameConstraints(_)) => {
                return Err(CertificateError::UnhandledCriticalExtension);
            }
            _ => true,
        };
        if !is_allowed {
            return Err(CertificateError::InvalidPurpose);
        }
    }
    Ok(())
}

fn has_issued(issuer: &X509Certificate<'_>, certificate: &X509Certificate<'_>) -> bool {
    let named = Element::first(certificate.as_raw()).and_then(|whole| whole.child(1)).map(|it| it.content);
    let algorithms = ALGORITHMS.all.iter().copied().filter(|it| Some(it.signature_alg_id().as_ref()) == named);
    issuer.subject().as_raw() == certificate.issuer().as_raw()
        && is_signed(issuer, algorithms, certificate.tbs_certificate.as_ref(), &certificate.signature_value.data)
}

/// Whether the key of `signer` signed `message`, with one of `algorithms`.
pub fn is_signed<'a>(
    signer: &X509Certificate<'_>,
    algorithms: impl Iterator<Item = &'a dyn SignatureVerificationAlgorithm>,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = signer.public_key();
    let kind = Element::first(key.raw).and_then(|whole| whole.child(0)).map(|it| it.content);
    let mut fitting = algorithms.filter(|it| Some(it.public_key_alg_id().as_ref()) == kind);
    fitting.any(|it| it.verify_signature(&key.subject_public_key.data, message, signature).is_ok())
}

/// Whether `host` is the common name of a leaf that has no DNS names, and whose issuers may vouch for any name.
pub fn is_common_name(host: &str, leaf: &[u8], issuers: &[CertificateDer<'_>], trusted: &[CertificateDer<'_>]) -> bool {
    let Some(leaf) = parse(leaf) else { return false };
    let sent: Vec<_> = parse_all(issuers).collect();
    let is_used = |root: &X509Certificate<'_>| {
        sent.iter().chain([&leaf]).any(|it| it.issuer().as_raw() == root.subject().as_raw())
    };
    let common_name = leaf.subject().iter_common_name().last().and_then(|name| name.as_str().ok());
    common_name.is_some_and(|name| names_host(name, host))
        && !alternative_names(&leaf).iter().any(|name| matches!(name, GeneralName::DNSName(_)))
        && !sent.iter().any(is_constrained)
        && !parse_all(trusted).any(|root| is_constrained(&root) && is_used(&root))
}

fn names_host(name: &str, host: &str) -> bool {
    match name.strip_prefix("*.") {
        Some(domain) => host.split_once('.').is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(domain)),
        None => name.eq_ignore_ascii_case(host),
    }
}

fn is_constrained(certificate: &X509Certificate<'_>) -> bool {
    !matches!(certificate.name_constraints(), Ok(None))
}

fn parse_all<'a>(encoded: &'a [CertificateDer<'_>]) -> impl Iterator<Item = X509Certificate<'a>> {
    encoded.iter().filter_map(|each| parse(each))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_stands_for_exactly_one_label() {
        assert!(names_host("*.Kafka.test", "a.kafka.test") && names_host("LOCALHOST", "localhost"));
        assert!(!names_host("*.kafka.test", "kafka.test") && !names_host("*.kafka.test", "a.b.kafka.test"));
    }
}
