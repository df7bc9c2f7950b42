//! What a node reads from its disks: a partition's files, a folder's own, and the metadata log.
#![no_main]

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use ringway::checksum::{crc32c, crc32c_append};
use ringway::config::IoMode;
use ringway::log::checkpoint::{self, CheckpointEntry};
use ringway::log::file::SegmentFile;
use ringway::log::folder::{Folder, FolderError, Folders, open_folders};
use ringway::log::fuzzing::{Chain, respellings};
use ringway::log::index::SegmentIndex;
use ringway::log::recovery::Recovered;
use ringway::log::startup::{Held, recover_all};
use ringway::log::{scan, seal::seal, snapshot::Snapshot, verify::Verifier};
use ringway::metadata::{Image, Record};
use ringway::quorum::{self, Input, Payload, Stored};
use ringway::record::{self, BatchBuilder, Codec, Inflater};
use ringway::types::{BrokerEpoch, LeaderEpoch, NodeId, Offset, PartitionId, TopicId};
use ringway_fuzz::quorum::{CONFIG, OWNER, Voter};
use ringway_fuzz::{FIXTURE, SCRATCH, Seeds, after, files_under, fixture_files, joined, parts, repair_batches};
use ringway_fuzz::{target, texts};
use uuid::Uuid;

const PARTITION: PartitionId = PartitionId { topic: TopicId(Uuid::nil()), index: 0 };
const PARTITION_FOLDER: &str = "a-0";
const INTERVAL_BYTES: u64 = 100;
/// In the first byte of a file, this leaves its checksums as they are.
const UNREPAIRED: u8 = 0x80;

/// All the files that an input can bring. Each of its parts starts with a place in this list.
static NAMES: LazyLock<Vec<String>> = LazyLock::new(|| {
    let kinds = ["log", "index", "timeindex", "summary", "state", "aborts", "cleaned", "draft"];
    let offsets = [0, 1, 2, 3, 4, 5, 6, 10, 14, (1 << 62) - 1, i64::MAX];
    let plain = offsets.iter().flat_map(|offset| kinds.map(|kind| format!("{offset:020}.{kind}")));
    let swaps = [(0, 2), (1, 4)].map(|(start, end)| format!("{start:020}-{end:020}.swap"));
    let own = ["ringway.checkpoint", "ringway.clean-stop"].map(String::from);
    own.into_iter().chain(plain.chain(swaps).map(|name| format!("{PARTITION_FOLDER}/{name}"))).collect()
});
static FOLDER: LazyLock<Arc<Folder>> = LazyLock::new(|| claim(&SCRATCH.join("data")).unwrap().metadata);

libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], size_bytes: usize, max_bytes: usize, seed: u32| {
    ringway_fuzz::varints::mutate(buffer, size_bytes, max_bytes, seed)
});

target! {
    partition: partition_seeds,
    headers: || fixture_files("-", ".log"),
    identity: identity_seeds,
    name: name_seeds,
    journal: || fixture_files("", "metadata.log"),
    metadata_log: metadata_log_seeds,
    metadata_records: metadata_seeds,
}

fn claim(path: &Path) -> Result<Folders, FolderError> {
    open_folders(&[path.to_owned()], path, NodeId(1), None, IoMode::PageCache)
}

fn emptied(path: PathBuf) -> PathBuf {
    let _ = fs::remove_dir_all(&path);
    fs::create_dir_all(&path).unwrap();
    path
}

/// Recovery ends in a log that a second one leaves alone, and that gives a reader only sound batches.
fn partition(input: &[u8]) {
    lay_out(input);
    let _ = verify(&FOLDER.path);
    let was_clean = checkpoint::clean_epoch(&FOLDER).ok().flatten();
    let Some(first) = recover() else { return };
    was_clean.into_iter().for_each(|epoch| checkpoint::mark_clean(&FOLDER, epoch).unwrap());
    let second = recover().expect("a node that started once starts again");
    assert_eq!((first.start_offset, first.next_offset), (second.start_offset, second.next_offset));
    assert!([Offset(0), first.start_offset, first.high_watermark, first.next_offset].is_sorted());

    let ends = second.segments.iter().skip(1).map(|it| it.base_offset).chain([second.next_offset]);
    for (segment, end_offset) in second.segments.iter().zip(ends).filter(|(it, end)| it.base_offset < *end) {
        let (base, size_bytes) = (segment.base_offset, segment.size_bytes);
        let file = SegmentFile::open(&second.dir, base).unwrap();
        let Ok(index) = SegmentIndex::load(&second.dir, base, &file, size_bytes, INTERVAL_BYTES) else { continue };
        for offset in [base, base + (end_offset - base) / 2, end_offset + -1] {
            read(&file, Chain::to(offset, &index, size_bytes, end_offset), offset);
        }
        let (timestamp, inflater) = (segment.max_timestamp, &mut Inflater::new(1 << 16));
        let _ =
            scan::find_timestamp(&file, index.position_for_timestamp(timestamp), size_bytes, timestamp, base, inflater);
    }
}

/// The folder is locked, so `ringway verify` gets one of links to the same files.
fn verify(path: &Path) -> Result<Verifier, ringway::log::verify::VerifyError> {
    static TWIN: LazyLock<PathBuf> = LazyLock::new(|| emptied(SCRATCH.join("twin")));
    for name in ["ringway.identity", &NAMES[0], &NAMES[1], PARTITION_FOLDER] {
        let _ = std::os::unix::fs::symlink(path.join(name), TWIN.join(name));
    }
    Verifier::run(&TWIN)
}

fn read(file: &SegmentFile, chain: Chain, offset: Offset) {
    let _ = chain.is_unbroken(file, chain.end);
    let Ok(Some(first)) = chain.find(file, offset) else { return };
    assert!(first.header.last_offset() >= offset);
    for batch in record::batches(&chain.read(file, first, 4096).unwrap_or_default()) {
        record::verify_stored(batch.unwrap().bytes).unwrap();
    }
}

fn recover() -> Option<Recovered> {
    static HELD: LazyLock<Held> = LazyLock::new(|| {
        let overrides = [("index.interval.bytes".into(), INTERVAL_BYTES.to_string())].into();
        Held { config: Arc::new(CONFIG.topic_config(&overrides).unwrap()), is_replicated: false }
    });
    let held = |_: &str, _| Some(HELD.clone());
    recover_all(std::slice::from_ref(&FOLDER), 1, 0, usize::MAX, held, |_| Ok(())).ok()?.remove(&PARTITION)
}

fn lay_out(input: &[u8]) {
    let folder = emptied(FOLDER.path.join(PARTITION_FOLDER));
    fs::write(folder.join(format!("topic-id.{}", PARTITION.topic)), []).unwrap();
    NAMES[..2].iter().for_each(|name| drop(fs::remove_file(FOLDER.path.join(name))));
    let files = parts(input).into_iter().filter_map(<[u8]>::split_first);
    let named = |(first, bytes): (&u8, _)| (&*NAMES[usize::from(first & !UNREPAIRED) % NAMES.len()], (*first, bytes));
    let files: BTreeMap<&str, (u8, &[u8])> = files.map(named).collect();
    for (name, (first, bytes)) in &files {
        let mut bytes = bytes.to_vec();
        if first & UNREPAIRED == 0 {
            let checksum = |kind| crc32c(files.get(&*name.replace("summary", kind)).map_or(&[], |file| file.1));
            if name.ends_with("summary") {
                repair_summary(&mut bytes, [checksum("index"), checksum("timeindex")]);
            }
            if bytes.len() >= 8 && bytes.starts_with(b"RW") {
                let checksum = crc32c(&bytes[8..]);
                bytes[4..8].copy_from_slice(&checksum.to_be_bytes());
            }
            repair_batches(&mut bytes);
        }
        fs::write(FOLDER.path.join(name), bytes).unwrap();
    }
}

/// A summary ends in the checksums of the two indexes.
fn repair_summary(bytes: &mut Vec<u8>, checksums: [u32; 2]) {
    type Extent = (i64, u64, i64, i64, i64, u32);
    if let Some(Ok((_, rest))) = bytes.get(10..).map(postcard::take_from_bytes::<Extent>) {
        bytes.truncate(bytes.len() - rest.len());
        bytes.extend(postcard::to_stdvec(&checksums).unwrap());
    }
}

/// The scans that trust a segment's headers stop where the reader of whole batches does.
fn headers(input: &[u8]) {
    let (end, whole) = (input.len() as u64, Vec::from_iter(record::batches(input).map_while(Result::ok)));
    if let Ok(boundary) = scan::last_boundary(input, 0, end) {
        assert_eq!(boundary as usize, whole.iter().map(|batch| batch.bytes.len()).sum::<usize>());
    }
    if let Ok(found) = scan::find_offset(input, 0, end, Offset(3)) {
        assert_eq!(found.map(|it| it.1), whole.iter().map(|it| it.header).find(|it| it.last_offset() >= Offset(3)));
    }
    let mut expected = whole.iter();
    let _ = scan::visit_below(input, 0, end, Offset(i64::MAX), |header, marker| {
        let batch = *expected.next().unwrap();
        assert!(batch.header == *header && marker.is_none_or(|it| record::Marker::read(batch) == Some(it)));
    });
}

/// An identity without its last line, and the list of the node's folders.
fn identity(input: &[u8]) {
    let (folder, parts) = (emptied(SCRATCH.join("claimed")), parts(input));
    let identity = after(parts[0], format!("checksum={:08x}\n", crc32c(parts[0])));
    fs::write(folder.join("ringway.identity"), &identity).unwrap();
    fs::write(folder.join("ringway.folders"), parts.get(1).unwrap_or(&&[][..])).unwrap();
    if claim(&folder).is_ok() {
        assert!(Verifier::run(&folder).unwrap().report.damage.is_empty());
    }
    assert_eq!(fs::read(folder.join("ringway.identity")).unwrap(), identity);
}

fn name(input: &[u8]) {
    let Ok(name) = str::from_utf8(input) else { return };
    respellings(name).for_each(|respelling| assert_eq!(respelling, name));
}

/// What `ringway verify` calls a torn tail is what a start cuts.
fn journal(input: &[u8]) {
    let (folder, mut bytes, mut position) = (emptied(SCRATCH.join("journal")), input.to_vec(), 12);
    while let Some((header, rest)) = bytes.get_mut(position..).and_then(<[u8]>::split_first_chunk_mut::<20>) {
        let size_bytes = u32::from_be_bytes(*header.first_chunk().unwrap()) as usize;
        // The top of `synced` is otherwise zero, so it can ask for a frame that is left damaged.
        if let Some(payload) = rest.get(..size_bytes).filter(|_| header[4] != UNREPAIRED) {
            header[12..16].copy_from_slice(&crc32c(payload).to_be_bytes());
            let checksum = crc32c_append(crc32c(&(position as u64).to_be_bytes()), &header[..16]);
            header[16..].copy_from_slice(&checksum.to_be_bytes());
        }
        position += header.len() + size_bytes;
    }
    let path = folder.join("metadata.log");
    fs::write(&path, &bytes).unwrap();
    let torn_bytes = quorum::verify(&folder);
    let cut_bytes = if quorum::fuzzing::read_log(&folder).is_ok() { torn_bytes.unwrap() } else { 0 };
    assert_eq!(fs::read(&path).unwrap(), bytes[..bytes.len() - cut_bytes]);
}

/// The payloads of the journal's frames, from which a node starts or says why not.
fn metadata_log(input: &[u8]) {
    let mut frames: Vec<Stored> = parts(input).into_iter().map_while(|part| postcard::from_bytes(part).ok()).collect();
    if let Some(Stored::Base { owner, .. }) = frames.first_mut() {
        *owner = OWNER;
    }
    if let Some(mut voter) = Voter::start(frames) {
        (0..7).try_for_each(|_| voter.step(Input::Tick));
    }
}

/// The snapshot of any image gives that image again.
fn metadata_records(input: &[u8]) {
    let snapshot_of = |bytes: &[u8]| {
        let (image, _) = Image::default().apply(Record::decode_all(bytes).ok()?, &CONFIG).ok()?;
        Some(Record::encode_all(&image.to_records()))
    };
    if let Some(snapshot) = snapshot_of(input) {
        assert_eq!(snapshot_of(&snapshot), Some(snapshot));
    }
}

/// The fixture's small partitions, and one that is large enough for recovery to trust its indexes.
fn partition_seeds() -> Seeds {
    let mut folders = Vec::from_iter(files_under(&FIXTURE).iter().map(|path| path.parent().unwrap().to_owned()));
    folders.dedup();
    let mut seeds = Vec::from_iter(folders.iter().map(|folder| as_input(&files_under(folder))));
    let mut aborts =
        fs::read(files_under(&FIXTURE).iter().find(|it| it.ends_with("00000000000000008611.aborts")).unwrap()).unwrap();
    aborts.truncate(100);
    seeds.push(after(&[place_of("00000000000000000002.aborts").unwrap()], aborts));

    for value_bytes in [10, 1700] {
        let batches = (0..10).flat_map(|offset| {
            let mut builder = BatchBuilder::new(Codec::None).assigned(Offset(offset), LeaderEpoch(1));
            builder.push(offset, None, Some(&vec![0; value_bytes]), &[]);
            builder.finish()
        });
        lay_out(&after(&[place_of("00000000000000000000.log").unwrap()], Vec::from_iter(batches)));
        let log = recover().unwrap();
        let snapshot = Snapshot::new(log.next_offset, &log.producers, &log.outcomes, &log.epochs);
        seal(&log.dir, &SegmentFile::open(&log.dir, Offset(0)).unwrap(), &log.active_index, Some(&snapshot), false)
            .unwrap();
        let entry = CheckpointEntry { recovery_point: Offset(10), start_offset: Offset(1), high_watermark: Offset(5) };
        checkpoint::store(&FOLDER, &[(PARTITION, entry)].into()).unwrap();
        checkpoint::mark_clean(&FOLDER, BrokerEpoch(1)).unwrap();
        let mut files = files_under(&FOLDER.path);
        seeds.push(as_input(&files));
        seeds.push(as_input(&[FOLDER.path.join(&NAMES[0])]));
        // With a later segment, the first is a closed one.
        files.push(log.dir.path().join("00000000000000000010.log"));
        fs::write(files.last().unwrap(), []).unwrap();
        seeds.push(as_input(&files));
    }
    seeds.retain(|seed| (1..32 << 10).contains(&seed.len()));
    seeds
}

fn place_of(file_name: &str) -> Option<u8> {
    NAMES.iter().position(|name| name.ends_with(file_name)).map(|place| place as u8)
}

fn as_input(paths: &[PathBuf]) -> Vec<u8> {
    joined(paths.iter().filter_map(|path| Some(after(&[place_of(path.file_name()?.to_str()?)?], fs::read(path).ok()?))))
}

fn identity_seeds() -> Seeds {
    let identity = format!("version=1\nnode.id=1\ndirectory.id={}\ncluster.id=a\n", OWNER.folder);
    vec![joined([identity, format!("{} /data\n", OWNER.folder)])]
}

fn name_seeds() -> Seeds {
    let id = PARTITION.topic;
    let with_ids = [format!("topic-id.{id}"), format!("a-0.{id}-delete"), format!("a-0.{id}-future")];
    let files = [&NAMES[2], NAMES.last().unwrap()].map(|path| path.split_once('/').unwrap().1);
    texts(&[&with_ids[0], &with_ids[1], &with_ids[2], files[0], files[1], PARTITION_FOLDER])
}

fn fixture_frames() -> Vec<Stored> {
    quorum::fuzzing::read_log(&FIXTURE.join("a/__ringway_metadata")).unwrap()
}

fn metadata_log_seeds() -> Seeds {
    let three = vec![
        Stored::Base { owner: OWNER, snapshot: Some(ringway_fuzz::quorum::snapshot(1)) },
        Stored::State { term: 2, vote: 0, commit: 1 },
        Stored::Entry {
            index: 2,
            term: 2,
            payload: Payload::Members(quorum::MemberChange::Put(ringway_fuzz::quorum::member(3))),
        },
        Stored::State { term: 2, vote: 0, commit: 2 },
    ];
    [fixture_frames(), three].map(|frames| joined(frames.iter().map(|it| postcard::to_stdvec(it).unwrap()))).into()
}

fn metadata_seeds() -> Seeds {
    let encoded = fixture_frames().into_iter().filter_map(|frame| match frame {
        Stored::Base { snapshot, .. } => Some(snapshot?.records),
        Stored::Entry { payload: Payload::Records(bytes), .. } => Some(bytes),
        _ => None,
    });
    let all: Vec<_> = encoded.flat_map(|bytes| Record::decode_all(&bytes).unwrap()).collect();
    let each = all.chunks(1).map(Record::encode_all);
    each.chain([&all, &ringway_fuzz::quorum::records()].map(|records| Record::encode_all(records))).collect()
}
