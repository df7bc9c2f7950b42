use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;

use super::*;
use crate::log::records::{Lease, Piece};
use crate::log::truncation::{self, Job, Kept};
use crate::record::verify_stored;

/// Cuts with nothing in memory, so that the index and the producers come from the files.
pub(super) fn truncate(log: &TestLog, offset: Offset) -> truncation::Truncated {
    let segments = log.recover().segments.into_iter().filter(|segment| segment.base_offset <= offset);
    let kept = segments.map(|segment| Kept { base_offset: segment.base_offset, size_bytes: segment.size_bytes });
    let (dir, segments) = (log.dir.clone(), kept.collect());
    let (index, producers) = (None, None);
    Job { dir, offset, segments, index, interval_bytes: INTERVAL_BYTES, producers, now_wall_ms: NOW_MS }.run().unwrap()
}

#[test]
fn a_truncated_log_is_as_if_the_rest_had_never_been_written() {
    // Inside a batch, between batches, at a segment's base, and at the end.
    for (mode, offset) in MODES.into_iter().flat_map(|mode| [1, 6, 8, 15, 22, 24].map(|offset| (mode, offset))) {
        let log = TestLog::with_segments(mode, 3);
        log.seal();
        let truncated = truncate(&log, Offset(offset));
        let recovered = log.assert_recovers(offset as usize / 2);
        assert_eq!(truncated.index, recovered.active_index, "{offset}");
        assert_eq!((truncated.producers, truncated.tail), (recovered.producers, recovered.active_tail), "{offset}");
    }
}

#[test]
fn a_batch_that_is_cut_while_in_a_socket_does_not_arrive_sound_with_another_offset() {
    const BLOCK_BYTES: usize = 4096;
    for bytes_in_first_page in 1..=20 {
        let log = TestLog::new(IoMode::PageCache);
        let mut builder = BatchBuilder::new(Codec::None).assigned(Offset(0x0102_0304), LeaderEpoch(1));
        builder.push(0, None, Some(&[b'v'; 500]), &[]);
        let (batch, position) = (builder.finish(), BLOCK_BYTES - bytes_in_first_page);
        // Small writes, so that the two pages are not one folio.
        let mut writer = fs::OpenOptions::new().append(true).open(log.active_path()).unwrap();
        [&vec![1; position], &batch[..]].concat().chunks(BLOCK_BYTES).for_each(|it| writer.write_all(it).unwrap());

        let file = Arc::new(log.active_file());
        let pieces = match Piece::lend(&file, &Lease::default(), position as u64, batch.len()) {
            // A filesystem that cannot promise not to wait leaves the read to a helper thread, which copies.
            Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
            lent => lent.unwrap(),
        };
        let (mut leader, mut follower) = UnixStream::pair().unwrap();
        for piece in pieces {
            match piece {
                Piece::Memory(bytes) => leader.write_all(&bytes).unwrap(),
                Piece::File { file, mut position, size_bytes, .. } => {
                    assert_eq!(rustix::fs::sendfile(&leader, &*file, Some(&mut position), size_bytes), Ok(size_bytes));
                }
            }
        }
        file.cut(position as u64).unwrap();
        let mut received = vec![0; batch.len()];
        follower.read_exact(&mut received).unwrap();
        assert!(received == batch || verify_stored(&received).is_err(), "{bytes_in_first_page}");
    }
}

#[test]
fn a_cut_lowers_the_cleaned_mark_to_the_segment_that_is_cut() {
    for (offset, cleaned) in [(20, 16), (12, 8), (2, 0)] {
        let log = TestLog::with_segments(IoMode::PageCache, 3);
        crate::log::cleaner::store_cleaned_offset(&log.dir, Offset(16)).unwrap();
        truncate(&log, Offset(offset));
        assert_eq!(log.recover().cleaned_offset, Offset(cleaned));
    }
}

#[test]
fn an_emptied_log_keeps_no_trace_of_its_producers() {
    let log = TestLog::with_segments(IoMode::PageCache, 3);
    truncation::empty(&log.dir, Offset(0)).unwrap();
    log.assert_recovers(0);
    truncation::empty(&log.dir, Offset(70)).unwrap();
    let recovered = log.recover();
    assert_eq!((recovered.start_offset, recovered.next_offset), (Offset(70), Offset(70)));
}

#[test]
fn a_rewound_index_is_that_of_the_batches_that_stay() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut log = TestLog::new(IoMode::PageCache);
    let mut history = vec![log.index.clone()];
    for number in 0..200 {
        log.append(&[random.i64(-1..=number), random.i64(-1..=number)], random.usize(..150));
        history.push(log.index.clone());
    }
    for (count, expected) in history.iter().enumerate() {
        let mut index = log.index.clone();
        index.rewind_before(expected.next_offset());
        let from = index.size_bytes();
        for batch in log.written[..count].iter().filter(|batch| batch.position >= from) {
            index.observe(&batch.header, INTERVAL_BYTES);
        }
        assert_eq!(&index, expected);
    }
}
