//! Damage at every byte of a segment, as a reader, the scrub and `ringway verify` see it.

use super::*;
use crate::log::damage::{Check, Damage};
use crate::log::verify::Verifier;
use crate::log::walk::Walk;

/// No checksum covers the leader epoch, and no reader needs it.
const EPOCH_FIELD: std::ops::Range<u64> = 12..16;

/// Six batches of one size, and every way to spoil them that is worth trying: the position, and the bytes that result.
fn spoilt_segments() -> (TestLog, Vec<(u64, Vec<u8>)>) {
    let mut log = TestLog::new(IoMode::PageCache);
    log.append_batches(6, 5);
    let (whole, mut spoilt) = (fs::read(log.active_path()).unwrap(), Vec::new());
    for position in 0..whole.len() {
        for mask in [0x01, 0x02, 0x80] {
            let mut bytes = whole.clone();
            bytes[position] ^= mask;
            spoilt.push((position as u64, bytes));
        }
        spoilt.push((position as u64, whole[..position].to_vec()));
    }
    // A length that ends at a later boundary leaves a chain that looks compacted.
    for pair in log.written.windows(2) {
        let (mut bytes, at) = (whole.clone(), pair[0].position as usize + 8);
        bytes[at..at + 4].copy_from_slice(&((pair[1].end() - pair[0].position - 12) as u32).to_be_bytes());
        spoilt.push((at as u64, bytes));
    }
    (log, spoilt)
}

fn batch_at(log: &TestLog, position: u64) -> &Written {
    log.written.iter().find(|batch| position < batch.end()).unwrap()
}

#[test]
fn a_reader_gets_the_batches_that_it_asked_for_or_an_error() {
    let (log, spoilt) = spoilt_segments();
    let whole = fs::read(log.active_path()).unwrap();
    for (position, bytes) in spoilt {
        let hit = batch_at(&log, position);
        if EPOCH_FIELD.contains(&(position - hit.position)) {
            continue;
        }
        edit(&log.active_path(), |stored| stored.clone_from(&bytes));
        for batch in &log.written {
            let (offset, from) = (batch.header.base_offset(), batch.position as usize);
            match log.read(&log.index, offset, 1 << 20) {
                Ok(read) => assert!(!read.is_empty() && whole[from..].starts_with(&read), "{position}, {offset}"),
                Err(error) => {
                    assert!(batch.position >= hit.position, "{position}, {offset}: {error}");
                    assert!(Damage::of_error(&error, offset).is_some(), "{position}, {offset}: {error}");
                }
            }
        }
    }
}

#[test]
fn a_chain_that_passes_for_unbroken_has_its_lengths_and_offsets() {
    let (log, spoilt) = spoilt_segments();
    let chain = Chain::to(Offset(0), &log.index, log.index.size_bytes(), log.next_offset);
    assert!(chain.is_unbroken(&log.active_file(), u64::MAX).unwrap());
    for (position, bytes) in spoilt.iter().filter(|(at, _)| at - batch_at(&log, *at).position < EPOCH_FIELD.start) {
        edit(&log.active_path(), |stored| stored.clone_from(bytes));
        let limit = batch_at(&log, *position).end();
        assert!(!chain.is_unbroken(&log.active_file(), limit).unwrap_or(false), "byte {position}");
    }
}

#[test]
fn a_check_finds_the_damage_and_vouches_for_nothing_from_it_on() {
    let (log, spoilt) = spoilt_segments();
    for (position, bytes) in spoilt {
        edit(&log.active_path(), |stored| stored.clone_from(&bytes));
        let (mut check, size_bytes, hit) =
            (Check::new(Offset(0), log.next_offset), bytes.len() as u64, batch_at(&log, position));
        let checked = check.advance(&mut Walk::new(&log.active_file(), size_bytes, &mut Vec::new()), size_bytes);
        match checked.and_then(|()| check.finish()) {
            Ok(()) => assert!(EPOCH_FIELD.contains(&(position - hit.position)), "byte {position}"),
            Err(error) => {
                assert!(Damage::within(&error).unwrap().offset <= hit.header.base_offset(), "byte {position}")
            }
        }
    }
}

/// The numbers of errors and of notes, from a copy of the folder: the test holds the original's lock.
fn verify(log: &TestLog) -> (usize, usize) {
    let copy = TempDir::new().unwrap();
    let (from, to) = (log.dir.folder.path.join("."), copy.path());
    assert!(std::process::Command::new("cp").arg("-r").args([&from, to]).status().unwrap().success());
    let report = Verifier::run(to).unwrap().report;
    (report.damage.len(), report.notes.len())
}

#[test]
fn verify_tells_damage_from_what_a_crash_leaves() {
    let log = TestLog::with_segments(IoMode::PageCache, 3);
    log.checkpoint(0, 16);
    edit(&log.active_path(), |bytes| bytes.extend([0; 5000]));
    assert_eq!(verify(&log), (0, 0), "padding");
    edit(&log.active_path(), |bytes| bytes.truncate(log.written[10].end() as usize + 9));
    assert_eq!(verify(&log), (0, 1), "a torn write");
    log.checkpoint(0, 24);
    assert_eq!(verify(&log), (1, 0), "the same, in what was synced");
    fs::remove_file(log.path(FileKind::Log, 8)).unwrap();
    assert_eq!(verify(&log), (2, 0), "and a lost segment");
}

#[test]
fn verify_finds_a_changed_byte_in_any_file() {
    let log = TestLog::with_segments(IoMode::PageCache, 2);
    log.stop_cleanly();
    assert_eq!(verify(&log), (0, 0));
    let root = &log.dir.folder.path;
    for (path, expected) in [
        (log.path(FileKind::Log, 0), (1, 0)),
        (log.path(FileKind::Log, 8), (1, 0)),
        (root.join("ringway.identity"), (1, 0)),
        (root.join("ringway.checkpoint"), (1, 0)),
        (log.path(FileKind::Summary, 0), (0, 1)),
        (log.path(FileKind::TimeIndex, 0), (0, 1)),
        (log.path(FileKind::Snapshot, 16), (0, 1)),
    ] {
        let flip = || edit(&path, |bytes| *bytes.last_mut().unwrap() ^= 1);
        flip();
        assert_eq!(verify(&log), expected, "{}", path.display());
        flip();
    }
}
