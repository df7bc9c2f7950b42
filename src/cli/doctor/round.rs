//! Visits the nodes as a client would: a bootstrap address first, then each address that the cluster advertises.

use std::thread;

use kafka_protocol::ResponseError;

use crate::client::{Cluster, Connection, Dialer, Error, Node, Step};
use crate::doctor::{Chart, Unreached};
use crate::protocol::examine::{EXAMINE_KEY, EXAMINE_VERSION, decode_response};

/// How many nodes are asked at once.
const VISITS_MAX: usize = 32;

pub struct Round {
    /// The address that answered.
    pub bootstrap: String,
    /// By node.
    pub charts: Vec<Chart>,
    pub unreached: Vec<Unreached>,
}

/// Why a bootstrap address was of no use.
pub struct Failure {
    pub error: Error,
    pub hint: &'static str,
}

impl Round {
    pub fn make(addresses: &str, request: &[u8], dialer: &Dialer) -> Result<Self, Vec<Failure>> {
        let mut failures = Vec::new();
        for address in addresses.split(',') {
            match dialer.bootstrap(address) {
                Ok(Cluster { mut connection, nodes, .. }) => match examine(&mut connection, request) {
                    Ok(chart) => return Ok(Self::visit_all(connection.address(), chart, &nodes, request, dialer)),
                    Err(error) if error.step == Step::Authorization => {
                        failures.push(Failure { hint: error.hint(), error })
                    }
                    Err(error) if error.is_timeout() => {
                        failures.push(Failure { error, hint: "the node is very busy, or stalled: raise --timeout-ms" });
                    }
                    Err(error) => {
                        let hint = "it is a Kafka broker, but the doctor needs a Ringway node that is as new as itself";
                        failures.push(Failure { error, hint });
                    }
                },
                Err(errors) => failures.extend(errors.into_iter().map(|error| Failure { hint: error.hint(), error })),
            }
        }
        Err(failures)
    }

    fn visit_all(bootstrap: &str, first: Chart, nodes: &[Node], request: &[u8], dialer: &Dialer) -> Self {
        let (mut charts, mut unreached) = (Vec::new(), Vec::new());
        let visit = |node: &Node| {
            let missed = |cause, is_silent| {
                let found_at = (node.id == first.figures.node).then(|| bootstrap.to_owned());
                Unreached {
                    node: node.id,
                    address: node.address.clone(),
                    cause,
                    is_silent,
                    is_refusal: false,
                    found_at,
                }
            };
            let chart = dialer
                .open(&node.address)
                .and_then(|mut connection| examine(&mut connection, request))
                .map_err(|Error { step, cause, .. }| Unreached {
                    is_refusal: matches!(step, Step::Tls | Step::Login | Step::Authorization),
                    ..missed(format!("the {step} step failed: {cause}"), step == Step::Protocol)
                })?;
            match (chart.cluster_id == first.cluster_id, chart.figures.node) {
                (true, found) if found == node.id => Ok(chart),
                (true, found) => Err(missed(format!("node {found} answers there"), false)),
                (false, _) => Err(missed("a node of another cluster answers there".into(), false)),
            }
        };
        // The bootstrap node has just answered at this very address.
        let is_seen = |node: &&Node| node.id == first.figures.node && node.address == bootstrap;
        let unseen: Vec<_> = nodes.iter().filter(|node| !is_seen(node)).collect();
        for some in unseen.chunks(VISITS_MAX) {
            thread::scope(|scope| {
                for visiting in some.iter().map(|node| scope.spawn(|| visit(node))).collect::<Vec<_>>() {
                    match visiting.join().expect("a panic aborts") {
                        Ok(chart) => charts.push(chart),
                        Err(missed) => unreached.push(missed),
                    }
                }
            });
        }
        charts.push(first);
        charts.sort_by_key(|chart| chart.figures.node);
        charts.dedup_by_key(|chart| chart.figures.node);
        Self { bootstrap: bootstrap.to_owned(), charts, unreached }
    }
}

fn examine(connection: &mut Connection, request: &[u8]) -> Result<Chart, Error> {
    let reply = connection.call_raw(EXAMINE_KEY, EXAMINE_VERSION, request)?;
    let lacking = |rights: &str| {
        let cause = format!("the doctor needs {rights}");
        Error { address: connection.address().to_owned(), step: Step::Authorization, cause }
    };
    let cause = match decode_response(&reply) {
        None => "its answer to the doctor is cut short".to_owned(),
        Some((code, chart)) => match (ResponseError::try_from_code(code), serde_json::from_slice(chart)) {
            (None, Ok(chart)) => return Ok(chart),
            (None, Err(error)) => format!("its answer to the doctor does not decode: {error}"),
            (Some(ResponseError::ClusterAuthorizationFailed), _) => {
                return Err(lacking("Describe and DescribeConfigs on the cluster"));
            }
            (Some(ResponseError::GroupAuthorizationFailed), _) => return Err(lacking("Describe on the group")),
            (Some(error), _) => format!("it refused the doctor with {error}"),
        },
    };
    Err(Error { address: connection.address().to_owned(), step: Step::Protocol, cause })
}
