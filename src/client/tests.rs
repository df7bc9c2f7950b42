use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::metadata_response::MetadataResponseBroker;
use kafka_protocol::messages::{ApiVersionsResponse, BrokerId, MetadataResponse};

use super::*;
use crate::protocol::{RequestHead, encode_response};
use crate::types::NodeId;

const PATIENCE: Duration = Duration::from_secs(30);

/// Serves one connection, answering each request with what `answer` gives.
fn server(answer: impl Fn(&RequestHead, &[u8]) -> Vec<u8> + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        let mut size = [0; 4];
        while socket.read_exact(&mut size).is_ok() {
            let mut frame = vec![0; u32::from_be_bytes(size) as usize];
            socket.read_exact(&mut frame).unwrap();
            let frame = Bytes::from(frame);
            socket.write_all(&answer(&RequestHead::parse(&frame).unwrap(), &frame)).unwrap();
        }
    });
    address
}

/// Knows Metadata up to version 9, and sends the last byte of any other request back.
fn broker(hosts: &'static [&'static str]) -> String {
    server(move |head, frame| {
        let mut out = BytesMut::new();
        match head.api_key {
            18 => {
                let metadata = ApiVersion::default().with_api_key(3).with_max_version(9);
                let reply = ApiVersionsResponse::default().with_api_keys(vec![metadata]);
                encode_response(&mut out, head.correlation_id, head.version, &reply).unwrap();
            }
            3 => {
                assert_eq!(head.version, 9);
                let node = |(host, id): (&&'static str, i32)| {
                    MetadataResponseBroker::default().with_node_id(BrokerId(id)).with_host((*host).into()).with_port(9)
                };
                let reply = MetadataResponse::default().with_brokers(hosts.iter().zip(1..).map(node).collect());
                encode_response(&mut out, head.correlation_id, head.version, &reply).unwrap();
            }
            _ => return [&[0, 0, 0, 5], &frame[4..8], &frame[frame.len() - 1..]].concat(),
        }
        out.to_vec()
    })
}

fn dialer(timeout: Duration) -> Dialer {
    Dialer { client_id: "test", timeout, security: Security::default() }
}

fn failure(address: &str, timeout: Duration) -> Error {
    dialer(timeout).bootstrap(address).err().unwrap().remove(0)
}

#[test]
fn the_first_address_that_answers_describes_the_cluster() {
    let addresses = format!("no-port, {}", broker(&["a", "::1"]));
    let mut cluster = dialer(PATIENCE).bootstrap(&addresses).unwrap();
    let node = |id, address: &str| Node { id: NodeId(id), address: address.to_owned() };
    assert_eq!(cluster.nodes, [node(1, "a:9"), node(2, "[::1]:9")]);
    assert_eq!(cluster.connection.call_raw(32_000, 0, b"xyz").unwrap(), "z");
}

#[test]
fn a_failure_names_its_step() {
    assert_eq!(failure("no-port", PATIENCE).step, Step::Name);

    // Bound and not listening, so that the port is refused and nobody else can take it.
    let closed = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    closed.bind(&"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap().into()).unwrap();
    let address = closed.local_addr().unwrap().as_socket().unwrap().to_string();
    assert_eq!(failure(&address, PATIENCE).step, Step::Connection);

    let web = failure(&server(|_, _| b"HTTP/1.1 400 Bad Request\r\n\r\n".to_vec()), PATIENCE);
    assert_eq!((web.step, &*web.cause), (Step::Protocol, "it answers in HTTP"));

    let silent = failure(&server(|_, _| Vec::new()), Duration::from_millis(200));
    assert_eq!((silent.step, &*silent.cause), (Step::Protocol, "it did not answer within 200ms"));
    assert!(silent.is_timeout());

    assert_eq!(failure(&broker(&[]), PATIENCE).step, Step::Metadata);
}

#[test]
fn a_count_in_a_reply_is_checked_before_anything_is_allocated_for_it() {
    let listing = |count: i32, rest_bytes: usize| {
        let address = server(move |head, _| {
            let body = [&head.correlation_id.to_be_bytes()[..], &[0, 0], &count.to_be_bytes(), &vec![0; rest_bytes]];
            [&(body.concat().len() as i32).to_be_bytes()[..], &body.concat()].concat()
        });
        failure(&address, PATIENCE).cause
    };
    assert_eq!(listing(i32::MAX, 6), "its reply counts 2147483647 list elements in 6 bytes");
    assert_eq!(listing(200_000, 1_200_000), "its reply has more than 131072 list elements");
}
