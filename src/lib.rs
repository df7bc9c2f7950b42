//! Ringway: a Kafka broker with one shard per core, on io_uring.
//!
//! `docs/architecture.md` explains how the modules fit together.

pub mod api;
pub mod broker;
pub mod checksum;
pub mod cli;
pub mod client;
pub mod config;
pub mod controller;
pub mod doctor;
pub mod group;
pub mod http;
pub mod log;
pub mod logging;
pub mod metadata;
pub mod metrics;
pub mod network;
pub mod peer;
pub mod protocol;
pub mod purgatory;
pub mod quorum;
pub mod quota;
pub mod record;
pub mod replica;
pub mod runtime;
pub mod security;
pub mod shard;
pub mod sizing;
pub mod transaction;
pub mod transport;
pub mod types;
