//! `folder-offline` and `damaged-segment`.

use super::Case;
use crate::doctor::chart::{Chart, DamageNote};
use crate::doctor::finding::{Advice, Finding, Id, Severity};
use crate::doctor::words::shell_word;

pub fn folders(chart: &Chart) -> impl Iterator<Item = Finding> {
    chart.figures.folders.iter().filter(|folder| folder.is_offline).map(|folder| {
        let evidence = format!(
            "{} is offline since a write or a sync failed, and the node's log has the cause. Its partitions are led by \
             their other replicas, or answer KAFKA_STORAGE_ERROR.",
            folder.path
        );
        let change = "Stop the node, repair the disk and check the folder. The next start takes it back into use.";
        let advice = Advice::new(change, format!("ringway verify {}", shell_word(&folder.path)));
        Finding::new(Id::FolderOffline, Severity::Critical, Some(chart.figures.node), &evidence, advice)
    })
}

pub fn segments(case: Case<'_>, chart: &Chart) -> impl Iterator<Item = Finding> {
    chart.damage.iter().map(move |note| {
        let DamageNote { topic, partition, path, offsets: (first, end), cause, is_replicated, obstacle } = note;
        let prospect = match obstacle {
            _ if !is_replicated => "The partition has no other replica.".into(),
            Some(obstacle) => format!("It could not be repaired yet: {obstacle}."),
            None => "It will be repaired once this replica and another are in sync.".into(),
        };
        let evidence = format!(
            "{path} is damaged: {cause}. Readers of {topic}-{partition} get CORRUPT_MESSAGE for some of the offsets \
             from {first} to {}. {prospect}",
            end - 1
        );
        let advice = if *is_replicated && obstacle.is_none() {
            let command = format!("{} --describe --topic {}", case.tool("kafka-topics"), shell_word(topic));
            Advice::new("If this stays, start the replicas that are out of sync.", command)
        } else {
            let command = format!(
                "{} --group GROUP --topic {} --reset-offsets --to-offset {end} --execute",
                case.tool("kafka-consumer-groups"),
                shell_word(&format!("{topic}:{partition}"))
            );
            Advice::new("Unless a backup has the file, move each group that is stuck past it.", command)
        };
        Finding::new(Id::DamagedSegment, Severity::Critical, Some(chart.figures.node), &evidence, advice)
    })
}
