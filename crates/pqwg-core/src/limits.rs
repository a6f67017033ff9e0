//! Every time limit of the protocol (section 6), under WireGuard's names where it has them.

use std::time::Duration;

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const REKEY_AFTER_MESSAGES: u64 = 1 << 60;
pub const REJECT_AFTER_MESSAGES: u64 = u64::MAX - (1 << 13);

/// A session's initiator rekeys when it sends on a session this old,
pub const REKEY_AFTER_TIME: Duration = seconds(120);
/// or receives on one this old.
pub const REKEY_ON_RECEIVE_AFTER: Duration = seconds(165);
/// After a crossing, both sides may be responders. The one with the lesser id rekeys first.
pub const RESPONDER_REKEYS_AFTER: [Duration; 2] = [seconds(135), seconds(150)];
/// A packet sent later could arrive after the session's death, so it waits for the next session.
pub const SEND_UNTIL: Duration = seconds(175);
pub const REJECT_AFTER_TIME: Duration = seconds(180);
/// When WireGuard erases idle keys. Ours are gone by then, so this is only reported.
pub const EXPIRE_AFTER: Duration = seconds(540);

/// Data received and not answered for this long draws a keepalive.
pub const KEEPALIVE_TIMEOUT: Duration = seconds(10);
/// By then it has also crossed a slow path.
pub const KEEPALIVE_DUE_WITHIN: Duration = seconds(12);
/// Data sent and not answered for this long starts a handshake.
pub const UNANSWERED_TIMEOUT: Duration = seconds(15);

pub const REKEY_TIMEOUT: Duration = seconds(5);
/// The intervals that come before `REKEY_TIMEOUT` in a PQ suite.
pub const EARLY_RETRIES: [Duration; 3] = [seconds(1), seconds(2), seconds(4)];
/// How long one pair of keys has to get an answer, before the next takes its turn.
pub const NEXT_PAIR_AFTER: Duration = seconds(1);
/// The same for an endpoint in a PQ suite, where its attempt stays answerable (RFC 8305).
pub const NEXT_ENDPOINT_AFTER: Duration = Duration::from_millis(250);
pub const MAX_JITTER_MILLIS: u64 = 333;
pub const REKEY_ATTEMPT_TIME: Duration = seconds(90);
/// When InitConf is sent again, counted from the first time.
pub const INIT_CONF_RESENDS: [Duration; 3] = [seconds(1), seconds(3), seconds(7)];

pub const COOKIE_LIFETIME: Duration = seconds(120);
pub const REASSEMBLY_TIMEOUT: Duration = seconds(2);
pub const LOAD_LINGERS: Duration = seconds(1);
