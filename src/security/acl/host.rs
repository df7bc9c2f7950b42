//! An ACL's host: every host, one address as Java spells it, or a range in CIDR notation.

use std::net::IpAddr;

use super::rule::WILDCARD;

/// Java writes all eight groups of an IPv6 address, and takes one that maps an IPv4 address for that address.
pub fn java_spelling(address: IpAddr) -> String {
    match address.to_canonical() {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => address.segments().map(|group| format!("{group:x}")).join(":"),
    }
}

pub(super) fn check(host: &str) -> Result<(), String> {
    if host.is_empty() {
        Err(format!("The host is empty. Give {WILDCARD} for every host."))
    } else if host.contains('/') && parse_range(host).is_none() {
        Err(format!("The host {host:.100} is not a range like 10.0.0.0/8 or 2001:db8::/32."))
    } else {
        Ok(())
    }
}

/// As on Apache, a single address is compared as text, so `::1` matches nobody.
pub(super) fn covers(host: &str, address: IpAddr) -> bool {
    if host == WILDCARD {
        return true;
    }
    match (parse_range(host), address.to_canonical()) {
        (Some((IpAddr::V4(base), bits)), IpAddr::V4(address)) => {
            (base.to_bits() ^ address.to_bits()).leading_zeros() >= bits
        }
        (Some((IpAddr::V6(base), bits)), IpAddr::V6(address)) => {
            (base.to_bits() ^ address.to_bits()).leading_zeros() >= bits
        }
        (Some(_), _) => false,
        (None, address) => host.parse() == Ok(address) && host == java_spelling(address),
    }
}

/// An address, and how many of its first bits count.
fn parse_range(host: &str) -> Option<(IpAddr, u32)> {
    let (base, bits) = host.split_once('/')?;
    let (base, bits): (IpAddr, u32) = (base.parse().ok()?, bits.parse().ok()?);
    let bits_max = if base.is_ipv4() { 32 } else { 128 };
    (bits <= bits_max && base == base.to_canonical()).then_some((base, bits))
}
