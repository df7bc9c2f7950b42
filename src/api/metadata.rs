//! Metadata: the brokers, and who leads each partition. It may create the topics that it is asked about.
//!
//! A topic is answered once however often it is named, so no answer is larger than the image plus the request.

use std::ops::RangeInclusive;

use indexmap::IndexSet;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{BrokerId, MetadataRequest, MetadataResponse, TopicName};
use uuid::Uuid;

use super::admin::{self, broker_ids, operations_if, text};
use super::reach::{self, Reach};
use super::{Context, Named, commands, coordinators};
use crate::controller::{Command, NewTopic, REQUEST_PARTITIONS_MAX};
use crate::doctor::Client;
use crate::group::OFFSETS_TOPIC;
use crate::metadata::{Broker, Endpoint, Image, Partition, Topic, check_topic_name, is_internal_topic};
use crate::runtime::{self, LogThrottle, Permit};
use crate::security::{Operation, Resource};
use crate::transaction::STATE_TOPIC;
use crate::types::TopicId;

pub const VERSIONS: RangeInclusive<i16> = 0..=13;

/// Versions 10 and 11 have the field for a topic's id, but Apache refuses it there.
const FIRST_VERSION_WITH_IDS: i16 = 12;
const FIRST_VERSION_WITH_LISTENER_ERROR: i16 = 6;

const DENIED: ResponseError = ResponseError::TopicAuthorizationFailed;

/// How long the answer waits for new topics. Without a quorum, clients still need to hear of the others.
const CREATION_WAIT_MS: i32 = 2000;

/// How many missing topics of one request the doctor hears of.
const OBSERVED_TOPICS_MAX: usize = 8;

/// An answer with this few partitions is small enough to need no room among the replies.
const PROMPT_PARTITIONS_MAX: usize = 128;

thread_local! {
    /// A client asks again and again for a topic that could not be created.
    static FAILURES: LogThrottle = LogThrottle::default();
}

pub async fn handle(context: &Context, request: MetadataRequest) -> MetadataResponse {
    // Version 0 has no null, so there the empty list asks for everything.
    let asked = request.topics.filter(|topics| context.version > 0 || !topics.is_empty());
    let is_by_name = asked.iter().flatten().all(|topic| topic.topic_id.is_nil() && topic.name.is_some());
    let names: IndexSet<&TopicName> = asked.iter().flatten().filter_map(|topic| topic.name.as_ref()).collect();
    let may_create = request.allow_auto_topic_creation && context.config().auto_create_topics_enable;
    let mut names = Vec::from_iter(names.into_iter().filter(|_| is_by_name).map(|name| (name, Ok(()))));
    // Noted along with the rights, so that a topic that is deleted meanwhile does not come back without Create.
    let mut wanted = Vec::new();
    for (step, (name, authorized)) in names.iter_mut().enumerate() {
        let is_wanted = may_create && context.shard.view().image.topic(name).is_none();
        *authorized = authorize(context, name, is_wanted);
        wanted.extend((is_wanted && authorized.is_ok()).then_some(name.as_str()));
        runtime::yield_at_step(step).await;
    }
    if !wanted.is_empty() {
        create_missing(context, wanted).await;
    }

    let names_topics = !names.is_empty();
    if asked.as_ref().is_none_or(|asked| partitions_among(&context.image(), asked) > PROMPT_PARTITIONS_MAX) {
        context.room_for_reply().await;
    }
    let image = context.image();
    let is_old = context.version < FIRST_VERSION_WITH_LISTENER_ERROR;
    let reach = Reach::new(
        context,
        &image,
        if is_old { ResponseError::LeaderNotAvailable } else { ResponseError::ListenerNotFound },
    );
    let mut topics = match asked {
        None => {
            let visible = image.topics().filter(|topic| context.may(Operation::Describe, Resource::Topic(&topic.name)));
            visible.map(|topic| describe(&reach, topic)).collect()
        }
        Some(_) if is_by_name => names
            .into_iter()
            .map(|(name, authorized)| describe_by_name(&image, &reach, name.clone(), authorized))
            .collect(),
        Some(asked) => describe_by_ids(context, &reach, asked),
    };
    for topic in topics.iter_mut().filter(|topic| topic.error_code != DENIED.code()) {
        if let Some(name) = &topic.name {
            topic.topic_authorized_operations =
                operations_if(context, request.include_topic_authorized_operations, Resource::Topic(name));
        }
    }
    if names_topics {
        observe(context, &topics);
    }

    MetadataResponse::default()
        .with_brokers(reach::live_brokers(&image, &context.listener.name).map(describe_broker).collect())
        .with_cluster_id(Some(text(image.cluster_id())))
        .with_controller_id(reach::controller_id(context, &image))
        .with_topics(topics)
        .with_cluster_authorized_operations(operations_if(
            context,
            request.include_cluster_authorized_operations,
            Resource::Cluster,
        ))
}

fn partitions_among(image: &Image, asked: &[MetadataRequestTopic]) -> usize {
    let find = |topic: &MetadataRequestTopic| {
        image.topic_by_id(TopicId(topic.topic_id)).or_else(|| image.topic(topic.name.as_ref()?))
    };
    asked.iter().filter_map(find).map(|topic| topic.partitions.len()).sum()
}

fn authorize(context: &Context, name: &str, is_to_be_created: bool) -> Result<(), ResponseError> {
    context.authorize(Operation::Describe, Resource::Topic(name))?;
    if is_to_be_created {
        admin::authorize_topic_or_cluster(context, Operation::Create, name)?;
    }
    Ok(())
}

/// Tells the doctor of the first few names that are no topic's, and of a client that now knows where to go.
fn observe(context: &Context, topics: &[MetadataResponseTopic]) {
    let (now, client) = (runtime::now(), Client::new(&context.client_id, context.peer.ip()));
    let mut observer = context.shard.observer();
    let missing = topics.iter().filter(|topic| ![0, DENIED.code()].contains(&topic.error_code) && !topic.is_internal);
    for name in missing.filter_map(|topic| topic.name.as_ref()).take(OBSERVED_TOPICS_MAX) {
        observer.on_missing_topic(now, &client, name);
    }
    if topics.iter().flat_map(|topic| &topic.partitions).any(|partition| partition.error_code == 0) {
        observer.on_directions(now, client, &context.listener.name);
    }
}

/// Waits for the new topics, which saves the client a retry. One that cannot be created stays unknown, as on Apache.
///
/// It asks for no right, since a coordinator's topic is the broker's own business.
pub(super) async fn create_missing<'a>(context: &Context, names: impl IntoIterator<Item = &'a str>) {
    let image = context.image();
    let mut places = Vec::new();
    // Internal topics need the shape and settings that their coordinators give them.
    let mut shape = |name: &str| match name {
        OFFSETS_TOPIC => Some(coordinators::offsets_topic(&context.config().groups)),
        STATE_TOPIC => Some(super::transactions::state_topic(&context.config().transactions)),
        _ if is_internal_topic(name) || check_topic_name(name).is_err() => None,
        _ => {
            places.push(take_place(context, &image, name).filter(|_| charge(context))?);
            Some(NewTopic { name: name.to_owned(), ..NewTopic::default() })
        }
    };
    // The rest are created when the client asks again.
    let topics_max = REQUEST_PARTITIONS_MAX / context.config().num_partitions.max(1).unsigned_abs() as usize;
    let missing = names.into_iter().filter(|name| image.topic(name).is_none());
    let topics = missing.filter_map(|name| Some((name, Ok(shape(name)?)))).take(topics_max.max(1));

    let command = |topics| Command::CreateTopics { topics, validate_only: false };
    for (name, result) in commands::submit_topics(context, CREATION_WAIT_MS, topics, command).await {
        match result {
            Ok(topic) => admin::log_created(&topic),
            Err(error) if error.kind == ResponseError::TopicAlreadyExists => {}
            Err(error) => complain(name, format_args!("{}", error.message.unwrap_or_default())),
        }
    }
}

/// Counts a topic that is about to be created, unless that would take the room that is kept for deliberate ones.
fn take_place(context: &Context, image: &Image, name: &str) -> Option<Permit> {
    let (under_way, partitions) = (context.shard.node.first_uses, context.config().num_partitions.unsigned_abs());
    let (count, limit) = (image.partition_count(), under_way.limit_bytes());
    if count + partitions as usize > limit {
        let advice = "delete unused topics, create this one explicitly, or raise ringway.auto.create.max.partitions";
        complain(name, format_args!("the cluster has {count} partitions, and may reach {limit} this way; {advice}"));
        return None;
    }
    under_way.try_reserve_sparing(partitions as usize, count)
}

fn complain(name: &str, cause: std::fmt::Arguments<'_>) {
    if let Some(suppressed) = FAILURES.with(|throttle| throttle.admit(runtime::now().monotonic_ms)) {
        tracing::warn!("cannot create topic {name} on first use: {cause}{suppressed}");
    }
}

/// Counts one topic against `controller_mutation_rate`. A client in debt gets none, but its answer is not delayed.
fn charge(context: &Context) -> bool {
    let partitions = context.config().num_partitions.unsigned_abs() as usize;
    context
        .allowance
        .as_ref()
        .is_none_or(|it| it.spend_mutations(partitions, true, runtime::now().monotonic_ms).is_ok())
}

fn describe_by_name(
    image: &Image,
    reach: &Reach,
    name: TopicName,
    authorized: Result<(), ResponseError>,
) -> MetadataResponseTopic {
    if let Err(error) = authorized {
        return MetadataResponseTopic::default().with_error_code(error.code()).with_name(Some(name));
    }
    match image.topic(&name) {
        Some(topic) => describe(reach, topic),
        None => MetadataResponseTopic::default()
            .with_error_code(admin::missing_topic(&name).code())
            .with_is_internal(is_internal_topic(&name))
            .with_name(Some(name)),
    }
}

/// As on Apache, once a request gives any id, its names are ignored.
fn describe_by_ids(context: &Context, reach: &Reach, asked: Vec<MetadataRequestTopic>) -> Vec<MetadataResponseTopic> {
    let refused =
        |id, error: ResponseError| MetadataResponseTopic::default().with_topic_id(id).with_error_code(error.code());
    let ids: IndexSet<Uuid> = asked.iter().map(|topic| topic.topic_id).filter(|id| !id.is_nil()).collect();
    if context.version < FIRST_VERSION_WITH_IDS || ids.is_empty() {
        let refuse = |topic: MetadataRequestTopic| {
            refused(topic.topic_id, ResponseError::InvalidRequest).with_name(Some(topic.name.unwrap_or_default()))
        };
        return asked.into_iter().map(refuse).collect();
    }
    let view = context.shard.view();
    let describe_by_id = |id| match context.access().topic(&view, Operation::Describe, Named::ById(id)) {
        Ok(placed) => describe(reach, &placed.topic),
        Err(error) => refused(id, error).with_name(None),
    };
    ids.into_iter().map(describe_by_id).collect()
}

fn describe(reach: &Reach, topic: &Topic) -> MetadataResponseTopic {
    let partitions =
        topic.partitions.iter().zip(0..).map(|(partition, index)| describe_partition(reach, partition, index));
    MetadataResponseTopic::default()
        .with_name(Some(admin::name_of(topic)))
        .with_topic_id(topic.id.0)
        .with_is_internal(topic.is_internal)
        .with_partitions(partitions.collect())
}

fn describe_partition(reach: &Reach, partition: &Partition, index: i32) -> MetadataResponsePartition {
    let (error_code, leader) = reach.leader_of(partition);
    MetadataResponsePartition::default()
        .with_error_code(error_code)
        .with_partition_index(index)
        .with_leader_id(leader)
        .with_leader_epoch(partition.leader_epoch.0)
        .with_replica_nodes(broker_ids(&partition.replicas))
        .with_isr_nodes(broker_ids(&partition.isr))
        .with_offline_replicas(reach.offline_replicas(partition))
}

fn describe_broker((broker, endpoint): (&Broker, &Endpoint)) -> MetadataResponseBroker {
    MetadataResponseBroker::default()
        .with_node_id(BrokerId(broker.id.0))
        .with_host(text(&endpoint.host))
        .with_port(endpoint.port.into())
        .with_rack(broker.rack.as_deref().map(text))
}
