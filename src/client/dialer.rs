//! From an address to a connection that is ready for requests: the name, TCP, TLS and the login.

use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::SaslHandshakeRequest;

use super::{Connection, Error, Step};
use crate::config::{ClientConfig, Problem, SaslLogin, TlsConfig};
use crate::transport::{BlockingStream, Failure, Tls};

/// How many of a name's addresses are tried.
const ADDRESSES_MAX: usize = 8;

/// What `--command-config` says, with its stores opened. The default is a connection in the clear.
#[derive(Clone, Debug, Default)]
pub struct Security {
    tls: Option<Arc<Tls>>,
    pub(super) login: Option<Arc<SaslLogin>>,
}

impl Security {
    pub fn load(config: ClientConfig) -> Result<Self, Problem> {
        Ok(Self { tls: config.tls.as_ref().map(Tls::load).transpose()?, login: config.login.map(Arc::new) })
    }
}

/// How one command connects to any broker.
#[derive(Clone, Debug)]
pub struct Dialer {
    pub client_id: &'static str,
    /// For each wait.
    pub timeout: Duration,
    pub security: Security,
}

impl Dialer {
    /// Resolves `HOST:PORT`, connects, learns the broker's versions and logs in.
    pub fn open(&self, address: &str) -> Result<Connection, Error> {
        let mut connection = self.greet(address)?;
        connection.log_in().map(|()| connection)
    }

    fn greet(&self, address: &str) -> Result<Connection, Error> {
        let stream = self.shake_hands(address, self.security.tls.as_deref())?;
        Connection::new(address, stream.map_err(|error| Error::new(address, Step::Tls, error))?, self.clone())
    }

    /// The inner error is that of TLS.
    fn shake_hands(&self, address: &str, tls: Option<&Tls>) -> Result<io::Result<BlockingStream>, Error> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        Ok(BlockingStream::connect(connect(address, self.timeout)?, tls, host))
    }

    /// A listener hangs up on a client that lacks TLS or a login. This asks it again, to learn if that was why.
    pub(super) fn explain_hang_up(&self, error: Error) -> Error {
        let address = &error.address;
        if error.step == Step::Protocol && self.security.tls.is_none() && self.speaks_tls(address) {
            return Error::new(address, Step::Tls, "the listener speaks TLS, and this command did not");
        }
        match (error.step == Step::Metadata && self.security.login.is_none()).then(|| self.mechanisms(address)) {
            Some(Some(names)) => Error::new(address, Step::Login, format!("the listener requires one, with {names:?}")),
            _ => error,
        }
    }

    /// Nothing is sent after the handshake, so it does not matter whether the certificate is trusted.
    fn speaks_tls(&self, address: &str) -> bool {
        let tls = TlsConfig::for_client(|_| None).and_then(|config| Tls::load(&config));
        match tls.ok().and_then(|tls| self.shake_hands(address, Some(&tls)).ok()) {
            Some(Ok(_)) => true,
            Some(Err(error)) => matches!(
                Failure::of(&error),
                Some(Failure::Protocol(rustls::Error::InvalidCertificate(_) | rustls::Error::AlertReceived(_)))
            ),
            None => false,
        }
    }

    fn mechanisms(&self, address: &str) -> Option<String> {
        let reply = self.greet(address).ok()?.call(&SaslHandshakeRequest::default()).ok()?;
        let names: Vec<_> = reply.mechanisms.iter().map(|name| name.as_str()).collect();
        (reply.error_code == ResponseError::UnsupportedSaslMechanism.code()).then(|| names.join(" or "))
    }
}

fn connect(address: &str, timeout: Duration) -> Result<TcpStream, Error> {
    let found = address.to_socket_addrs().map_err(|error| match error.kind() {
        io::ErrorKind::InvalidInput => Error::new(address, Step::Name, "it is not HOST:PORT"),
        _ => Error::new(address, Step::Name, error),
    })?;
    let attempt = |target: &SocketAddr| {
        let socket = TcpStream::connect_timeout(target, timeout)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        io::Result::Ok(socket)
    };
    let mut failure = Error::new(address, Step::Name, "the host has no address");
    for target in found.take(ADDRESSES_MAX) {
        match attempt(&target) {
            Ok(socket) => return Ok(socket),
            Err(error) => failure = Error::new(address, Step::Connection, format!("{target}: {error}")),
        }
    }
    Err(failure)
}
