//! Time as an argument, and the timestamps in InitHello.

use std::time::{Duration, SystemTime};

/// The present moment, on the caller's two clocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Now {
    /// Time since any fixed origin. It must never go back, and should count suspend, or keys
    /// outlive their limit. On Linux and macOS, `std::time::Instant` does not count suspend.
    pub monotonic: Duration,
    /// The time of day. It stamps handshakes and status, drives no timer, and may jump.
    pub wall: SystemTime,
}

impl Now {
    /// The moment at which the two clocks read so.
    pub fn new(monotonic: Duration, wall: SystemTime) -> Now {
        Now { monotonic, wall }
    }
}

/// A reading of `Now::monotonic`.
pub(crate) type Moment = Duration;

/// The earliest of some optional deadlines.
pub(crate) fn earliest(deadlines: impl IntoIterator<Item = Option<Moment>>) -> Option<Moment> {
    deadlines.into_iter().flatten().min()
}

/// TAI64N. Being big-endian, its bytes sort as its times do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Timestamp(pub [u8; 12]);

/// Makes timestamps that strictly increase, whatever the wall clock does.
#[derive(Default)]
pub(crate) struct Stamper {
    /// Since the Unix epoch.
    last: Option<Duration>,
}

impl Stamper {
    pub fn next(&mut self, wall: SystemTime) -> Timestamp {
        const TAI64_UNIX_EPOCH: u64 = 0x4000_0000_0000_000a;
        // Whole milliseconds, so that a peer gets no fine clock with which to time us.
        let now = since_epoch(wall);
        let now = Duration::new(now.as_secs(), now.subsec_millis() * 1_000_000);
        let stamp = self.last.map_or(now, |last| now.max(last + Duration::from_nanos(1)));
        self.last = Some(stamp);

        let mut bytes = [0; 12];
        bytes[..8].copy_from_slice(&(TAI64_UNIX_EPOCH + stamp.as_secs()).to_be_bytes());
        bytes[8..].copy_from_slice(&stamp.subsec_nanos().to_be_bytes());
        Timestamp(bytes)
    }

    pub fn last(&self) -> Option<SystemTime> {
        SystemTime::UNIX_EPOCH.checked_add(self.last?)
    }

    pub fn advance(&mut self, floor: SystemTime) {
        self.last = self.last.max(Some(since_epoch(floor)));
    }
}

fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timestamps_are_tai64n_and_increase_when_the_clock_does_not() {
        let wall = SystemTime::UNIX_EPOCH + Duration::new(1_800_000_000, 250_000_999);
        let mut stamper = Stamper::default();
        assert_eq!(hex::encode(stamper.next(wall).0), "400000006b49d20a0ee6b280");
        assert_eq!(hex::encode(stamper.next(wall).0), "400000006b49d20a0ee6b281");
        assert_eq!(hex::encode(stamper.next(SystemTime::UNIX_EPOCH).0), "400000006b49d20a0ee6b282");
    }
}
