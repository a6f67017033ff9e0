//! Colours, times and sizes, as `wg show` writes them.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::time::{Duration, SystemTime};

use crate::Reason;

pub const BOLD: &str = "1";
pub const RED: &str = "31";
pub const GREEN: &str = "32";
pub const YELLOW: &str = "33";

#[derive(Clone, Copy)]
pub struct Painter {
    pub has_colour: bool,
}

impl Painter {
    pub fn for_standard_output() -> Painter {
        let variable = |name| std::env::var(name).unwrap_or_default();
        let has_colour = match variable("WG_COLOR_MODE").as_str() {
            "always" => true,
            "never" => false,
            _ => {
                io::stdout().is_terminal()
                    && variable("NO_COLOR").is_empty()
                    && variable("TERM") != "dumb"
            }
        };
        Painter { has_colour }
    }

    pub fn paint(self, style: &str, text: impl Display) -> String {
        if self.has_colour { format!("\x1b[{style}m{text}\x1b[0m") } else { text.to_string() }
    }

    /// Paints the words for a peer's state. Only a failure is red.
    pub fn state(self, reason: Option<Reason>, text: impl Display) -> String {
        match reason {
            None => self.paint(GREEN, text),
            Some(Reason::Idle | Reason::NoEndpoint | Reason::Invited) => text.to_string(),
            Some(Reason::Disabled | Reason::Expired | Reason::InvitationExpired) => {
                self.paint(YELLOW, text)
            }
            Some(_) => self.paint(RED, text),
        }
    }
}

pub fn ago(now: SystemTime, then: SystemTime) -> String {
    match now.duration_since(then) {
        Err(_) => "in the future; the clock has gone back".to_owned(),
        Ok(age) if age.as_secs() == 0 => "now".to_owned(),
        Ok(age) => span(age) + " ago",
    }
}

pub fn span(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let parts = [
        ("day", seconds / 86_400),
        ("hour", seconds / 3600 % 24),
        ("minute", seconds / 60 % 60),
        ("second", seconds % 60),
    ];
    let words = parts.into_iter().filter(|&(_, count)| count > 0);
    let words =
        words.map(|(unit, count)| format!("{count} {unit}{}", if count == 1 { "" } else { "s" }));
    words.collect::<Vec<_>>().join(", ")
}

pub fn size(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match bytes.checked_ilog2().unwrap_or(0) / 10 {
        0 => format!("{bytes} B"),
        power => {
            format!("{:.2} {}", bytes as f64 / (1u64 << (10 * power)) as f64, UNITS[power as usize])
        }
    }
}

#[test]
fn sizes_reach_the_largest_counter() {
    assert_eq!([1023, 1024, u64::MAX].map(size), ["1023 B", "1.00 KiB", "16.00 EiB"]);
}
