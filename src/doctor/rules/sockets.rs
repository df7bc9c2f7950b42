//! `socket-buffer`: a connection moves one buffer for each round trip, and the path could carry more.
//!
//! The path's bandwidth cannot be seen while a buffer holds a connection back. What can be seen is that it does.

use crate::doctor::chart::{Buffer, Chart};
use crate::doctor::clients::{Client, Link};
use crate::doctor::finding::{Advice, Finding, Id, Severity};
use crate::doctor::words::{count, percent, size, time};

const SUSTAINED_MS: u64 = 2000;
const RTT_MIN_US: u64 = 1000;
/// The share of the time for which the kernel must blame a buffer.
const LIMITED_SHARE: f64 = 0.3;
/// The share of a window that must be in flight. Less means that the path or the reader is the limit.
const FILLED_SHARE: f64 = 0.5;
/// A window is at least about this share of the buffer behind it, once it has opened.
const WINDOW_SHARE: f64 = 0.35;

/// Whose buffer is too small.
#[derive(Clone, Copy, PartialEq)]
pub enum Limit {
    Send,
    Receive,
    Far,
}

/// One finding for each kind of buffer, with its busiest connection as the evidence.
pub fn buffers(chart: &Chart) -> impl Iterator<Item = Finding> {
    [Limit::Send, Limit::Receive, Limit::Far].into_iter().filter_map(|limit| {
        let mut limited = chart.clients.links.iter().filter(|(_, link)| is_limited(chart, link, limit));
        let (client, link) = limited.next()?;
        let (mut evidence, advice) = explain(chart, client, link, limit);
        if let others @ 1.. = limited.count() {
            evidence += &format!(" The same holds for {}.", count(others, "other connection"));
        }
        Some(Finding::new(Id::SocketBuffer, Severity::Warning, Some(chart.figures.node), &evidence, advice))
    })
}

pub fn is_limited(chart: &Chart, link: &Link, limit: Limit) -> bool {
    let in_flight = |moved_bytes| link.per_second(moved_bytes) * link.tcp.rtt_us as f64 / 1e6;
    let fills = |moved_bytes, window_bytes: f64| in_flight(moved_bytes) >= FILLED_SHARE * window_bytes;
    let is_held = match limit {
        Limit::Send => {
            is_capped(chart.setup.send_buffer, link.tcp.send_buffer_bytes)
                && link.share(link.tcp.send_buffer_full_us) >= LIMITED_SHARE
        }
        Limit::Receive => {
            let window_bytes =
                (link.tcp.own_window_bytes as f64).max(WINDOW_SHARE * link.tcp.receive_buffer_bytes as f64);
            is_capped(chart.setup.receive_buffer, link.tcp.receive_buffer_bytes)
                && fills(link.tcp.received_bytes, window_bytes)
        }
        Limit::Far => {
            link.share(link.tcp.far_window_full_us) >= LIMITED_SHARE
                && link.tcp.far_window_bytes > 0
                && fills(link.tcp.sent_bytes, link.tcp.far_window_bytes as f64)
        }
    };
    is_held && link.elapsed_ms >= SUSTAINED_MS && link.tcp.rtt_us >= RTT_MIN_US
}

/// Whether the kernel will grow it no further.
fn is_capped(buffer: Buffer, size_bytes: u64) -> bool {
    buffer.fixed_bytes.is_some() || buffer.tuned_bytes.is_some_and(|[.., most]| size_bytes >= most)
}

pub fn explain(chart: &Chart, client: &Client, link: &Link, limit: Limit) -> (String, Advice) {
    let moved_bytes = if limit == Limit::Receive { link.tcp.received_bytes } else { link.tcp.sent_bytes };
    let (rate, rtt_ms) = (link.per_second(moved_bytes), link.tcp.rtt_us as f64 / 1000.0);
    let who = link.follower.map_or_else(|| format!("client {client}"), |node| format!("node {node}"));
    let blame = match limit {
        Limit::Send => {
            format!("The send buffer was full {} of the time", percent(link.share(link.tcp.send_buffer_full_us)))
        }
        Limit::Receive => format!("That fills the receive window of {}", size(link.tcp.own_window_bytes as f64)),
        Limit::Far => format!(
            "Its receive window of {} was full {} of the time",
            size(link.tcp.far_window_bytes as f64),
            percent(link.share(link.tcp.far_window_full_us))
        ),
    };
    let evidence = format!(
        "The connection of {who} {} {}/s over a round trip of {}, which is {} in flight. {blame}",
        if limit == Limit::Receive { "brings" } else { "takes" },
        size(rate),
        time(rtt_ms),
        size(rate * rtt_ms / 1000.0)
    );
    let (buffer, key, sysctl) = match limit {
        Limit::Send => (chart.setup.send_buffer, "socket.send.buffer.bytes", "net.ipv4.tcp_wmem"),
        Limit::Receive => (chart.setup.receive_buffer, "socket.receive.buffer.bytes", "net.ipv4.tcp_rmem"),
        Limit::Far => {
            let advice = match link.follower {
                Some(node) => {
                    let change = format!("Let the kernel size node {node}'s buffer, and restart that node.");
                    Advice::restart(change, "replica.socket.receive.buffer.bytes", -1)
                }
                None => Advice::new(
                    "Let the kernel size the client's buffer (in librdkafka, socket.receive.buffer.bytes=0).",
                    "receive.buffer.bytes=-1",
                ),
            };
            return (evidence + ".", advice);
        }
    };
    match (buffer.fixed_bytes, buffer.tuned_bytes) {
        (None, Some([least, first, most])) => (
            format!("{evidence}, and {sysctl} allows it no more than {}.", size(most as f64)),
            Advice::new(
                "Let the kernel grow buffers further. `ringway size buffer` gives the size for a known bandwidth.",
                format!("sysctl -w {sysctl}='{least} {first} {}'", most.saturating_mul(4).clamp(16 << 20, 1 << 30)),
            ),
        ),
        (fixed_bytes, _) => (
            format!("{evidence}, and {key}={} keeps it from growing.", fixed_bytes.unwrap_or_default()),
            Advice::restart("Let the kernel size the buffer, and restart the node.", key, -1),
        ),
    }
}

impl Link {
    pub(super) fn per_second(&self, amount: u64) -> f64 {
        amount as f64 * 1000.0 / self.elapsed_ms.max(1) as f64
    }

    pub(super) fn share(&self, time_us: u64) -> f64 {
        (self.per_second(time_us) / 1e6).min(1.0)
    }
}
