//! The socket buffer that fills a link, and whether a host's sysctls allow it.

use std::fmt;
use std::time::Duration;

use super::units::{Rate, Size};

/// The largest window that TCP can announce, with scaling.
const WINDOW_MAX_BYTES: u64 = 65_535 << 14;
/// The kernel charges its own bookkeeping to a buffer, and expects up to half to go to that.
const OVERHEAD_FACTOR: u64 = 2;

/// Displays as the answer, the working, each sysctl's verdict and what to change.
pub struct Buffer {
    bandwidth: Rate,
    round_trip: Duration,
    checks: Vec<Check>,
}

struct Check {
    name: &'static str,
    purpose: &'static str,
    /// The last of them is the one that counts. Empty if the sysctl cannot be read.
    values: Vec<u64>,
    needed: u64,
}

impl Buffer {
    pub fn new(bandwidth: Rate, round_trip: Duration, sysctl: impl Fn(&str) -> Option<Vec<u64>>) -> Self {
        let window = bandwidth.over(round_trip).0.min(WINDOW_MAX_BYTES);
        let check = |(name, purpose, needed)| Check { name, purpose, values: sysctl(name).unwrap_or_default(), needed };
        let wanted = [
            ("net.ipv4.tcp_rmem", "caps a receive buffer that the kernel tunes", window * OVERHEAD_FACTOR),
            ("net.ipv4.tcp_wmem", "caps a send buffer that the kernel tunes", window * OVERHEAD_FACTOR),
            // The kernel doubles what a program asks for, after it has applied these two.
            ("net.core.rmem_max", "caps a receive buffer that is set", window),
            ("net.core.wmem_max", "caps a send buffer that is set", window),
            ("net.ipv4.tcp_moderate_rcvbuf", "lets the kernel tune receive buffers", 1),
            ("net.ipv4.tcp_window_scaling", "allows windows above 64 KiB", u64::from(window > 65_535)),
        ];
        Self { bandwidth, round_trip, checks: wanted.into_iter().map(check).collect() }
    }
}

impl Check {
    /// The command that raises the last value and keeps the others, if that is needed.
    fn remedy(&self) -> Option<String> {
        let (_, kept) = self.values.split_last().filter(|(last, _)| **last < self.needed)?;
        let words: Vec<_> = kept.iter().chain([&self.needed]).map(u64::to_string).collect();
        Some(format!("sysctl -w {}='{}'", self.name, words.join(" ")))
    }
}

impl fmt::Display for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { bandwidth, round_trip, checks } = self;
        let product = bandwidth.over(*round_trip);
        writeln!(f, "{product} for each connection that is to fill the link\n")?;
        writeln!(f, "  bandwidth x round trip = {bandwidth} x {round_trip:?} = {} bytes\n", product.0)?;
        if product.0 > WINDOW_MAX_BYTES {
            let (most, connections) = (Size(WINDOW_MAX_BYTES), product.0.div_ceil(WINDOW_MAX_BYTES));
            writeln!(f, "warning: a TCP window holds at most {most}, so this takes {connections} connections.\n")?;
        }
        writeln!(f, "  {:<30}{:>12}{:>12}", "sysctl", "this host", "needed")?;
        for Check { name, purpose, values, needed } in checks {
            let (value, verdict) = match values.last() {
                None => ("-".to_owned(), "unknown"),
                Some(value) => (value.to_string(), if value < needed { "too low" } else { "ok" }),
            };
            writeln!(f, "  {name:<30}{value:>12}{needed:>12}  {verdict:<9}{purpose}")?;
        }
        writeln!(
            f,
            "\nA tuned buffer needs twice the product, because the kernel counts its own overhead against it."
        )?;
        let remedies: Vec<_> = checks.iter().filter_map(Check::remedy).collect();
        if !remedies.is_empty() {
            writeln!(f, "\nOn the hosts at both ends, as root:\n  {}", remedies.join("\n  "))?;
        }
        writeln!(f, "\nLet the kernel tune the buffers. Then net.core.rmem_max and wmem_max do not matter:")?;
        writeln!(f, "  broker       socket.send.buffer.bytes=-1 socket.receive.buffer.bytes=-1 (the defaults)")?;
        writeln!(f, "  Java client  send.buffer.bytes=-1 receive.buffer.bytes=-1")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(bandwidth: &str, round_trip_ms: u64) -> String {
        let stock = |name: &str| match name {
            "net.ipv4.tcp_rmem" => Some(vec![4096, 131072, 6291456]),
            "net.ipv4.tcp_wmem" => Some(vec![4096, 16384, 4194304]),
            "net.core.rmem_max" => Some(vec![212992]),
            "net.core.wmem_max" => None,
            _ => Some(vec![1]),
        };
        Buffer::new(bandwidth.parse().unwrap(), Duration::from_millis(round_trip_ms), stock).to_string()
    }

    #[test]
    fn a_long_fat_link_outgrows_the_stock_sysctls() {
        let text = report("10Gbps", 50);
        assert!(text.starts_with("62.5 MB "), "{text}");
        assert!(text.contains("sysctl -w net.ipv4.tcp_rmem='4096 131072 125000000'"), "{text}");
        assert!(text.contains("sysctl -w net.core.rmem_max='62500000'"), "{text}");
        assert!(text.contains("unknown") && !text.contains("-w net.core.wmem_max"), "{text}");
    }

    #[test]
    fn a_short_link_needs_no_change() {
        assert!(!report("1Gbps", 1).contains("sysctl -w"));
    }

    #[test]
    fn no_advice_goes_beyond_what_tcp_and_the_kernel_take() {
        let text = report("100Gbps", 200);
        assert!(text.contains("takes 3 connections") && text.contains(" 2147450880'"), "{text}");
    }
}
