//! The node as the listener's threads see it: how far it has started, and the way to its shards.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::{Duration, Instant};

use super::message::{Response, Status};
use crate::doctor::Finding;
use crate::metadata::Image;
use crate::metrics::NodeFigures;
use crate::metrics::figures::ClusterFigures;
use crate::quorum::{Quorum, QuorumHandle};
use crate::runtime::{self, lanes::ShardId};
use crate::shard::{Node, Shard};

/// How long a request waits for the shards.
const ANSWER_MAX: Duration = Duration::from_secs(8);
/// The most questions that may be with the shards. They pile up only behind one that is stuck.
const QUESTIONS_MAX: usize = 16;
/// Findings cost a gathering of their own, and change slowly.
const FINDINGS_AGE_MAX: Duration = Duration::from_secs(5);
/// A shard that has not run for this long makes the node unhealthy.
const SILENCE_MAX: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Joining,
    Recovering,
    Serving,
    Stopping,
}

struct Membership {
    quorum: QuorumHandle,
    image: Box<dyn Fn() -> Arc<Image> + Send + Sync>,
}

pub struct Site {
    is_broker: bool,
    pub(super) started_wall_ms: i64,
    stage: Mutex<Stage>,
    membership: OnceLock<Membership>,
    node: OnceLock<&'static Node>,
    questions: AtomicUsize,
    /// The last figures and when their gathering began. It is held during the next.
    gathered: Mutex<Option<(Instant, Arc<NodeFigures>)>>,
    /// The same for the findings.
    diagnosed: Mutex<Option<(Instant, Vec<Finding>)>>,
}

fn unavailable(cause: &str) -> Response {
    Response::line(Status::Unavailable, cause)
}

impl Site {
    pub fn new(is_broker: bool) -> &'static Self {
        let (membership, node, questions, gathered, diagnosed) = Default::default();
        let (started_wall_ms, stage) = (runtime::now().wall_ms, Mutex::new(Stage::Joining));
        Box::leak(Box::new(Self {
            is_broker,
            started_wall_ms,
            stage,
            membership,
            node,
            questions,
            gathered,
            diagnosed,
        }))
    }

    pub fn enter(&self, stage: Stage) {
        *self.stage.lock().expect("a panic aborts") = stage;
    }

    pub fn on_joined(&self, quorum: &Quorum) {
        self.membership.get_or_init(|| Membership { quorum: quorum.handle(), image: Box::new(quorum.images()) });
        self.enter(if self.is_broker { Stage::Recovering } else { Stage::Serving });
    }

    pub fn on_shards_started(&self, node: &'static Node) {
        self.node.get_or_init(|| node);
    }

    pub(super) fn stage(&self) -> Stage {
        *self.stage.lock().expect("a panic aborts")
    }

    /// False while a broker starts, and on a node that is only a controller.
    pub(super) fn has_shards(&self) -> bool {
        self.node.get().is_some()
    }

    /// The number that Apache's `BrokerState` has for this stage.
    pub(super) fn broker_state(&self) -> Option<u8> {
        self.is_broker.then(|| match self.stage() {
            Stage::Joining => 1,
            Stage::Recovering => 2,
            Stage::Serving => 3,
            Stage::Stopping => 6,
        })
    }

    /// Fails if the node will not recover by itself. One that is starting or stopping is healthy.
    pub(super) fn check_health(&self) -> Result<(), Response> {
        let Some(node) = self.node.get() else { return Ok(()) };
        let (shard, silence) = node.pulses.weakest();
        if silence > SILENCE_MAX {
            return Err(unavailable(&format!("shard {shard} has not run for {} seconds", silence.as_secs())));
        }
        if node.storage.disks().iter().all(|disk| disk.folder.is_offline()) {
            return Err(unavailable("every log folder is offline"));
        }
        Ok(())
    }

    /// Fails if clients should not be sent here now.
    pub(super) fn check_ready(&self) -> Result<(), Response> {
        match self.stage() {
            Stage::Joining => return Err(unavailable("joining the cluster")),
            Stage::Recovering => return Err(unavailable("recovering the logs")),
            Stage::Stopping => return Err(unavailable("stopping")),
            Stage::Serving => self.check_health()?,
        }
        let Some((node, membership)) = self.node.get().zip(self.membership.get()) else { return Ok(()) };
        let is_active = (membership.image)().broker(node.config.node_id).is_some_and(|broker| !broker.is_fenced);
        if is_active { Ok(()) } else { Err(unavailable("fenced by the controller")) }
    }

    /// For a node without shards, once it has joined.
    pub(super) fn cluster(&self) -> Option<ClusterFigures> {
        let membership = self.membership.get()?;
        let image = (membership.image)();
        let mut cluster = ClusterFigures { topics: image.topics().count(), ..membership.quorum.figures(&image) };
        image
            .topics()
            .flat_map(|topic| topic.partitions.iter())
            .for_each(|partition| cluster.count_partition(partition));
        Some(cluster)
    }

    /// Figures that are no older than this call. One gathering runs at a time, and those who wait share the next.
    pub(super) fn figures(&'static self) -> Result<Arc<NodeFigures>, Response> {
        let asked = Instant::now();
        let mut gathered = self.gathered.lock().expect("a panic aborts");
        if let Some((_, figures)) = gathered.as_ref().filter(|(began, _)| *began >= asked) {
            return Ok(figures.clone());
        }
        let began = Instant::now();
        let figures = Arc::new(self.ask_until(asked + ANSWER_MAX, Shard::figures)?);
        Ok(gathered.insert((began, figures)).1.clone())
    }

    /// What the doctor can tell from this node alone.
    pub(super) fn findings(&'static self) -> Result<Vec<Finding>, Response> {
        let asked = Instant::now();
        let mut diagnosed = self.diagnosed.lock().expect("a panic aborts");
        if let Some((_, findings)) = diagnosed.as_ref().filter(|(began, _)| began.elapsed() < FINDINGS_AGE_MAX) {
            return Ok(findings.clone());
        }
        let began = Instant::now();
        let findings = self.ask_until(asked + ANSWER_MAX, Shard::findings)?;
        Ok(diagnosed.insert((began, findings)).1.clone())
    }

    /// Has a shard do `work`, and waits for the result.
    fn ask_until<F>(&'static self, deadline: Instant, work: fn(&'static Shard) -> F) -> Result<F::Output, Response>
    where
        F: Future<Output: Send> + 'static,
    {
        let node = self.node.get().ok_or_else(|| unavailable("this node has no shards running"))?;
        let late = || unavailable("the shards did not answer within 8 seconds");
        self.questions
            .fetch_update(Relaxed, Relaxed, |count| (count < QUESTIONS_MAX).then_some(count + 1))
            .map_err(|_| late())?;
        let (sender, receiver) = mpsc::channel();
        node.lanes.send(ShardId::FIRST, move || {
            runtime::run_now(async move {
                // The asker may have given up.
                let _ = sender.send(work(Shard::current()).await);
                self.questions.fetch_sub(1, Relaxed);
            });
        });
        receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())).map_err(|_| late())
    }
}
