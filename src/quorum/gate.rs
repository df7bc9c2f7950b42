//! Who may be a node: TLS, the login and ClusterAction, at both ends of a connection to the controller listener.

use std::io;
use std::net::{IpAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::wire::WireError;
use crate::config::{BrokerConfig, Listener, SaslListener, SecurityProtocol};
use crate::metadata::Image;
use crate::security::sasl::Failure;
use crate::security::{Operation, Principal, Resource, Subject};
use crate::transport::login::{self, Accounts};
use crate::transport::{BlockingStream, Timed, listeners};

const CLIENT_ID: &str = "ringway-quorum";
/// Room for any usual token.
const LOGIN_FRAME_MAX_BYTES: usize = 64 << 10;

/// Any thread may use it.
pub(super) struct Gate {
    config: Arc<BrokerConfig>,
    /// Without metadata it has no ACLs, so that only the node's own settings can admit anyone.
    image: Mutex<Arc<Image>>,
}

/// The end that dialled this node.
pub(super) struct Caller {
    principal: Principal,
    address: IpAddr,
    /// When its session is over.
    pub ends_at: Option<Instant>,
}

impl Gate {
    pub fn new(config: Arc<BrokerConfig>, image: Arc<Image>) -> Self {
        Self { config, image: Mutex::new(image) }
    }

    pub fn follow(&self, image: Arc<Image>) {
        *self.image.lock().expect("a panic aborts") = image;
    }

    fn image(&self) -> Arc<Image> {
        self.image.lock().expect("a panic aborts").clone()
    }

    /// Whether other nodes dial this one, and have something to prove when they do.
    pub fn is_guarded(&self) -> bool {
        let BrokerConfig { cluster, controller_protocol, authorizer, .. } = &*self.config;
        cluster.is_controller && (*controller_protocol != SecurityProtocol::Plaintext || authorizer.is_some())
    }

    pub fn accept(&self, listener: &Listener, socket: TcpStream) -> io::Result<(BlockingStream, Principal)> {
        BlockingStream::accept(socket, listeners::current(&listener.name).as_deref())
    }

    /// A login takes the place of the principal that the certificate gave.
    pub fn identify(
        &self,
        listener: &Listener,
        stream: &mut Timed<'_>,
        certified: Principal,
        address: IpAddr,
    ) -> Result<Caller, WireError> {
        let image = self.image();
        let Some(rules) = image.config().unwrap_or(&self.config).sasl.listener(&listener.name) else {
            return Ok(Caller { principal: certified, address, ends_at: None });
        };
        let frame_max_bytes = rules.frame_max_bytes.min(LOGIN_FRAME_MAX_BYTES);
        let rules = Arc::new(SaslListener { frame_max_bytes, ..SaslListener::clone(rules) });
        let accounts = Accounts { image, config: self.config.clone() };
        let session = login::admit_blocking(stream, &rules, &accounts).map_err(|error| {
            match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                // A node without SASL begins with its preamble, which reads as a size.
                Some(Failure::TooLarge { size_bytes, .. }) => WireError::Barred(format!(
                    "it did not log in, but declared {size_bytes} bytes where {frame_max_bytes} are allowed; see its \
                     listener.security.protocol.map"
                )),
                Some(failure) => WireError::Barred(failure.to_string()),
                None => error.into(),
            }
        })?;
        let ends_at = session.lifetime_ms.and_then(|ms| Instant::now().checked_add(Duration::from_millis(ms)));
        Ok(Caller { principal: session.principal, address, ends_at })
    }

    /// Why `caller` may not be a node, by the newest metadata.
    pub fn objection(&self, Caller { principal, address, .. }: &Caller) -> Option<String> {
        let subject = Subject { principal, address: *address };
        (!self.image().allows(&self.config, subject, Operation::ClusterAction, Resource::Cluster)).then(|| {
            format!(
                "{} lacks ClusterAction on the cluster; put the nodes in super.users",
                principal.as_str().escape_debug()
            )
        })
    }

    pub fn connect(&self, socket: TcpStream, host: &str) -> io::Result<BlockingStream> {
        BlockingStream::connect(socket, listeners::current(&self.config.cluster.listener_name).as_deref(), host)
    }

    /// Gives the session's lifetime.
    pub fn log_in(&self, stream: &mut Timed<'_>) -> Result<Option<Duration>, WireError> {
        let Some(own) = &self.config.sasl.controller else { return Ok(None) };
        login::log_in_blocking(stream, own, CLIENT_ID).map_err(|error| {
            let listener = &self.config.cluster.listener_name;
            match login::explain_refusal(&error, own, listener, "sasl.mechanism.controller.protocol") {
                Some(refusal) => WireError::Barred(refusal),
                None => error.into(),
            }
        })
    }
}
