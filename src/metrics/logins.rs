//! Counts the SASL logins of each listener. They are rare, and the quorum's threads have them too, so there is a lock.

use std::collections::BTreeMap;
use std::sync::Mutex;

#[derive(Clone, Copy)]
pub enum Event {
    Authenticated,
    Refused,
    Reauthenticated,
    RefusedAgain,
    /// A connection was closed because its session had run out.
    Expired,
}

/// By [`Event`].
pub type Counts = [u64; 5];

static COUNTS: Mutex<BTreeMap<String, Counts>> = Mutex::new(BTreeMap::new());

/// Makes a listener's counts appear, at zero.
pub fn declare(listener: &str) {
    COUNTS.lock().expect("a panic aborts").entry(listener.to_owned()).or_default();
}

pub fn count(listener: &str, event: Event) {
    COUNTS.lock().expect("a panic aborts").entry(listener.to_owned()).or_default()[event as usize] += 1;
}

pub fn by_listener() -> BTreeMap<String, Counts> {
    COUNTS.lock().expect("a panic aborts").clone()
}
