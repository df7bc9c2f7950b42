//! Recovery from crashes and damage.

use super::*;

/// The bytes of a batch that neither its checksum nor its framing covers: the base offset and the leader epoch.
fn is_unchecked(position_in_batch: u64) -> bool {
    matches!(position_in_batch, 0..8 | 12..16)
}

/// Damages the active segment at each byte in turn, and expects the batches before the first changed byte to stay.
fn recover_from_damage_at_every_byte(damage: impl Fn(&mut Vec<u8>, usize)) {
    let mut log = TestLog::new(IoMode::PageCache);
    log.append_batches(3, 1);
    let whole = fs::read(log.active_path()).unwrap();
    for position in 0..whole.len() {
        let mut damaged = whole.clone();
        damage(&mut damaged, position);
        let is_harmed = |batch: &Written| {
            let has_changed = |at: u64| damaged.get(at as usize) != whole.get(at as usize);
            (batch.position..batch.end()).any(|at| has_changed(at) && !is_unchecked(at - batch.position))
        };
        if let Some(sound) = log.written.iter().position(is_harmed) {
            edit(&log.active_path(), |bytes| *bytes = damaged);
            log.assert_recovers(sound);
        }
    }
}

#[test]
fn a_log_cut_at_any_byte_keeps_its_whole_batches() {
    recover_from_damage_at_every_byte(|bytes, position| bytes.truncate(position));
}

#[test]
fn a_log_zeroed_from_any_byte_keeps_its_whole_batches() {
    recover_from_damage_at_every_byte(|bytes, position| bytes[position..].fill(0));
}

#[test]
fn a_flipped_byte_cuts_the_log_at_its_batch() {
    recover_from_damage_at_every_byte(|bytes, position| bytes[position] ^= 0x41);
}

#[test]
fn a_cut_anywhere_in_an_unsynced_log_leaves_a_prefix_of_it() {
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..24 {
        let mut log = TestLog::new(MODES[round % 2]);
        for _ in 0..random.usize(1..30) {
            match random.u8(..8) {
                0 if log.index.size_bytes() > 0 => log.roll(),
                1 if log.index.size_bytes() > 0 => log.start_segment(),
                2 => log.seal(),
                _ => {}
            }
            log.append_batches(1, random.choice([1, 700, 20_000]).unwrap());
        }
        let sound = random.usize(..log.written.len());
        let victim = &log.written[sound];
        edit(&log.path(FileKind::Log, victim.segment.0), |bytes| {
            bytes.truncate(random.u64(victim.position..victim.end() - 2) as usize);
            bytes.resize(bytes.len() + random.choice([0, 50_000]).unwrap(), 0);
        });
        log.assert_recovers(sound);
        log.assert_recovers(sound);
    }
}

#[test]
fn data_after_a_hole_is_cut() {
    for mode in MODES {
        let log = TestLog::with_segments(mode, 1);
        let hole = log.written[1].position as usize..log.written[1].end() as usize;
        edit(&log.active_path(), |bytes| bytes[hole].fill(0));
        log.assert_recovers(1);
    }
}

#[test]
fn a_segment_that_was_never_sealed_loses_only_its_padding() {
    for (mode, recovery_point) in MODES.into_iter().flat_map(|mode| [(mode, 0), (mode, 10)]) {
        let mut log = TestLog::with_segments(mode, 1);
        edit(&log.active_path(), |bytes| bytes.resize(65_536, 0));
        log.start_segment();
        log.append_batches(2, 30);
        log.checkpoint(0, recovery_point);
        assert_eq!(log.assert_recovers(6).recovery_point, Offset(recovery_point.max(8)));
        assert!(log.path(FileKind::OffsetIndex, 0).exists() && log.path(FileKind::Snapshot, 8).exists());
    }
}

#[test]
fn batches_larger_than_the_window_are_verified_in_pieces() {
    for mode in MODES {
        let mut log = TestLog::new(mode);
        log.append_batches(2, 700_000);
        log.assert_recovers(2);
        edit(&log.active_path(), |bytes| bytes[2_700_000] ^= 1);
        log.assert_recovers(1);
    }
}

#[test]
fn a_huge_length_is_only_an_incomplete_batch() {
    let log = TestLog::with_segments(IoMode::PageCache, 1);
    let length_at = log.written[3].position as usize + 8;
    edit(&log.active_path(), |bytes| bytes[length_at..length_at + 4].copy_from_slice(&i32::MAX.to_be_bytes()));
    log.assert_recovers(3);
}

#[test]
fn any_derived_file_may_be_missing_or_damaged() {
    let harms: [fn(&Path); 3] = [
        |path| fs::remove_file(path).unwrap(),
        |path| edit(path, |bytes| bytes.truncate(bytes.len() / 2)),
        |path| edit(path, |bytes| *bytes.last_mut().unwrap() ^= 1),
    ];
    for (harm, extension) in harms.iter().flat_map(|harm| ["index", "timeindex", "summary", "state"].map(|e| (harm, e)))
    {
        let mut log = TestLog::with_segments(IoMode::PageCache, 3);
        log.append_batches(10, 1000);
        log.stop_cleanly();
        for name in names_in(&log.dir.path()).iter().filter(|name| name.ends_with(&format!(".{extension}"))) {
            harm(&log.dir.path().join(name));
        }
        let size_bytes = log.assert_recovers(22).segments[0].size_bytes;

        let file = SegmentFile::open(&log.dir, Offset(0)).unwrap();
        let index = SegmentIndex::load(&log.dir, Offset(0), &file, size_bytes, INTERVAL_BYTES).unwrap();
        assert_eq!(index.position_for_offset(Offset(5)), log.written[2].position);
        assert_eq!(index.max_timestamp(), 61);
    }
}

#[test]
fn after_a_clean_stop_only_the_tail_and_later_writes_are_read() {
    for mode in MODES {
        let mut log = TestLog::new(mode);
        log.append_batches(20, 1000);
        log.stop_cleanly();
        log.assert_recovers(20);
        log.append_batches(3, 1000);
        log.assert_recovers(23);

        edit(&log.active_path(), |bytes| bytes[100] ^= 1);
        assert_eq!(log.recover().next_offset, log.next_offset);
    }
}

#[test]
fn a_cut_below_the_recovery_point_withdraws_all_that_vouched_for_the_lost_batches() {
    let mut log = TestLog::with_segments(IoMode::PageCache, 2);
    log.append_batches(20, 1000);
    log.stop_cleanly();
    edit(&log.active_path(), |bytes| *bytes.last_mut().unwrap() ^= 1);
    let recovered = log.assert_recovers(27);

    assert_eq!((recovered.recovery_point, recovered.high_watermark), (Offset(54), Offset(54)));
    assert_eq!(checkpoint::load(&log.dir.folder).unwrap()[&log.dir.id].recovery_point, Offset(54));
    assert!(!log.path(FileKind::Snapshot, 56).exists() && !log.path(FileKind::Summary, 8).exists());
    assert!(!checkpoint::take_clean_marker(&log.dir.folder).unwrap());
}

#[test]
fn damage_in_a_synced_segment_is_never_cut() {
    let log = TestLog::with_segments(IoMode::PageCache, 3);
    log.checkpoint(0, 16);
    edit(&log.path(FileKind::Log, 0), |bytes| bytes[100] ^= 1);
    edit(&log.path(FileKind::Log, 8), |bytes| bytes[log.written[6].position as usize + 16] = 9);
    let read_both = || [0, 8].map(|base| fs::read(log.path(FileKind::Log, base)).unwrap());
    let before = read_both();
    for base in [0, 8] {
        fs::remove_file(log.path(FileKind::Summary, base)).unwrap();
    }

    let recovered = log.recover();
    assert_eq!(recovered.next_offset, log.next_offset);
    assert_eq!(recovered.segments[0].size_bytes, log.written[3].end(), "a wrong checksum hides nothing");
    assert_eq!(recovered.segments[1].size_bytes, log.written[7].end(), "readers must run into the broken batch");
    assert_eq!(Vec::from_iter(recovered.damage.iter().map(|damage| damage.offset)), [Offset(12)]);
    assert_eq!(read_both(), before);
}

#[test]
fn gaps_that_compaction_left_are_not_damage() {
    let mut log = TestLog::new(IoMode::PageCache);
    for gap_offsets in [100, 1 << 31] {
        log.append_batches(1, 30);
        log.next_offset = log.next_offset + gap_offsets;
    }
    log.roll();
    log.append_batches(1, 30);
    log.assert_recovers(3);
}

#[test]
fn the_summary_of_a_stop_does_not_vouch_for_a_segment_that_grew_afterwards() {
    let mut log = TestLog::with_segments(IoMode::PageCache, 1);
    log.stop_cleanly();
    log.assert_recovers(4);
    log.append_batches(2, 30);
    log.start_segment();
    log.append_batches(1, 30);
    edit(&log.path(FileKind::Log, 0), |bytes| bytes.truncate(log.written[3].end() as usize));
    log.assert_recovers(4);
}

#[test]
fn the_summary_of_a_stop_that_never_synced_is_removed() {
    let log = TestLog::with_segments(IoMode::PageCache, 1);
    log.seal();
    log.assert_recovers(4);
    assert!(!log.path(FileKind::Summary, 0).exists());
}

#[test]
fn an_unsynced_segment_below_the_start_is_neither_damage_nor_a_reason_to_cut() {
    let log = TestLog::with_segments(IoMode::PageCache, 4);
    log.checkpoint(17, 0);
    edit(&log.path(FileKind::Log, 8), |bytes| bytes[100..].fill(0));
    let recovered = log.recover();
    assert_eq!((recovered.start_offset, recovered.next_offset), (Offset(17), Offset(32)));
    assert_eq!(Vec::from_iter(recovered.segments.iter().map(|segment| segment.base_offset.0)), [16, 24]);
    assert_eq!(recovered.damage, []);
}

#[test]
fn data_far_beyond_a_hole_is_not_taken_for_padding() {
    for mode in MODES {
        let log = TestLog::with_segments(mode, 1);
        let (file, end) = (log.active_file(), log.index.size_bytes());
        file.cut(3 << 20).unwrap();
        assert!(file.is_zeros_from(end).unwrap() && !file.is_zeros_from(end - 2).unwrap());
        fs::OpenOptions::new().append(true).open(log.active_path()).unwrap().write_all(b"x").unwrap();
        assert!(!file.is_zeros_from(end).unwrap());
    }
}

#[test]
fn producers_outlive_the_segments_that_held_their_batches() {
    let mut log = TestLog::with_segments(IoMode::PageCache, 3);
    log.roll();
    log.dir.delete_segments(&[0, 8, 16].map(Offset)).unwrap();
    let recovered = log.recover();
    assert_eq!((recovered.start_offset, recovered.next_offset), (Offset(24), Offset(24)));
    assert_eq!(recovered.producers, log.state_after(12).0);
    assert_eq!(names_in(&log.dir.path()).len(), 4, "a segment, two snapshots and the topic id");
}

#[test]
fn offsets_never_go_back_below_the_start() {
    let log = TestLog::with_segments(IoMode::PageCache, 2);
    log.checkpoint(50, 0);
    for _ in 0..2 {
        let recovered = log.recover();
        assert_eq!((recovered.start_offset, recovered.next_offset), (Offset(50), Offset(50)));
        assert_eq!(recovered.segments.len(), 1);
    }
}

#[test]
fn a_folder_without_segments_gets_an_empty_one() {
    let log = TestLog::new(IoMode::PageCache);
    fs::remove_file(log.active_path()).unwrap();
    assert_eq!(log.assert_recovers(0).segments.len(), 1);
}

#[test]
fn a_damaged_checkpoint_makes_recovery_verify_everything() {
    let log = TestLog::with_segments(IoMode::PageCache, 2);
    log.checkpoint(0, 16);
    edit(&log.dir.folder.path.join("ringway.checkpoint"), |bytes| bytes[20] ^= 1);
    assert_eq!(log.assert_recovers(8).recovery_point, Offset(8));
}
