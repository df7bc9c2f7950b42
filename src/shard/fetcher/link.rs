//! A stream's connection, which may live on another shard: it sends the fetches, and reads and checks the replies.

use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;
use std::time::Duration;

use futures_lite::FutureExt;

use crate::log::Copies;
use crate::metadata::Endpoint;
use crate::metrics::{self, Phase};
use crate::peer::fetch::{self, Answer, Ask, Session};
use crate::peer::{Connection, PeerError};
use crate::runtime::lanes::{RemoteWaker, ShardId, Waiter};
use crate::runtime::{self, oneshot};
use crate::shard::{Node, Shard};

/// How long the fetch after one that brought records may wait. If no more come, it brings their high watermark, without
/// which this replica could not show them if it came to lead too small an ISR.
pub const WATERMARK_WAIT_MS: u64 = 10;

/// Each answer with its records taken out and checked.
pub type Reply = Result<Vec<(Answer, Copies)>, PeerError>;

/// The stream's end. Dropping it closes the connection.
pub struct Link(Arc<Mailbox>);

#[derive(Default)]
struct Mailbox(Mutex<Mail>);

#[derive(Default)]
struct Mail {
    fetch: Option<(Vec<Ask>, oneshot::Sender<Reply>)>,
    is_hurried: bool,
    is_closed: bool,
    waker: Option<RemoteWaker>,
}

impl Link {
    pub fn open(shard: &'static Shard, host: ShardId, endpoint: Endpoint) -> Self {
        let mailbox = Arc::new(Mailbox::default());
        let shared = mailbox.clone();
        shard.tell(host, move |host| {
            runtime::run_now(async move {
                let waiter = Waiter::default();
                shared.lock().waker = Some(waiter.remote());
                let closed = shared.wait(&waiter, |mail| mail.is_closed.then_some(()));
                metrics::in_phase(Phase::Replicate, closed.or(serve(host.node, &endpoint, &shared, &waiter))).await;
            });
        });
        Self(mailbox)
    }

    /// Sends the next fetch of the connection's session. After an error, the link is of no use.
    pub fn fetch(&self, asks: Vec<Ask>) -> impl Future<Output = Reply> + use<> {
        let (sender, receiver) = oneshot::channel();
        self.0.post(|mail| (mail.fetch, mail.is_hurried) = (Some((asks, sender)), false));
        async { receiver.await.unwrap_or(Err(PeerError::Closed)) }
    }

    /// Has the leader answer the present fetch without waiting for records.
    pub fn hurry(&self) {
        self.0.post(|mail| mail.is_hurried = true);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.0.post(|mail| mail.is_closed = true);
    }
}

impl Mailbox {
    fn lock(&self) -> MutexGuard<'_, Mail> {
        self.0.lock().expect("a panic aborts")
    }

    fn post(&self, write: impl FnOnce(&mut Mail)) {
        let mut mail = self.lock();
        write(&mut mail);
        mail.waker.iter().for_each(RemoteWaker::wake);
    }

    async fn wait<T>(&self, waiter: &Waiter, take: impl Fn(&mut Mail) -> Option<T>) -> T {
        poll_fn(|context| {
            waiter.register(context);
            take(&mut self.lock()).map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

async fn serve(node: &'static Node, endpoint: &Endpoint, mailbox: &Mailbox, waiter: &Waiter) {
    let next_fetch = || mailbox.wait(waiter, |mail| mail.fetch.take());
    let mut connection = match Connection::open(endpoint, &node.config, node.memory.from_peers).await {
        Ok(connection) => connection,
        Err(error) => return next_fetch().await.1.send(Err(error)),
    };
    let replication = &node.config.replication;
    let (mut session, mut had_records) = (Session::default(), false);
    loop {
        let (asks, asker) = next_fetch().await;
        // An operator who asks for full fetches would not get them with a short wait.
        let is_short = had_records && replication.fetch_min_bytes <= 1;
        let wait_ms = replication.fetch_wait_max_ms.min(if is_short { WATERMARK_WAIT_MS } else { u64::MAX });
        let request = session.request(&node.config, node.broker_epoch, wait_ms, &asks);
        let wait = Duration::from_millis(wait_ms);
        let hurried = mailbox.wait(waiter, |mail| mail.is_hurried.then_some(()));
        let reply = connection.call(&request, fetch::VERSION, wait, hurried).await;
        let answers;
        (session, answers) = match reply.and_then(|reply| session.read_reply(reply)) {
            Ok(read) => read,
            Err(error) => return asker.send(Err(error)),
        };
        had_records = answers.iter().any(|answer| !answer.records.is_empty());
        let mut checked = Vec::with_capacity(answers.len());
        for mut answer in answers {
            let copies = Copies::check(std::mem::take(&mut answer.records));
            checked.push((answer, copies));
            runtime::yield_if_needed().await;
        }
        asker.send(Ok(checked));
    }
}
