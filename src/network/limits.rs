//! The limits on one listener's connections, as the newest metadata gives them.

use std::collections::HashMap;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::Arc;

use crate::config::{BrokerConfig, Listener};
use crate::metadata::{Entity, Image, QuotaKey, Quotas, Who};
use crate::quota::Windows;

const RATE_KEY: &str = "max.connection.creation.rate";

pub(super) struct Limits {
    config: Arc<BrokerConfig>,
    quotas: Quotas,
    pub windows: Windows,
    /// `max.connections`. The listener for brokers is spared it if clients have another.
    pub node_max: Option<usize>,
    pub listener_max: Option<usize>,
    /// New connections per second, likewise.
    pub node_rate: Option<f64>,
    pub listener_rate: Option<f64>,
    max_by_address: HashMap<IpAddr, usize>,
    rate_by_address: HashMap<IpAddr, f64>,
    default_address_rate: Option<f64>,
}

/// Whether a listener's connections are spared the limits of the whole node, so that clients cannot stop replication.
pub(super) fn is_protected(listener: &str, config: &BrokerConfig) -> bool {
    listener == config.replication.listener && config.listeners.iter().filter(|it| !it.is_controller).count() > 1
}

impl Limits {
    /// Resolves the names in `max.connections.per.ip.overrides`, so it may block.
    pub fn new(image: &Image, listener: &Listener) -> Self {
        let config = image.config().expect("a node that serves has metadata").clone();
        let (settings, quotas) = (&config.settings, image.quotas());
        let mut max_by_address = HashMap::new();
        for (host, limit) in &config.max_connections_per_ip_overrides {
            match (host.as_str(), 0).to_socket_addrs() {
                Ok(addresses) => max_by_address.extend(addresses.map(|address| (address.ip(), *limit))),
                Err(error) => tracing::warn!("max.connections.per.ip.overrides: {host} is ignored: {error}"),
            }
        }
        let rate_of = |entity: &Entity| quotas.get(entity)?.get(&QuotaKey::ConnectionCreationRate).copied();
        let named_rate = |entity: &Entity| {
            let address: IpAddr = entity.ip.as_ref()?.name()?.parse().ok()?;
            Some((address.to_canonical(), rate_of(entity)?))
        };
        let is_limited = !is_protected(&listener.name, &config);
        let limiting = |rate: &f64| *rate < i32::MAX.into();
        Self {
            windows: Windows::named(settings, "quota"),
            node_max: is_limited.then_some(config.max_connections),
            listener_max: settings.for_listener(&listener.name, "max.connections"),
            node_rate: is_limited.then(|| settings.get(RATE_KEY)).filter(limiting),
            listener_rate: settings.for_listener(&listener.name, RATE_KEY).filter(limiting),
            max_by_address,
            rate_by_address: quotas.entries().filter_map(|(entity, _)| named_rate(entity)).collect(),
            default_address_rate: rate_of(&Entity { ip: Some(Who::Default), ..Entity::default() }),
            quotas: quotas.clone(),
            config,
        }
    }

    pub fn follow(&mut self, image: &Image, listener: &Listener) {
        if !(image.config().is_some_and(|new| Arc::ptr_eq(new, &self.config)) && image.quotas().is_same(&self.quotas)) {
            *self = Self::new(image, listener);
        }
    }

    pub fn max_of(&self, address: IpAddr) -> usize {
        self.max_by_address.get(&address).copied().unwrap_or(self.config.max_connections_per_ip)
    }

    pub fn rate_of(&self, address: IpAddr) -> Option<f64> {
        self.rate_by_address.get(&address).copied().or(self.default_address_rate)
    }
}
