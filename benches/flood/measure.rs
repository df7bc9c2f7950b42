//! What a flood achieved, and what it cost the client and the broker.

use std::iter::Sum;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{MIB, Result};

/// Work that the broker has acknowledged or delivered.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub requests: u64,
    pub records: u64,
    /// Of whole record batches, headers included.
    pub bytes: u64,
}

impl Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |sum, next| Self {
            requests: sum.requests + next.requests,
            records: sum.records + next.records,
            bytes: sum.bytes + next.bytes,
        })
    }
}

#[derive(Clone, Copy)]
pub struct Meter<'a> {
    pub broker_pids: &'a [u32],
}

pub struct Measurement {
    pub tally: Tally,
    elapsed_s: f64,
    client_cpu_s: f64,
    broker_cpu_s: Option<f64>,
}

impl Meter<'_> {
    pub fn measure(self, work: impl FnOnce() -> Result<Tally>) -> Result<Measurement> {
        let client_cpu = || cpu_seconds(std::process::id());
        let broker_cpu = || self.broker_pids.iter().map(|pid| cpu_seconds(*pid)).sum::<Result<f64>>();
        let (client_before, broker_before, started) = (client_cpu()?, broker_cpu()?, Instant::now());
        let tally = work()?;
        Ok(Measurement {
            tally,
            elapsed_s: started.elapsed().as_secs_f64(),
            client_cpu_s: client_cpu()? - client_before,
            broker_cpu_s: (!self.broker_pids.is_empty()).then_some(broker_cpu()? - broker_before),
        })
    }
}

impl Measurement {
    pub fn to_json(&self) -> Value {
        let mib = self.tally.bytes as f64 / MIB as f64;
        let rounded = |value: f64| (value * 1e3).round() / 1e3;
        json!({
            "seconds": rounded(self.elapsed_s),
            "requests": self.tally.requests,
            "records": self.tally.records,
            "bytes": self.tally.bytes,
            "mib_per_s": rounded(mib / self.elapsed_s),
            "requests_per_s": rounded(self.tally.requests as f64 / self.elapsed_s),
            "client_cpu_share": rounded(self.client_cpu_s / self.elapsed_s),
            "broker_cpu_share": self.broker_cpu_s.map(|cpu_s| rounded(cpu_s / self.elapsed_s)),
            "broker_cpu_s_per_gib": self.broker_cpu_s.filter(|_| mib > 0.0).map(|cpu_s| rounded(cpu_s * 1024.0 / mib)),
        })
    }
}

/// In milliseconds, and null without latencies.
pub fn percentiles(latencies: impl IntoIterator<Item = Duration>) -> Value {
    let mut latencies = Vec::from_iter(latencies);
    latencies.sort_unstable();
    let at = |per_mille: usize| latencies.get(latencies.len() * per_mille / 1000).map(|it| it.as_secs_f64() * 1e3);
    json!({ "p50_ms": at(500), "p99_ms": at(990), "p999_ms": at(999) })
}

/// User and system time of all of a process's threads, ended ones and io_uring workers included.
fn cpu_seconds(pid: u32) -> Result<f64> {
    let path = format!("/proc/{pid}/stat");
    let stat = std::fs::read_to_string(&path).map_err(|error| format!("cannot read {path}: {error}"))?;
    // The command name may hold spaces, so count fields from its closing bracket.
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let ticks = fields.skip(11).take(2).map(str::parse::<u64>).sum::<std::result::Result<u64, _>>()?;
    Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}
