//! A `Tunn` behind a pointer.

use std::error::Error;
use std::ffi::{CStr, c_char};
use std::ptr::null_mut;
use std::sync::Mutex;

use pqwg_core::PresharedKey;
use pqwg_core::boringtun::{Tunn, TunnResult, WireGuardError};

use crate::contain;
use crate::keys::{parse, text_at, with_stack_wiped};
use crate::log::log;

const MAX_WIREGUARD_PACKET_SIZE: usize = 65_600;

/// After a panic the mutex is poisoned, and every call fails.
type Tunnel = Mutex<State>;

struct State {
    tunn: Tunn,
    /// Stands in for C's `dst`, which may be uninitialised or overlap `src`, as no slice may.
    output: Vec<u8>,
}

#[repr(C)]
#[derive(Debug, PartialEq)]
enum Op {
    Done = 0,
    WriteToNetwork = 1,
    Error = 2,
    WriteToTunnelV4 = 4,
    WriteToTunnelV6 = 6,
}

#[repr(C)]
#[derive(Debug, PartialEq)]
struct Outcome {
    op: Op,
    size: usize,
}

#[repr(C)]
struct Stats {
    time_since_last_handshake: i64,
    tx_bytes: usize,
    rx_bytes: usize,
    estimated_loss: f32,
    estimated_rtt: i32,
    reserved: [u8; 56],
}

/// # Safety
/// Each key must be null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn new_tunnel(
    private_key: *const c_char,
    peer_key: *const c_char,
    preshared_key: *const c_char,
    keep_alive: u16,
    index: u32,
) -> *mut Tunnel {
    // SAFETY: as the caller promises.
    let keys = [private_key, peer_key, preshared_key].map(|key| unsafe { text_at(key) });
    let tunnel = contain(|| with_stack_wiped(|| make_tunnel(keys, keep_alive, index)));
    match tunnel.unwrap_or_else(|| Err("a bug in the library".into())) {
        Ok(tunnel) => Box::into_raw(tunnel),
        Err(why) => {
            log(format_args!("new_tunnel: {why}"));
            null_mut()
        }
    }
}

fn make_tunnel(
    [private_key, peer_key, preshared_key]: [Option<&CStr>; 3],
    keep_alive: u16,
    index: u32,
) -> Result<Box<Tunnel>, Box<dyn Error>> {
    let private_key = parse(private_key, "the private key")?;
    let peer_key = parse(peer_key, "the peer's key")?;
    let preshared_key = match preshared_key {
        Some(_) => Some(*parse::<PresharedKey>(preshared_key, "the preshared key")?.expose_bytes()),
        None => None,
    };
    let tunn = Tunn::new(private_key, peer_key, preshared_key, Some(keep_alive), index)?;
    Ok(Box::new(Mutex::new(State { tunn, output: Vec::new() })))
}

/// # Safety
/// `tunnel` must be null, or come from `new_tunnel` and not be used again.
#[unsafe(no_mangle)]
unsafe extern "C" fn tunnel_free(tunnel: *mut Tunnel) {
    if !tunnel.is_null() {
        // SAFETY: as the caller promises.
        let tunnel = unsafe { Box::from_raw(tunnel) };
        contain(|| drop(tunnel));
    }
}

/// # Safety
/// As for `exchange`.
#[unsafe(no_mangle)]
unsafe extern "C" fn wireguard_write(
    tunnel: Option<&Tunnel>,
    src: *const u8,
    src_size: u32,
    dst: *mut u8,
    dst_size: u32,
) -> Outcome {
    // SAFETY: as the caller promises.
    unsafe {
        exchange("wireguard_write", tunnel, (src, src_size), (dst, dst_size), Tunn::encapsulate)
    }
}

/// # Safety
/// As for `exchange`.
#[unsafe(no_mangle)]
unsafe extern "C" fn wireguard_read(
    tunnel: Option<&Tunnel>,
    src: *const u8,
    src_size: u32,
    dst: *mut u8,
    dst_size: u32,
) -> Outcome {
    let call: Call = |tunn, src, dst| tunn.decapsulate(None, src, dst);
    // SAFETY: as the caller promises.
    unsafe { exchange("wireguard_read", tunnel, (src, src_size), (dst, dst_size), call) }
}

/// # Safety
/// As for `exchange`.
#[unsafe(no_mangle)]
unsafe extern "C" fn wireguard_tick(
    tunnel: Option<&Tunnel>,
    dst: *mut u8,
    dst_size: u32,
) -> Outcome {
    let call: Call = |tunn, _, dst| tunn.update_timers(dst);
    // SAFETY: as the caller promises.
    unsafe { exchange("wireguard_tick", tunnel, NO_INPUT, (dst, dst_size), call) }
}

/// # Safety
/// As for `exchange`.
#[unsafe(no_mangle)]
unsafe extern "C" fn wireguard_force_handshake(
    tunnel: Option<&Tunnel>,
    dst: *mut u8,
    dst_size: u32,
) -> Outcome {
    let call: Call = |tunn, _, dst| tunn.format_handshake_initiation(dst, true);
    // SAFETY: as the caller promises.
    unsafe { exchange("wireguard_force_handshake", tunnel, NO_INPUT, (dst, dst_size), call) }
}

#[unsafe(no_mangle)]
extern "C" fn wireguard_stats(tunnel: Option<&Tunnel>) -> Stats {
    let stats = contain(|| Some(tunnel?.lock().ok()?.tunn.stats()));
    let (age, tx_bytes, rx_bytes, estimated_loss, round_trip) = stats.flatten().unwrap_or_default();
    Stats {
        time_since_last_handshake: age.map_or(-1, |age| age.as_secs() as i64),
        tx_bytes,
        rx_bytes,
        estimated_loss,
        estimated_rtt: round_trip.map_or(-1, |millis| millis as i32),
        reserved: [0; 56],
    }
}

type Call = for<'a> fn(&mut Tunn, &[u8], &'a mut [u8]) -> TunnResult<'a>;

const NO_INPUT: (*const u8, u32) = (std::ptr::null(), 0);

/// Makes a call that takes bytes and gives bytes.
///
/// # Safety
/// `src` must be null or readable, and `dst` null or writable, each for its size.
unsafe fn exchange(
    name: &str,
    tunnel: Option<&Tunnel>,
    (src, src_size): (*const u8, u32),
    (dst, dst_size): (*mut u8, u32),
    call: Call,
) -> Outcome {
    let outcome = contain(|| {
        let state = tunnel.and_then(|tunnel| tunnel.lock().ok());
        let State { tunn, output } = &mut *state.ok_or(WireGuardError::LockFailed)?;
        if src.is_null() && src_size > 0 || dst.is_null() && dst_size > 0 {
            return Err(WireGuardError::InvalidPacket);
        }
        let room = MAX_WIREGUARD_PACKET_SIZE.min(dst_size as usize);
        output.resize(room.max(output.len()), 0);
        let input = match src_size {
            0 => &[],
            // SAFETY: it is readable, and is not written before this slice's last use.
            _ => unsafe { std::slice::from_raw_parts(src, src_size as usize) },
        };
        let (op, bytes) = match call(tunn, input, &mut output[..room]) {
            TunnResult::Done => return Ok(Outcome { op: Op::Done, size: 0 }),
            TunnResult::Err(error) => return Err(error),
            TunnResult::WriteToNetwork(datagram) => (Op::WriteToNetwork, datagram),
            TunnResult::WriteToTunnelV4(packet, _) => (Op::WriteToTunnelV4, packet),
            TunnResult::WriteToTunnelV6(packet, _) => (Op::WriteToTunnelV6, packet),
        };
        // SAFETY: `bytes` lie within our own `output[..room]`, and `dst` is writable for `room`.
        unsafe { dst.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(Outcome { op, size: bytes.len() })
    });
    outcome.unwrap_or(Err(WireGuardError::LockFailed)).unwrap_or_else(|error| {
        log(format_args!("{name}: {}", describe(&error)));
        Outcome { op: Op::Error, size: error as usize }
    })
}

fn describe(error: &WireGuardError) -> String {
    match error {
        // The names of these two do not say what they mean here.
        WireGuardError::IncorrectPacketLength => {
            "a handshake's datagrams were fetched too slowly; tick at least once a second".into()
        }
        WireGuardError::LockFailed => "the tunnel is NULL, or has met a bug in the library".into(),
        other => format!("{other:?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_an_error_and_ends_the_tunnel() {
        let key = Some(c"AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=");
        let tunnel = make_tunnel([key, key, None], 0, 0).unwrap();
        // SAFETY: there are no buffers.
        let run =
            |call| unsafe { exchange("test", Some(&tunnel), NO_INPUT, (null_mut(), 0), call) };
        let (idle, bug): (Call, Call) = (|_, _, _| TunnResult::Done, |_, _, _| panic!("a bug"));

        assert_eq!(run(idle).op, Op::Done);
        for call in [bug, idle] {
            assert_eq!(run(call), Outcome { op: Op::Error, size: 14 });
        }
        assert_eq!(wireguard_stats(Some(&tunnel)).time_since_last_handshake, -1);
    }
}
