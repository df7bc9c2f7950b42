//! Keeps the key set of each `sasl.oauthbearer.jwks.endpoint.url`.
//!
//! - A file is read again whenever it has changed.
//! - A server is asked at intervals, and when a token names a key that it has not given.
//! - A set that cannot be had leaves the last one in force.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant, SystemTime};
use std::{fs, thread};

use super::http;
use crate::config::{BrokerConfig, Check, Location, Origin, Problem, TokenRules};
use crate::runtime;
use crate::security::sasl::{Bearer, KeySet, TokenError};

const KEY: &str = "sasl.oauthbearer.jwks.endpoint.url";
/// Anyone can send a token with an unknown key, and must not thereby flood the provider.
const UNKNOWN_KEY_PAUSE: Duration = Duration::from_secs(5);
/// Beyond this, a slow provider holds up only the login that asked it.
const FETCH_PATIENCE: Duration = Duration::from_secs(3);
/// However short the settings make the interval.
const PAUSE_MIN_MS: u64 = 100;

/// There is one for each location that the node's settings name.
static SOURCES: Mutex<Vec<Arc<Source>>> = Mutex::new(Vec::new());

struct Source {
    location: Location,
    state: Mutex<State>,
    /// Held during a fetch, so that an older answer cannot replace a newer one.
    fetching: Mutex<()>,
    fetched: Condvar,
}

#[derive(Default)]
struct State {
    keys: Arc<KeySet>,
    /// The time and size of the file, when it was last read.
    stamp: Option<(SystemTime, u64)>,
    asked_for_unknown_at: Option<Instant>,
    /// Set during a fetch.
    fetch_began: Option<Instant>,
    /// Why the last fetch failed, which is logged only once.
    trouble: Option<String>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic aborts")
}

fn all_rules(config: &BrokerConfig) -> impl Iterator<Item = &TokenRules> {
    config
        .sasl
        .offers()
        .filter_map(|offer| if let Check::OAuthBearer(rules) = &offer.check { Some(rules) } else { None })
}

fn load(location: &Location) -> Result<KeySet, String> {
    let keys = http::fetch(location, None).and_then(|json| KeySet::parse(&json));
    keys.map_err(|cause| format!("{KEY} names {location}, which {cause}"))
}

/// Refuses a key set in a file that would admit nobody. A server may only be down for the moment.
pub fn check_files(config: &BrokerConfig) -> Result<(), Problem> {
    for location in all_rules(config).map(|rules| &rules.jwks).filter(|it| matches!(it, Location::File(_))) {
        let problem = |message| Problem::new(KEY, &Origin::Default, message);
        if load(location).map_err(problem)?.is_empty() {
            return Err(problem(format!("{KEY} names {location}, which holds no public key for signatures")));
        }
    }
    Ok(())
}

/// Starts to fetch the listeners' key sets, and gives up those that `config` no longer names.
pub fn follow(config: &BrokerConfig) {
    lock(&SOURCES).retain(|source| all_rules(config).any(|rules| rules.jwks == source.location));
    all_rules(config).for_each(|rules| drop(Source::of(rules)));
}

pub fn check_token(token: &str, rules: &TokenRules) -> Result<Bearer, TokenError> {
    let source = Source::of(rules);
    if let Location::File(path) = &source.location {
        let _turn = lock(&source.fetching);
        let stamp = fs::metadata(path).ok().and_then(|file| Some((file.modified().ok()?, file.len())));
        if std::mem::replace(&mut lock(&source.state).stamp, stamp) != stamp {
            source.refresh();
        }
    }
    let check = || {
        let keys = lock(&source.state).keys.clone();
        keys.check(token, rules, runtime::now().wall_ms)
    };
    match check() {
        Err(TokenError::UnknownKey(_)) => {
            source.look_for_new_keys();
            check()
        }
        checked => checked,
    }
}

impl Source {
    fn of(rules: &TokenRules) -> Arc<Self> {
        let mut sources = lock(&SOURCES);
        if let Some(known) = sources.iter().find(|source| source.location == rules.jwks) {
            return known.clone();
        }
        let source = Arc::new(Self {
            location: rules.jwks.clone(),
            state: Mutex::default(),
            fetching: Mutex::default(),
            fetched: Condvar::new(),
        });
        if matches!(source.location, Location::Http { .. }) {
            let (source, rules) = (Arc::downgrade(&source), rules.clone());
            let keep_fresh = move || Self::keep_fresh(&source, &rules);
            if let Err(error) = thread::Builder::new().name("jwks".into()).spawn(keep_fresh) {
                tracing::error!("the keys at {KEY} will be fetched only on demand: cannot start a thread: {error}");
            }
        }
        sources.push(source.clone());
        source
    }

    fn keep_fresh(source: &Weak<Self>, rules: &TokenRules) {
        let mut backoff_ms = rules.jwks_retry_backoff_ms;
        let refresh = |source: Arc<Self>| {
            let _turn = lock(&source.fetching);
            source.refresh()
        };
        while let Some(is_fresh) = source.upgrade().map(refresh) {
            let pause_ms =
                if is_fresh { rules.jwks_refresh_ms } else { backoff_ms.min(rules.jwks_retry_backoff_max_ms) };
            backoff_ms = if is_fresh { rules.jwks_retry_backoff_ms } else { backoff_ms.max(1).saturating_mul(2) };
            thread::sleep(Duration::from_millis(pause_ms.max(PAUSE_MIN_MS)));
        }
    }

    /// One login in a while asks. The others wait only for a fetch that has just begun, as when a node has started.
    fn look_for_new_keys(&self) {
        let mut state = lock(&self.state);
        if let Some(began) = state.fetch_began {
            let patience = FETCH_PATIENCE.saturating_sub(began.elapsed());
            drop(self.fetched.wait_timeout_while(state, patience, |state| state.fetch_began == Some(began)));
        } else if state.asked_for_unknown_at.is_none_or(|at| at.elapsed() >= UNKNOWN_KEY_PAUSE) {
            let now = Some(Instant::now());
            (state.asked_for_unknown_at, state.fetch_began) = (now, now);
            drop(state);
            let _turn = lock(&self.fetching);
            self.refresh();
        }
    }

    /// The caller holds `fetching`.
    fn refresh(&self) -> bool {
        lock(&self.state).fetch_began.get_or_insert_with(Instant::now);
        let loaded = load(&self.location);
        let mut state = lock(&self.state);
        state.fetch_began = None;
        self.fetched.notify_all();
        let trouble = loaded.map(|keys| state.keys = Arc::new(keys)).err();
        match &trouble {
            _ if trouble == state.trouble => {}
            Some(cause) if state.keys.is_empty() => tracing::warn!("{cause}; until that ends, no token is accepted"),
            Some(cause) => tracing::warn!("{cause}; the keys that it gave before stay in force"),
            None => tracing::info!("{} gives its keys again", self.location),
        }
        state.trouble = trouble;
        state.trouble.is_none()
    }
}
