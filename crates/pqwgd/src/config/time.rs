//! Points in time, as `Expires` has them.

use std::time::{SystemTime, UNIX_EPOCH};

use jiff::Timestamp;

use super::error::{Error, expected};

/// A date means its start, in UTC, so that a file says the same on every host. `None` is never.
pub(crate) fn parse(text: &str) -> Result<Option<SystemTime>, Error> {
    // That date is the custom for never, and lies just past what a timestamp holds.
    if text.is_empty() || text.eq_ignore_ascii_case("never") || text.starts_with("9999-12-31") {
        return Ok(None);
    }
    // People and `date` write a space for the T, and one before the zone.
    let (date, time) = text.split_at_checked("2030-01-31".len()).unwrap_or((text, ""));
    let time = time.trim_start_matches(['T', 't']).replace(' ', "");
    let time = if time.is_empty() { "00:00:00Z" } else { &time };
    let forms = "a date such as 2030-01-31, or a time with its zone such as 2030-01-31T18:00:00Z";
    let parsed = format!("{date}T{time}").parse::<Timestamp>();
    parsed.map(|time| Some(time.into())).map_err(|_| expected(text, forms))
}

pub(super) fn check(time: Option<SystemTime>) -> Result<(), Error> {
    if time.is_some_and(|time| time < UNIX_EPOCH || Timestamp::try_from(time).is_err()) {
        return Err(Error::new("it is not within the years 1970 to 9999"));
    }
    Ok(())
}

/// RFC 3339, to the second.
pub(crate) fn to_text(time: SystemTime) -> String {
    format!("{:.0}", Timestamp::try_from(time).unwrap_or(Timestamp::MAX))
}

/// The same, with any fraction of a second.
pub(super) fn to_exact_text(time: SystemTime) -> String {
    Timestamp::try_from(time).unwrap_or(Timestamp::MAX).to_string()
}
