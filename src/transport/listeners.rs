//! The TLS in force on each of this process's listeners, and its replacement while the node runs.
//!
//! A change of the settings and a change of the files that they name go the same way, under the same rules.
//! What breaks a rule, or cannot be read, leaves the old certificates in force.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::{Summary, Tls};
use crate::config::{BrokerConfig, ClientAuth, KEYSTORE, Problem, Problems, Store, StoreKeys, TRUSTSTORE, TlsConfig};
use crate::doctor::Expiry;
use crate::runtime::Pool;

const ALLOW_DN: &str = "ssl.allow.dn.changes";
const ALLOW_SAN: &str = "ssl.allow.san.changes";
/// A refusal may pass by itself: descriptors were short, or the certificate was not valid yet.
const RETRY: Duration = Duration::from_secs(10);

/// Never locked while a file is read.
static LISTENERS: Mutex<BTreeMap<String, Slot>> = Mutex::new(BTreeMap::new());
static CHECKS: LazyLock<Pool> = LazyLock::new(|| Pool::new("stores", 1));

#[derive(Clone)]
struct Slot {
    tls: Arc<Tls>,
    /// What was last read, whether or not it was taken.
    tried: Version,
    refused_at: Option<Instant>,
}

/// The settings, and for each store's file its inode, size and time of change.
#[derive(Clone, PartialEq)]
struct Version(TlsConfig, [Option<(u64, u64, i64, i64)>; 2]);

impl Version {
    fn of(config: &TlsConfig) -> Self {
        let stamp = |store: &Option<Store>| {
            let file = store.as_ref()?.path()?.metadata().ok()?;
            Some((file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
        };
        Self(config.clone(), [&config.keystore, &config.truststore].map(stamp))
    }
}

fn slots() -> MutexGuard<'static, BTreeMap<String, Slot>> {
    LISTENERS.lock().expect("a panic aborts")
}

/// What a new connection to or from this listener uses. `None` if it has no TLS. The name is in upper case.
pub fn current(listener: &str) -> Option<Arc<Tls>> {
    slots().get(listener).map(|slot| slot.tls.clone())
}

fn all() -> Vec<(String, Arc<Tls>)> {
    slots().iter().map(|(name, slot)| (name.clone(), slot.tls.clone())).collect()
}

/// When each listener's key store and trust store will stop working.
pub fn expiries(now_ms: i64) -> Vec<Expiry> {
    let mut expiries = Vec::new();
    for (listener, tls) in all() {
        let mut note = |first: Option<&Summary>, store: &Option<Store>, keys: StoreKeys| {
            let path = store.as_ref().and_then(Store::path);
            expiries.extend(first.map(|first| Expiry {
                listener: listener.clone(),
                subject: first.subject.clone(),
                left_ms: first.expires_ms.saturating_sub(now_ms),
                setting: tls.config.name_of(if path.is_some() { keys.location } else { keys.certificates }).to_owned(),
                path: path.map(|path| path.display().to_string()),
            }));
        };
        note(tls.chain.iter().min_by_key(|it| it.expires_ms), &tls.config.keystore, KEYSTORE);
        // Trust stores keep old roots that nobody uses. Those count that signed this node, or else the longest lived.
        let is_our_issuer = |root: &Summary| tls.chain.iter().any(|own| own.issuer == root.subject);
        let needed = tls.trusted.iter().max_by_key(|root| (is_our_issuer(root), root.expires_ms));
        let is_used = tls.config.dials || tls.config.client_auth != ClientAuth::None;
        note(needed.filter(|_| is_used), &tls.config.truststore, TRUSTSTORE);
    }
    expiries
}

/// Opens every listener's stores. A node must not start unless this has succeeded.
pub fn install(config: &BrokerConfig) -> Result<(), Problems> {
    let mut problems = Problems::default();
    for (name, settings) in &config.tls {
        let tried = Version::of(settings);
        match Tls::load(settings) {
            Ok(tls) => drop(slots().insert(name.clone(), Slot { tls, tried, refused_at: None })),
            Err(problem) => {
                problems.errors.push(Problem { message: format!("listener {name}: {}", problem.message), ..problem })
            }
        }
    }
    if problems.errors.is_empty() { Ok(()) } else { Err(problems) }
}

/// Takes the dynamic settings with which the node starts. They were held to the rules when they were made.
pub fn begin(config: &BrokerConfig) {
    reload(config, |_, _| Ok(()));
    for (name, tls) in all().into_iter().filter(|(_, tls)| tls.config.accepts) {
        info!("listener {name} has the certificate {:?}", tls.chain[0].subject);
        if tls.config.client_auth != ClientAuth::None && tls.config.truststore.is_none() {
            warn!("listener {name} admits the certificates of every public CA: set {}", TRUSTSTORE.location);
        }
    }
}

/// Reads again the stores whose settings or files have changed.
pub fn follow(config: &BrokerConfig) {
    reload(config, |old, new| check_succession(config, old, new));
}

fn reload(config: &BrokerConfig, check: impl Fn(&Tls, &Tls) -> Result<(), Problem>) {
    for (name, settings) in &config.tls {
        let Some(before) = slots().get(name).cloned() else { continue };
        let tried = Version::of(settings);
        let is_retry = before.tried == tried;
        if is_retry && before.refused_at.is_none_or(|at| at.elapsed() < RETRY) {
            continue;
        }
        let loaded = Tls::load(settings).and_then(|new| check(&before.tls, &new).map(|()| new));
        let refused_at = loaded.is_err().then(Instant::now);
        slots().insert(name.clone(), Slot { tls: loaded.clone().unwrap_or(before.tls), tried, refused_at });
        match loaded {
            Ok(_) => info!("listener {name} has reloaded its key store and trust store"),
            Err(_) if is_retry => {}
            Err(problem) => warn!("listener {name} keeps its old certificates: {}", problem.message),
        }
    }
}

/// Says why `listeners` could not go on to their stores in `next`. The files are read on a helper thread.
pub async fn check(next: BrokerConfig, listeners: Vec<String>) -> Result<(), String> {
    let check_one = move |name: &String| {
        let Some((old, settings)) = current(name).zip(next.tls.get(name)) else { return Ok(()) };
        Tls::load(settings).and_then(|new| check_succession(&next, &old, &new))
    };
    CHECKS.run(move || listeners.iter().try_for_each(check_one).map_err(|problem| problem.message)).await
}

/// Apache's rules: a node keeps its name and its addresses, and nodes that have changed can talk to those that have not.
fn check_succession(config: &BrokerConfig, old: &Tls, new: &Tls) -> Result<(), Problem> {
    let is_inline = matches!(new.config.keystore, Some(Store::Inline { .. }));
    let refuse =
        |cause| Err(new.config.problem(if is_inline { KEYSTORE.certificates } else { KEYSTORE.location }, cause));
    if let Some((before, after)) = old.chain.first().zip(new.chain.first()) {
        if !before.subject.eq_ignore_ascii_case(&after.subject) && !config.settings.get::<bool>(ALLOW_DN) {
            let (before, after) = (&before.subject, &after.subject);
            return refuse(format!(
                "changes the certificate's subject from {before:?} to {after:?}, and {ALLOW_DN} is false"
            ));
        }
        if let Some(lost) = before.alternative_names.difference(&after.alternative_names).next()
            && !config.settings.get::<bool>(ALLOW_SAN)
        {
            return refuse(format!("has a certificate without the name {lost}, and {ALLOW_SAN} is false"));
        }
    }
    if new.config.accepts && new.config.dials {
        // An old certificate that no longer works, having expired, must not stand in the way of its successor.
        let pairs =
            if rehearse(old, old).is_ok() { vec![(new, new), (old, new), (new, old)] } else { vec![(new, new)] };
        if let Err(error) = pairs.into_iter().try_for_each(|(client, server)| rehearse(client, server)) {
            return refuse(format!("and the trust store would cut this node off from the others: {error}"));
        }
    }
    Ok(())
}

/// A handshake in memory, whatever the host's name.
fn rehearse(client: &Tls, server: &Tls) -> std::io::Result<()> {
    let (mut client, mut server) = (client.connect_to_any_host()?, server.accept()?);
    // TLS 1.2 takes two round trips, and a request for another key share a third.
    for _ in 0..3 {
        client.receive(&std::mem::take(&mut server.outgoing))?;
        server.receive(&std::mem::take(&mut client.outgoing))?;
    }
    Ok(())
}
