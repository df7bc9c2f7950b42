//! Follower-side replication for one partition, in one leader epoch.
//!
//! Decides where to fetch from, and what a reply means for the log. The caller carries that out.
//!
//! - The log is cut only where the leader's epochs show that it diverges, never to the high watermark, which lags.
//! - A reply counts only if it answers the position at which the log still stands.
//! - The high watermark follows the leader's only over records that the leader has matched or sent.

use kafka_protocol::ResponseError;

use super::epochs::Epochs;
use crate::types::{LeaderEpoch, NodeId, Offset};

/// The first pause after a failure. Most are two brokers hearing of an election a moment apart.
const BACKOFF_MIN_MS: u64 = 2;

/// A replica's log. A follower is asked only while all that was appended is written.
#[derive(Clone, Copy, Debug)]
pub struct LocalLog<'a> {
    pub start_offset: Offset,
    pub end_offset: Offset,
    pub epochs: &'a Epochs,
}

/// What a follower tells its leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FetchPosition {
    pub leader_epoch: LeaderEpoch,
    pub offset: Offset,
    /// The epoch of the last record, if the log has one.
    pub last_epoch: Option<LeaderEpoch>,
    pub start_offset: Offset,
}

/// How a follower's position relates to the leader's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// The follower's log is a prefix of the leader's.
    Matches,
    /// The leader no longer has what the follower needs next.
    BeforeStart,
    /// The last epoch that the two may share, and where it ends on the leader.
    Diverges(LeaderEpoch, Offset),
}

/// The leader's answer, less its records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FetchReply {
    pub high_watermark: Offset,
    pub start_offset: Offset,
    pub diverging_epoch: Option<(LeaderEpoch, Offset)>,
    /// The base offset of the first batch, if there are any.
    pub first_offset: Option<Offset>,
}

/// What to do with the log. After any but `Ignore`, the follower fetches from its new position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reaction {
    Ignore,
    /// Append the batches that [`Follower::accepts`], if any.
    Append,
    /// Remove every batch that reaches this offset. Below the start, the log begins again here.
    Truncate(Offset),
    /// The first batch starts at this offset, below the end. Truncate there and, if the log then ends there, append.
    /// Fetching from there instead would not do, since it may lie before the leader's start.
    Replace(Offset),
    /// Remove everything, and begin again at this offset.
    Restart(Offset),
}

#[derive(Clone, Debug)]
pub struct Follower {
    leader: NodeId,
    epoch: LeaderEpoch,
    /// The high watermark and start offset in the last reply that matched the log.
    told: Option<(Offset, Offset)>,
}

/// The pauses between tries, which double up to `replica.fetch.backoff.ms`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    pub fn is_fresh(self) -> bool {
        self.failures == 0
    }

    pub fn next_ms(&mut self, backoff_max_ms: u64) -> u64 {
        self.failures = (self.failures + 1).min(u32::BITS);
        (BACKOFF_MIN_MS << (self.failures - 1)).min(backoff_max_ms)
    }
}

/// Whether a leader's error only shows that the two brokers' metadata differ for the moment.
pub fn is_passing(error: ResponseError) -> bool {
    use ResponseError::*;
    matches!(
        error,
        NotLeaderOrFollower | FencedLeaderEpoch | UnknownLeaderEpoch | UnknownTopicId | UnknownTopicOrPartition
    )
}

impl FetchPosition {
    /// The leader's side of the comparison. Its epochs include the current one.
    pub fn standing(&self, leader: LocalLog<'_>) -> Result<Standing, ResponseError> {
        if self.offset < leader.start_offset {
            return Ok(Standing::BeforeStart);
        }
        let shared = self.last_epoch.and_then(|last| Some((last, leader.epochs.end_of(last, leader.end_offset)?)));
        match shared {
            Some((last, (epoch, end))) if epoch < last || end < self.offset => Ok(Standing::Diverges(epoch, end)),
            _ if self.offset <= leader.end_offset => Ok(Standing::Matches),
            // We are still writing what both copied from the last leader, and this error has it try again.
            Some(_) => Err(ResponseError::UnknownLeaderEpoch),
            // An empty log that starts past our end has nothing to compare, and starts again where we do.
            None => Ok(Standing::Diverges(self.leader_epoch, leader.start_offset)),
        }
    }
}

impl Follower {
    pub fn new(leader: NodeId, epoch: LeaderEpoch) -> Self {
        Self { leader, epoch, told: None }
    }

    pub fn leader(&self) -> NodeId {
        self.leader
    }

    pub fn position(&self, log: LocalLog<'_>) -> FetchPosition {
        // The newest epoch may be one in which this replica led and wrote nothing, so go by the last record.
        let last_epoch = log.epochs.epoch_at(log.end_offset + -1).filter(|_| log.end_offset > log.start_offset);
        FetchPosition { leader_epoch: self.epoch, offset: log.end_offset, last_epoch, start_offset: log.start_offset }
    }

    /// Whether a reply to `asked` is still of use.
    pub fn is_current(&self, asked: FetchPosition, log: LocalLog<'_>) -> bool {
        let position = self.position(log);
        // Retention may have emptied the log meanwhile, which changes nothing about its end.
        (asked.leader_epoch, asked.offset) == (position.leader_epoch, position.offset)
            && position.last_epoch.is_none_or(|last| asked.last_epoch == Some(last))
    }

    pub fn on_reply(&mut self, asked: FetchPosition, reply: FetchReply, log: LocalLog<'_>) -> Reaction {
        if !self.is_current(asked, log) {
            return Reaction::Ignore;
        }
        self.told = None;
        if asked.offset < reply.start_offset {
            return Reaction::Restart(reply.start_offset);
        }
        if let Some((epoch, leader_end)) = reply.diverging_epoch {
            // If we never had that epoch, this cuts back to an earlier one, and the next fetch compares again.
            let own_end = log.epochs.end_of(epoch, log.end_offset).map_or(log.end_offset, |(_, end)| end);
            return Reaction::Truncate(leader_end.min(own_end));
        }
        // A start offset may lie inside a batch, and batches are copied whole.
        if let Some(first_offset) = reply.first_offset.filter(|first| *first < log.end_offset) {
            return Reaction::Replace(first_offset);
        }
        self.told = Some((reply.high_watermark, reply.start_offset));
        Reaction::Append
    }

    /// Whether a batch that was written in `epoch` may be appended. If not, neither may those after it.
    ///
    /// A deposed leader may have rewritten its log under a reply that was still in its socket.
    pub fn accepts(&self, epoch: Option<LeaderEpoch>) -> bool {
        epoch <= Some(self.epoch)
    }

    /// The high watermark that follows `current`, once the log is written up to `end_offset`.
    pub fn high_watermark(&self, current: Offset, end_offset: Offset) -> Offset {
        // A new leader's may lag behind what its predecessor told us, which is committed all the same.
        self.told.map_or(current, |(high_watermark, _)| current.max(high_watermark)).min(end_offset)
    }

    /// The leader's high watermark in the last reply that matched the log.
    pub fn leader_watermark(&self) -> Option<Offset> {
        self.told.map(|(high_watermark, _)| high_watermark)
    }

    /// The offset below which records should be hidden, given the replica's own high watermark.
    pub fn start_offset(&self, high_watermark: Offset) -> Option<Offset> {
        self.told.map(|(_, start_offset)| start_offset.min(high_watermark))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EPOCH: LeaderEpoch = LeaderEpoch(99);

    /// The epoch of each record from `start` on.
    #[derive(Clone, Debug, PartialEq)]
    struct TestLog {
        start: i64,
        records: Vec<i32>,
    }

    impl TestLog {
        fn new(start: i64, records: &[i32]) -> Self {
            Self { start, records: records.to_vec() }
        }

        fn with<T>(&self, leads: bool, look: impl FnOnce(LocalLog<'_>) -> T) -> T {
            let (mut epochs, end_offset) = (Epochs::default(), Offset(self.start + self.records.len() as i64));
            self.records
                .iter()
                .zip(self.start..)
                .for_each(|(epoch, at)| epochs.assign(LeaderEpoch(*epoch), Offset(at)));
            if leads {
                epochs.assign(EPOCH, end_offset);
            }
            look(LocalLog { start_offset: Offset(self.start), end_offset, epochs: &epochs })
        }

        fn answer(&self, asked: FetchPosition) -> FetchReply {
            self.with(true, |log| FetchReply {
                high_watermark: log.end_offset,
                start_offset: log.start_offset,
                diverging_epoch: match asked.standing(log) {
                    Ok(Standing::Diverges(epoch, end)) => Some((epoch, end)),
                    _ => None,
                },
                first_offset: None,
            })
        }

        /// Fetches until the leader finds no fault.
        fn reconcile(mut self, leader: &Self) -> Self {
            let mut follower = Follower::new(NodeId(1), EPOCH);
            for _ in 0..50 {
                let asked = self.with(false, |log| follower.position(log));
                match self.with(false, |log| follower.on_reply(asked, leader.answer(asked), log)) {
                    Reaction::Truncate(end) if end.0 >= self.start => self.records.truncate((end.0 - self.start) as _),
                    Reaction::Truncate(start) | Reaction::Restart(start) => self = Self::new(start.0, &[]),
                    _ => return self,
                }
            }
            panic!("{self:?} never matched {leader:?}");
        }
    }

    #[test]
    fn a_follower_keeps_exactly_what_it_shares_with_the_leader() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            // In each epoch one of the two leads, and the other copies some of its log or none.
            let mut logs = [Vec::new(), Vec::new()];
            for epoch in 0..8 {
                logs.swap(0, random.usize(..2));
                logs[0].extend(std::iter::repeat_n(epoch, random.usize(..3)));
                if random.u8(..4) == 0 {
                    logs[1] = logs[0][..random.usize(..=logs[0].len())].to_vec();
                }
            }
            let shared = logs[0].iter().zip(&logs[1]).take_while(|(left, right)| left == right).count();
            let kept = TestLog::new(0, &logs[1]).reconcile(&TestLog::new(0, &logs[0]));
            assert_eq!(kept.records, logs[0][..shared], "{logs:?}");
        }
    }

    #[test]
    fn a_follower_outside_the_leaders_log_starts_again_at_its_start() {
        let leader = TestLog::new(10, &[3, 3]);
        assert_eq!(TestLog::new(0, &[1, 1]).reconcile(&leader), TestLog::new(10, &[]));
        assert_eq!(TestLog::new(50, &[]).reconcile(&leader), TestLog::new(10, &[]));
        assert_eq!(TestLog::new(50, &[2]).reconcile(&leader), TestLog::new(10, &[]));
    }

    #[test]
    fn a_follower_that_wrote_a_record_before_its_new_leader_did_keeps_its_log() {
        let log = TestLog::new(0, &[1, 1, 1]);
        let asked = log.with(false, |log| Follower::new(NodeId(1), EPOCH).position(log));
        let standing = |end| log.with(true, |log| asked.standing(LocalLog { end_offset: Offset(end), ..log }));
        assert!(standing(2).is_err_and(is_passing));
        assert_eq!(standing(3), Ok(Standing::Matches));
    }

    #[test]
    fn a_reply_to_another_epoch_or_offset_is_ignored() {
        let (log, mut follower) = (TestLog::new(0, &[1, 1]), Follower::new(NodeId(1), EPOCH));
        let asked = log.with(false, |log| follower.position(log));
        let reply = TestLog::new(0, &[2]).answer(asked);
        for stale in
            [FetchPosition { leader_epoch: LeaderEpoch(98), ..asked }, FetchPosition { offset: Offset(1), ..asked }]
        {
            assert_eq!(log.with(false, |log| follower.on_reply(stale, reply, log)), Reaction::Ignore);
        }
    }

    #[test]
    fn the_watermark_follows_the_leaders_only_once_the_logs_match() {
        let (log, mut follower) = (TestLog::new(0, &[1, 1]), Follower::new(NodeId(1), EPOCH));
        let asked = log.with(false, |log| follower.position(log));
        log.with(false, |log| follower.on_reply(asked, TestLog::new(0, &[1, 2, 2]).answer(asked), log));
        assert_eq!(
            (follower.high_watermark(Offset(1), Offset(2)), follower.start_offset(Offset(1))),
            (Offset(1), None)
        );

        log.with(false, |log| follower.on_reply(asked, TestLog::new(1, &[1, 1]).answer(asked), log));
        assert_eq!(follower.high_watermark(Offset(1), Offset(2)), Offset(2));
        assert_eq!(follower.start_offset(Offset(2)), Some(Offset(1)));
    }

    #[test]
    fn a_batch_that_straddles_the_start_moves_the_start_back() {
        let (log, mut follower) = (TestLog::new(5, &[]), Follower::new(NodeId(1), EPOCH));
        let asked = log.with(false, |log| follower.position(log));
        let reply = FetchReply { first_offset: Some(Offset(3)), ..TestLog::new(5, &[1]).answer(asked) };
        assert_eq!(log.with(false, |log| follower.on_reply(asked, reply, log)), Reaction::Replace(Offset(3)));
    }

    #[test]
    fn a_batch_from_a_later_epoch_than_the_leaders_is_refused() {
        let follower = Follower::new(NodeId(1), EPOCH);
        assert!(follower.accepts(Some(EPOCH)) && !follower.accepts(Some(LeaderEpoch(100))));
    }
}
