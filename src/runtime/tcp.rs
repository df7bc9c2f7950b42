//! What the kernel knows of a TCP connection.

use std::os::fd::{AsFd, AsRawFd};

use rustix::net::sockopt::{socket_recv_buffer_size, socket_send_buffer_size};

use super::Socket;

/// Amounts and times run from the start of the connection. What an older kernel does not report is zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct TcpFigures {
    pub sent_bytes: u64,
    pub received_bytes: u64,
    /// The shortest round trip.
    pub rtt_us: u64,
    pub sending_us: u64,
    pub send_buffer_full_us: u64,
    pub far_window_full_us: u64,
    pub send_buffer_bytes: u64,
    pub receive_buffer_bytes: u64,
    pub own_window_bytes: u64,
    pub far_window_bytes: u64,
}

impl Socket {
    pub fn tcp_figures(&self) -> Option<TcpFigures> {
        let mut size_bytes = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: the struct holds only integers, and the kernel writes at most `size_bytes` of it.
        let (status, info) = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let (socket, out) = (self.as_fd().as_raw_fd(), (&raw mut info).cast());
            (libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, out, &raw mut size_bytes), info)
        };
        // Until it has measured a round trip, the kernel reports the largest number.
        (status == 0 && info.tcpi_min_rtt != u32::MAX).then_some(TcpFigures {
            sent_bytes: info.tcpi_bytes_acked,
            received_bytes: info.tcpi_bytes_received,
            rtt_us: info.tcpi_min_rtt.into(),
            sending_us: info.tcpi_busy_time,
            send_buffer_full_us: info.tcpi_sndbuf_limited,
            far_window_full_us: info.tcpi_rwnd_limited,
            send_buffer_bytes: socket_send_buffer_size(self).ok()? as u64,
            receive_buffer_bytes: socket_recv_buffer_size(self).ok()? as u64,
            own_window_bytes: info.tcpi_rcv_ssthresh.into(),
            far_window_bytes: info.tcpi_snd_wnd.into(),
        })
    }
}

/// The least, first and largest size of a socket's buffer, from `net.ipv4.tcp_rmem` or `tcp_wmem`.
pub fn tuned_buffer_bytes(sysctl: &str) -> Option<[u64; 3]> {
    let text = std::fs::read_to_string(format!("/proc/sys/net/ipv4/{sysctl}")).ok()?;
    text.split_whitespace().map(str::parse).collect::<Result<Vec<_>, _>>().ok()?.try_into().ok()
}
