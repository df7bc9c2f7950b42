//! Carries out what a [`Follower`](crate::replica::follower::Follower) makes of its leader's answer.

use std::rc::Rc;

use kafka_protocol::ResponseError;

use crate::log::{Copies, CopyError, Cut};
use crate::metrics::{self, Phase};
use crate::replica::follower::{FetchPosition, FetchReply, Reaction, is_passing};
use crate::runtime;
use crate::shard::Partition;
use crate::shard::role::Role;
use crate::shard::throttles::Side;

/// What a stream does about a partition after an answer.
pub enum Next {
    /// Nothing: the leader still holds its position.
    Wait,
    Ask,
    /// It falls due when its records are written.
    Write,
    /// It falls due when its log is cut.
    Cut,
    /// Asks again after a pause. The cause is given if an operator should hear of it.
    Retry(Option<String>),
}

impl Partition {
    /// Where this replica stands, if it follows and its log is at rest.
    pub(super) fn position(&self) -> Option<FetchPosition> {
        let Role::Follower(follower, _) = &*self.role.borrow() else { return None };
        let is_at_rest = self.log.is_written() && !self.is_cutting.get() && !self.log.is_offline();
        is_at_rest.then(|| self.log.with_local(|log| follower.position(log)))
    }

    pub(super) fn copy(
        self: &Rc<Self>,
        asked: FetchPosition,
        answer: Result<FetchReply, ResponseError>,
        copies: Copies,
    ) -> Next {
        let reply = match answer {
            Ok(reply) => FetchReply { first_offset: copies.first_offset(), ..reply },
            Err(error) => return Next::Retry((!is_passing(error)).then(|| error.to_string())),
        };
        let reaction = match &mut *self.role.borrow_mut() {
            Role::Follower(follower, _) => self.log.with_local(|log| follower.on_reply(asked, reply, log)),
            _ => Reaction::Ignore,
        };
        let (cut, copies) = match reaction {
            Reaction::Ignore => return Next::Ask,
            Reaction::Append if copies.is_empty() => {
                self.advance();
                return if self.position() == Some(asked) { Next::Wait } else { Next::Ask };
            }
            Reaction::Append => return self.append_copies(copies),
            Reaction::Truncate(offset) => (Cut::From(offset), None),
            Reaction::Replace(offset) => (Cut::From(offset), Some((offset, copies))),
            Reaction::Restart(offset) => (Cut::All(offset), None),
        };
        self.is_cutting.set(true);
        let this = self.clone();
        runtime::run_now(async move {
            // The stream is still taking this answer in.
            futures_lite::future::yield_now().await;
            this.cut(cut).await;
            if let Some((offset, copies)) = copies
                && this.position().is_some_and(|at| (at.leader_epoch, at.offset) == (asked.leader_epoch, offset))
            {
                this.append_copies(copies);
            }
        });
        Next::Cut
    }

    fn append_copies(&self, copies: Copies) -> Next {
        self.throttle(Side::Follower).inspect(|throttle| throttle.spend(copies.size_bytes()));
        let size_bytes = copies.size_bytes();
        let appended = match &*self.role.borrow() {
            Role::Follower(follower, _) => self.log.append_copies(copies, |epoch| follower.accepts(epoch)),
            _ => return Next::Ask,
        };
        self.meter.on_copied(if appended.is_ok() { size_bytes } else { 0 });
        let _stay = metrics::enter(Phase::Write);
        self.log.write();
        self.count_producers();
        match appended {
            Ok(()) if self.log.is_written() => Next::Ask,
            Ok(()) => Next::Write,
            Err(CopyError::Closed) => Next::Retry(None),
            Err(error) => Next::Retry(Some(error.to_string())),
        }
    }

    async fn cut(self: &Rc<Self>, cut: Cut) {
        let (shard, before) = (self.shard, (self.high_watermark(), self.log.end_offset()));
        // A failure has taken the folder offline, which the role that follows finds out.
        if self.log.cut(cut, shard.checkpoint()).await.is_ok() {
            let ((high_watermark, old_end), end) = (before, self.log.end_offset());
            match cut {
                Cut::All(_) => tracing::info!("{self} begins again at offset {end}, where its leader's log starts"),
                Cut::From(offset) if offset < high_watermark => tracing::warn!(
                    "cut {self} from offset {old_end} back to {end}, which drops committed records: its leader \
                     lacks them, as after an unclean election"
                ),
                Cut::From(_) => tracing::info!("cut {self} from offset {old_end} back to {end}, to match its leader"),
            }
        }
        self.uncommitted.take();
        self.wake_readers();
        self.is_cutting.set(false);
        shard.refresh(self);
        if let Role::Follower(_, stream) = &*self.role.borrow() {
            stream.mark_due(self.id());
        }
    }
}
