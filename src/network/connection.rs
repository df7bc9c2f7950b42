//! One client's connection.
//!
//! - On a SASL listener, nothing is served before a login, or after its session has run out.
//! - Replies leave in the order of the requests.
//! - Produces overlap: each is handed to its owners, whole, before the next is looked at.
//! - Any other request waits until those before it are answered, and holds back those after it.
//! - Nothing is read while the client is not taking its replies, or is waiting out a quota.
//! - A peer is served even while lanes are full or the node is stopping, because produces wait for its fetches.
//!   Its next request ends the wait of the one before.

use std::cell::Cell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_lite::FutureExt;

use super::frames::Frames;
use super::login::{self, Lease, Wire};
use super::throttle::{self, Mute};
use super::vitals::Vitals;
use super::watchdog::Activity;
use super::{Close, Network, sender};
use crate::api::produce::{self, PendingProduce};
use crate::api::{self, FetchSessions, Output, Refusal};
use crate::config::Listener;
use crate::log::Piece;
use crate::log::pause::Credit;
use crate::logging;
use crate::metrics::{self, Kind, Meter, Phase, Unsent};
use crate::protocol::RequestHead;
use crate::quota::Allowance;
use crate::runtime::{self, lanes};
use crate::security::Principal;
use crate::security::sasl::{Server, Session};
use crate::shard::Shard;
use crate::transport::Stream;

/// The most produces of one connection that may wait for their writes or replicas.
const PRODUCES_MAX: usize = 64;

pub struct Connection {
    shard: &'static Shard,
    network: &'static Network,
    socket: Stream,
    peer: SocketAddr,
    listener: &'static Listener,
    principal: Principal,
    lease: Option<Box<Lease>>,
    activity: Rc<Activity>,
    vitals: Vitals,
    frames: Frames,
    /// What a peer sent while its last request was waiting.
    read_ahead: Option<Result<Bytes, Close>>,
    produces: VecDeque<PendingProduce>,
    output: Output,
    unsent: Unsent,
    sessions: FetchSessions,
    mute: Mute,
    credit: Credit,
    /// Cleared when a send fails. What the client sent before it left is still stored, as `acks=0` expects.
    is_heard: bool,
}

impl Connection {
    pub fn new(
        shard: &'static Shard,
        socket: Stream,
        peer: SocketAddr,
        listener: &'static Listener,
        principal: Principal,
        activity: Rc<Activity>,
    ) -> Self {
        Self {
            shard,
            network: Network::current(),
            vitals: Vitals::new(&socket, peer, listener),
            socket,
            peer,
            listener,
            principal,
            lease: None,
            activity,
            frames: Frames::default(),
            read_ahead: None,
            produces: VecDeque::new(),
            output: Output::new(shard.node.memory.replies),
            unsent: Unsent::default(),
            sessions: FetchSessions::default(),
            mute: Mute::default(),
            credit: Credit::default(),
            is_heard: true,
        }
    }

    pub async fn run(self) -> Close {
        let (billing, activity) = (&self.shard.billing, self.activity.clone());
        let mut serving = pin!(self.serve());
        poll_fn(|context| {
            billing.pass_to(activity.allowance.borrow().as_ref());
            let polled = metrics::during(Phase::Network, || serving.as_mut().poll(context));
            billing.pass_to(None);
            polled
        })
        .await
    }

    async fn serve(mut self) -> Close {
        if self.listener.protocol.has_sasl()
            && let Err(reason) = Box::pin(self.log_in(None)).await
        {
            return reason;
        }
        loop {
            if let Err(reason) = self.serve_next().await {
                // The requests before the bad one, or before a half close, still get their answers.
                let _ = poll_fn(|context| self.poll_answered(context)).await;
                return reason;
            }
            runtime::yield_if_needed().await;
        }
    }

    async fn log_in(&mut self, renewal: Option<(Session, Bytes)>) -> Result<(), Close> {
        let renewal_began_ms = renewal.is_some().then(|| runtime::now().monotonic_ms);
        poll_fn(|context| self.poll_answered(context)).await?;
        let (shard, place) = (self.shard, (self.listener.name.as_str(), self.peer));
        let session = login::run(self, shard, place, renewal).await?;
        self.principal = session.principal.clone();
        self.lease = Lease::begin(session, renewal_began_ms);
        self.activity.touch();
        Ok(())
    }

    async fn serve_next(&mut self) -> Result<(), Close> {
        let frame = poll_fn(|context| self.poll_frame(context)).await?;
        let head = RequestHead::parse(&frame).map_err(Refusal::from)?;
        let (client_id, size_bytes) = (head.client_id.as_deref().unwrap_or_default(), frame.len());
        tracing::debug!(
            target: logging::REQUESTS,
            "{} v{} of {size_bytes} bytes, correlation id {}, from {client_id:?} at {}",
            api::request_name(head.api_key), head.version, head.correlation_id, self.peer
        );
        if let Some(lease) = &self.lease
            && let Some(session) = lease.admit(&head, &self.listener.name)?
        {
            // It may wait long for the produces before it, and must not keep its neighbours' memory meanwhile.
            let handshake = api::detached(frame);
            drop(head);
            return Box::pin(self.log_in(Some((session, handshake)))).await;
        }
        let allowance = throttle::allowance_of(self.shard, &self.activity, &self.principal, client_id);
        let read_at_us = self.activity.read_at_us.get();
        self.vitals.on_request(self.shard, &self.socket, &self.principal, &head, self.activity.last_ms.get());
        if api::is_produce(&head) {
            self.start_produce(head, frame, read_at_us, allowance).await
        } else {
            self.answer(head, frame, read_at_us, allowance).await
        }
    }

    /// Hands a produce to its owners. Its reply is sent while later requests are served.
    async fn start_produce(
        &mut self,
        head: RequestHead,
        frame: Bytes,
        read_at_us: u64,
        allowance: Option<Arc<Allowance>>,
    ) -> Result<(), Close> {
        self.activity.is_peer.set(false);
        let (shard, principal, size_bytes) = (self.shard, self.principal.clone(), frame.len());
        if !shard.node.storage.admits(&mut self.credit, size_bytes) {
            let mut room = Box::pin(shard.node.storage.page_cache_room());
            self.keep_replying(|context| room.as_mut().poll(context)).await?;
        }
        let mut starting = pin!(produce::start(shard, head, frame, read_at_us, &principal, self.peer));
        // The memory that it waits for may be held by the produces before it, until they are answered.
        let started = self.keep_replying(|context| metrics::during(Phase::Check, || starting.as_mut().poll(context)));
        let mut pending = started.await??;
        if let Some(allowance) = allowance {
            // As on Apache, a produce that gets no answer is delayed only for its bytes.
            let for_time_ms = shard.billing.pass_to(Some(&allowance)) * u64::from(pending.is_answered());
            let delay_ms = allowance.spend_produced(size_bytes, runtime::now().monotonic_ms).max(for_time_ms);
            pending.throttle(delay_ms);
            self.mute.start(delay_ms);
        }
        self.vitals.batches.add(&pending.batches);
        self.frames.has_produced |= pending.batches.count > 0;
        self.produces.push_back(pending);
        self.network.unanswered_produces.update(|count| count + 1);
        Ok(())
    }

    /// Waits for `work`, and meanwhile sends the replies that become ready.
    fn keep_replying<T>(
        &mut self,
        mut work: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> impl Future<Output = Result<T, Close>> {
        poll_fn(move |context| {
            if let Poll::Ready(done) = work(context) {
                return Poll::Ready(Ok(done));
            }
            ready!(self.poll_replies(context))?;
            Poll::Pending
        })
    }

    /// Answers any request but a produce, after all that came before it.
    async fn answer(
        &mut self,
        head: RequestHead,
        frame: Bytes,
        read_at_us: u64,
        allowance: Option<Arc<Allowance>>,
    ) -> Result<(), Close> {
        let RequestHead { api_key, version, .. } = head;
        let request = api::Request::detach(head, frame);
        poll_fn(|context| self.poll_answered(context)).await?;
        let mut context = api::Context::new(self.shard, &request, self.peer, self.listener, &self.principal);
        context.allowance = allowance.filter(|_| !context.is_peer);
        if !self.activity.is_peer.replace(context.is_peer) && context.is_peer {
            self.socket.socket().resend_promptly();
        }
        let Self { shard, socket, activity, frames, read_ahead, sessions, output, .. } = self;
        let is_hurried = Cell::new(false);
        let listen = poll_fn(|waker| {
            if context.is_peer && read_ahead.is_none() {
                *read_ahead = Some(ready!(frames.poll_next(waker, socket, &shard.node.memory, activity)));
                is_hurried.set(true);
                waker.waker().wake_by_ref();
            }
            Poll::Pending
        });
        let mut meter = Meter::begin(Kind::new(api_key, context.is_peer), version, read_at_us);
        meter.handle(pin!(api::answer(&context, request, sessions, &is_hurried, output))).or(listen).await?;
        self.unsent.push(meter);
        self.mute.start(context.delay_ms.get());
        self.activity.touch();
        Ok(())
    }

    fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Result<Bytes, Close>> {
        ready!(self.poll_replies(context))?;
        if self.produces.len() >= PRODUCES_MAX {
            return Poll::Pending;
        }
        if let Some(frame) = self.read_ahead.take() {
            return Poll::Ready(frame);
        }
        if !self.activity.is_peer.get() {
            if self.network.stopping.get() {
                return Poll::Pending;
            }
            ready!(self.mute.poll_over(context, self.shard, &self.socket, &mut self.frames, &self.activity))?;
            ready!(lanes::poll_room(context));
        }
        self.frames.poll_next(context, &mut self.socket, &self.shard.node.memory, &self.activity)
    }

    /// Ready when every request so far has been answered.
    fn poll_answered(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Close>> {
        ready!(self.poll_replies(context))?;
        if self.produces.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    /// Ready when every reply that can be sent now has been.
    fn poll_replies(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Close>> {
        while self.produces.front_mut().is_some_and(|produce| produce.poll_written(context).is_ready()) {
            let produce = self.produces.pop_front().expect("it was just seen");
            self.network.unanswered_produces.update(|count| count - 1);
            let answered = produce.answer(self.shard, self.listener, &mut self.output);
            if let Err(refusal) = answered.map(|meter| self.unsent.push(meter)) {
                // A later reply must not be taken for this one's.
                self.abandon_produces();
                return Poll::Ready(Err(refusal.into()));
            }
        }
        let pieces = self.output.pieces();
        if self.is_heard {
            match ready!(sender::poll_send(context, &mut self.socket, pieces, &self.activity)) {
                Err(Close::Left) => self.is_heard = false,
                sent => {
                    self.unsent.clear();
                    return Poll::Ready(sent);
                }
            }
        }
        pieces.clear();
        self.unsent.clear();
        Poll::Ready(Ok(()))
    }

    /// Gives up the replies. The writes belong to the partitions' shards, and go on.
    fn abandon_produces(&mut self) {
        self.network.unanswered_produces.update(|count| count - self.produces.len());
        self.produces.clear();
    }
}

impl Wire for Connection {
    async fn receive(&mut self, server: &Server) -> Result<Bytes, Close> {
        // Only a renewal has a lease, and its frames may have been read already.
        if self.lease.is_none() {
            return login::receive_from_stranger(&mut self.socket, server).await;
        }
        let frame = poll_fn(|context| self.poll_frame(context)).await?;
        server.check_size((frame.len() as u32).to_be_bytes())?;
        Ok(frame)
    }

    async fn send(&mut self, frame: Bytes) -> Result<(), Close> {
        self.output.pieces().extend((!frame.is_empty()).then_some(Piece::Memory(frame)));
        poll_fn(|context| self.poll_answered(context)).await
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.shard.observer().on_hang_up(self.peer, runtime::now().wall_ms);
        self.vitals.report(self.shard, &self.socket, &self.principal, runtime::now().monotonic_ms);
        self.abandon_produces();
    }
}
