//! Claiming log folders, and the lives of the partition folders in them.

use super::*;
use crate::controller::Loss;
use crate::log::claim::Problem;
use crate::log::folder::Folders;
use crate::log::names::METADATA_FOLDER;
use crate::log::startup::{Losses, RecoveryError};

/// Opens these folders under `root`, with the metadata in the first.
fn open(root: &TempDir, names: &[&str], node_id: i32, cluster_id: Option<&str>) -> Result<Folders, Problem> {
    let paths: Vec<_> = names.iter().map(|name| root.path().join(name)).collect();
    open_folders(&paths, &paths[0], NodeId(node_id), cluster_id, IoMode::PageCache).map_err(|error| error.problem)
}

fn plant(root: &TempDir, file: &str, contents: &[u8]) {
    let path = root.path().join(file);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

#[test]
fn a_folder_keeps_its_ids_and_is_locked_while_open() {
    let root = TempDir::new().unwrap();
    let first = open(&root, &["deep/a"], 1, None).unwrap();
    assert!(matches!(open(&root, &["deep/a"], 1, None), Err(Problem::Locked)));
    let ids = (first.cluster_id.clone(), first.data[0].directory_id);
    drop(first);
    let again = open(&root, &["deep/a"], 1, None).unwrap();
    assert_eq!((again.cluster_id, again.data[0].directory_id), ids);
}

#[test]
fn a_separate_metadata_folder_holds_no_partitions() {
    let root = TempDir::new().unwrap();
    let (data, metadata) = (root.path().join("data"), root.path().join("metadata"));
    let folders = open_folders(&[data], &metadata, NodeId(1), None, IoMode::PageCache).unwrap();
    assert_eq!(folders.data.len(), 1);
    assert!(folders.metadata.path.ends_with("metadata"));
}

#[test]
fn foreign_data_is_refused_before_any_folder_is_touched() {
    let root = TempDir::new().unwrap();
    plant(&root, "apache/meta.properties", b"version=1");
    plant(&root, "home/notes.txt", b"");
    assert!(matches!(open(&root, &["new", "apache"], 1, None), Err(Problem::Apache)));
    assert!(matches!(open(&root, &["new", "home"], 1, None), Err(Problem::Foreign(name)) if name == "notes.txt"));
    assert!(matches!(open(&root, &["new", "home/notes.txt"], 1, None), Err(Problem::Io(_))));
    assert_eq!(names_in(root.path()), ["apache", "home"]);
    assert_eq!(names_in(&root.path().join("apache")), ["meta.properties"]);
}

#[test]
fn a_first_start_that_crashed_half_way_is_completed() {
    let root = TempDir::new().unwrap();
    let cluster_id = open(&root, &["b"], 1, None).unwrap().cluster_id;
    plant(&root, "a/.ringway.identity.new", &[b'x'; 500]);
    plant(&root, "a/lost+found/inode", b"");
    for _ in 0..2 {
        assert_eq!(open(&root, &["a", "b", "c"], 1, None).unwrap().cluster_id, cluster_id);
    }
}

#[test]
fn another_node_cluster_or_format_is_refused() {
    let root = TempDir::new().unwrap();
    open(&root, &["a"], 1, Some("one")).unwrap();
    open(&root, &["b"], 1, Some("two")).unwrap();
    assert!(matches!(open(&root, &["a"], 2, None), Err(Problem::OtherNode { .. })));
    assert!(matches!(open(&root, &["a"], 1, Some("two")), Err(Problem::OtherCluster { .. })));
    assert!(matches!(open(&root, &["a", "b"], 1, None), Err(Problem::OtherCluster { .. })));

    let identity = fs::read_to_string(root.path().join("a/ringway.identity")).unwrap();
    plant(&root, "a/ringway.identity", identity.replace("version=1", "version=2").as_bytes());
    assert!(matches!(open(&root, &["a"], 1, None), Err(Problem::NewerFormat(2))));
    plant(&root, "a/ringway.identity", identity.replace("node.id=1", "node.id=3").as_bytes());
    assert!(matches!(open(&root, &["a"], 3, None), Err(Problem::DamagedIdentity)));
}

#[test]
fn one_folder_under_two_names_is_refused() {
    let root = TempDir::new().unwrap();
    open(&root, &["a"], 1, None).unwrap();
    std::os::unix::fs::symlink("a", root.path().join("link")).unwrap();
    for names in [["a", "link"], ["new", "other/../new/"], ["a", "link/inner"]] {
        assert!(matches!(open(&root, &names, 1, None), Err(Problem::Overlaps(_))), "{names:?}");
    }
    plant(&root, "copy/ringway.identity", &fs::read(root.path().join("a/ringway.identity")).unwrap());
    assert!(matches!(open(&root, &["a", "copy"], 1, None), Err(Problem::Copy(_))));
}

#[test]
fn reordering_the_folders_cannot_lose_the_metadata() {
    let root = TempDir::new().unwrap();
    open(&root, &["a", "b"], 1, None).unwrap();
    fs::create_dir(root.path().join("a").join(METADATA_FOLDER)).unwrap();
    assert!(matches!(open(&root, &["b", "a"], 1, None), Err(Problem::MetadataElsewhere(_))));
}

#[test]
fn a_folder_that_is_gone_stops_the_start_but_one_that_moved_does_not() {
    let root = TempDir::new().unwrap();
    open(&root, &["a", "b"], 1, None).unwrap();
    for names in [&["a"][..], &["b"], &["a", "new"], &["new", "b"]] {
        assert!(matches!(open(&root, names, 1, None), Err(Problem::Lost)), "{names:?}");
    }
    assert_eq!(names_in(root.path()), ["a", "b"]);
    fs::rename(root.path().join("b"), root.path().join("moved")).unwrap();
    open(&root, &["a", "moved", "added"], 1, None).unwrap();
    assert!(matches!(open(&root, &["a", "moved"], 1, None), Err(Problem::Lost)));
}

#[test]
fn a_filesystem_that_states_no_size_is_never_full() {
    let headroom = |total, free, reserve| crate::log::folder::Space { total, free, reserve }.headroom_bytes();
    assert_eq!([headroom(100, 20, 5), headroom(100, 0, 5)], [15, -5]);
    assert!(headroom(0, 0, 0) > 1 << 60 && headroom(u64::MAX, u64::MAX, 1 << 30) > 1 << 60);
}

#[test]
fn a_failure_takes_the_folder_offline() {
    let (_root, folder) = temporary_folder(IoMode::PageCache);
    let space = folder.space().unwrap();
    assert!(space.free <= space.total && space.reserve <= (space.total / 20).min(1 << 30));
    assert!(!folder.is_offline());
    folder.fail(&std::io::ErrorKind::Other.into(), "writing");
    assert!(folder.is_offline());
}

#[test]
fn late_work_for_an_earlier_life_leaves_the_new_one_alone() {
    let (root, folder) = temporary_folder(IoMode::PageCache);
    let name = "t".repeat(249);
    let (earlier, current) = (new_partition(&folder, &name), new_partition(&folder, &name));
    for life in [&earlier, &current] {
        life.create().unwrap();
        SegmentFile::create(life, Offset(0)).unwrap();
    }
    current.create().unwrap();

    assert_eq!(SegmentFile::create(&earlier, Offset(9)).unwrap_err().kind(), std::io::ErrorKind::NotFound);
    earlier.delete_segments(&[Offset(0)]).unwrap();
    for _ in 0..2 {
        earlier.delete().unwrap();
    }
    assert_eq!(names_in(root.path()), ["ringway.identity".to_owned(), format!("{name}-0")]);
    SegmentFile::open(&current, Offset(0)).unwrap();
    current.delete().unwrap();
    assert_eq!(names_in(root.path()), ["ringway.identity"]);
}

#[test]
fn a_start_finishes_deletions_and_sets_strays_aside() {
    let (root, folder) = temporary_folder(IoMode::PageCache);
    let known: Vec<_> = (0..20).map(|number| new_partition(&folder, &format!("known{number}"))).collect();
    let stray = new_partition(&folder, "stray");
    known.iter().chain([&stray]).for_each(|dir| dir.create().unwrap());
    plant(&root, &format!("gone-0.{}-delete/00000000000000000000.log", TopicId::random()), b"");
    plant(&root, "notes-1", b"");
    fs::create_dir(root.path().join("unborn-0")).unwrap();

    let held = |name: &str, _| name.starts_with("known").then(Held::default);
    assert_eq!(recover_all(&[folder], 4, NOW_MS, usize::MAX, held, |_| Ok(())).unwrap().len(), known.len());
    let mut others = names_in(root.path());
    others.retain(|name| !name.starts_with("known"));
    assert_eq!(others, ["notes-1", "ringway.identity", &format!("stray-0.{}-stray", stray.id.topic)]);
}

#[test]
fn a_partition_in_two_folders_stops_the_start() {
    let root = TempDir::new().unwrap();
    let folders = open(&root, &["a", "b"], 1, None).unwrap().data;
    let dir = new_partition(&folders[0], "orders");
    dir.create().unwrap();
    PartitionDir { folder: Arc::clone(&folders[1]), ..dir }.create().unwrap();
    let outcome = recover_all(&folders, 2, NOW_MS, usize::MAX, |_, _| Some(Held::default()), |_| Ok(()));
    assert!(matches!(outcome, Err(RecoveryError::Duplicate(..))));
}

#[test]
fn lost_logs_are_reported_at_every_start_until_a_report_succeeds() {
    let (_root, folder) = temporary_folder(IoMode::PageCache);
    let [gone, bare, short] = ["gone", "bare", "short"].map(|name| new_partition(&folder, name));
    bare.create().unwrap();
    short.create().unwrap();
    SegmentFile::create(&short, Offset(0)).unwrap();
    let entry = CheckpointEntry { recovery_point: Offset(5), start_offset: Offset(0), high_watermark: Offset(5) };
    checkpoint::store(&folder, &[gone.id, bare.id, short.id].map(|id| (id, entry)).into()).unwrap();

    let start = |outcome: Result<(), RecoveryError>| {
        let (mut reported, held) = (Losses::new(), Held { is_replicated: true, ..Held::default() });
        let report = |losses| {
            reported = losses;
            outcome
        };
        let found =
            recover_all(std::slice::from_ref(&folder), 1, NOW_MS, usize::MAX, |_, _| Some(held.clone()), report);
        (found.ok().map(|found| found.len()), reported)
    };
    let losses = Losses::from([(gone.id, Loss::Disk), (bare.id, Loss::Disk), (short.id, Loss::Tail)]);
    assert_eq!(start(Err(RecoveryError::Unreported(String::new()))), (None, losses.clone()));
    assert_eq!(start(Ok(())), (Some(1), losses));
    assert_eq!(start(Ok(())), (Some(1), Losses::new()));
}
