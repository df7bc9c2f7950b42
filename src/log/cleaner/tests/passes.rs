//! What whole passes leave, and how they fail.

use std::os::unix::fs::MetadataExt;

use super::*;
use crate::log::damage::Damage;

const ROOMY_BYTES: usize = 1 << 20;

fn random_batch(random: &mut fastrand::Rng) -> String {
    let count = random.usize(1..6);
    let word = |_| {
        let key = random.choice(["a", "b", "c", "d", "e", "f", "g", "", "-"]).unwrap();
        match random.u8(..40) {
            // Larger than a buffer.
            0 => format!("{key}={}", "v".repeat(random.usize(60_000..80_000))),
            1..10 => key.to_owned(),
            _ => format!("{key}={}", random.u16(..)),
        }
    };
    (0..count).map(word).collect::<Vec<_>>().join(" ")
}

#[test]
fn any_history_of_writes_and_of_whole_or_abandoned_passes_matches_the_model() {
    let cleaners = [0, 200, ROOMY_BYTES].map(cleaner);
    for seed in 0..24 {
        println!("seed {seed}");
        let random = &mut fastrand::Rng::with_seed(seed);
        let mut log = TestLog::new(MODES[seed as usize % 2], [1, 600, 1 << 20][seed as usize % 3]);
        for _ in 0..50 {
            match random.u8(..10) {
                0..6 => {
                    let producer = random.bool().then(|| ProducerId(random.i64(..3)));
                    log.write(&random_batch(random), random.choice(Codec::ALL).unwrap(), producer);
                }
                6..8 => log.roll(),
                _ => {
                    log.now_ms += random.choice([0, DELETE_RETENTION_MS / 2, DELETE_RETENTION_MS]).unwrap();
                    let bound = log.model.end_offset + -random.choice([0, 0, 7]).unwrap();
                    let groups_max = random.choice([1, 2, usize::MAX, usize::MAX]).unwrap();
                    log.clean_some(random.choice(cleaners).unwrap(), bound, groups_max);
                }
            }
        }
        log.roll();
        log.clean(cleaners[2]);
    }
}

#[test]
fn a_map_with_room_for_one_key_gets_there_in_many_passes() {
    let mut log = TestLog::with_segments(IoMode::PageCache, 1, &["a=1 b=1 c=1 a=2", "b c=2 -=1"]);
    let cleaner = cleaner(0);
    assert_eq!((0..).take_while(|_| log.clean(cleaner)).count(), 6);
    assert_eq!(log.model.contents(), "3:a=2 4:b 5:c=2");
}

#[test]
fn a_tombstone_stays_until_delete_retention_after_the_pass_that_first_met_it() {
    let (mut log, cleaner) = (TestLog::with_segments(IoMode::PageCache, 1, &["a=1 a"]), cleaner(ROOMY_BYTES));
    for (wait_ms, contents) in [(0, "1:a 2:b=1"), (DELETE_RETENTION_MS - 1, "1:a 3:b=1"), (1, "4:b=1")] {
        log.now_ms += wait_ms;
        log.write("b=1", Codec::None, None);
        log.roll();
        log.clean(cleaner);
        assert_eq!(log.model.contents(), contents);
    }
}

#[test]
fn a_record_beyond_the_bound_replaces_nothing() {
    let mut log = TestLog::with_segments(IoMode::PageCache, 1 << 20, &["a=1 a=2", "a=3 a=4"]);
    log.clean_some(cleaner(ROOMY_BYTES), Offset(3), usize::MAX);
    assert_eq!(log.model.contents(), "1:a=2 2:a=3 3:a=4");
}

#[test]
fn small_segments_merge_and_keep_the_age_of_the_newest() {
    let mut log = TestLog::with_segments(IoMode::Direct, 1 << 20, &["a=1", "b=1", "c=1"]);
    let long_ago = std::time::UNIX_EPOCH + std::time::Duration::from_secs(5);
    fs::File::open(log.path(Offset(2))).unwrap().set_modified(long_ago).unwrap();
    log.clean(cleaner(ROOMY_BYTES));
    let segments = log.recover().segments;
    assert_eq!(segments.iter().map(|segment| segment.base_offset.0).collect::<Vec<_>>(), [0, 3]);
    assert_eq!(segments[0].modified_ms, 5000);
}

#[test]
fn a_large_segment_is_copied_intact_and_stays_readable_for_a_reply_that_holds_it() {
    let mut log = TestLog::new(IoMode::PageCache, 1 << 30);
    let value = "v".repeat(1 << 20);
    (0..33).for_each(|number| log.write(&format!("{}={value}", number % 2), Codec::None, None));
    log.roll();
    let lent = Arc::new(SegmentFile::open(&log.dir, Offset(0)).unwrap());
    let Begun { mut pass, end_offset, groups, .. } = log.begin(cleaner(ROOMY_BYTES), Offset(33)).unwrap().unwrap();
    let rewritten = pass.rewrite(&groups[0], Offset(0), Draft::create(&log.dir, Offset(0)).unwrap()).unwrap();
    swap(&log.dir, &groups[0], &rewritten.index).unwrap();
    pass.release(vec![lent.clone()]).unwrap();
    assert_eq!(decode(&lent.read_at(0, 2 << 20).unwrap())[0].offsets.start, Offset(0));
    log.model.clean(end_offset, end_offset, log.now_ms);
    log.assert_recovers();
}

#[test]
fn a_segment_that_loses_nothing_is_not_written_again() {
    let mut log = TestLog::with_segments(IoMode::PageCache, 1, &["a=1", "b=1 b=2"]);
    let inodes = |log: &TestLog| [0, 1].map(|base| fs::metadata(log.path(Offset(base))).unwrap().ino());
    let before = inodes(&log);
    log.clean(cleaner(ROOMY_BYTES));
    assert_eq!([0, 1].map(|place| inodes(&log)[place] == before[place]), [true, false]);
}

#[test]
fn damage_anywhere_under_a_checksum_or_in_the_framing_stops_the_pass() {
    let (log, cleaner) = (TestLog::with_segments(IoMode::PageCache, 1, &["a=1 a=2"]), cleaner(ROOMY_BYTES));
    let (found, sound) = (log.recover(), fs::read(log.path(Offset(0))).unwrap());
    let file = fs::OpenOptions::new().write(true).open(log.path(Offset(0))).unwrap();
    // Nothing covers the leader epoch.
    for position in (0..12).chain(16..sound.len()) {
        let mut damaged = sound.clone();
        damaged[position] ^= 0x40;
        std::os::unix::fs::FileExt::write_all_at(&file, &damaged, 0).unwrap();
        let error = log.begin_from(&found, cleaner, Offset(2)).err().unwrap_or_else(|| panic!("byte {position}"));
        assert_eq!(error.kind(), io::ErrorKind::InvalidData, "byte {position}");
    }
}

#[test]
fn a_length_beyond_the_cleaners_limit_is_damage_only_if_its_checksum_fails() {
    let log = TestLog::with_segments(IoMode::PageCache, 1, &[&format!("a=1 a={}", "2".repeat(100))]);
    let usual = Cleaner::new(&BrokerConfig::default());
    let cleaner = Arc::new(Cleaner { buffer_bytes: 0, batch_max_bytes: record::HEADER_BYTES, ..usual });
    let (found, mut bytes) = (log.recover(), fs::read(log.path(Offset(0))).unwrap());
    let is_damage = || Damage::within(&log.begin_from(&found, &cleaner, Offset(2)).err().unwrap()).is_some();
    assert!(!is_damage());
    bytes[11] -= 1;
    fs::write(log.path(Offset(0)), bytes).unwrap();
    assert!(is_damage());
}

#[test]
fn a_cancelled_pass_gives_up_and_changes_nothing() {
    let log = TestLog::with_segments(IoMode::PageCache, 1, &["a=1 a=2"]);
    let Begun { mut pass, cancel, groups, .. } = log.begin(cleaner(ROOMY_BYTES), Offset(2)).unwrap().unwrap();
    cancel.set();
    let rewritten = pass.rewrite(&groups[0], Offset(0), Draft::create(&log.dir, Offset(0)).unwrap());
    assert_eq!(rewritten.err().unwrap().kind(), io::ErrorKind::Interrupted);
    log.assert_recovers();
}
