//! What the kernel knows of a TCP connection, and how soon it sends again.

use std::os::fd::{AsFd, AsRawFd};

use rustix::net::sockopt::{socket_recv_buffer_size, socket_send_buffer_size};
use serde::{Deserialize, Serialize};

use super::Socket;

/// From linux/tcp.h, since Linux 6.15.
const TCP_RTO_MAX_MS: libc::c_int = 44;
const RESEND_PAUSE_MAX_MS: libc::c_int = 2000;

/// Amounts and times cover a stretch of the connection's life, and sizes are those at its end. What an older kernel
/// does not report is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TcpFigures {
    pub sent_bytes: u64,
    pub received_bytes: u64,
    /// The shortest round trip, which is the path's own, without any queue.
    pub rtt_us: u64,
    /// The time with data on its way out, and the parts of that in which a buffer held it back.
    pub sending_us: u64,
    pub send_buffer_full_us: u64,
    pub far_window_full_us: u64,
    /// As the kernel counts them: twice what was asked for, since they hold its bookkeeping too.
    pub send_buffer_bytes: u64,
    pub receive_buffer_bytes: u64,
    /// How much each end lets the other have in flight.
    pub own_window_bytes: u64,
    pub far_window_bytes: u64,
}

impl TcpFigures {
    /// Keeps these sizes, and has `combine` make each amount and time from its own and the other's.
    pub fn combined(self, other: &Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            sent_bytes: combine(self.sent_bytes, other.sent_bytes),
            received_bytes: combine(self.received_bytes, other.received_bytes),
            sending_us: combine(self.sending_us, other.sending_us),
            send_buffer_full_us: combine(self.send_buffer_full_us, other.send_buffer_full_us),
            far_window_full_us: combine(self.far_window_full_us, other.far_window_full_us),
            ..self
        }
    }

    pub fn moved_bytes(&self) -> u64 {
        self.sent_bytes.saturating_add(self.received_bytes)
    }
}

impl Socket {
    /// TCP doubles its pause with each loss, so a connection can stay silent long after the network has healed. This
    /// caps the pause. An older kernel refuses, and is left to its own.
    pub fn resend_promptly(&self) {
        let (socket, pause_ms) = (self.as_fd().as_raw_fd(), RESEND_PAUSE_MAX_MS);
        let size_bytes = size_of_val(&pause_ms) as libc::socklen_t;
        // SAFETY: the kernel only reads the integer, whose size it is given.
        unsafe {
            libc::setsockopt(socket, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, (&raw const pause_ms).cast(), size_bytes)
        };
    }

    /// From the start of the connection.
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
