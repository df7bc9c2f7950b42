//! The SCRAM users of a new cluster, written as for Apache's `kafka-storage format --add-scram`.

use std::collections::BTreeMap;
use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use regex::Regex;

use super::{Mechanism, ScramHash};
use crate::config::{Problem, Secret, Settings};

pub const INITIAL_USERS: &str = "ringway.sasl.scram.initial.users";
const FIELDS: [&str; 5] = ["name", "password", "iterations", "salt", "saltedpassword"];

#[derive(Clone)]
pub enum ScramSecret {
    Password(Secret),
    /// What PBKDF2 made of the password.
    Salted(Vec<u8>),
}

impl fmt::Debug for ScramSecret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Secret::default().fmt(formatter)
    }
}

#[derive(Clone, Debug)]
pub struct InitialUser {
    pub name: String,
    pub hash: ScramHash,
    pub iterations: u32,
    /// `None` leaves it to be drawn.
    pub salt: Option<Vec<u8>>,
    pub secret: ScramSecret,
}

/// No problem quotes the setting.
pub fn users(settings: &Settings) -> Result<Vec<InitialUser>, Problem> {
    let Some(text) = settings.non_empty(INITIAL_USERS) else { return Ok(Vec::new()) };
    // A password may hold a bracket, so an entry ends only where the next begins.
    let opening = Regex::new(r"(?:^|\][\s,;]*)(SCRAM-SHA-\d+)=\[").expect("the pattern is valid");
    let names: Vec<_> = opening.captures_iter(text).map(|found| found.extract::<1>().1[0]).collect();
    let problem = |cause: String| {
        Problem::new(INITIAL_USERS, settings.origin(INITIAL_USERS), format!("{INITIAL_USERS} (--add-scram) {cause}"))
            .hint("SCRAM-SHA-512=[name=alice,password=\"...\"]")
    };
    let mut bodies = text.strip_suffix(']').into_iter().flat_map(|text| opening.split(text));
    if names.is_empty() || bodies.next() != Some("") {
        return Err(problem("is not a list of MECHANISM=[name=...,password=...]".to_owned()));
    }
    let entries = names.into_iter().zip(bodies).zip(1..);
    entries
        .map(|((name, body), nth)| user(name, body).map_err(|cause| problem(format!("entry {nth} {cause}"))))
        .collect()
}

fn user(mechanism: &str, body: &str) -> Result<InitialUser, String> {
    let Some(Mechanism::Scram(hash)) = Mechanism::parse(mechanism) else {
        return Err("is for neither SCRAM-SHA-256 nor SCRAM-SHA-512".to_owned());
    };
    let fields = fields(body)
        .ok_or_else(|| format!("has a part that is none of {}, or has one twice", FIELDS.join("=, ") + "="))?;
    let decoded = |name| {
        let bytes =
            fields.get(name).map(|text| STANDARD.decode(text).map_err(|_| format!("has a {name} that is not base64")));
        bytes.transpose()
    };
    let (least, most) = ScramHash::ITERATIONS.into_inner();
    let iterations = fields.get("iterations").map_or(Some(least), |text| text.parse().ok());
    let iterations = iterations.filter(|count| ScramHash::ITERATIONS.contains(count));
    let salt = decoded("salt")?;
    let secret = match (fields.get("password"), decoded("saltedpassword")?) {
        (Some(password), None) if !password.is_empty() => ScramSecret::Password(Secret::new(*password)),
        (None, Some(salted)) if salt.is_some() => ScramSecret::Salted(salted),
        _ => return Err("needs either a password, or a salt and a saltedpassword".to_owned()),
    };
    Ok(InitialUser {
        name: fields.get("name").filter(|name| !name.is_empty()).ok_or("has no name")?.to_string(),
        hash,
        iterations: iterations.ok_or_else(|| format!("must have from {least} to {most} iterations"))?,
        salt,
        secret,
    })
}

/// Splits `a=b,c="d,e"`.
fn fields(mut rest: &str) -> Option<BTreeMap<&str, &str>> {
    let mut fields = BTreeMap::new();
    while !rest.is_empty() {
        let (name, after) = rest.split_once('=')?;
        let value;
        (value, rest) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once("\",").or_else(|| Some((quoted.strip_suffix('"')?, "")))?,
            None => after.split_once(',').unwrap_or((after, "")),
        };
        if !FIELDS.contains(&name.trim()) || fields.insert(name.trim(), value).is_some() {
            return None;
        }
    }
    Some(fields)
}
