//! Reads one request and writes one response, each within a size and a time.

use std::borrow::Cow;
use std::io::{self, Read, Write};
use std::time::Duration;

use crate::config::Secret;
use crate::transport::{BlockingStream, Timed};

const HEAD_MAX_BYTES: usize = 16 << 10;
const HEADERS_MAX: usize = 100;
pub const READ_MAX: Duration = Duration::from_secs(5);
const WRITE_MAX: Duration = Duration::from_secs(30);
/// How long the client gets to close first. Closing over unread bytes would reset it, and could lose the response.
const LINGER_MAX: Duration = Duration::from_millis(500);
const LINGER_MAX_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Ok,
    BadRequest,
    Unauthorized,
    NotFound,
    MethodNotAllowed,
    Timeout,
    TooLarge,
    Unavailable,
}

impl Status {
    fn line(self) -> &'static str {
        match self {
            Self::Ok => "200 OK",
            Self::BadRequest => "400 Bad Request",
            Self::Unauthorized => "401 Unauthorized",
            Self::NotFound => "404 Not Found",
            Self::MethodNotAllowed => "405 Method Not Allowed",
            Self::Timeout => "408 Request Timeout",
            Self::TooLarge => "431 Request Header Fields Too Large",
            Self::Unavailable => "503 Service Unavailable",
        }
    }
}

/// A GET or a HEAD.
#[derive(Debug, PartialEq, Eq)]
pub struct Request {
    /// Without the query.
    pub path: String,
    pub wants_body: bool,
    pub authorization: Option<Secret>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Response {
    pub status: Status,
    pub content_type: &'static str,
    /// Beside those that every response has.
    pub headers: &'static [(&'static str, &'static str)],
    pub body: Cow<'static, str>,
}

impl Response {
    pub fn ok(content_type: &'static str, body: impl Into<Cow<'static, str>>) -> Self {
        Self { status: Status::Ok, content_type, headers: &[], body: body.into() }
    }

    /// One line of plain text.
    pub fn line(status: Status, line: &str) -> Self {
        Self { status, ..Self::ok("text/plain; charset=utf-8", format!("{line}\n")) }
    }

    pub fn send(&self, stream: &BlockingStream, with_body: bool) -> io::Result<()> {
        let Self { status, content_type, headers, body } = self;
        let mut head = format!(
            "HTTP/1.1 {}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\nConnection: close\r\n\
             Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\n",
            status.line(),
            body.len()
        );
        headers.iter().for_each(|(name, value)| head.extend([name, ": ", value, "\r\n"]));
        head.push_str("\r\n");
        let mut timed = Timed::new(stream, WRITE_MAX);
        timed.write_all(head.as_bytes())?;
        timed.write_all(if with_body { body.as_bytes() } else { &[] })?;
        stream.finish()?;
        stream.socket().shutdown(std::net::Shutdown::Write)?;
        io::copy(&mut Timed::new(stream, LINGER_MAX).take(LINGER_MAX_BYTES as u64), &mut io::sink()).map(drop)
    }
}

impl Request {
    /// An error is what to answer instead.
    pub fn receive(stream: &BlockingStream) -> Result<Self, Response> {
        Self::read(Timed::new(stream, READ_MAX))
    }

    pub fn read(mut source: impl Read) -> Result<Self, Response> {
        let (mut buffer, mut filled_bytes) = (vec![0; HEAD_MAX_BYTES], 0);
        let too_large = || Response::line(Status::TooLarge, "a request may have 16 KiB and 100 headers");
        while filled_bytes < HEAD_MAX_BYTES {
            filled_bytes += match source.read(&mut buffer[filled_bytes..]) {
                Ok(0) => return Err(Response::line(Status::BadRequest, "the request ends early")),
                Ok(read_bytes) => read_bytes,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(_) => return Err(Response::line(Status::Timeout, "a request must arrive within 5 seconds")),
            };
            let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
            let mut head = httparse::Request::new(&mut headers);
            match head.parse(&buffer[..filled_bytes]) {
                Ok(httparse::Status::Partial) => {}
                Ok(httparse::Status::Complete(_)) => return Self::of(&head),
                Err(httparse::Error::TooManyHeaders) => return Err(too_large()),
                Err(_) => {
                    return Err(Response::line(
                        Status::BadRequest,
                        "this port speaks HTTP/1.1, not Kafka's protocol, and TLS only with ringway.http.tls.enable",
                    ));
                }
            }
        }
        Err(too_large())
    }

    fn of(head: &httparse::Request<'_, '_>) -> Result<Self, Response> {
        let path = head.path.and_then(|target| target.split('?').next()).unwrap_or_default().to_owned();
        let header = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case("Authorization"));
        let authorization = header.map(|header| Secret::new(String::from_utf8_lossy(header.value)));
        match head.method {
            Some(method @ ("GET" | "HEAD")) => Ok(Self { path, wants_body: method == "GET", authorization }),
            _ => Err(Response {
                headers: &[("Allow", "GET, HEAD")],
                ..Response::line(Status::MethodNotAllowed, "this port only reads")
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn status(bytes: &[u8]) -> Status {
        Request::read(bytes).map_or_else(|response| response.status, |_| Status::Ok)
    }

    #[test]
    fn a_request_may_arrive_in_pieces_and_loses_its_query() {
        let pieces = (&b"HEAD /met"[..]).chain(&b"rics?name=x HTTP/1.0\r\nHost: a\r"[..]).chain(&b"\n\r\n"[..]);
        assert_eq!(
            Request::read(pieces),
            Ok(Request { path: "/metrics".into(), wants_body: false, authorization: None })
        );
    }

    #[test]
    fn each_kind_of_bad_request_has_its_status() {
        assert_eq!(status(b"POST /metrics HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n"), Status::MethodNotAllowed);
        assert_eq!(status(b"\0\0\0\x0a\0\x12\0\0\0\0\0\x01\xff\xff"), Status::BadRequest);
        assert_eq!(status(b"GET /metrics HTTP/1.1\r\n"), Status::BadRequest);
        assert_eq!(status(format!("GET / HTTP/1.1\r\n{}\r\n", "a: b\r\n".repeat(101)).as_bytes()), Status::TooLarge);
        assert_eq!(Request::read(b"GET /".chain(io::repeat(b'a'))).unwrap_err().status, Status::TooLarge);
    }

    proptest! {
        #[test]
        fn no_bytes_in_a_request_reach_a_panic(place in 0..30usize, noise in prop::collection::vec(any::<u8>(), 0..20)) {
            let valid = b"GET /a?b HTTP/1.1\r\nHost: c\r\n\r\n";
            status(&[&valid[..place], &noise, &valid[place..]].concat());
        }
    }
}
