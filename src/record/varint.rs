//! The zigzag varints inside a record with the byte strings that they measure, and the unsigned ones of the protocol.
//!
//! A reader advances its input, and gives `None` when the input is cut short or malformed.

use bytes::BufMut;

const BYTES_MAX: usize = 10;
const CONTINUES: u8 = 0x80;

/// Reads a varint without undoing the zigzag. One and two bytes cover nearly every varint, so they skip the loop.
#[inline(always)]
fn read_zigzag(input: &mut &[u8]) -> Option<u64> {
    let (value, rest) = match **input {
        [first, ref rest @ ..] if first < CONTINUES => (u64::from(first), rest),
        [first, second, ref rest @ ..] if second < CONTINUES => {
            (u64::from(first & !CONTINUES) | u64::from(second) << 7, rest)
        }
        _ => {
            let (value, size_bytes) = read_long_form(input)?;
            (value, input.get(size_bytes..)?)
        }
    };
    *input = rest;
    Some(value)
}

#[inline(never)]
fn read_long_form(input: &[u8]) -> Option<(u64, usize)> {
    let mut value = 0;
    for (index, &byte) in input.iter().take(BYTES_MAX).enumerate() {
        value |= u64::from(byte & !CONTINUES) << (7 * index);
        if byte < CONTINUES {
            return Some((value, index + 1));
        }
    }
    None
}

#[inline(always)]
pub fn read_i64(input: &mut &[u8]) -> Option<i64> {
    let zigzag = read_zigzag(input)?;
    Some((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed())
}

/// Reads a 32-bit varint. Java's consumer fails on one that is padded beyond five bytes, so that is malformed.
#[inline(always)]
pub fn read_i32(input: &mut &[u8]) -> Option<i32> {
    const I32_BYTES_MAX: usize = 5;
    let before_bytes = input.len();
    let value = i32::try_from(read_i64(input)?).ok()?;
    (before_bytes - input.len() <= I32_BYTES_MAX).then_some(value)
}

/// Reads a length and that many bytes.
#[inline(always)]
pub fn read_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    read_nullable_bytes(input)?
}

/// Reads a length and that many bytes, where -1 means null.
#[inline(always)]
pub fn read_nullable_bytes<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match read_i32(input)? {
        -1 => Some(None),
        length => input.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}

pub fn write(out: &mut Vec<u8>, value: i64) {
    write_unsigned(out, (value << 1 ^ value >> 63).cast_unsigned());
}

#[inline]
pub fn write_unsigned(out: &mut impl BufMut, mut value: u64) {
    while value >= u64::from(CONTINUES) {
        out.put_u8(value as u8 | CONTINUES);
        value >>= 7;
    }
    out.put_u8(value as u8);
}

/// Reads a length or a tag from the bytes that `next` gives. `None` if it goes on beyond five.
#[inline]
pub fn read_unsigned<E>(mut next: impl FnMut() -> Result<[u8; 1], E>) -> Result<Option<usize>, E> {
    let mut value = 0;
    for shift in [0, 7, 14, 21, 28] {
        let [byte] = next()?;
        value |= usize::from(byte & !CONTINUES) << shift;
        if byte < CONTINUES {
            return Ok(Some(value));
        }
    }
    Ok(None)
}

pub fn write_nullable_bytes(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    write(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(bytes.unwrap_or_default());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_of_every_width_read_back() {
        let powers = (0..63).map(|bit| 1i64 << bit);
        for value in powers.flat_map(|power| [power - 1, power, -power, -power - 1]).chain([i64::MIN, i64::MAX]) {
            let mut bytes = Vec::new();
            write(&mut bytes, value);
            let mut input = &bytes[..];
            assert_eq!((read_i64(&mut input), input.len()), (Some(value), 0));
            assert_eq!(read_i32(&mut &bytes[..]), i32::try_from(value).ok());
            assert_eq!(read_i64(&mut &bytes[..bytes.len() - 1]), None);
        }
    }

    #[test]
    fn padding_is_allowed_only_up_to_the_types_width() {
        assert_eq!(read_i32(&mut &[0x82, 0x80, 0x80, 0x80, 0][..]), Some(1));
        assert_eq!(read_i32(&mut &[0x82, 0x80, 0x80, 0x80, 0x80, 0][..]), None);
        assert_eq!(read_i64(&mut &[&[0x80; 10][..], &[0]].concat()[..]), None);
    }

    #[test]
    fn minus_one_is_the_only_negative_length() {
        assert_eq!(read_nullable_bytes(&mut &[1][..]), Some(None));
        assert_eq!(read_nullable_bytes(&mut &[3, 0, 0][..]), None);
        assert_eq!(read_bytes(&mut &[1][..]), None);
    }
}
