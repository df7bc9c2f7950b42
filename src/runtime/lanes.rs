//! Messages between shards, and from other threads to a shard.
//!
//! - A shard runs its messages in the order in which they were sent.
//! - Sending never waits. A lane's bound holds because connections stop reading while one is full.
//! - A shard rings another's doorbell once per pass of its event loop, not once per message.

use std::cell::{Cell, OnceCell, RefCell};
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, Waker};

use slab::Slab;

use super::{Notify, Socket};

/// A shard's number, from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardId(pub u16);

impl ShardId {
    pub const FIRST: Self = Self(0);

    pub fn index(self) -> usize {
        usize::from(self.0)
    }
}

enum Message {
    /// Work, and the shard in whose lane it takes a slot.
    Run(Option<ShardId>, Box<dyn FnOnce() + Send>),
    Wake(usize),
}

/// Aligned so that two inboxes never share a cache line.
#[repr(align(128))]
struct Inbox {
    messages: Mutex<Vec<Message>>,
    has_messages: AtomicBool,
    /// A byte is on its way through the doorbell.
    rung: AtomicBool,
    /// glommio can wait only for sockets, so the doorbell is a pair of them.
    doorbell: UnixStream,
    /// The unread messages from each shard.
    lane_depths: Box<[AtomicUsize]>,
}

/// The inboxes of all shards. They last as long as the process.
pub struct Lanes {
    inboxes: Box<[Inbox]>,
    lane_capacity: usize,
}

/// The end of a doorbell at which its shard listens.
pub struct Doorbell(UnixStream);

/// What a shard's own thread keeps.
struct Port {
    lanes: &'static Lanes,
    shard: ShardId,
    wakers: RefCell<Slab<Waker>>,
    /// Shards that were sent something in this pass.
    to_ring: RefCell<Vec<ShardId>>,
    /// Shards whose lane from this one was seen full.
    full_lanes: RefCell<Vec<ShardId>>,
    room: Notify,
    pass_waker: RefCell<Option<Waker>>,
    pass_requested: Cell<bool>,
}

thread_local! {
    static PORT: OnceCell<&'static Port> = const { OnceCell::new() };
}

fn this_port() -> Option<&'static Port> {
    PORT.with(|port| port.get().copied())
}

fn port() -> &'static Port {
    this_port().expect("this runs on a shard")
}

impl Lanes {
    pub fn new(shards: usize, lane_capacity: usize) -> io::Result<(&'static Self, Vec<Doorbell>)> {
        let mut inboxes = Vec::new();
        let mut doorbells = Vec::new();
        for _ in 0..shards {
            let (doorbell, listening) = UnixStream::pair()?;
            listening.set_nonblocking(true)?;
            doorbells.push(Doorbell(listening));
            inboxes.push(Inbox {
                messages: Mutex::default(),
                has_messages: AtomicBool::new(false),
                rung: AtomicBool::new(false),
                doorbell,
                lane_depths: (0..shards).map(|_| AtomicUsize::new(0)).collect(),
            });
        }
        Ok((Box::leak(Box::new(Self { inboxes: inboxes.into(), lane_capacity })), doorbells))
    }

    pub fn shards(&self) -> impl ExactSizeIterator<Item = ShardId> + use<> {
        (0..self.inboxes.len() as u16).map(ShardId)
    }

    /// Makes the calling thread `shard`.
    pub fn attach(&'static self, shard: ShardId) {
        let port = Port {
            lanes: self,
            shard,
            wakers: RefCell::default(),
            to_ring: RefCell::default(),
            full_lanes: RefCell::default(),
            room: Notify::default(),
            pass_waker: RefCell::default(),
            pass_requested: Cell::new(false),
        };
        assert!(PORT.with(|cell| cell.set(Box::leak(Box::new(port))).is_ok()), "a thread is one shard");
    }

    /// Has `target` run `work`. Any thread may call this.
    pub fn send(&self, target: ShardId, work: impl FnOnce() + Send + 'static) {
        let source = this_port().inspect(|port| {
            let depth = self.depth(port.shard, target).fetch_add(1, SeqCst) + 1;
            let mut full_lanes = port.full_lanes.borrow_mut();
            if depth >= self.lane_capacity && !full_lanes.contains(&target) {
                full_lanes.push(target);
            }
        });
        self.deliver(target, Message::Run(source.map(|port| port.shard), Box::new(work)));
    }

    /// How many messages from shards `target` has yet to run.
    pub fn backlog(&self, target: ShardId) -> usize {
        self.shards().map(|source| self.depth(source, target).load(SeqCst)).sum()
    }

    fn depth(&self, source: ShardId, target: ShardId) -> &AtomicUsize {
        &self.inboxes[target.index()].lane_depths[source.index()]
    }

    fn deliver(&self, target: ShardId, message: Message) {
        let inbox = &self.inboxes[target.index()];
        {
            let mut messages = inbox.messages.lock().expect("a panic aborts");
            messages.push(message);
            inbox.has_messages.store(true, SeqCst);
        }
        let Some(port) = this_port() else { return inbox.ring() };
        let mut to_ring = port.to_ring.borrow_mut();
        if !to_ring.contains(&target) {
            to_ring.push(target);
        }
        request_pass();
    }
}

impl Inbox {
    fn ring(&self) {
        if self.has_messages.load(SeqCst) && !self.rung.swap(true, SeqCst) {
            // This fails only if the shard never started.
            let _ = (&self.doorbell).write(&[1]);
        }
    }
}

impl Port {
    fn ring_doorbells(&self) {
        for target in self.to_ring.borrow_mut().drain(..) {
            self.lanes.inboxes[target.index()].ring();
        }
    }

    fn run_messages(&self, inbox: &Inbox, taken: &mut Vec<Message>) {
        {
            let mut messages = inbox.messages.lock().expect("a panic aborts");
            std::mem::swap(&mut *messages, taken);
            inbox.has_messages.store(false, SeqCst);
        }
        for message in taken.drain(..) {
            match message {
                Message::Wake(key) => self.wake(key),
                Message::Run(None, work) => work(),
                Message::Run(Some(source), work) => {
                    if self.lanes.depth(source, self.shard).fetch_sub(1, SeqCst) == self.lanes.lane_capacity {
                        self.lanes.deliver(source, Message::Run(None, Box::new(|| port().room.wake_all())));
                    }
                    work();
                }
            }
        }
    }

    fn wake(&self, key: usize) {
        if let Some(waker) = self.wakers.borrow().get(key) {
            waker.wake_by_ref();
        }
    }
}

/// Runs this shard's messages, and then `end_of_pass`, whenever there are some or `request_pass` was called.
pub async fn serve(doorbell: Doorbell, mut end_of_pass: impl FnMut()) {
    let port = port();
    let inbox = &port.lanes.inboxes[port.shard.index()];
    let mut doorbell = Socket::new(doorbell.0.into());
    let mut taken = Vec::new();
    std::future::poll_fn(|context| {
        port.pass_waker.borrow_mut().get_or_insert_with(|| context.waker().clone());
        port.pass_requested.set(true);
        port.ring_doorbells();
        while let Poll::Ready(Ok(1..)) = doorbell.poll_read(context, &mut [0; 8]) {
            inbox.rung.store(false, SeqCst);
        }
        if inbox.has_messages.load(SeqCst) {
            port.run_messages(inbox, &mut taken);
        }
        end_of_pass();
        port.ring_doorbells();
        port.pass_requested.set(false);
        Poll::Pending
    })
    .await
}

/// Has `serve` run once the tasks that are ready now have had their turn.
pub fn request_pass() {
    let port = port();
    if !port.pass_requested.replace(true)
        && let Some(waker) = &*port.pass_waker.borrow()
    {
        waker.wake_by_ref();
    }
}

/// Ready when no lane out of this shard is full.
pub fn poll_room(context: &Context<'_>) -> Poll<()> {
    let port = port();
    let mut full_lanes = port.full_lanes.borrow_mut();
    full_lanes.retain(|target| port.lanes.depth(port.shard, *target).load(SeqCst) >= port.lanes.lane_capacity);
    if full_lanes.is_empty() {
        return Poll::Ready(());
    }
    port.room.register(context);
    Poll::Pending
}

/// A place at which a task of this shard can be woken from any thread. glommio's wakers stay on their own.
pub struct Waiter {
    port: &'static Port,
    key: usize,
}

/// Wakes the task at a [`Waiter`]. If that is gone, some other task may be woken for nothing.
#[derive(Clone, Copy)]
pub struct RemoteWaker {
    lanes: &'static Lanes,
    shard: ShardId,
    key: usize,
}

impl Default for Waiter {
    fn default() -> Self {
        let port = port();
        Self { port, key: port.wakers.borrow_mut().insert(Waker::noop().clone()) }
    }
}

impl Waiter {
    pub fn register(&self, context: &Context<'_>) {
        // Dropping a waker may drop its task, and so other waiters: do that outside the borrow.
        let _previous = std::mem::replace(&mut self.port.wakers.borrow_mut()[self.key], context.waker().clone());
    }

    pub fn remote(&self) -> RemoteWaker {
        RemoteWaker { lanes: self.port.lanes, shard: self.port.shard, key: self.key }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let _waker = self.port.wakers.borrow_mut().remove(self.key);
    }
}

impl RemoteWaker {
    pub fn wake(&self) {
        match this_port() {
            Some(port) if port.shard == self.shard => port.wake(self.key),
            _ => self.lanes.deliver(self.shard, Message::Wake(self.key)),
        }
    }
}
