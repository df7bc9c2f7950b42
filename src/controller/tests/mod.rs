//! The controller's rules, and the images and deltas that its records give.

mod leadership;

use kafka_protocol::ResponseError::{self, *};
use uuid::Uuid;

use super::*;
use crate::metadata::{Delta, Overrides};
use crate::types::LeaderEpoch;

/// A controller whose records are committed at once.
struct Cluster {
    config: BrokerConfig,
    image: Image,
    history: Vec<Record>,
    delta: Delta,
    topics_drawn: u128,
}

impl Cluster {
    fn with_brokers(count: i32) -> Self {
        let (image, history, delta) = Default::default();
        let mut cluster = Cluster { config: BrokerConfig::default(), image, history, delta, topics_drawn: 0 };
        (1..=count).for_each(|id| cluster.register(id));
        cluster
    }

    fn run_all(&mut self, commands: Vec<Command>) -> Vec<Result<Outcome, ApiError>> {
        let mut draw = || {
            self.topics_drawn += 1;
            TopicId(Uuid::from_u128(self.topics_drawn))
        };
        let mut controller = Controller::new(self.image.clone(), &self.config, &mut draw);
        let decisions = commands.into_iter().map(|command| controller.decide(command));
        let (records, outcomes): (Vec<_>, Vec<_>) = decisions.map(|it| (it.records, it.outcome)).unzip();
        (self.image, self.delta) = self.image.apply(records.concat(), &self.config).unwrap();
        self.history.extend(records.concat());
        outcomes
    }

    fn run(&mut self, command: Command) -> Result<Vec<Result<TopicSummary, ResponseError>>, ResponseError> {
        match self.run_all(vec![command]).remove(0).map_err(|error| error.kind)? {
            Outcome::Topics(results) => Ok(results.into_iter().map(|it| it.map_err(|error| error.kind)).collect()),
            _ => Ok(Vec::new()),
        }
    }

    /// Begins a new run of a broker, and unfences it.
    fn register(&mut self, id: i32) {
        self.begin_run(Broker { id: NodeId(id), ..Broker::default() }, false);
        self.unfence(id);
    }

    fn begin_run(&mut self, broker: Broker, was_clean: bool) {
        let clean_epoch = self.image.broker(broker.id).map(|before| before.epoch).filter(|_| was_clean);
        let epoch = BrokerEpoch(self.history.len() as i64);
        let broker = Broker { epoch, incarnation: Uuid::from_u128(epoch.0 as u128), min_insync_replicas: 1, ..broker };
        self.run(Command::RegisterBroker { broker, clean_epoch }).unwrap();
    }

    fn epoch(&self, id: i32) -> BrokerEpoch {
        self.image.broker(NodeId(id)).unwrap().epoch
    }

    fn unfence(&mut self, id: i32) {
        self.run(Command::UnfenceBroker { broker: NodeId(id), broker_epoch: self.epoch(id) }).unwrap();
    }

    fn create(&mut self, topic: NewTopic) -> Result<Arc<Topic>, ResponseError> {
        let id = self.run(create(topic))?.remove(0)?.id;
        Ok(self.image.topic_by_id(id).unwrap().clone())
    }

    fn grow(&mut self, name: &str, count: i32, assignments: Option<Vec<Vec<NodeId>>>) -> Result<usize, ResponseError> {
        let topics = vec![Growth { name: name.into(), count, assignments }];
        Ok(self.run(Command::CreatePartitions { topics, validate_only: false })?.remove(0)?.partition_count)
    }

    fn change(&mut self, name: &str, key: &str, change: ConfigChange) -> Result<TopicSummary, ResponseError> {
        self.run(alter(name, key, change))?.remove(0)
    }
}

pub(crate) fn topic(name: &str, partitions: i32) -> NewTopic {
    NewTopic { name: name.into(), partitions: Some(partitions), ..NewTopic::default() }
}

pub(crate) fn create(topic: NewTopic) -> Command {
    Command::CreateTopics { topics: vec![topic], validate_only: false }
}

fn delete(name: &str) -> Command {
    Command::DeleteTopics(vec![TopicRef::Name(name.into())])
}

fn alter(name: &str, key: &str, change: ConfigChange) -> Command {
    let edit = ConfigEdit::Change(vec![(key.into(), change)]);
    Command::AlterTopicConfigs { topics: vec![TopicEdit { name: name.into(), edit }], validate_only: false }
}

fn placed(assignments: &[(i32, &[i32])]) -> NewTopic {
    let assignments = assignments.iter().map(|(index, ids)| (*index, ids.iter().copied().map(NodeId).collect()));
    NewTopic { name: "t".into(), assignments: assignments.collect(), ..NewTopic::default() }
}

fn configured(key: &str, value: Option<&str>) -> NewTopic {
    NewTopic { configs: vec![(key.into(), value.map(Into::into))], ..topic("t", 1) }
}

/// Any command but a registration, over so few names that they often clash.
pub(crate) fn random_command(random: &mut fastrand::Rng) -> Command {
    let name = random.choice(["a", "b", "c.d", "c_d"]).unwrap();
    match random.u8(..7) {
        0 | 1 => create(topic(name, random.i32(0..4))),
        2 => delete(name),
        3 => {
            let topics = vec![Growth { name: name.into(), count: random.i32(0..8), assignments: None }];
            Command::CreatePartitions { topics, validate_only: random.u8(..4) == 0 }
        }
        4 => alter(name, "retention.ms", ConfigChange::Set(random.i32(-2..3).to_string())),
        5 => alter(name, "retention.ms", ConfigChange::Delete),
        _ => Command::AllocateProducerIds,
    }
}

#[test]
fn an_impossible_topic_gets_apaches_code_and_leaves_no_record() {
    let replicated = |factor| NewTopic { replication_factor: Some(factor), ..topic("t", 1) };
    let cases = [
        (topic("a/b", 1), InvalidTopicException),
        (topic("__cluster_metadata", 1), InvalidRequest),
        (topic("t", 0), InvalidPartitions),
        (topic("t", i32::MIN), InvalidPartitions),
        (topic("t", i32::MAX), PolicyViolation),
        (replicated(0), InvalidReplicationFactor),
        (replicated(-2), InvalidReplicationFactor),
        (replicated(3), InvalidReplicationFactor),
        (placed(&[(0, &[])]), InvalidReplicaAssignment),
        (placed(&[(0, &[9])]), InvalidReplicaAssignment),
        (placed(&[(0, &[1, 1])]), InvalidReplicaAssignment),
        (placed(&[(0, &[1]), (0, &[1])]), InvalidReplicaAssignment),
        (placed(&[(0, &[1]), (2, &[1])]), InvalidReplicaAssignment),
        (placed(&[(0, &[1]), (1, &[1, 2])]), InvalidReplicaAssignment),
        (NewTopic { partitions: Some(1), ..placed(&[(0, &[1])]) }, InvalidRequest),
        (configured("no.such.key", Some("1")), InvalidConfig),
        (configured("retention.ms", None), InvalidConfig),
        (configured("retention.ms", Some(&format!("{}1", " ".repeat(40_000)))), InvalidConfig),
    ];
    let mut cluster = Cluster::with_brokers(2);
    let records_before = cluster.history.len();
    for (topic, code) in cases {
        assert_eq!(cluster.create(topic.clone()), Err(code), "{topic:?}");
    }
    assert_eq!(cluster.history.len(), records_before);
}

#[test]
fn a_name_and_its_lookalikes_are_taken_until_the_topic_is_deleted() {
    let mut cluster = Cluster::with_brokers(1);
    cluster.create(topic("a.b", 1)).unwrap();
    assert_eq!(cluster.create(topic("a.b", 1)), Err(TopicAlreadyExists));
    assert_eq!(cluster.create(topic("a_b", 1)), Err(InvalidTopicException));
    cluster.run(delete("a.b")).unwrap();
    assert!(cluster.create(topic("a_b", 1)).is_ok());
}

#[test]
fn leaders_take_turns_unless_the_client_chooses_them() {
    let mut cluster = Cluster::with_brokers(3);
    let leaders = |topic: Arc<Topic>| topic.partitions.iter().map(|it| it.leader.unwrap().0).collect::<Vec<_>>();
    assert_eq!(leaders(cluster.create(topic("a", 4)).unwrap()), [1, 2, 3, 1]);
    assert_eq!(leaders(cluster.create(topic("b", 1)).unwrap()), [2]);
    assert_eq!(leaders(cluster.create(placed(&[(1, &[1, 2]), (0, &[3, 1])])).unwrap()), [3, 1]);
}

#[test]
fn validating_answers_as_creating_would_and_changes_nothing() {
    let mut cluster = Cluster::with_brokers(1);
    let dry_run = Command::CreateTopics { topics: vec![topic("t", 3)], validate_only: true };
    assert_eq!(cluster.run(dry_run.clone()).unwrap().remove(0).unwrap().partition_count, 3);
    assert_eq!(cluster.image.topic("t"), None);

    cluster.run_all(vec![dry_run, create(topic("t", 1))]);
    assert_eq!(cluster.image.partition_count(), 1);
}

#[test]
fn a_topic_only_grows_and_only_onto_registered_brokers() {
    let mut cluster = Cluster::with_brokers(1);
    cluster.create(topic("t", 2)).unwrap();
    assert_eq!(cluster.grow("absent", 3, None), Err(UnknownTopicOrPartition));
    assert_eq!(cluster.grow("t", 2, None), Err(InvalidPartitions));
    assert_eq!(cluster.grow("t", i32::MIN, None), Err(InvalidPartitions));
    assert_eq!(cluster.grow("t", i32::MAX, None), Err(PolicyViolation));
    assert_eq!(cluster.grow("t", 4, Some(vec![vec![NodeId(1)]])), Err(InvalidReplicaAssignment));
    assert_eq!(cluster.grow("t", 3, Some(vec![vec![NodeId(9)]])), Err(InvalidReplicaAssignment));
    assert_eq!(cluster.grow("t", 3, Some(vec![vec![NodeId(1)]])), Ok(3));
}

#[test]
fn neither_one_request_nor_many_can_pass_the_limits_on_partitions() {
    let mut cluster = Cluster::with_brokers(1);
    let most = REQUEST_PARTITIONS_MAX as i32;
    let topics = vec![topic("a", most), topic("b", 1)];
    assert_eq!(cluster.run(Command::CreateTopics { topics, validate_only: false }), Err(PolicyViolation));

    for number in 0..CLUSTER_PARTITIONS_MAX / REQUEST_PARTITIONS_MAX {
        cluster.create(topic(&number.to_string(), most)).unwrap();
    }
    assert_eq!(cluster.create(topic("a", 1)), Err(PolicyViolation));
    assert_eq!(cluster.grow("0", most + 1, None), Err(PolicyViolation));
    cluster.run(delete("0")).unwrap();
    assert!(cluster.create(topic("a", 1)).is_ok());
}

#[test]
fn a_topic_given_by_both_name_and_id_is_not_deleted() {
    let mut cluster = Cluster::with_brokers(1);
    let id = cluster.create(topic("t", 1)).unwrap().id;
    let topics = vec![TopicRef::Name("t".into()), TopicRef::Id(id), TopicRef::Id(TopicId(Uuid::max()))];
    let refusals = vec![Err(InvalidRequest), Err(InvalidRequest), Err(UnknownTopicId)];
    assert_eq!(cluster.run(Command::DeleteTopics(topics)), Ok(refusals));
    assert!(cluster.image.topic("t").is_some());
}

#[test]
fn lists_are_edited_item_by_item_starting_from_the_default() {
    let mut cluster = Cluster::with_brokers(1);
    cluster.create(topic("t", 1)).unwrap();
    let mut policy =
        |change| cluster.change("t", "cleanup.policy", change).unwrap().overrides["cleanup.policy"].clone();
    assert_eq!(policy(ConfigChange::Append("compact,delete".into())), "delete,compact");
    assert_eq!(policy(ConfigChange::Subtract("delete".into())), "compact");
    assert_eq!(cluster.change("t", "cleanup.policy", ConfigChange::Append(String::new())), Err(InvalidConfig));
    assert_eq!(cluster.change("t", "segment.ms", ConfigChange::Append("1".into())), Err(InvalidConfig));
}

#[test]
fn replacing_the_overrides_returns_the_other_keys_to_their_defaults() {
    let mut cluster = Cluster::with_brokers(1);
    assert_eq!(cluster.create(configured("retention.ms", Some("-1"))).unwrap().config.retention_ms, None);
    let topics = vec![TopicEdit { name: "t".into(), edit: ConfigEdit::Replace(Overrides::new()) }];
    cluster.run(Command::AlterTopicConfigs { topics, validate_only: false }).unwrap();
    assert_eq!(cluster.image.topic("t").unwrap().config, cluster.config.topic_defaults);
}

#[test]
fn a_restart_starts_new_epochs_only_where_that_broker_leads() {
    let mut cluster = Cluster::with_brokers(2);
    let shared = cluster.create(topic("shared", 2)).unwrap().id;
    cluster.create(placed(&[(0, &[2, 1])])).unwrap();

    cluster.register(1);
    assert_eq!(cluster.delta.partitions, [(shared, vec![0])]);
    let partitions = &cluster.image.topic_by_id(shared).unwrap().partitions;
    assert_eq!([partitions[0].leader_epoch, partitions[1].leader_epoch], [LeaderEpoch(2), LeaderEpoch(0)]);
}

#[test]
fn a_follower_of_deltas_a_replay_and_a_snapshot_all_arrive_at_the_same_image() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut cluster = Cluster::with_brokers(1);
    let mut followed = std::collections::BTreeMap::new();
    for _ in 0..300 {
        let commands = (0..random.usize(1..6)).map(|_| random_command(&mut random)).collect();
        if random.u8(..10) == 0 {
            cluster.begin_run(Broker { id: NodeId(1), ..Broker::default() }, random.bool());
        } else if !cluster.image.broker(NodeId(1)).unwrap().is_active() {
            cluster.unfence(1);
        } else {
            cluster.run_all(commands);
        }

        for topic in &cluster.delta.deleted {
            assert_eq!(followed.remove(&topic.name).as_ref(), Some(topic));
        }
        for &id in cluster.delta.changed.iter().chain(cluster.delta.partitions.iter().map(|(id, _)| id)) {
            let topic = cluster.image.topic_by_id(id).unwrap();
            followed.insert(Arc::clone(&topic.name), Arc::clone(topic));
        }
        assert!(followed.values().eq(cluster.image.topics()));
        let rebuild = |records| Image::default().apply(records, &cluster.config).unwrap().0;
        assert_eq!(rebuild(cluster.image.to_records()), cluster.image);
    }
    assert_eq!(Image::default().apply(cluster.history, &cluster.config).unwrap().0, cluster.image);
}
