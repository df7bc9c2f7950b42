//! How a consumer's session hears of changes to its partitions, and waits for them.

use std::future::poll_fn;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::Poll;

use crate::purgatory::Feed;
use crate::runtime::lanes::Waiter;
use crate::shard::{Consumer, Shard, View};

/// All that an answer depends on and no partition reports. When it changes, the whole session is read again.
pub struct Terms {
    consumer: Consumer,
    min_bytes: usize,
    view: Weak<View>,
    offline_folders: usize,
}

impl Terms {
    pub fn new(shard: &Shard, view: &Rc<View>, consumer: &Consumer, min_bytes: usize) -> Self {
        let offline_folders = shard.node.storage.disks().iter().filter(|disk| disk.folder.is_offline()).count();
        Self { consumer: consumer.clone(), min_bytes, view: Rc::downgrade(view), offline_folders }
    }
}

impl PartialEq for Terms {
    fn eq(&self, other: &Self) -> bool {
        self.view.ptr_eq(&other.view)
            && (&self.consumer, self.min_bytes, self.offline_folders)
                == (&other.consumer, other.min_bytes, other.offline_folders)
    }
}

pub struct Watch {
    pub terms: Terms,
    pub feed: Arc<Feed>,
    waiter: Waiter,
}

impl Watch {
    pub fn new(terms: Terms) -> Self {
        let waiter = Waiter::default();
        let waker = waiter.remote();
        Self { feed: Feed::new(terms.min_bytes, move || waker.wake()), terms, waiter }
    }

    /// Returns once the changes that the session has not looked at amount to `size_bytes`.
    pub async fn until_grown_by(&self, size_bytes: usize) {
        poll_fn(|context| {
            self.waiter.register(context);
            if self.feed.has(size_bytes) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}
