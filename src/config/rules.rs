//! The rules that span several of a node's keys, and the settings that Ringway refuses to ignore.
//!
//! Most keys without effect only warn. Those here are errors, because ignoring them would leave
//! a broker open that was meant to be closed, or found a cluster of one that was meant to join others.

use super::cluster::{BOOTSTRAP_SERVERS, ROLES, VOTERS, has_role};
use super::table::{self, Scope};
use super::value::canonical;
use super::{Origin, Problem, Problems, Settings};

/// Keys that restrict who may do what, unless they are empty or at their default.
pub(super) const GUARDS: [&str; 2] = ["create.topic.policy.class.name", "alter.config.policy.class.name"];

/// The replica counts of internal topics, which one node cannot meet at Apache's defaults.
pub(super) const INTERNAL_REPLICA_COUNTS: [&str; 5] = [
    "offsets.topic.replication.factor",
    "transaction.state.log.replication.factor",
    "transaction.state.log.min.isr",
    "share.coordinator.state.topic.replication.factor",
    "share.coordinator.state.topic.min.isr",
];

/// Sets the defaults that depend on other keys, or on whether there is a file.
pub(super) fn apply_defaults(settings: &mut Settings, has_file: bool) {
    if !has_file {
        settings.default_to("log.dir", "./ringway-data");
        settings.default_to(super::http::KEY, super::http::DEFAULT);
        // An advertised address says that clients come from elsewhere.
        if !settings.is_set("advertised.listeners") {
            settings.default_to("listeners", "PLAINTEXT://localhost:9092");
        }
    }
    if settings.non_empty(VOTERS).is_none() && settings.non_empty(BOOTSTRAP_SERVERS).is_none() {
        INTERNAL_REPLICA_COUNTS.iter().for_each(|name| settings.default_to(name, "1"));
    }
    let broker_id: i32 = settings.get("broker.id");
    if broker_id < 0 {
        settings.insert("broker.id", settings.get("node.id"), settings.origin("node.id").clone());
    } else if !settings.is_set("node.id") {
        settings.insert("node.id", broker_id.to_string(), settings.origin("broker.id").clone());
    }
}

pub(super) fn check(settings: &Settings, problems: &mut Problems) {
    let node_id: i32 = settings.get("node.id");
    if settings.get::<i32>("broker.id") != node_id {
        let problem = settings.problem("broker.id", &format!("differs from node.id, which is {node_id}"));
        problems.errors.push(problem.hint("remove broker.id"));
    }
    problems.keep(check_quorum(settings, node_id));
    for name in GUARDS {
        if settings.non_empty(name).is_some_and(|value| Some(value) != table::known(Scope::Broker, name).default) {
            let problem = settings.problem(name, "is a Java plug-in that Ringway cannot load");
            problems.errors.push(problem.hint("remove it, if the broker may run without that protection"));
        }
    }
    check_topic_defaults(settings, problems);
    warn_of_losers(settings, &["log.dirs", "log.dir"], problems);
    if settings.text("log.dirs").is_none() && settings.text("log.dir") == table::known(Scope::Broker, "log.dir").default
    {
        let message = "log.dirs is not set, so data goes to /tmp/kafka-logs, which a reboot may empty";
        problems
            .warnings
            .push(Problem::new("log.dirs", &Origin::Default, message).suggest("log.dirs", "/var/lib/ringway"));
    }
}

fn check_quorum(settings: &Settings, node_id: i32) -> Result<(), Problem> {
    let is_controller = has_role(settings, "controller");
    let mut voters: Vec<i32> = settings.list(VOTERS).filter_map(|text| text.split_once('@')?.0.parse().ok()).collect();
    voters.sort_unstable();
    if !is_controller && !has_role(settings, "broker") {
        Err(settings.problem(ROLES, "gives the node nothing to do").suggest(ROLES, "broker,controller"))
    } else if let Some([voter, _]) = voters.array_windows().find(|[one, next]| one == next) {
        Err(settings.problem(VOTERS, &format!("names node {voter} twice")).hint("list each controller once"))
    } else if is_controller && !voters.is_empty() && !voters.contains(&node_id) {
        let problem = settings.problem(VOTERS, &format!("leaves out this controller, whose node.id is {node_id}"));
        Err(problem.hint(format!("check node.id, or set {ROLES}=broker")))
    } else if !is_controller && voters.contains(&node_id) {
        let problem =
            settings.problem(VOTERS, &format!("names node {node_id}, but {ROLES} does not make it a controller"));
        Err(problem.hint("give this broker a node.id that no controller has"))
    } else if !is_controller && voters.is_empty() && settings.non_empty(BOOTSTRAP_SERVERS).is_none() {
        let problem =
            settings.problem(ROLES, "makes this node only a broker, but no setting says where the controllers are");
        Err(problem.suggest(BOOTSTRAP_SERVERS, "controller-1:9093,controller-2:9093,controller-3:9093"))
    } else {
        Ok(())
    }
}

/// A broker key must also be valid as the topic key that inherits it.
fn check_topic_defaults(settings: &Settings, problems: &mut Problems) {
    for key in table::keys(Scope::Topic) {
        let (Some(giver), Some(value)) = (settings.giver(key), settings.topic_default(key)) else { continue };
        if let Err(cause) = canonical(key, &value) {
            problems.errors.push(settings.problem(giver, &cause));
        } else if key.name == "retention.ms" && value == "0" {
            problems
                .errors
                .push(settings.problem(giver, "must be at least 1, or -1 for no limit").suggest(giver, "-1"));
        }
        // The flush scheduler's interval has a job of its own, so it never loses.
        if key.name != "flush.ms" {
            warn_of_losers(settings, &key.inherits, problems);
        }
    }
    let (min_lag, max_lag) = ("log.cleaner.min.compaction.lag.ms", "log.cleaner.max.compaction.lag.ms");
    if settings.get::<i64>(min_lag) > settings.get(max_lag) {
        problems.errors.push(settings.problem(min_lag, &format!("is above {max_lag}")));
    }
}

/// Of several names for one setting the first wins, even over one from a later source.
fn warn_of_losers(settings: &Settings, names: &[&str], problems: &mut Problems) {
    let mut set = names.iter().filter(|name| settings.is_set(name));
    if let Some(winner) = set.next() {
        let cause = format!("has no effect, because {winner} is set ({})", settings.origin(winner));
        problems.warnings.extend(set.map(|loser| settings.problem(loser, &cause)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::BrokerConfig;

    #[test]
    fn internal_topics_have_one_replica_unless_there_is_a_quorum_setting() {
        let replicas = |pairs| BrokerConfig::from_pairs(pairs).unwrap().settings.get::<i16>(INTERNAL_REPLICA_COUNTS[0]);
        assert_eq!(replicas(&[]), 1);
        assert_eq!(replicas(&[(INTERNAL_REPLICA_COUNTS[0], "2")]), 2);
        assert_eq!(replicas(&[(VOTERS, "1@localhost:9093")]), 3);
    }

    #[test]
    fn broker_id_stands_in_for_node_id_but_may_not_contradict_it() {
        assert_eq!(BrokerConfig::from_pairs(&[("broker.id", "0")]).unwrap().node_id.0, 0);
        let problems = BrokerConfig::from_pairs(&[("broker.id", "7"), ("node.id", "8")]).unwrap_err();
        assert_eq!(problems.errors[0].key, "broker.id");
    }

    #[test]
    fn what_cannot_be_honoured_stops_the_start() {
        for (key, value) in [
            ("authorizer.class.name", "com.example.Authorizer"),
            ("create.topic.policy.class.name", "com.example.Policy"),
            ("process.roles", "broker"),
            (VOTERS, "1@a:9093,1@b:9093"),
            (VOTERS, "2@b:9093"),
            (VOTERS, "localhost:9093"),
            (BOOTSTRAP_SERVERS, "a,b"),
            ("log.retention.hours", "0"),
            ("log.roll.ms", "0"),
        ] {
            let errors = BrokerConfig::from_pairs(&[(key, value)]).unwrap_err().errors;
            assert!(errors.iter().any(|error| error.key == key), "{value}");
        }
        BrokerConfig::from_pairs(&[("authorizer.class.name", ""), ("security.inter.broker.protocol", "PLAINTEXT")])
            .unwrap();
    }

    #[test]
    fn any_negative_retention_is_no_limit() {
        assert_eq!(
            BrokerConfig::from_pairs(&[("log.retention.hours", "-2")]).unwrap().topic_defaults.retention_ms,
            None
        );
    }
}
