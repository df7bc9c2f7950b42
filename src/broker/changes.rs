//! Tells the operator of each dynamic setting that reaches this node, and has the log, TLS and OAUTHBEARER follow them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tracing::{info, warn};

use crate::config::{BrokerConfig, dynamic_caveat};
use crate::doctor::words::harmless;
use crate::logging::{self, Level};
use crate::metadata::Image;
use crate::transport::{listeners, oauth};

pub struct Changes {
    /// What was last reported.
    known: Arc<BrokerConfig>,
}

impl Changes {
    /// Reports the dynamic settings with which the node starts.
    pub fn begin(fixed: &Arc<BrokerConfig>, image: &Image) -> Self {
        let config = image.config().unwrap_or(fixed).clone();
        logging::set_level(logging::ROOT, Some(Level::configured(&config.settings)));
        config
            .settings
            .dynamic()
            .iter()
            .for_each(|(name, value)| info!("dynamic setting {} = {}", name.escape_debug(), value.escape_debug()));
        config.ignored.iter().for_each(|reason| report_ignored(reason));
        listeners::begin(&config);
        oauth::follow(&config);
        Self { known: config }
    }

    pub fn follow(&mut self, image: &Image) {
        self.follow_settings(image);
        listeners::follow(&self.known);
    }

    fn follow_settings(&mut self, image: &Image) {
        let Some(config) = image.config().filter(|config| !Arc::ptr_eq(config, &self.known)) else { return };
        let level = Level::configured(&config.settings);
        if level != Level::configured(&self.known.settings) {
            logging::set_level(logging::ROOT, Some(level));
        }
        report(&self.known.settings.dynamic(), config);
        for reason in config.ignored.iter().filter(|reason| !self.known.ignored.contains(reason)) {
            report_ignored(reason);
        }
        oauth::follow(config);
        self.known = config.clone();
    }
}

fn report_ignored(reason: &str) {
    warn!("a dynamic setting is ignored on this node: {}", harmless(reason));
}

fn report(before: &BTreeMap<String, String>, config: &BrokerConfig) {
    let after = config.settings.dynamic();
    let names: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    for name in names.into_iter().filter(|name| before.get(*name) != after.get(*name)) {
        let change = after.get(name).map_or("is removed".to_owned(), |value| format!("= {}", value.escape_debug()));
        let (caveat, name) = (dynamic_caveat(config, name), name.escape_debug());
        match caveat {
            Some(caveat) => warn!("dynamic setting {name} {change}, but {}", harmless(&caveat)),
            None => info!("dynamic setting {name} {change}"),
        }
    }
}
