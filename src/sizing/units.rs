//! Rates, sizes and times as people write them.
//!
//! They are parsed into whole numbers, so that 0.9 GB/s over 0.3 GB/s is 3, and not a little more.

use std::fmt;
use std::num::NonZeroU64;
use std::str::FromStr;
use std::time::Duration;

/// With these limits, no product below overflows 128 bits.
const DIGITS_MAX: usize = 18;
const TIME_MAX: Duration = Duration::from_secs(3600);

const PREFIXES: [(&str, u64); 9] = [
    ("", 1),
    ("k", 1_000),
    ("m", 1_000_000),
    ("g", 1_000_000_000),
    ("t", 1_000_000_000_000),
    ("ki", 1 << 10),
    ("mi", 1 << 20),
    ("gi", 1 << 30),
    ("ti", 1 << 40),
];

/// Data per second, above zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rate {
    bits_per_second: NonZeroU64,
}

/// An amount of data. It is shown in decimal units, as rates are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl Rate {
    /// Rounded down to the four digits that are shown, so that the working can be checked by hand.
    pub fn of(size: Size, time: Duration) -> Self {
        let bytes_per_second = u128::from(size.0) * 1_000_000_000 / time.as_nanos().max(1);
        let step = 10_u128.pow(bytes_per_second.max(1).ilog10().saturating_sub(3));
        let bits = u64::try_from(bytes_per_second / step * step * 8).unwrap_or(u64::MAX);
        Self { bits_per_second: NonZeroU64::new(bits).unwrap_or(NonZeroU64::MIN) }
    }

    /// How many streams of `each` it takes to carry this.
    pub fn streams_of(self, each: Self) -> u64 {
        self.bits_per_second.get().div_ceil(each.bits_per_second.get())
    }

    pub fn over(self, time: Duration) -> Size {
        let bytes = (u128::from(self.bits_per_second.get()) * time.as_nanos()).div_ceil(8_000_000_000);
        Size(bytes.try_into().unwrap_or(u64::MAX))
    }
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, unit) = split(text);
        if let Some(prefix @ ("k" | "m" | "g" | "t")) = unit.strip_suffix("b/s") {
            let prefix = prefix.to_uppercase();
            return Err(format!("{unit} could be bytes or bits: write {prefix}B/s or {prefix}bit/s"));
        }
        let in_bits = |(suffix, bits): (&str, u64)| Some(multiplier(unit.strip_suffix(suffix)?)? * bits);
        let factor = [("B/s", 8), ("Bps", 8), ("bit/s", 1), ("bps", 1), ("b/s", 1)].into_iter().find_map(in_bits);
        let factor = factor.ok_or("write a number and a unit, such as 50MB/s, 1.5GiB/s or 10Gbps")?;
        Ok(Self { bits_per_second: scaled(number, factor)? })
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, unit) = split(text);
        let factor = if unit.is_empty() { Some(1) } else { unit.strip_suffix('B').and_then(multiplier) };
        Ok(Self(scaled(number, factor.ok_or("write a size such as 100B, 16KiB or 1GB")?)?.get()))
    }
}

pub fn parse_time(text: &str) -> Result<Duration, String> {
    let (number, unit) = split(text);
    let factor = match unit {
        "us" | "µs" => 1_000,
        "ms" => 1_000_000,
        "s" => 1_000_000_000,
        _ => return Err("write a number and a unit, such as 200us, 50ms or 3s".to_owned()),
    };
    let time = Duration::from_nanos(scaled(number, factor)?.get());
    if time > TIME_MAX { Err(format!("the limit is {TIME_MAX:?}")) } else { Ok(time) }
}

fn split(text: &str) -> (&str, &str) {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    (number, unit.trim_start())
}

fn multiplier(prefix: &str) -> Option<u64> {
    PREFIXES.iter().find(|(name, _)| name.eq_ignore_ascii_case(prefix)).map(|(_, factor)| *factor)
}

/// A decimal number times `factor`, rounded down.
fn scaled(number: &str, factor: u64) -> Result<NonZeroU64, String> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.len() + fraction.len() > DIGITS_MAX {
        return Err(format!("write at most {DIGITS_MAX} digits"));
    }
    let digits: u128 = format!("{whole}{fraction}").parse().map_err(|_| "it does not start with a number")?;
    let value = digits * u128::from(factor) / 10_u128.pow(fraction.len() as u32);
    let value = u64::try_from(value).map_err(|_| "it is too large")?;
    NonZeroU64::new(value).ok_or_else(|| "it must be above zero".to_owned())
}

fn write_bytes(f: &mut fmt::Formatter<'_>, bytes: f64, suffix: &str) -> fmt::Result {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    let (divisor, unit) = units.into_iter().find(|(divisor, _)| bytes >= *divisor).unwrap_or((1.0, "B"));
    let number = format!("{:.3}", bytes / divisor);
    f.pad(&format!("{} {unit}{suffix}", number.trim_end_matches('0').trim_end_matches('.')))
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_bytes(f, self.bits_per_second.get() as f64 / 8.0, "/s")
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_bytes(f, self.0 as f64, "")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rate(text: &str) -> Rate {
        text.parse().unwrap()
    }

    #[test]
    fn bits_and_bytes_and_both_kinds_of_prefix_are_told_apart() {
        for same in ["10Gbps", "10gbps", "10 Gbit/s", "10Gb/s", "1250MB/s", "1.25GBps", "1250000000B/s"] {
            assert_eq!(rate(same).to_string(), "1.25 GB/s", "{same}");
        }
        assert_eq!(rate("1MiB/s").over(Duration::from_secs(1)), Size(1 << 20));
        assert_eq!("16KiB".parse(), Ok(Size(16_384)));
        assert_eq!(parse_time("0.2ms"), Ok(Duration::from_micros(200)));
    }

    #[test]
    fn what_is_unclear_or_out_of_range_is_refused() {
        for text in ["", "50", "50MB", "50mb/s", "MB/s", "0MB/s", "-1MB/s", "1.2.3MB/s", "1e9B/s", "99999999999TB/s"] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
        for text in ["50", "0ms", "3601s", &format!("0.{}1s", "0".repeat(50))] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }

    #[test]
    fn division_is_exact() {
        assert_eq!(rate("2.1GB/s").streams_of(rate("0.7GB/s")), 3);
        assert_eq!(rate("2.100000001GB/s").streams_of(rate("0.7GB/s")), 4);
        assert_eq!(Rate::of(Size(123_456_789), Duration::from_secs(1)), rate("123.4MB/s"));
    }
}
