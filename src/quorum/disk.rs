//! The thread that writes the metadata log, so that the one which ticks never waits for a disk.
//!
//! - Writes that wait together share one sync. Their number is bounded by the node, which counts the unsynced ones.
//! - A failed write or sync ends the node: what the disk then holds is unknown, and a retry could hide a loss.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread::{self, JoinHandle};

use super::driver::Event;
use super::journal::{FILE_NAME, Journal};
use super::{Input, QuorumError, Stored, Write, encode};

/// The metadata log, not yet in use.
pub(super) struct Log {
    folder: PathBuf,
    /// `None` until the first write creates it.
    journal: Option<Journal>,
}

pub(super) struct Disk {
    writes: Sender<Vec<Write>>,
    thread: JoinHandle<()>,
}

impl Log {
    /// Gives the frames too, all of which are then durable.
    pub fn open(folder: &Path) -> Result<(Self, Vec<Stored>), QuorumError> {
        let mut frames = Vec::new();
        let mut journal = Journal::open(folder, |payload| {
            // The checksum was right, so what cannot be decoded was written that way.
            frames.push(postcard::from_bytes(payload).map_err(|error| QuorumError::TooNew {
                path: folder.join(FILE_NAME),
                problem: format!("it holds a frame that this build cannot read ({error})"),
            })?);
            Ok(())
        })?;
        // A killed process leaves its unsynced frames in the page cache, and Raft will vouch for them.
        journal.as_mut().map(Journal::sync).transpose()?;
        Ok((Self { folder: folder.to_owned(), journal }, frames))
    }

    pub fn start(mut self, events: SyncSender<Event>) -> Result<Disk, QuorumError> {
        let (writes, queue) = mpsc::channel();
        let run = move || {
            if let Err(error) = self.serve(&queue, &events) {
                let _ = events.send(Event::Failed(error));
            }
        };
        let thread = thread::Builder::new().name("quorum-disk".to_owned()).spawn(run).map_err(QuorumError::Thread)?;
        Ok(Disk { writes, thread })
    }

    fn serve(&mut self, queue: &Receiver<Vec<Write>>, events: &SyncSender<Event>) -> Result<(), QuorumError> {
        while let Ok(first) = queue.recv() {
            let (mut payloads, mut replaces_all, mut sync) = (Vec::new(), false, None);
            for write in first.into_iter().chain(queue.try_iter().flatten()) {
                if write.replaces_all {
                    (payloads, replaces_all) = (Vec::new(), true);
                }
                payloads.extend(write.frames.iter().map(encode));
                sync = write.sync.or(sync);
            }
            match self.journal.as_mut().filter(|_| !replaces_all) {
                Some(journal) if sync.is_some() => journal.append(&payloads).and_then(|()| journal.sync())?,
                Some(journal) => journal.append(&payloads)?,
                None => self.journal = Some(Journal::create(&self.folder, &payloads)?),
            }
            if let Some(number) = sync {
                // Nobody listens once the node is stopping.
                let _ = events.send(Event::Input(Input::Synced(number)));
            }
        }
        Ok(())
    }
}

impl Disk {
    pub fn write(&self, writes: Vec<Write>) {
        if !writes.is_empty() {
            // If the thread has failed, its report is on the way.
            let _ = self.writes.send(writes);
        }
    }

    /// Waits for the writes that were asked for.
    pub fn finish(self) {
        drop(self.writes);
        self.thread.join().expect("the disk's thread does not panic");
    }
}
