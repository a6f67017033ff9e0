//! How a change of keys stands, in words and by name.

use pqwg_core::{KeyChange, Refusal};

pub(crate) fn describe_key_change(change: KeyChange) -> String {
    match change {
        KeyChange::Offline => "it is offline, and follows when it connects".to_owned(),
        KeyChange::Unanswered => {
            "it answers no offer; stock WireGuard and the first pqwgd must be changed by hand"
                .to_owned()
        }
        KeyChange::Refused(why) => format!("the peer refuses: {why}"),
        KeyChange::Declined(why) => format!("this side refuses: {why}"),
        _ => "it is under way".to_owned(),
    }
}

/// The stable names that JSON uses for it, and for any refusal.
pub(crate) fn key_change_names(change: KeyChange) -> (&'static str, Option<&'static str>) {
    match change {
        KeyChange::Offline => ("offline", None),
        KeyChange::Unanswered => ("unanswered", None),
        KeyChange::Refused(why) => ("refused", Some(why.name())),
        KeyChange::Declined(why) => ("declined", Some(why.name())),
        _ => ("under_way", None),
    }
}

pub(super) fn from_names(name: &str, refusal: Option<&str>) -> Option<KeyChange> {
    let why = Refusal::ALL.iter().copied().find(|why| Some(why.name()) == refusal);
    let why = why.unwrap_or(Refusal::Other);
    use KeyChange::*;
    let all = [Offline, UnderWay, Unanswered, Refused(why), Declined(why)];
    all.into_iter().find(|&change| key_change_names(change).0 == name)
}
