//! Runs the node on a thread of its own: brings it ticks and events, and carries out its effects.

use std::collections::HashMap;
use std::net::TcpListener;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;

use super::carrier::Carrier;
use super::disk::{Disk, Log};
use super::gate::Gate;
use super::gauges::Gauges;
use super::links::{LinkEvent, Links};
use super::{Effect, Input, Milestone, QuorumError, QuorumNode, Request, Setup, TICK_MS};
use crate::config::Listener;
use crate::controller::{Command, Outcome};
use crate::metadata::{Delta, Image};
use crate::metrics::figures::ClusterFigures;
use crate::protocol::ApiError;
use crate::types::PartitionId;

/// How many events may wait for the thread. When it is full, connections are not read and commands are turned away.
const QUEUE_MAX_EVENTS: usize = 4096;
const TICK: Duration = Duration::from_millis(TICK_MS);

/// Receives each new image, on the quorum's thread.
pub type Publish = Box<dyn FnMut(Arc<Image>, Delta) + Send>;

/// Receives the answer to one command: on the quorum's thread, or inside `submit` if the command is turned away.
pub type Reply = Box<dyn FnOnce(Result<Outcome, ApiError>) + Send>;

/// Receives each milestone, or the error after which the node must end, on the quorum's thread.
pub type Report = Box<dyn FnMut(Result<Milestone, QuorumError>) + Send>;

pub(super) enum Event {
    Input(Input),
    Submit(Request, Promise),
    Link(LinkEvent),
    Failed(QuorumError),
    End,
}

/// A reply that is made even if its command is dropped undecided.
pub(super) struct Promise(Option<Reply>);

impl Promise {
    fn keep(&mut self, outcome: Result<Outcome, ApiError>) {
        if let Some(reply) = self.0.take() {
            reply(outcome);
        }
    }

    fn give_up(&mut self, message: &'static str) {
        self.keep(Err(ApiError::new(ResponseError::RequestTimedOut, message)));
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        self.give_up("The broker is shutting down.");
    }
}

/// The newest image, and who is told of the next.
#[derive(Default)]
struct Outlet {
    image: Arc<Image>,
    publish: Option<Publish>,
}

/// The running quorum.
pub struct Quorum {
    handle: QuorumHandle,
    outlet: Arc<Mutex<Outlet>>,
    thread: JoinHandle<()>,
}

/// The way to the controller, from any thread of any node.
#[derive(Clone)]
pub struct QuorumHandle {
    events: SyncSender<Event>,
    gauges: Arc<Gauges>,
}

impl Quorum {
    /// Opens the log in `folder`, and sets out to join or found the cluster. The caller holds the parent's lock.
    pub fn start(
        setup: Setup,
        folder: &Path,
        listeners: Vec<(&'static Listener, TcpListener)>,
        report: Report,
    ) -> Result<Self, QuorumError> {
        let cluster = &setup.config.cluster;
        // A live peer is heard on each of its connections once in every heartbeat interval.
        let silence_max_ms = cluster.broker_session_timeout_ms.max(2 * cluster.broker_heartbeat_interval_ms + 2000);
        let (log, frames) = Log::open(folder)?;
        let config = setup.config.clone();
        let (node, effects) = QuorumNode::start(setup, frames)?;
        let gate = Gate::new(config, node.image().clone());

        let (events, queue) = mpsc::sync_channel(QUEUE_MAX_EVENTS);
        let carrier = Carrier::start(gate, listeners, Duration::from_millis(silence_max_ms), events.clone());
        let (links, disk) = (Links::new(carrier.map_err(QuorumError::Thread)?), log.start(events.clone())?);
        let outlet = Arc::<Mutex<Outlet>>::default();
        let handle = QuorumHandle { events, gauges: Arc::default() };
        let mut driver = Driver {
            node,
            links,
            disk,
            outlet: outlet.clone(),
            gauges: handle.gauges.clone(),
            report,
            promises: HashMap::new(),
            last_token: 0,
        };
        let run = move || {
            driver.carry_out(effects);
            let ended = driver.serve(&queue);
            drop(queue);
            driver.disk.finish();
            if let Err(error) = ended {
                (driver.report)(Err(error));
            }
        };
        let thread = thread::Builder::new().name("quorum".to_owned()).spawn(run).map_err(QuorumError::Thread)?;
        Ok(Self { handle, outlet, thread })
    }

    pub fn handle(&self) -> QuorumHandle {
        self.handle.clone()
    }

    pub fn image(&self) -> Arc<Image> {
        self.outlet.lock().expect("a panic aborts").image.clone()
    }

    /// Gives the newest image whenever it is called. That may wait for a change to be published, so no shard does it.
    pub fn images(&self) -> impl Fn() -> Arc<Image> + Send + Sync + use<> {
        let outlet = self.outlet.clone();
        move || outlet.lock().expect("a panic aborts").image.clone()
    }

    /// Gives `publish` all that has changed since `known`, and every later image. The broker may then be unfenced.
    pub fn serve(&self, known: &Arc<Image>, mut publish: Publish) {
        let mut outlet = self.outlet.lock().expect("a panic aborts");
        if !Arc::ptr_eq(known, &outlet.image) {
            publish(outlet.image.clone(), Delta::between(known, &outlet.image));
        }
        outlet.publish = Some(publish);
        drop(outlet);
        self.tell(Event::Input(Input::Ready));
    }

    /// Has other brokers take over from these replicas.
    pub fn report_offline(&self, partitions: Vec<PartitionId>) {
        self.tell(Event::Input(Input::Offline(partitions)));
    }

    /// Hands leadership over. [`Milestone::Relieved`] follows within a few seconds, whatever the others do.
    pub fn resign(&self) {
        self.tell(Event::Input(Input::Stop));
    }

    /// Ends the thread. Commands that are still under way, and later ones, time out.
    pub fn stop(self) {
        self.tell(Event::End);
        if let Err(panic) = self.thread.join() {
            std::panic::resume_unwind(panic);
        }
    }

    fn tell(&self, event: Event) {
        // If the thread has ended, it has reported why.
        let _ = self.handle.events.send(event);
    }
}

impl QuorumHandle {
    /// The counts of topics and partitions are left at zero.
    pub fn figures(&self, image: &Image) -> ClusterFigures {
        self.gauges.figures(image)
    }

    /// Queues a command without blocking. `reply` is called exactly once.
    ///
    /// On success, the change has been published on this node. `RequestTimedOut` means that the outcome is unknown:
    /// the change may still be made. Any other error is a refusal, and nothing changed.
    pub fn submit(&self, command: Command, reply: Reply) {
        self.ask(Request::Change(command), reply);
    }

    /// As [`submit`](Self::submit), for any request.
    pub fn ask(&self, request: Request, reply: Reply) {
        let event = Event::Submit(request, Promise(Some(reply)));
        if let Err(TrySendError::Full(Event::Submit(_, mut promise))) = self.events.try_send(event) {
            promise.give_up("Too many changes to the metadata are waiting. Try again.");
        }
    }
}

struct Driver {
    node: QuorumNode,
    links: Links,
    disk: Disk,
    outlet: Arc<Mutex<Outlet>>,
    gauges: Arc<Gauges>,
    report: Report,
    promises: HashMap<u64, Promise>,
    last_token: u64,
}

impl Driver {
    fn serve(&mut self, queue: &Receiver<Event>) -> Result<(), QuorumError> {
        let mut next_tick = Instant::now() + TICK;
        loop {
            let is_at_rest = self.node.is_at_rest() && self.links.inputs.is_empty();
            let wait = if is_at_rest { Duration::MAX } else { next_tick.saturating_duration_since(Instant::now()) };
            match queue.recv_timeout(wait) {
                Ok(Event::Input(input)) => self.step(input)?,
                Ok(Event::Submit(request, promise)) => {
                    self.last_token += 1;
                    self.promises.insert(self.last_token, promise);
                    self.step(Input::Submit { token: self.last_token, request })?;
                }
                Ok(Event::Link(event)) => {
                    if let Some((message, _share)) = self.links.on_event(event, self.node.is_seated()) {
                        self.step(Input::Message(message))?;
                    }
                }
                Ok(Event::Failed(error)) => return Err(error),
                Ok(Event::End) => return Ok(()),
                Err(_) => {}
            }
            let now = Instant::now();
            if now >= next_tick {
                next_tick = (next_tick + TICK).max(now + TICK / 2);
                self.links.on_tick(now);
                self.step(Input::Tick)?;
            }
            for input in std::mem::take(&mut self.links.inputs) {
                self.step(input)?;
            }
        }
    }

    fn step(&mut self, input: Input) -> Result<(), QuorumError> {
        let effects = self.node.step(input)?;
        self.carry_out(effects);
        Ok(())
    }

    fn carry_out(&mut self, effects: Vec<Effect>) {
        self.gauges.is_leading.store(self.node.leading_term().is_some(), Relaxed);
        let mut writes = Vec::new();
        for effect in effects {
            match effect {
                Effect::Send(target, message) => self.links.send(target, &message),
                Effect::Probe(address) => self.links.probe(address),
                Effect::Disconnect(reason) => self.links.disconnect(&reason),
                Effect::Write(write) => writes.push(write),
                Effect::Publish(image, delta) => {
                    self.links.on_image(image.clone());
                    let mut outlet = self.outlet.lock().expect("a panic aborts");
                    self.gauges.on_publish(&outlet.image, &image, &delta);
                    outlet.image = image.clone();
                    if let Some(publish) = &mut outlet.publish {
                        publish(image, delta);
                    }
                }
                Effect::Answer { token, outcome } => {
                    self.promises.remove(&token).expect("a request is answered once").keep(outcome);
                }
                Effect::Reached(milestone) => (self.report)(Ok(milestone)),
            }
        }
        self.disk.write(writes);
    }
}
