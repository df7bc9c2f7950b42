//! Pins the bytes of each stored format. Files like these exist on users' disks, so a change needs a new version.

use super::*;
use crate::log::identity::Identity;
use crate::types::DirectoryId;

const ID: &str = "MkU3OEVBNTcwNTJENDM2Qg";

pub(super) fn hex(path: &Path) -> String {
    fs::read(path).unwrap().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn the_files_of_a_segment_keep_their_formats() {
    let mut log = TestLog::new(IoMode::PageCache);
    log.append_batches(3, 30);
    log.seal();
    assert_eq!(hex(&log.path(FileKind::OffsetIndex, 0)), "000000050000010e");
    assert_eq!(hex(&log.path(FileKind::TimeIndex, 0)), "000000000000002900000005");
    assert_eq!(hex(&log.path(FileKind::Summary, 0)), "5257534d4d6972e200010095030c025205c68999dd0eabe0bdc20f");
    assert_eq!(
        hex(&log.path(FileKind::Snapshot, 6)),
        "5257535492ac4d6c00010c00030000d00f010002000202020200010200d00f01020404062a062a00010400d00f010406080a520a5200010000000000010000"
    );
}

#[test]
fn the_files_of_a_folder_keep_their_formats() {
    let (_root, folder) = temporary_folder(IoMode::PageCache);
    let entry = CheckpointEntry { recovery_point: Offset(2), start_offset: Offset(1), high_watermark: Offset(3) };
    checkpoint::store(&folder, &[(PartitionId { topic: ID.parse().unwrap(), index: 7 }, entry)].into()).unwrap();
    checkpoint::mark_clean(&folder, crate::types::BrokerEpoch(7)).unwrap();
    assert_eq!(
        hex(&folder.path.join("ringway.checkpoint")),
        "525743507425d26200010110324537384541353730353244343336420e040206"
    );
    assert_eq!(hex(&folder.path.join("ringway.clean-stop")), "52574353dfbe842a00010e");

    let directory_id: DirectoryId = ID.parse().unwrap();
    let text = Identity { cluster_id: "one".to_owned(), node_id: NodeId(1), directory_id }.encode();
    assert_eq!(text, format!("version=1\nnode.id=1\ndirectory.id={ID}\ncluster.id=one\nchecksum=e8ea084a\n"));
}
