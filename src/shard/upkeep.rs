//! A shard's periodic work: retention, expiry of producers, idle files, checkpoints and the watch on the clock.

use std::cell::Cell;
use std::time::Duration;

use super::Shard;
use crate::runtime::lanes::ShardId;
use crate::{log, runtime};

/// What nobody has used for between one and two of these is given back.
const IDLE_SWEEP_MS: u64 = 10_000;
const CLOCK_CHECK_MS: u64 = 1000;
/// Smaller steps of the wall clock are not worth a warning.
const JUMP_MIN_MS: i64 = 10_000;

impl Shard {
    pub(super) fn start_upkeep(&'static self) {
        let config = &self.node.config;
        let delay_ms = config.log_initial_task_delay_ms;
        self.start_retention();
        let expiry_ms = config.producer_id_expiration_check_interval_ms;
        let last_round = Cell::new(runtime::now());
        repeat(expiry_ms, expiry_ms, async move || {
            // A jump counts only from the next round on, by when the active producers have written again.
            let now = runtime::now();
            let wall_ms = now.wall_ms - now.jump_ms(last_round.replace(now)).max(0);
            for partition in self.partitions() {
                partition.log.expire_producers(wall_ms, self.config().producer_id_expiration_ms);
                partition.gate.borrow_mut().expire(now.monotonic_ms);
                runtime::yield_if_needed().await;
            }
        });
        repeat(IDLE_SWEEP_MS, IDLE_SWEEP_MS, async move || {
            log::close_idle_segments();
            for partition in self.partitions() {
                if !partition.is_watched() {
                    partition.log.forget_unread();
                }
                partition.log.trim_if_idle().await;
                runtime::yield_if_needed().await;
            }
        });
        if self.id == ShardId::FIRST {
            self.start_cleaning();
            watch_wall_clock();
            repeat(delay_ms, config.log_flush_offset_checkpoint_interval_ms, async move || self.checkpoint().await);
            let interval_ms = config.replication.high_watermark_checkpoint_interval_ms;
            repeat(interval_ms, interval_ms, async move || {
                // The high watermark of an only replica is its end, which recovery finds.
                if self.view().image.brokers().nth(1).is_some() {
                    self.checkpoint().await;
                }
            });
        }
    }
}

fn watch_wall_clock() {
    let last = Cell::new(runtime::now());
    repeat(CLOCK_CHECK_MS, CLOCK_CHECK_MS, async move || {
        let now = runtime::now();
        let jump_ms = now.jump_ms(last.replace(now));
        if jump_ms.abs() >= JUMP_MIN_MS {
            tracing::warn!(
                "the wall clock jumped {} s {}; timeouts do not follow it, but retention.ms, offsets.retention.minutes, \
                 message.timestamp.after.max.ms and the expiry of certificates and tokens do",
                jump_ms.abs() / 1000,
                if jump_ms > 0 { "ahead" } else { "back" },
            );
        }
    });
}

pub(super) fn repeat(delay_ms: u64, interval_ms: u64, work: impl AsyncFn() + 'static) {
    let repeated = async move {
        runtime::sleep(Duration::from_millis(delay_ms)).await;
        loop {
            work().await;
            runtime::sleep(Duration::from_millis(interval_ms.max(1))).await;
        }
    };
    runtime::spawn(repeated).detach();
}
