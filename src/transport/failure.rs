//! Why TLS failed, in words that name the setting to look at.

use std::io;

use rustls::{AlertDescription as Alert, CertificateError as Certificate, Error, PeerIncompatible};

/// It travels inside an `io::Error`.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("plaintext client on TLS listener; set the client's security.protocol to SSL or SASL_SSL")]
    PlaintextClient,
    #[error("the other end hung up on the TLS handshake; is its listener SSL or SASL_SSL?")]
    NoAnswer,
    #[error("the TLS handshake took more than {0} s")]
    TooSlow(u64),
    #[error("the other end sent a TLS handshake message of more than {0} bytes")]
    TooLarge(usize),
    #[error("no rule in ssl.principal.mapping.rules matches its certificate's subject, {0:?}")]
    Unmapped(String),
    #[error("TLS failed: {}", explain(.0))]
    Protocol(#[from] Error),
}

impl Failure {
    /// `None` for an error of the socket.
    pub fn of(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        Self::new(io::ErrorKind::InvalidData, failure)
    }
}

fn explain(error: &Error) -> String {
    let meaning = match error {
        Error::NoCertificatesPresented => "the client sent no certificate, and ssl.client.auth is required",
        Error::InvalidCertificate(Certificate::UnknownIssuer | Certificate::BadSignature) => {
            "its certificate comes from an unknown CA, one that is not in ssl.truststore.*"
        }
        Error::InvalidCertificate(Certificate::Expired | Certificate::ExpiredContext { .. }) => {
            "its certificate has expired"
        }
        Error::InvalidCertificate(Certificate::NotValidYet | Certificate::NotValidYetContext { .. }) => {
            "its certificate is not valid yet; check both clocks"
        }
        Error::InvalidCertificate(Certificate::NotValidForName | Certificate::NotValidForNameContext { .. }) => {
            "its certificate does not name the host that was dialled, as ssl.endpoint.identification.algorithm requires"
        }
        Error::InvalidCertificate(Certificate::InvalidPurpose | Certificate::InvalidPurposeContext { .. }) => {
            "its certificate's key usage does not allow this; a broker's needs both serverAuth and clientAuth"
        }
        Error::PeerIncompatible(
            PeerIncompatible::Tls12NotOffered
            | PeerIncompatible::Tls12NotOfferedOrEnabled
            | PeerIncompatible::SupportedVersionsExtensionRequired
            | PeerIncompatible::SignatureAlgorithmsExtensionRequired
            | PeerIncompatible::ServerDoesNotSupportTls12Or13
            | PeerIncompatible::ServerTlsVersionIsDisabledByOurConfig,
        )
        | Error::AlertReceived(Alert::ProtocolVersion) => {
            "there is no TLS version in common; see ssl.enabled.protocols"
        }
        Error::PeerIncompatible(_) | Error::AlertReceived(Alert::HandshakeFailure) => {
            "there is no cipher suite or signature scheme in common; see ssl.cipher.suites and ssl.enabled.protocols"
        }
        Error::AlertReceived(Alert::CertificateRequired) => "the other end requires a certificate; set ssl.keystore.*",
        Error::AlertReceived(Alert::CertificateExpired) => {
            "the other end says that the certificate in ssl.keystore.* has expired"
        }
        Error::AlertReceived(
            Alert::UnknownCA | Alert::BadCertificate | Alert::CertificateUnknown | Alert::UnsupportedCertificate,
        ) => {
            "the other end refuses the certificate in ssl.keystore.*; does it trust its CA, and dial a name that it has?"
        }
        other => return other.to_string(),
    };
    format!("{meaning} ({error})")
}
