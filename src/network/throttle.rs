//! Keeps a connection whose client is over its quota from being read.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::Close;
use super::frames::Frames;
use super::watchdog::Activity;
use crate::peer::CLIENT_ID_PREFIX;
use crate::quota::Allowance;
use crate::runtime::{self, Alarm};
use crate::security::Principal;
use crate::shard::Shard;
use crate::transport::Stream;

/// How soon a muted connection notices that its quota was raised, or that its client has left.
const LOOK_EVERY_MS: u64 = 500;

/// Gives the quotas of the client that sent a request. It costs nothing while the cluster has none.
pub fn allowance_of(
    shard: &Shard,
    activity: &Activity,
    principal: &Principal,
    client_id: &str,
) -> Option<Arc<Allowance>> {
    let (view, mut known) = (shard.view(), activity.allowance.borrow_mut());
    let quotas = view.image.quotas();
    if quotas.is_empty() || activity.is_peer.get() && client_id.starts_with(CLIENT_ID_PREFIX) {
        *known = None;
    } else if !known.as_ref().is_some_and(|known| known.is_current(quotas, principal, client_id)) {
        *known = Some(Arc::new(Allowance::new(
            &shard.node.ledger,
            quotas,
            principal,
            client_id,
            runtime::now().monotonic_ms,
        )));
        shard.billing.pass_to(known.as_ref());
    }
    known.clone()
}

#[derive(Default)]
pub struct Mute {
    /// On the monotonic clock.
    until_ms: Option<u64>,
    alarm: Alarm,
}

impl Mute {
    pub fn start(&mut self, delay_ms: u64) {
        if delay_ms > 0 {
            self.until_ms = Some(runtime::now().monotonic_ms + delay_ms);
        }
    }

    /// Ready once the next request may be read.
    pub fn poll_over(
        &mut self,
        context: &mut Context<'_>,
        shard: &Shard,
        socket: &Stream,
        frames: &mut Frames,
        activity: &Activity,
    ) -> Poll<Result<(), Close>> {
        let Some(until_ms) = self.until_ms else { return Poll::Ready(Ok(())) };
        // The wait is ours, so it does not count as the client's idleness.
        activity.touch();
        let (left_ms, view) = (until_ms.saturating_sub(activity.last_ms.get()), shard.view());
        if left_ms == 0 || activity.allowance.borrow().as_ref().is_none_or(|it| it.is_eased_by(view.image.quotas())) {
            *self = Self::default();
            return Poll::Ready(Ok(()));
        }
        if !frames.release_block(&shard.node.memory) && has_left(socket) {
            return Poll::Ready(Err(Close::Left));
        }
        self.alarm.wake_within(context, Duration::from_millis(left_ms.min(LOOK_EVERY_MS)))
    }
}

/// Whether the client has hung up, with nothing unread.
fn has_left(socket: &Stream) -> bool {
    if socket.has_unread() {
        return false;
    }
    match rustix::net::recv(socket.socket(), &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
        Ok((read_bytes, _)) => read_bytes == 0,
        Err(error) => !matches!(error, Errno::AGAIN | Errno::INTR),
    }
}
