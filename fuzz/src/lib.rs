//! What the targets share: the choice of a parser, seeds, scratch files and a cap on memory.

pub mod quorum;
pub mod varints;

use std::alloc::System;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use ringway::checksum::crc32c;
use ringway::record::BatchHeader;

/// libFuzzer's `-malloc_limit_mb` needs a sanitizer's hooks, so the allocator has the limit itself.
const HEAP_MAX_BYTES: usize = 256 << 20;

#[global_allocator]
pub static HEAP: cap::Cap<System> = cap::Cap::new(System, HEAP_MAX_BYTES);

/// The only folder that a target writes to.
pub static SCRATCH: LazyLock<PathBuf> = LazyLock::new(|| {
    let path = env::temp_dir().join(format!("ringway-fuzz-{}", std::process::id()));
    fs::create_dir_all(&path).unwrap();
    path
});

pub type Seeds = Vec<Vec<u8>>;

/// What runs one parser, and what makes valid inputs for it.
pub type Parser = (fn(&[u8]), fn() -> Seeds);

/// Declares a target whose first byte picks a parser. New ones go at the end, so that a corpus keeps its meaning.
#[macro_export]
macro_rules! target {
    ($($run:ident: $seeds:expr),+ $(,)?) => {
        const PARSERS: &[$crate::Parser] = &[$(($run, $seeds)),+];

        libfuzzer_sys::fuzz_target!(init: $crate::write_seeds(PARSERS), |input: &[u8]| {
            if let Some((choice, rest)) = input.split_first() {
                PARSERS[usize::from(*choice) % PARSERS.len()].0(rest);
            }
        });
    };
}

/// Fills the folder that `FUZZ_SEEDS` names, if it is set.
pub fn write_seeds(parsers: &[Parser]) {
    let Some(folder) = env::var_os("FUZZ_SEEDS").map(PathBuf::from) else { return };
    for (choice, (_, seeds)) in (0u8..).zip(parsers) {
        for (number, seed) in seeds().iter().enumerate() {
            fs::write(folder.join(format!("seed-{choice}-{number}")), after(&[choice], seed)).unwrap();
        }
    }
}

pub fn after(prefix: &[u8], rest: impl AsRef<[u8]>) -> Vec<u8> {
    [prefix, rest.as_ref()].concat()
}

pub fn texts(texts: &[&str]) -> Seeds {
    texts.iter().map(|text| text.as_bytes().to_vec()).collect()
}

/// Unlike a length, a separator still holds when a mutation changes the size of a part.
const SEPARATOR: &[u8] = b"\xfe<>\xfd";

pub fn parts(mut input: &[u8]) -> Vec<&[u8]> {
    let mut parts = Vec::new();
    while let Some(end) = input.windows(SEPARATOR.len()).position(|window| window == SEPARATOR) {
        parts.push(&input[..end]);
        input = &input[end + SEPARATOR.len()..];
    }
    parts.push(input);
    parts
}

pub fn joined<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> Vec<u8> {
    Vec::from_iter(parts.into_iter().map(|part| part.as_ref().to_vec())).join(SEPARATOR)
}

/// The first two parts, if there are two and they are text.
pub fn two_texts(input: &[u8]) -> Option<(&str, &str)> {
    let [first, second, ..] = parts(input)[..] else { return None };
    str::from_utf8(first).ok().zip(str::from_utf8(second).ok())
}

pub fn holds(haystack: &[u8], needle: &[u8]) -> bool {
    haystack.windows(needle.len()).any(|window| window == needle)
}

/// Gives each whole batch the checksum that its bytes call for.
pub fn repair_batches(mut bytes: &mut [u8]) {
    while let Some(header) = BatchHeader::parse(bytes).ok().filter(|header| header.size_bytes() <= bytes.len()) {
        let batch;
        (batch, bytes) = bytes.split_at_mut(header.size_bytes());
        let checksum = crc32c(&batch[21..]);
        batch[17..21].copy_from_slice(&checksum.to_be_bytes());
    }
}

pub fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

pub fn files_under(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else { return vec![path.to_owned()] };
    let mut files: Vec<_> = entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect();
    files.sort();
    files
}

/// Where the stored node of `tests/fixtures` is unpacked. Only seeds use it.
pub static FIXTURE: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = SCRATCH.join("fixture");
    fs::create_dir_all(&folder).unwrap();
    let mut tar = Command::new("tar");
    assert!(
        tar.arg("-xf")
            .arg(in_project("tests/fixtures/format-1.tar.xz"))
            .current_dir(&folder)
            .status()
            .unwrap()
            .success()
    );
    folder
});

/// The fixture's small files whose paths hold `part` and end in `suffix`.
pub fn fixture_files(part: &str, suffix: &str) -> Seeds {
    let is_wanted = |path: &PathBuf| path.to_str().is_some_and(|path| path.contains(part) && path.ends_with(suffix));
    let contents = files_under(&FIXTURE).into_iter().filter(is_wanted).map(|path| fs::read(path).unwrap());
    contents.filter(|bytes| bytes.len() < 8 << 10).collect()
}
