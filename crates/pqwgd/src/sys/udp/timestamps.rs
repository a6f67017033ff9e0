//! When a datagram entered an interface's queue, and when the driver took it. Only Linux says.

use std::time::Duration;

#[cfg(any(target_os = "linux", target_os = "android"))]
pub(super) use linux::{REPORTING, STAGES};
#[cfg(any(target_os = "linux", target_os = "android"))]
pub use linux::{has_timestamps, read_timestamps};

#[derive(Clone, Copy, Debug)]
pub struct Timestamp {
    /// It counts the socket's sends that asked for timestamps, some that failed included.
    pub id: u32,
    pub stage: Milestone,
    /// Since 1970.
    pub time: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[cfg_attr(not(any(target_os = "linux", target_os = "android")), allow(dead_code))]
pub enum Milestone {
    /// Reported within the send, unless the neighbour's address has yet to be resolved.
    Queued,
    /// Not every driver reports this.
    Sent,
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub fn has_timestamps(_: &socket2::Socket) -> bool {
    false
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub fn read_timestamps(_: &socket2::Socket, _: impl FnMut(Timestamp)) {}

#[cfg(any(target_os = "linux", target_os = "android"))]
mod linux {
    use std::os::fd::AsFd;
    use std::time::Duration;

    use libc::{sock_extended_err, timespec};
    use socket2::Socket;

    use super::{Milestone, Timestamp};
    use crate::sys::udp::batch::{Reply, receive_with};
    use crate::sys::udp::get;

    /// The socket's option: stamps come with an id, and without a copy of the datagram.
    pub const REPORTING: u32 = libc::SOF_TIMESTAMPING_SOFTWARE
        | libc::SOF_TIMESTAMPING_OPT_ID
        | libc::SOF_TIMESTAMPING_OPT_TSONLY;
    /// What a send asks for.
    pub const STAGES: u32 = libc::SOF_TIMESTAMPING_TX_SCHED | libc::SOF_TIMESTAMPING_TX_SOFTWARE;

    const SCM_TSTAMP_SND: u32 = 0;
    const SCM_TSTAMP_SCHED: u32 = 1;
    const BATCH: usize = 8;

    pub fn has_timestamps(socket: &Socket) -> bool {
        get(socket, libc::SOL_SOCKET, libc::SO_TIMESTAMPING).is_ok_and(|flags| flags == [REPORTING])
    }

    /// Empties the socket's error queue. Until then, `poll` finds the socket ready.
    pub fn read_timestamps(socket: &Socket, mut note: impl FnMut(Timestamp)) {
        loop {
            let slots = std::iter::repeat_with(Default::default).take(BATCH);
            let read = receive_with(socket.as_fd(), slots, libc::MSG_ERRQUEUE, |reply| {
                if let Some(stamp) = parse(reply) {
                    note(stamp);
                }
            });
            if read != Ok(BATCH) {
                return;
            }
        }
    }

    fn parse(reply: Reply) -> Option<Timestamp> {
        // SAFETY: all are plain data. The software stamp is the first of its item's three.
        let (time, error) = unsafe {
            let time: timespec = reply.find(libc::SOL_SOCKET, libc::SCM_TIMESTAMPING)?;
            let error: Option<sock_extended_err> = reply.find(libc::SOL_IP, libc::IP_RECVERR);
            (time, error.or(reply.find(libc::SOL_IPV6, libc::IPV6_RECVERR))?)
        };
        let stage = match (error.ee_origin, error.ee_info) {
            (libc::SO_EE_ORIGIN_TIMESTAMPING, SCM_TSTAMP_SCHED) => Milestone::Queued,
            (libc::SO_EE_ORIGIN_TIMESTAMPING, SCM_TSTAMP_SND) => Milestone::Sent,
            _ => return None,
        };
        let time = Duration::new(time.tv_sec.try_into().ok()?, time.tv_nsec.try_into().ok()?);
        Some(Timestamp { id: error.ee_data, stage, time })
    }
}
