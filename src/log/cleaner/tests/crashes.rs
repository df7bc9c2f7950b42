//! A crash after every step of a swap. Recovery finishes a swap by the same steps, so this covers a crash in it too.

use super::super::swap::{Step, steps};
use super::*;

const SEGMENTS: [&str; 3] = ["a=1 b=1 c=1", "a b=2", "b=3 d=1"];

/// Carries out the first `done` steps of the first swap except those in `lost`, and gives all its steps.
fn crash(mode: IoMode, segment_bytes: u64, done: usize, lost: &[usize]) -> Vec<Step> {
    println!("{mode:?}, {segment_bytes} bytes, {done} steps done, {lost:?} lost");
    let (mut log, cleaner) = (TestLog::with_segments(mode, segment_bytes, &SEGMENTS), cleaner(1 << 20));
    let Begun { mut pass, end_offset, groups, .. } = log.begin(cleaner, log.model.end_offset).unwrap().unwrap();
    pass.rewrite(&groups[0], Offset(0), Draft::create(&log.dir, Offset(0)).unwrap()).unwrap();

    let (steps, directory) = (steps(&groups[0]), log.dir.open().unwrap());
    let lasting = || steps.iter().enumerate().take(done).filter(|(place, _)| !lost.contains(place));
    lasting().for_each(|(_, step)| step.apply(&directory).unwrap());
    if lasting().any(|(_, step)| matches!(step, Step::Rename(..))) {
        log.model.clean(end_offset, groups[0].last().unwrap().end_offset, log.now_ms);
    }
    let recovered = log.assert_recovers();
    assert_eq!(recovered.cleaned_offset, Offset(0));
    recovered.segments.iter().for_each(|segment| log.assert_indexed(segment.base_offset));

    log.clean(cleaner);
    assert_eq!(log.model.contents(), "2:c=1 3:a 5:b=3 6:d=1");
    steps
}

#[test]
fn a_kill_after_any_step_leaves_the_old_segments_or_the_new_one() {
    for (mode, segment_bytes) in MODES.into_iter().flat_map(|mode| [(mode, 1), (mode, 1 << 20)]) {
        for done in 1..=crash(mode, segment_bytes, 0, &[]).len() {
            crash(mode, segment_bytes, done, &[]);
        }
    }
}

#[test]
fn a_power_cut_may_undo_any_step_since_the_last_sync() {
    for segment_bytes in [1, 1 << 20] {
        let steps = crash(IoMode::PageCache, segment_bytes, 0, &[]);
        let mut unsynced = 0;
        for sync in (0..steps.len()).filter(|place| steps[*place] == Step::Sync) {
            for lost in unsynced..sync {
                crash(IoMode::PageCache, segment_bytes, sync, &[lost]);
            }
            unsynced = sync + 1;
        }
        assert_eq!(unsynced, steps.len(), "a swap ends with a sync");
    }
}

#[test]
fn a_draft_that_was_cut_short_is_removed() {
    let log = TestLog::with_segments(IoMode::PageCache, 1, &SEGMENTS);
    fs::write(log.dir.path().join(FileKind::Draft.name(Offset(3))), b"half a batch").unwrap();
    log.assert_recovers();
}

#[test]
fn the_greatest_mark_counts_unless_the_log_no_longer_reaches_it() {
    let log = TestLog::with_segments(IoMode::PageCache, 1, &SEGMENTS);
    let mark = |offset| log.dir.path().join(FileKind::Cleaned.name(Offset(offset)));
    [3, 5, 9].into_iter().for_each(|offset| fs::write(mark(offset), b"").unwrap());
    assert_eq!(log.recover().cleaned_offset, Offset(5));
    store_cleaned_offset(&log.dir, Offset(7)).unwrap();
    assert_eq!([3, 5, 7, 9].map(|offset| mark(offset).exists()), [false, false, true, false]);
}
