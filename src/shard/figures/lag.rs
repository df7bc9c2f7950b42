//! Consumer lag: sets the offsets that this node's groups have committed against the partitions' high watermarks.
//!
//! A replica here that is in sync knows the watermark. For any other partition its leader is asked.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::group::Standing;
use crate::metrics::figures::{GroupFigures, OffsetFigures, TopicFigures};
use crate::peer::{PeerError, watermarks};
use crate::runtime;
use crate::shard::{Shard, View};
use crate::types::NodeId;

/// A leader that takes longer leaves the lag of its partitions unknown.
const ASK_MAX: Duration = Duration::from_secs(1);
/// The most partitions in one request.
const ASKED_MAX: usize = 1024;

/// A partition's topic and index.
type Name = (Arc<str>, i32);

impl Shard {
    /// `topics` are those of `view`, in its order.
    pub(super) async fn measure_lag(
        &'static self,
        view: &View,
        topics: &[TopicFigures],
        by_shard: Vec<Vec<Standing>>,
    ) -> Vec<GroupFigures> {
        let (mut groups, mut step) = (Vec::new(), 0);
        // By leader and partition, the groups and offsets that wait for its watermark.
        let mut unknown = FxHashMap::<NodeId, BTreeMap<Name, Vec<(usize, usize)>>>::default();
        for Standing { id, state, members, offsets } in by_shard.into_iter().flatten() {
            let mut group =
                GroupFigures { id: id.to_string(), state: state.into(), members, ..GroupFigures::default() };
            for (name, committed) in offsets {
                let Some(topic) = view.image.topic(&name) else { continue };
                let place = topics.binary_search_by(|it| it.name.cmp(&topic.name));
                let replicas = place.map_or(&[][..], |place| &topics[place].partitions);
                for (index, committed) in committed {
                    let mut offset = OffsetFigures { topic: topic.name.clone(), index, committed, lag: None };
                    let replica =
                        replicas.binary_search_by_key(&index, |it| it.index).ok().map(|place| &replicas[place]);
                    match replica.filter(|replica| !replica.out_of_sync.contains(&self.node.config.node_id)) {
                        Some(replica) => offset.lag = lag(committed, replica.high_watermark),
                        None => {
                            if let Some(leader) = topic.partition(index).and_then(|partition| partition.leader) {
                                let waiting = unknown.entry(leader).or_default().entry((topic.name.clone(), index));
                                waiting.or_default().push((groups.len(), group.offsets.len()));
                            }
                        }
                    }
                    group.lag = group.lag.saturating_add(offset.lag.unwrap_or(0));
                    group.offsets.push(offset);
                    step += 1;
                    runtime::yield_at_step(step).await;
                }
            }
            groups.push(group);
            runtime::yield_if_needed().await;
        }

        let ask = |(leader, waiting): (NodeId, BTreeMap<Name, _>)| {
            let names = waiting.keys().cloned().collect();
            (self.on(self.id, move |shard| runtime::timeout(ASK_MAX, shard.ask_watermarks(leader, names))), waiting)
        };
        for (answer, waiting) in unknown.into_iter().map(ask).collect::<Vec<_>>() {
            let watermarks = answer.await.and_then(Result::ok).unwrap_or_default();
            for (watermark, places) in watermarks.into_iter().zip(waiting.into_values()) {
                for (group, place) in places {
                    let GroupFigures { offsets, lag: sum, .. } = &mut groups[group];
                    offsets[place].lag = watermark.and_then(|watermark| lag(offsets[place].committed, watermark));
                    *sum = sum.saturating_add(offsets[place].lag.unwrap_or(0));
                    step += 1;
                    runtime::yield_at_step(step).await;
                }
            }
        }
        groups
    }

    async fn ask_watermarks(&'static self, leader: NodeId, names: Vec<Name>) -> Result<Vec<Option<i64>>, PeerError> {
        let mut connection = self.connect_to(leader).await?;
        let mut watermarks = Vec::with_capacity(names.len());
        for names in names.chunks(ASKED_MAX) {
            watermarks.extend(watermarks::ask(&mut connection, names).await?);
        }
        Ok(watermarks)
    }
}

/// A client may commit any number. A negative one means that it has no position.
fn lag(committed: i64, high_watermark: i64) -> Option<u64> {
    (committed >= 0).then(|| high_watermark.saturating_sub(committed).max(0).cast_unsigned())
}
