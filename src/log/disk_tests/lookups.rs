//! Lookups by offset, position and time, against a linear scan.

use std::io;

use super::*;
use crate::log::scan::{ReadAt, find_offset, find_timestamp, last_boundary};
use crate::record::Inflater;

/// A segment with gaps in its offsets, and timestamps that rise, stand still and fall. Also each record's offset and time.
fn random_segment(seed: u64) -> (TestLog, Vec<(Offset, i64)>) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut log = TestLog::new(MODES[seed as usize % 2]);
    let (mut records, mut clock) = (Vec::new(), 20);
    for _ in 0..random.usize(1..50) {
        log.next_offset = log.next_offset + random.choice([0, 0, 0, 3]).unwrap();
        clock += random.choice([0, 0, 1, 5]).unwrap();
        let timestamps: Vec<i64> = (0..random.usize(1..4)).map(|_| clock - random.i64(0..8)).collect();
        records.extend((0..).map(|delta| log.next_offset + delta).zip(timestamps.iter().copied()));
        log.append(&timestamps, random.choice([0, 0, 0, 40, 3000]).unwrap());
    }
    (log, records)
}

/// The index as it was built, and as it reads back from its files.
fn both_indexes(log: &TestLog) -> [SegmentIndex; 2] {
    log.seal();
    let loaded = SegmentIndex::load(&log.dir, Offset(0), &log.active_file(), log.index.size_bytes(), INTERVAL_BYTES);
    [log.index.clone(), loaded.unwrap()]
}

#[test]
fn reading_from_an_offset_agrees_with_a_linear_scan() {
    for seed in 0..12 {
        let (log, _) = random_segment(seed);
        let (file, end, mut random) = (log.active_file(), log.index.size_bytes(), fastrand::Rng::with_seed(seed));
        let indexes = both_indexes(&log);
        for offset in (0..=log.next_offset.0).map(Offset) {
            let index = &indexes[random.usize(..2)];
            let from = index.position_for_offset(offset);
            let rest = &log.written[log.written.partition_point(|batch| batch.header.last_offset() < offset)..];
            let found = find_offset(&file, from, end, offset).unwrap();
            assert_eq!(found, rest.first().map(|batch| (batch.position, batch.header)));

            let max_bytes = random.usize(..8000);
            let fitting = rest.iter().take_while(|batch| batch.end() - rest[0].position <= max_bytes as u64);
            let expected: Vec<_> = fitting.map(|batch| &batch.bytes[..]).collect();
            assert!(log.read(index, offset, max_bytes).unwrap() == expected.concat());
        }
    }
}

#[test]
fn the_last_boundary_agrees_with_a_linear_scan() {
    for seed in 0..12 {
        let (log, _) = random_segment(seed);
        let bytes = fs::read(log.active_path()).unwrap();
        for batch in &log.written {
            for (limit, expected) in [(batch.end() - 1, batch.position), (batch.end(), batch.end())] {
                let from = log.index.position_at_or_before(limit);
                assert_eq!(last_boundary(&bytes[..limit as usize], from, limit).unwrap(), expected);
            }
        }
    }
}

#[test]
fn a_search_by_time_agrees_with_a_linear_scan() {
    for seed in 0..12 {
        let (log, records) = random_segment(seed);
        let (file, mut inflater, mut random) = (log.active_file(), Inflater::new(0), fastrand::Rng::with_seed(seed));
        for index in both_indexes(&log) {
            for timestamp in 0..index.max_timestamp() + 2 {
                let start = Offset(if random.bool() { 0 } else { random.i64(0..log.next_offset.0) });
                let from = index.position_for_timestamp(timestamp);
                let found = find_timestamp(&file, from, index.size_bytes(), timestamp, start, &mut inflater).unwrap();
                let expected = records.iter().find(|record| record.0 >= start && record.1 >= timestamp);
                assert_eq!(found.map(|found| (found.offset, found.timestamp)), expected.copied());
            }
        }
    }
}

#[test]
fn a_search_by_time_skips_a_long_run_of_equal_timestamps() {
    let mut log = TestLog::new(IoMode::PageCache);
    (0..100).for_each(|_| log.append(&[5], 300));
    log.append(&[6], 300);
    assert_eq!(log.index.position_for_timestamp(6), log.written[99].position);
}

#[test]
fn an_index_is_full_one_time_entry_early_and_holds_only_31_bit_offsets() {
    let mut log = TestLog::new(IoMode::PageCache);
    log.append_batches(4, 300);
    assert!(log.index.is_full(48) && !log.index.is_full(60));
    assert!(log.index.can_hold(Offset(i32::MAX.into())) && !log.index.can_hold(Offset(1 << 31)));
}

/// Gives a few bytes at a time of what is resident, and would block on the rest.
struct Resident<'a>(&'a [u8]);

impl ReadAt for Resident<'_> {
    fn read_at(&self, position: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let length = buffer.len().min(50);
        match self.0.read_at(position, &mut buffer[..length])? {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            count => Ok(count),
        }
    }
}

#[test]
fn a_scan_copes_with_short_reads_and_passes_on_would_block() {
    let log = TestLog::with_segments(IoMode::PageCache, 1);
    let bytes = fs::read(log.active_path()).unwrap();
    let (source, end) = (Resident(&bytes[..log.written[2].end() as usize]), bytes.len() as u64);
    assert_eq!(find_offset(&source, 0, end, Offset(4)).unwrap().unwrap().0, log.written[2].position);
    assert_eq!(find_offset(&source, 0, end, Offset(6)).unwrap_err().kind(), io::ErrorKind::WouldBlock);
}

#[test]
fn a_read_serves_the_batches_before_damage_and_then_reports_it() {
    let log = TestLog::with_segments(IoMode::PageCache, 1);
    edit(&log.active_path(), |bytes| bytes[log.written[1].position as usize + 16] = 9);
    let read = |offset| log.read(&log.index, Offset(offset), 1 << 20);
    assert_eq!(read(0).unwrap(), log.written[0].bytes);
    assert_eq!(read(2).unwrap_err().kind(), io::ErrorKind::InvalidData);
}

#[test]
fn a_read_past_the_end_of_a_file_is_short_in_either_mode() {
    for mode in MODES {
        let log = TestLog::with_segments(mode, 1);
        let bytes = fs::read(log.active_path()).unwrap();
        assert_eq!(log.active_file().read_at(7, 10_000).unwrap(), bytes[7..]);
        assert!(log.active_file().read_at(bytes.len() as u64 + 9, 100).unwrap().is_empty());
    }
}
