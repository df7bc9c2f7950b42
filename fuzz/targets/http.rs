//! The HTTP listener's requests and their token, and the names that clients put into the metrics.
#![no_main]

use std::io::{self, Read};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ringway::config::Secret;
use ringway::http::fuzzing::{Request, Status, check, file};
use ringway::metrics::fuzzing::labelled_gauge;
use ringway_fuzz::{Seeds, after, target, texts};

const TOKEN: &str = "hunter2";

target! {
    request: request_seeds,
    label: || texts(&["topic", "a\"b\\c\nd\u{1b}é"]),
}

struct InPieces<'a> {
    rest: &'a [u8],
    piece_bytes: u64,
}

impl Read for InPieces<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.rest.by_ref().take(self.piece_bytes).read(buffer)
    }
}

fn request(input: &[u8]) {
    let [piece_bytes, rest @ ..] = input else { return };
    // Each piece has the head parsed again, so a long one comes in larger pieces.
    let piece_bytes = u64::from(*piece_bytes) + 1 + rest.len() as u64 / 32;
    let whole = Request::read(rest);
    assert_eq!(whole, Request::read(InPieces { rest, piece_bytes }), "how the bytes arrive does not matter");
    let request = match whole {
        Ok(request) => request,
        Err(response) => return assert_ne!(response.status, Status::Ok),
    };
    assert!(!request.path.contains(['?', ' ', '\r', '\n']));
    assert!(file(&request.path).is_none() || !request.path.contains(".."));
    if check(Some(&Secret::new(TOKEN)), &request).is_ok() && !["/health", "/ready"].contains(&&*request.path) {
        let header = request.authorization.expect("it gave a token");
        let offered = header.reveal().split_whitespace().last().unwrap();
        assert!(offered == TOKEN || STANDARD.decode(offered).unwrap().ends_with(format!(":{TOKEN}").as_bytes()));
    }
}

/// Read as Prometheus reads it, a label ends where it should, and is what was given unless that had controls.
fn label(input: &[u8]) {
    let Ok(label) = str::from_utf8(input) else { return };
    let text = labelled_gauge(label);
    let mut rest = text.split_once("\nname{label=\"").unwrap().1.chars();
    let mut read = String::new();
    loop {
        read.push(match rest.next().unwrap() {
            '"' => break,
            '\\' => match rest.next().unwrap() {
                'n' => '\n',
                escaped @ ('\\' | '"') => escaped,
                other => panic!("\\{other} is no escape"),
            },
            control if control.is_control() => panic!("{control:?} is not escaped"),
            plain => plain,
        });
    }
    assert_eq!(rest.as_str(), "} 1\n");
    assert!(read == label || label.contains(|each: char| each.is_control() && each != '\n'));
}

fn request_seeds() -> Seeds {
    let basic = STANDARD.encode(format!("user:{TOKEN}"));
    let heads = [
        format!("GET /metrics?a=b HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {TOKEN}\r\n\r\n"),
        format!("HEAD / HTTP/1.0\r\nauthorization: Basic {basic}\r\n\r\n"),
        format!("GET /ready HTTP/1.1\r\n{}\r\n", "A: b\r\n".repeat(100)),
        format!("GET /health HTTP/1.1\r\nCookie: {}\r\n\r\n", "a".repeat(16_300)),
        "POST /status.json HTTP/1.1\r\nContent-Length: 1\r\n\r\na".to_owned(),
    ];
    heads.map(|head| after(&[7], head)).into()
}
