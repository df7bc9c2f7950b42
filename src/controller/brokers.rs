//! A broker's runs, and what each turn in them means for its partitions.
//!
//! - Only an active broker leads or is in an ISR. All its partitions change in one record when that ends.
//! - A broker that may have lost records stops counting as complete the moment that it registers again.

use kafka_protocol::ResponseError;

use super::change::{Changes, Loss};
use super::{Controller, Outcome};
use crate::metadata::{Broker, Partition, Record};
use crate::protocol::ApiError;
use crate::types::{BrokerEpoch, NodeId, PartitionId};

impl Controller<'_> {
    pub(super) fn register(&mut self, broker: Broker, clean_epoch: Option<BrokerEpoch>) -> Outcome {
        let (id, before) = (broker.id, self.image.broker(broker.id));
        if before.is_some_and(|before| before.incarnation == broker.incarnation) {
            return Outcome::Done;
        }
        let loss = match before {
            Some(before) if !before.directories.iter().all(|it| broker.directories.contains(it)) => Some(Loss::Disk),
            Some(before) if clean_epoch == Some(before.epoch) => None,
            _ => Some(Loss::Tail),
        };
        self.emit(Record::Broker(Broker { is_fenced: true, is_shutting_down: false, ..broker }));
        // Its `min.insync.replicas` may be the lowest, which bears on the eligible replicas of any partition.
        let is_affected = |partition: &Partition| partition.replicas.contains(&id) || !partition.eligible.is_empty();
        self.revise(is_affected, |draft| {
            draft.offline.retain(|node| *node != id);
            draft.withdraw(id, loss);
        });
        Outcome::Done
    }

    pub(super) fn unfence(&mut self, id: NodeId, epoch: BrokerEpoch) -> Result<Outcome, ApiError> {
        let broker = self.current_run(id, epoch)?;
        if broker.is_fenced && !broker.is_shutting_down {
            self.emit(Record::Broker(Broker { is_fenced: false, ..broker.clone() }));
            self.revise(|partition| partition.leader.is_none() && partition.replicas.contains(&id), |_| ());
        }
        Ok(Outcome::Done)
    }

    pub(super) fn fence(&mut self, id: NodeId, epoch: BrokerEpoch, is_for_good: bool) -> Result<Outcome, ApiError> {
        let broker = self.current_run(id, epoch)?;
        let fenced =
            Broker { is_fenced: true, is_shutting_down: broker.is_shutting_down || is_for_good, ..broker.clone() };
        if fenced != *broker {
            self.emit(Record::Broker(fenced));
            self.revise(|partition| partition.isr.contains(&id), |draft| draft.withdraw(id, None));
        }
        Ok(Outcome::Done)
    }

    /// Its replicas stay assigned to it, as on Apache, until they are moved or it returns.
    pub(super) fn unregister(&mut self, id: NodeId) -> Result<Outcome, ApiError> {
        if self.image.broker(id).is_none() {
            return Err(not_registered(id));
        }
        self.emit(Record::BrokerUnregistered(id));
        // Without the registration, nothing could show that it comes back with the same disks.
        self.revise(|partition| partition.replicas.contains(&id), |draft| draft.withdraw(id, Some(Loss::Disk)));
        Ok(Outcome::Done)
    }

    pub(super) fn fail_replicas(
        &mut self,
        id: NodeId,
        epoch: BrokerEpoch,
        partitions: &[PartitionId],
    ) -> Result<Outcome, ApiError> {
        self.current_run(id, epoch)?;
        let mut changes = Changes::new(&self.image);
        for &failed in partitions {
            if self.image.partition(failed).is_some_and(|partition| !partition.offline.contains(&id)) {
                changes.revise_one(&self.image, failed, |draft| {
                    draft.offline.push(id);
                    draft.withdraw(id, Some(Loss::Tail));
                });
            }
        }
        self.emit_changes(changes);
        Ok(Outcome::Done)
    }

    pub(super) fn note_losses(
        &mut self,
        id: NodeId,
        epoch: BrokerEpoch,
        losses: &[(PartitionId, Loss)],
    ) -> Result<Outcome, ApiError> {
        self.current_run(id, epoch)?;
        let mut changes = Changes::new(&self.image);
        for &(lost, loss) in losses {
            changes.revise_one(&self.image, lost, |draft| draft.withdraw(id, Some(loss)));
        }
        self.emit_changes(changes);
        Ok(Outcome::Done)
    }
}

pub(super) fn not_registered(id: NodeId) -> ApiError {
    ApiError::new(ResponseError::BrokerIdNotRegistered, format!("Broker {id} is not registered."))
}
