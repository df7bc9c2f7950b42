//! What a start makes of the copy that a move left.

use super::*;
use crate::log::moving::{self, FutureDir, Goal};

#[test]
fn a_start_without_the_original_uses_a_copy_only_if_its_move_was_past_calling_off() {
    for is_marked in [false, true] {
        let (log, (_root, target)) =
            (TestLog::with_segments(IoMode::PageCache, 1), temporary_folder(IoMode::PageCache));
        let goal = Goal { segments: [(Offset(0), log.written.last().unwrap().end())].into(), cut_from: None };
        let mut copy = FutureDir::new(log.dir.clone(), target.clone());
        copy.create().unwrap();
        copy.copy_rest(&goal).unwrap();
        if is_marked {
            copy.mark_complete().unwrap();
        }

        moving::recover(std::slice::from_ref(&target), |_| Some("orders".into())).unwrap();
        assert_eq!(target.path.join("orders-0").exists(), is_marked);
    }
}
