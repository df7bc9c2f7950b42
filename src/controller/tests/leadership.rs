//! Who leads and who may, as brokers come and go and partitions move.

use super::*;
use crate::metadata::Partition;
use crate::types::{DirectoryId, PartitionId};

fn ids(nodes: &[NodeId]) -> Vec<i32> {
    nodes.iter().map(|node| node.0).collect()
}

fn on_disk(id: i32, disk: u128) -> Broker {
    Broker { id: NodeId(id), directories: vec![DirectoryId(Uuid::from_u128(disk))], ..Broker::default() }
}

impl Cluster {
    /// Four brokers, and one partition on the first three.
    fn with_partition(min_isr: &str) -> Self {
        let mut cluster = Cluster::with_brokers(0);
        (1..=4).for_each(|id| cluster.restart(id, false));
        let configs = vec![("min.insync.replicas".into(), Some(min_isr.into()))];
        cluster.create(NewTopic { configs, ..placed(&[(0, &[1, 2, 3])]) }).unwrap();
        cluster
    }

    fn restart(&mut self, id: i32, was_clean: bool) {
        self.begin_run(on_disk(id, 1), was_clean);
        self.unfence(id);
    }

    fn fence(&mut self, brokers: &[i32]) {
        for &id in brokers {
            self.run(Command::FenceBroker { broker: NodeId(id), broker_epoch: self.epoch(id) }).unwrap();
        }
    }

    fn partition(&self) -> &Partition {
        &self.image.topic("t").unwrap().partitions[0]
    }

    fn partition_id(&self) -> PartitionId {
        PartitionId { topic: self.image.topic("t").unwrap().id, index: 0 }
    }

    /// The leader, the ISR and the eligible replicas.
    fn state(&self) -> (i32, Vec<i32>, Vec<i32>) {
        let partition = self.partition();
        (NodeId::to_wire(partition.leader), ids(&partition.isr), ids(&partition.eligible))
    }

    fn set_isr(&mut self, isr: &[i32]) {
        let Partition { leader, leader_epoch, partition_epoch, .. } = *self.partition();
        let isr = isr.iter().map(|id| (NodeId(*id), self.epoch(*id))).collect();
        let changes = vec![IsrChange { partition: self.partition_id(), leader_epoch, partition_epoch, isr }];
        let broker = leader.unwrap();
        self.run(Command::AlterPartitions { broker, broker_epoch: self.epoch(broker.0), changes }).unwrap();
    }

    fn run_on_partition(&mut self, command: Command) -> Result<(), ResponseError> {
        let Ok(Outcome::ByTopic(mut results)) = self.run_all(vec![command]).remove(0) else { panic!("by topic") };
        results.remove(0).1.remove(0).1.map_err(|error| error.kind)
    }

    fn elect(&mut self, is_unclean: bool) -> Result<(), ResponseError> {
        self.run_on_partition(Command::ElectLeaders { is_unclean, partitions: Some(vec![("t".into(), vec![(0, ())])]) })
    }

    fn reassign(&mut self, target: Option<&[i32]>) -> Result<(), ResponseError> {
        let moves = vec![("t".into(), vec![(0, target.map(|ids| ids.iter().copied().map(NodeId).collect()))])];
        self.run_on_partition(Command::Reassign { moves, may_change_factor: true })
    }
}

#[test]
fn a_replica_that_left_an_isr_below_the_minimum_may_lead_after_a_clean_stop() {
    let mut cluster = Cluster::with_partition("2");
    cluster.fence(&[3, 2, 1]);
    assert_eq!(cluster.state(), (-1, vec![], vec![1, 2]));
    cluster.restart(3, true);
    assert_eq!(cluster.partition().leader, None, "it left while the high watermark could still move");
    cluster.restart(2, true);
    assert_eq!(cluster.state(), (2, vec![2], vec![1]));
}

#[test]
fn a_replica_that_crashed_waits_while_a_complete_one_may_return() {
    let mut cluster = Cluster::with_partition("2");
    cluster.fence(&[3, 2, 1]);
    cluster.restart(1, false);
    assert_eq!(cluster.state(), (-1, vec![], vec![2]));
    cluster.restart(2, false);
    assert_eq!(cluster.state(), (1, vec![1], vec![]), "with none left, the last leader has lost least");
}

#[test]
fn a_leader_that_restarts_before_it_is_missed_gives_way() {
    let mut cluster = Cluster::with_partition("2");
    cluster.restart(1, false);
    assert_eq!(cluster.state(), (2, vec![2, 3], vec![]));
}

#[test]
fn an_empty_disk_leads_only_by_an_unclean_election() {
    let mut cluster = Cluster::with_partition("1");
    cluster.fence(&[3, 2, 1]);
    cluster.begin_run(on_disk(1, 2), true);
    assert_eq!(cluster.elect(true), Err(EligibleLeadersNotAvailable));
    cluster.unfence(1);
    assert_eq!(cluster.state(), (-1, vec![], vec![]));
    assert_eq!(cluster.elect(false), Err(PreferredLeaderNotAvailable));
    assert_eq!(cluster.elect(true), Ok(()));
    assert_eq!(cluster.state(), (1, vec![1], vec![]));
}

#[test]
fn a_replica_whose_log_is_gone_does_not_lead_though_it_stopped_cleanly() {
    let mut cluster = Cluster::with_partition("2");
    cluster.fence(&[3, 2, 1]);
    cluster.begin_run(on_disk(1, 1), true);
    let losses = vec![(cluster.partition_id(), Loss::Disk); 2];
    cluster.run(Command::ReportLosses { broker: NodeId(1), broker_epoch: cluster.epoch(1), losses }).unwrap();
    cluster.unfence(1);
    assert_eq!(cluster.state(), (-1, vec![], vec![2]));
    cluster.restart(2, false);
    assert_eq!(cluster.state(), (2, vec![2], vec![]));
}

#[test]
fn a_topics_new_settings_act_on_its_partitions_at_once() {
    let mut cluster = Cluster::with_partition("2");
    cluster.fence(&[3, 2]);
    cluster.change("t", "min.insync.replicas", ConfigChange::Set("1".into())).unwrap();
    assert_eq!(cluster.state(), (1, vec![1], vec![]));
    cluster.fence(&[1]);
    cluster.unfence(3);
    cluster.change("t", "unclean.leader.election.enable", ConfigChange::Set("true".into())).unwrap();
    assert_eq!(cluster.state(), (3, vec![3], vec![]));
}

#[test]
fn a_run_that_shut_down_or_was_replaced_cannot_be_unfenced() {
    let mut cluster = Cluster::with_partition("1");
    let (broker, broker_epoch) = (NodeId(1), cluster.epoch(1));
    cluster.run(Command::ShutDownBroker { broker, broker_epoch }).unwrap();
    cluster.unfence(1);
    assert!(cluster.image.broker(broker).unwrap().is_fenced);
    cluster.begin_run(on_disk(1, 1), true);
    assert_eq!(cluster.run(Command::UnfenceBroker { broker, broker_epoch }), Err(StaleBrokerEpoch));
}

#[test]
fn a_replica_in_a_failed_folder_stays_out_until_its_broker_restarts() {
    let mut cluster = Cluster::with_partition("1");
    let partitions = vec![cluster.partition_id(); 2];
    cluster.run(Command::FailReplicas { broker: NodeId(1), broker_epoch: cluster.epoch(1), partitions }).unwrap();
    cluster.set_isr(&[1, 2, 3]);
    assert_eq!(cluster.state(), (2, vec![2, 3], vec![]));
    cluster.restart(1, false);
    cluster.set_isr(&[1, 2, 3]);
    assert_eq!(cluster.elect(false), Ok(()));
    assert_eq!(cluster.state(), (1, vec![1, 2, 3], vec![]));
}

#[test]
fn a_move_ends_with_the_change_that_brings_its_last_replica_in_sync() {
    let mut cluster = Cluster::with_partition("1");
    cluster.reassign(Some(&[4, 2, 3])).unwrap();
    assert_eq!(ids(&cluster.partition().replicas), [4, 2, 3, 1]);
    cluster.set_isr(&[1, 2, 3, 4]);
    assert_eq!(cluster.state(), (4, vec![2, 3, 4], vec![]));
    assert_eq!(cluster.reassign(None), Err(NoReassignmentInProgress));
}

#[test]
fn a_move_away_from_dead_brokers_ends_with_the_election_of_its_target() {
    let mut cluster = Cluster::with_partition("2");
    cluster.fence(&[3, 2, 1]);
    cluster.reassign(Some(&[4])).unwrap();
    assert_eq!(cluster.elect(true), Ok(()));
    assert_eq!((cluster.state(), ids(&cluster.partition().replicas)), ((4, vec![4], vec![]), vec![4]));
    assert!(!cluster.partition().is_reassigning());
}

#[test]
fn cancelling_after_a_second_move_restores_the_first_replicas_unless_that_loses_records() {
    let mut cluster = Cluster::with_partition("1");
    cluster.restart(5, false);
    cluster.reassign(Some(&[1, 2, 4])).unwrap();
    cluster.reassign(Some(&[1, 2, 5])).unwrap();
    cluster.reassign(None).unwrap();
    assert_eq!(ids(&cluster.partition().replicas), [1, 2, 3]);

    cluster.reassign(Some(&[4, 5])).unwrap();
    cluster.set_isr(&[1, 4]);
    cluster.fence(&[1]);
    assert_eq!(cluster.reassign(None), Err(InvalidReplicaAssignment));
}

#[test]
fn new_partitions_span_the_racks_and_are_led_evenly_by_brokers_that_are_up() {
    let mut cluster = Cluster::with_brokers(0);
    let rack = |node: &NodeId| ["a", "a", "a", "b", "b", "c"][node.0 as usize];
    for id in (0..6).map(NodeId) {
        cluster.begin_run(Broker { id, rack: Some(rack(&id).into()), ..Broker::default() }, false);
        cluster.unfence(id.0);
    }
    cluster.fence(&[0]);
    let topic = cluster.create(NewTopic { replication_factor: Some(3), ..topic("t", 50) }).unwrap();
    for partition in topic.partitions.iter() {
        assert_eq!(partition.replicas.iter().map(rack).collect::<std::collections::BTreeSet<_>>().len(), 3);
        assert_eq!((partition.isr.len(), partition.leader), (3, Some(partition.replicas[0])));
    }
    assert!((1..6).all(|id| topic.partitions.iter().filter(|it| it.leader == Some(NodeId(id))).count() == 10));
    assert_eq!(cluster.create(NewTopic { name: "u".into(), ..placed(&[(0, &[0])]) }), Err(InvalidReplicaAssignment));
}

#[test]
fn a_brokers_own_dynamic_settings_win_over_the_clusters() {
    let mut cluster = Cluster::with_brokers(2);
    let mut set = |broker: Option<i32>, key: &str, value: &str| {
        let edit = ConfigEdit::Change(vec![(key.into(), ConfigChange::Set(value.into()))]);
        let brokers = vec![BrokerEdit { broker: broker.map(NodeId), edit }];
        let outcome = cluster.run_all(vec![Command::AlterBrokerConfigs { brokers, validate_only: false }]).remove(0);
        let Ok(Outcome::Each(mut results)) = outcome else { panic!("for each broker") };
        results.remove(0).map_err(|error| error.kind)
    };
    let key = "leader.replication.throttled.rate";
    assert_eq!([set(None, key, "5"), set(Some(1), key, " 7")], [Ok(()), Ok(())]);
    assert_eq!([set(None, key, "-1"), set(None, "node.id", "1")], [Err(InvalidRequest); 2]);
    assert_eq!(set(Some(9), key, "1"), Err(BrokerIdNotRegistered));
    assert_eq!(set(Some(2), key, "9"), Ok(()));
    assert_eq!(cluster.image.config().unwrap().replication.leader_throttled_rate, Some(7));
}
