//! The metadata quorum: runs the controller on a thread of its own, over a log that Raft commits.
//!
//! - A change is synced to disk, then published, then answered.
//! - Commands that wait together share one sync.
//! - The only voter needs no timer, so the thread sleeps until a command arrives.
//! - A failed write or sync ends the process: what the disk then holds is unknown, and a retry could hide a loss.

mod driver;
mod error;
mod journal;
mod store;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::thread::{self, JoinHandle};

use kafka_protocol::ResponseError;

use driver::Driver;
pub use error::QuorumError;

use crate::config::BrokerConfig;
use crate::controller::{Command, Outcome};
use crate::metadata::{Delta, Endpoint, Image};
use crate::protocol::ApiError;
use crate::types::DirectoryId;

/// How many commands may wait for the controller.
const QUEUE_MAX_COMMANDS: usize = 1024;

/// How many commands share a sync. It bounds how long the first of them waits for the others to be decided.
const BATCH_MAX_COMMANDS: usize = 256;

/// Receives each new image, on the quorum's thread.
pub type Publish = Box<dyn FnMut(Arc<Image>, Delta) + Send>;

/// Receives the answer to one command: on the quorum's thread, or inside `submit` if the command is turned away.
pub type Reply = Box<dyn FnOnce(Result<Outcome, ApiError>) + Send>;

enum Message {
    Command(Submission),
    Stop,
}

/// A command and the promise to answer it, which is kept even if the command is dropped undecided.
struct Submission {
    parts: Option<(Command, Reply)>,
}

impl Submission {
    fn refuse(&mut self, message: &'static str) {
        if let Some((_, reply)) = self.parts.take() {
            // Clients retry on this code, and nothing was changed.
            reply(Err(ApiError::new(ResponseError::RequestTimedOut, message)));
        }
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        self.refuse("The broker is shutting down.");
    }
}

/// The running quorum.
pub struct Quorum {
    handle: QuorumHandle,
    thread: JoinHandle<()>,
}

/// The way to the controller, from any thread.
#[derive(Clone)]
pub struct QuorumHandle {
    queue: SyncSender<Message>,
}

impl Quorum {
    /// Opens the log in `folder`, or founds a cluster there, and registers this broker.
    ///
    /// The image that it returns includes the registration. Every later one goes to `publish`.
    /// The caller must hold the lock of the folder's parent.
    pub fn start(
        config: Arc<BrokerConfig>,
        folder: &Path,
        cluster_id: String,
        directory: DirectoryId,
        endpoints: Vec<Endpoint>,
        publish: Publish,
    ) -> Result<(Quorum, Arc<Image>), QuorumError> {
        let driver = Driver::start(config, folder, cluster_id, directory, endpoints)?;
        let image = driver.image();
        let (queue, messages) = mpsc::sync_channel(QUEUE_MAX_COMMANDS);
        let run = move || {
            if let Err(error) = serve(driver, &messages, publish) {
                tracing::error!("{error}. Stopping, because changes to the metadata can no longer be made safely");
                std::process::exit(1);
            }
        };
        let thread = thread::Builder::new().name("quorum".to_owned()).spawn(run).map_err(QuorumError::Thread)?;
        Ok((Quorum { handle: QuorumHandle { queue }, thread }, image))
    }

    pub fn handle(&self) -> QuorumHandle {
        self.handle.clone()
    }

    /// Answers the commands that were already submitted, and ends the thread. Later commands are refused.
    pub fn stop(self) {
        // The thread is gone only if it panicked, and joining it reports that.
        let _ = self.handle.queue.send(Message::Stop);
        if let Err(panic) = self.thread.join() {
            std::panic::resume_unwind(panic);
        }
    }
}

impl QuorumHandle {
    /// Queues a command without blocking. `reply` is called exactly once.
    ///
    /// On success, the change has been published on this node. `RequestTimedOut` means that the outcome is unknown:
    /// the change may still be made. Any other error is a refusal, and nothing changed.
    pub fn submit(&self, command: Command, reply: Reply) {
        let message = Message::Command(Submission { parts: Some((command, reply)) });
        if let Err(TrySendError::Full(Message::Command(mut submission))) = self.queue.try_send(message) {
            submission.refuse("Too many changes to the metadata are waiting. Try again.");
        }
    }
}

fn serve(mut driver: Driver, messages: &Receiver<Message>, mut publish: Publish) -> Result<(), QuorumError> {
    let mut is_stopping = false;
    while !is_stopping {
        driver.snapshot_if_due()?;
        let Ok(first) = messages.recv() else { break };
        let (mut commands, mut replies) = (Vec::new(), Vec::new());
        for message in [first].into_iter().chain(messages.try_iter()).take(BATCH_MAX_COMMANDS) {
            match message {
                Message::Command(mut submission) => {
                    let (command, reply) = submission.parts.take().expect("a queued command is unanswered");
                    commands.push(command);
                    replies.push(reply);
                }
                Message::Stop => is_stopping = true,
            }
        }

        let outcomes = driver.propose(commands);
        if let Some(delta) = driver.commit()? {
            publish(driver.image(), delta);
        }
        for (reply, outcome) in replies.into_iter().zip(outcomes) {
            reply(outcome);
        }
    }
    Ok(())
}
