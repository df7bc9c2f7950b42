//! Decides whether the other end's certificate is trusted.
//!
//! webpki decides, except for three kinds that Java accepts and real clusters therefore have:
//!
//! - a certificate that is itself in the trust store;
//! - one of X.509 version 1, or one marked as an authority, whose issuers `legacy` follows;
//! - a server's without DNS names, whose common name then counts.
//!
//! webpki lets anything in a trust store issue certificates. Java lets only an authority, and so does this.

use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};
use x509_parser::prelude::{X509Certificate, X509Version};

use super::certificate;
use super::legacy::{self, Purpose};
use super::tls::provider;

pub static ALGORITHMS: LazyLock<WebPkiSupportedAlgorithms> =
    LazyLock::new(|| provider().signature_verification_algorithms);

/// Read once, from where OpenSSL looks, or from `SSL_CERT_FILE` and `SSL_CERT_DIR`.
static SYSTEM_ROOTS: LazyLock<Vec<CertificateDer<'static>>> =
    LazyLock::new(|| rustls_native_certs::load_native_certs().certs);

#[derive(Clone, Debug)]
pub struct Trust {
    certificates: Vec<CertificateDer<'static>>,
    /// Those of `certificates` that may vouch for others.
    authorities: Vec<CertificateDer<'static>>,
    roots: Arc<RootCertStore>,
    /// `None` when there are no roots, so that nobody is trusted.
    for_clients: Option<Arc<dyn ClientCertVerifier>>,
    /// The issuers that a client is told, by which Java picks its certificate. The system's are too many.
    hints: Vec<DistinguishedName>,
    requires_client: bool,
    checks_host_name: bool,
}

impl Trust {
    /// `None` stands for the system's roots.
    pub fn new(own: Option<Vec<CertificateDer<'static>>>, requires_client: bool, checks_host_name: bool) -> Self {
        let is_own = own.is_some();
        let certificates = own.unwrap_or_else(|| SYSTEM_ROOTS.clone());
        let authorities: Vec<_> = certificates.iter().filter(|it| may_issue(it)).cloned().collect();
        let hints = if is_own { root_store(&certificates).subjects() } else { Vec::new() };
        let roots = Arc::new(root_store(&authorities));
        let builder = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider().into());
        let for_clients = builder.build().ok();
        Self { certificates, authorities, roots, for_clients, hints, requires_client, checks_host_name }
    }

    pub fn for_any_host(&self) -> Self {
        Self { checks_host_name: false, ..self.clone() }
    }

    fn verify(
        &self,
        (leaf, issuers): (&CertificateDer<'_>, &[CertificateDer<'_>]),
        purpose: Purpose,
        now: UnixTime,
    ) -> Result<(), Error> {
        let parsed = parse(leaf)?;
        if self.certificates.iter().any(|trusted| trusted.as_ref() == leaf.as_ref()) {
            return Ok(legacy::check_dates(&parsed, now)?);
        }
        if legacy::is_legacy(&parsed) {
            return Ok(legacy::verify(leaf, issuers, &self.authorities, purpose, now)?);
        }
        match (purpose, &self.for_clients) {
            (Purpose::Server, _) => {
                let leaf = ParsedCertificate::try_from(leaf)?;
                verify_server_cert_signed_by_trust_anchor(&leaf, &self.roots, issuers, now, ALGORITHMS.all)
            }
            (Purpose::Client, Some(verifier)) => verifier.verify_client_cert(leaf, issuers, now).map(drop),
            (Purpose::Client, None) => Err(CertificateError::UnknownIssuer.into()),
        }
    }

    fn verify_name(
        &self,
        leaf: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        name: &ServerName<'_>,
    ) -> Result<(), Error> {
        let by_alternative_names = match ParsedCertificate::try_from(leaf) {
            Ok(parsed) => verify_server_name(&parsed, name),
            Err(_) => Err(CertificateError::NotValidForName.into()),
        };
        by_alternative_names.or_else(|error| match name {
            ServerName::DnsName(host) if legacy::is_common_name(host.as_ref(), leaf, issuers, &self.certificates) => {
                Ok(())
            }
            _ => Err(error),
        })
    }
}

fn root_store(certificates: &[CertificateDer<'static>]) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates.iter().cloned());
    roots
}

/// A client whose own certificate is in the trust store must not be able to sign itself another name.
/// Version 1 has no way to say that it is an authority.
fn may_issue(encoded: &[u8]) -> bool {
    certificate::parse(encoded).is_some_and(|it| {
        let may_sign = it.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()));
        let is_old_root = it.version() == X509Version::V1 && it.subject().as_raw() == it.issuer().as_raw();
        is_old_root || it.is_ca() && may_sign
    })
}

fn parse<'a>(encoded: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, Error> {
    certificate::parse(encoded).ok_or(CertificateError::BadEncoding.into())
}

/// rustls's own checks of a handshake's signature cannot read the key of a version 1 certificate.
macro_rules! verify_signatures_by_key {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            signer: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let of_scheme = ALGORITHMS.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
            let algorithms = of_scheme.flat_map(|(_, algorithms)| algorithms.iter().copied());
            match legacy::is_signed(&parse(signer)?, algorithms, message, signed.signature()) {
                true => Ok(HandshakeSignatureValid::assertion()),
                false => Err(CertificateError::BadSignature.into()),
            }
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            signer: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature_with_raw_key(message, &parse(signer)?.public_key().raw.into(), signed, &ALGORITHMS)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            ALGORITHMS.supported_schemes()
        }
    };
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify((leaf, issuers), Purpose::Server, now)?;
        if self.checks_host_name {
            self.verify_name(leaf, issuers, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    verify_signatures_by_key!();
}

impl ClientCertVerifier for Trust {
    fn client_auth_mandatory(&self) -> bool {
        self.requires_client
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify((leaf, issuers), Purpose::Client, now).map(|()| ClientCertVerified::assertion())
    }

    verify_signatures_by_key!();
}
