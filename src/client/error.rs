//! Why a broker could not be asked.

use std::fmt;

/// The causes that a caller tells from the others.
pub(super) const HUNG_UP: &str = "it closed the connection without an answer";
pub(super) const SILENT: &str = "it did not answer within";

/// The steps from an address to a usable cluster, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// The address is not HOST:PORT, or the host does not resolve.
    Name,
    /// TCP was refused, or timed out.
    Connection,
    /// The handshake failed, or only one end speaks TLS.
    Tls,
    /// Something accepted the connection, and did not answer as a Kafka broker does.
    Protocol,
    /// The broker refused the login, or requires one.
    Login,
    /// A broker answered, and did not describe a cluster.
    Metadata,
    /// The user lacks a right.
    Authorization,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Name => "name",
            Self::Connection => "connection",
            Self::Protocol => "protocol",
            Self::Tls => "tls",
            Self::Login => "login",
            Self::Authorization => "authorization",
            Self::Metadata => "metadata",
        })
    }
}

/// The address may be one that a broker advertised, so it is escaped for the terminal.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: the {step} step failed: {cause}", address.escape_debug())]
pub struct Error {
    pub address: String,
    pub step: Step,
    pub cause: String,
}

impl Error {
    pub(super) fn new(address: &str, step: Step, cause: impl fmt::Display) -> Self {
        Self { address: address.to_owned(), step, cause: cause.to_string() }
    }

    pub fn is_timeout(&self) -> bool {
        self.cause.starts_with(SILENT)
    }

    /// What to try next.
    pub fn hint(&self) -> &'static str {
        match self.step {
            Step::Name => "write the address as HOST:PORT, with a host that this machine can resolve",
            Step::Connection => "check that the node runs, that its listeners have this port, and any firewall between",
            Step::Protocol => "name a listener for clients, not the HTTP or the controller's port",
            Step::Tls => {
                "--command-config FILE, with the listener's security.protocol, its CA in ssl.truststore.*, and \
                 ssl.keystore.* if it asks for a certificate"
            }
            Step::Login => {
                "--command-config FILE, with the listener's security.protocol, sasl.mechanism and sasl.jaas.config"
            }
            Step::Authorization => {
                "--command-config FILE for a user who has that right, or grant it with kafka-acls.sh"
            }
            Step::Metadata => "name a broker's listener for clients, and check that the node has joined its cluster",
        }
    }
}
