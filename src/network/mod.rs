//! The acceptor and network phases: connections, frames and replies.

mod acceptor;
mod census;
mod connection;
mod frames;
#[cfg(any(fuzzing, test))]
pub mod fuzzing;
mod limits;
mod login;
mod sealer;
mod sender;
mod throttle;
mod vitals;
mod watchdog;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use slab::Slab;

pub use acceptor::{BindError, accept, bind, bind_plain};
pub use census::Census;

use self::watchdog::Activity;
use crate::api::Refusal;
use crate::runtime::{self, LogThrottle};
use crate::security::sasl;
use crate::transport::Failure;

/// How long a stopping shard waits for the answers to produces that it has already read.
const DRAIN_MAX: Duration = Duration::from_secs(5);

/// What the connections of one shard share. Only that shard touches it.
#[derive(Default)]
struct Network {
    arena: RefCell<frames::Arena>,
    stopping: Cell<bool>,
    unanswered_produces: Cell<usize>,
    complaints: LogThrottle,
    /// The connections that may be closed to keep to `max.connections`.
    closable: RefCell<Slab<Rc<Activity>>>,
}

impl Network {
    fn current() -> &'static Self {
        thread_local!(static NETWORK: &'static Network = Box::leak(Box::default()));
        NETWORK.with(|network| *network)
    }

    fn times_last_used(&self) -> Vec<u64> {
        self.closable.borrow().iter().map(|(_, activity)| activity.last_ms.get()).collect()
    }

    fn close_longest_idle(&self, count: usize) {
        let mut all: Vec<_> = self.closable.borrow().iter().map(|(_, activity)| activity.clone()).collect();
        all.sort_unstable_by_key(|activity| activity.last_ms.get());
        all.iter().take(count).for_each(|activity| activity.evict());
    }

    fn complain(&self, complaint: std::fmt::Arguments<'_>) {
        if let Some(suppressed) = self.complaints.admit(runtime::now().monotonic_ms) {
            tracing::warn!("{complaint}{suppressed}");
        }
    }
}

/// Why a connection ends.
#[derive(Debug, thiserror::Error)]
enum Close {
    /// The client hung up or fell silent, which is not worth a line in the log.
    #[error("the client left")]
    Left,
    #[error("its request declares a negative size, {0}; is it speaking Kafka's protocol?")]
    NegativeSize(i32),
    #[error("TLS client on plaintext listener; set the client's security.protocol to PLAINTEXT or SASL_PLAINTEXT")]
    Tls,
    #[error("{0}")]
    Transport(std::io::Error),
    #[error("its request of {size_bytes} bytes is larger than the {limit_bytes} that {setting} allows")]
    TooLarge { size_bytes: usize, limit_bytes: usize, setting: &'static str },
    #[error("it stalled in the middle of a request or a reply while others waited for ringway.memory.bytes")]
    Stalled,
    #[error("more than max.connections were open, and it had been idle longest")]
    Surplus,
    #[error("a log was truncated while its records were being sent")]
    Revoked,
    #[error("a segment could not be sent: {0}")]
    Segment(std::io::Error),
    #[error(transparent)]
    Login(#[from] sasl::Failure),
    #[error("it did not log in within the {0} ms of ringway.sasl.login.timeout.ms")]
    LoginTimedOut(u64),
    #[error("too many large or unchecked logins are under way")]
    LoginsFull,
    #[error("the session of {0} ran out, by connections.max.reauth.ms or its token's expiry, and was not renewed")]
    SessionExpired(String),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl From<std::io::Error> for Close {
    fn from(error: std::io::Error) -> Self {
        if Failure::of(&error).is_some() { Self::Transport(error) } else { Self::Left }
    }
}

/// Reads no more requests on this shard, and waits until the produces already read are answered.
pub async fn drain() {
    let network = Network::current();
    network.stopping.set(true);
    let answered = async {
        while network.unanswered_produces.get() > 0 {
            runtime::sleep(Duration::from_millis(1)).await;
        }
    };
    runtime::timeout(DRAIN_MAX, answered).await;
}
