//! PLAIN, of RFC 4616.

use std::collections::BTreeMap;

use super::{Failure, harmless};
use crate::config::{Mechanism, Secret};

pub fn message(user: &str, password: &Secret) -> String {
    format!("\0{user}\0{}", password.reveal())
}

/// Gives the user.
pub fn check<'a>(message: &'a str, passwords: &BTreeMap<String, Secret>) -> Result<&'a str, Failure> {
    let mechanism = Mechanism::Plain;
    let [acting_as, user, password] = message.splitn(4, '\0').collect::<Vec<_>>()[..] else {
        return Err(Failure::BadMessage(mechanism));
    };
    if user.is_empty() || password.is_empty() {
        return Err(Failure::Missing(if user.is_empty() { "username" } else { "password" }));
    }
    // An unknown user takes as long as a known one.
    let known = passwords.get(user);
    match (known.unwrap_or(&Secret::default()).matches(password.as_bytes()), known) {
        (_, None) => Err(Failure::UnknownUser { mechanism, user: harmless(user) }),
        (false, _) => Err(Failure::WrongPassword { mechanism, user: harmless(user) }),
        (true, _) => Failure::check_acting_as(user, acting_as).map(|()| user),
    }
}
