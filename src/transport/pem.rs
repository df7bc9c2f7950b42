//! PEM, read as loosely as Apache reads it: a properties file or a variable may have lost the line ends.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

pub struct Block<'a> {
    pub label: &'a str,
    pub bytes: Vec<u8>,
}

/// Every block of `text`. The error is worded to follow a key's name, and quotes nothing.
pub fn blocks(text: &str) -> Result<Vec<Block<'_>>, &'static str> {
    text.split("-----BEGIN ").skip(1).map(block).collect()
}

fn block(text: &str) -> Result<Block<'_>, &'static str> {
    let unended = "has a PEM block that does not end";
    let (label, rest) = text.split_once("-----").ok_or(unended)?;
    let (body, _) = rest.split_once("-----END ").ok_or(unended)?;
    if body.contains("Proc-Type:") {
        return Err("has a key in OpenSSL's old encrypted form; convert it with `openssl pkcs8 -topk8`");
    }
    let mut digits = body.replace("\\n", "").replace("\\r", "");
    digits.retain(|each| !each.is_whitespace() && each != '\\');
    Ok(Block { label, bytes: STANDARD.decode(digits).map_err(|_| "has a PEM block that is not base64")? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_ends_may_be_anything_or_nothing() {
        for end in ["\n", "\r\n", " ", "", "\\n", " \\\n"] {
            let text = ["note", "-----BEGIN A B-----", "aGVs", "bG8=", "-----END A B-----", ""].join(end).repeat(2);
            let read: Vec<_> = blocks(&text).unwrap().into_iter().map(|block| (block.label, block.bytes)).collect();
            assert_eq!(read, vec![("A B", b"hello".to_vec()); 2], "{end:?}");
        }
    }

    #[test]
    fn a_block_that_is_cut_short_is_an_error() {
        assert!(blocks("-----BEGIN A-----\naGVs\n").is_err());
    }
}
