//! Divides the machine: how many shards on which CPUs, and how much memory and how many descriptors.

use super::BrokerError;
use crate::config::{BrokerConfig, IoMode};
use crate::runtime::machine;
use crate::shard::Allowance;

/// Unless it is set, `ringway.memory.bytes` is this for each shard, within the two bounds below.
const MEMORY_PER_SHARD_BYTES: u64 = 256 << 20;
const MEMORY_MIN_BYTES: u64 = 1 << 30;
/// The rest is better spent on the page cache.
const MEMORY_MAX_SHARE: u64 = 4;
/// What a shard needs for its rings and doorbells, and what its helpers have open for a moment.
const DESCRIPTORS_PER_SHARD: usize = 16;
const DESCRIPTORS_SPARE: usize = 64;

/// What the machine offers.
pub struct Machine {
    pub allowed_cpus: &'static [usize],
    pub usable_cores: usize,
    pub memory_bytes: u64,
    pub descriptors: usize,
}

impl Machine {
    /// Also raises the process's soft limits.
    pub fn inspect() -> Self {
        Self {
            allowed_cpus: machine::allowed_cpus(),
            usable_cores: machine::usable_cores(),
            memory_bytes: machine::memory_bytes(),
            descriptors: machine::raise_limits().try_into().unwrap_or(usize::MAX),
        }
    }
}

#[derive(Debug)]
pub struct Plan {
    /// The CPU of each shard. With more shards than CPUs, some share one.
    pub shard_cpus: Vec<usize>,
    /// How many cores `num.network.threads` and `num.io.threads` leave without a shard.
    pub capped_cores: usize,
    pub memory_bytes: usize,
    pub open_segments_per_shard: usize,
    pub sockets_max: usize,
    pub allowance: Allowance,
}

impl Plan {
    pub fn new(config: &BrokerConfig, machine: &Machine) -> Result<Self, BrokerError> {
        let allowed = machine.allowed_cpus;
        let cpus = config.cpus.as_deref().unwrap_or(allowed);
        if let Some(cpu) = cpus.iter().find(|cpu| !allowed.contains(cpu)) {
            return Err(BrokerError::CpuNotAllowed { cpu: *cpu, allowed });
        }
        let cores = if config.cpus.is_some() { cpus.len() } else { machine.usable_cores.min(cpus.len()) };
        let shards = config.shards.unwrap_or(cores.min(config.thread_cap.unwrap_or(cores)));

        let wanted_bytes = (MEMORY_PER_SHARD_BYTES * shards as u64).max(MEMORY_MIN_BYTES);
        let memory_bytes = config.memory_bytes.unwrap_or(wanted_bytes.min(machine.memory_bytes / MEMORY_MAX_SHARE));
        let half = machine.descriptors.saturating_sub(DESCRIPTORS_SPARE + shards * DESCRIPTORS_PER_SHARD) / 2;
        // A segment that is written directly is open twice.
        let descriptors_per_segment = if config.io_mode == IoMode::Direct { 2 } else { 1 };
        Ok(Self {
            shard_cpus: cpus.iter().copied().cycle().take(shards).collect(),
            capped_cores: if config.shards.is_none() { cores - shards } else { 0 },
            memory_bytes: memory_bytes.try_into().unwrap_or(usize::MAX),
            open_segments_per_shard: (half / descriptors_per_segment / shards).max(2),
            sockets_max: half.max(2),
            allowance: Allowance {
                cores: machine.usable_cores.min(allowed.len()),
                descriptors: machine.descriptors,
                open_segments: half / descriptors_per_segment,
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MACHINE: Machine =
        Machine { allowed_cpus: &[2, 3, 4, 5, 6, 7], usable_cores: 6, memory_bytes: 64 << 30, descriptors: 1024 };

    fn plan(pairs: &[(&str, &str)], machine: &Machine) -> Result<Plan, BrokerError> {
        Plan::new(&BrokerConfig::from_pairs(pairs).unwrap(), machine)
    }

    #[test]
    fn there_is_a_shard_for_each_core_that_the_quota_allows() {
        assert_eq!(plan(&[], &MACHINE).unwrap().shard_cpus, [2, 3, 4, 5, 6, 7]);
        assert_eq!(plan(&[], &Machine { usable_cores: 2, ..MACHINE }).unwrap().shard_cpus, [2, 3]);
    }

    #[test]
    fn apaches_thread_counts_cap_the_shards() {
        let capped = plan(&[("num.network.threads", "1"), ("num.io.threads", "3")], &MACHINE).unwrap();
        assert_eq!((capped.shard_cpus.len(), capped.capped_cores), (4, 2));
    }

    #[test]
    fn more_shards_than_cpus_share_them() {
        assert_eq!(plan(&[("ringway.shards", "3"), ("ringway.cpus", "5,2")], &MACHINE).unwrap().shard_cpus, [5, 2, 5]);
    }

    #[test]
    fn a_cpu_outside_the_affinity_mask_is_refused() {
        assert!(matches!(plan(&[("ringway.cpus", "1-2")], &MACHINE), Err(BrokerError::CpuNotAllowed { cpu: 1, .. })));
    }

    #[test]
    fn a_small_container_gives_a_quarter_of_its_memory() {
        assert_eq!(plan(&[], &MACHINE).unwrap().memory_bytes, 1536 << 20);
        assert_eq!(plan(&[], &Machine { memory_bytes: 512 << 20, ..MACHINE }).unwrap().memory_bytes, 128 << 20);
    }
}
