//! What the doctor asks of a shard's group coordinators.

use crate::doctor::Happening;
use crate::group::{Coordinator, Eviction, Signs, keep};
use crate::runtime;
use crate::shard::Shard;
use crate::shard::chart::GROUPS_MAX;

impl Shard {
    pub(in crate::shard) async fn group_signs(&self) -> Vec<Signs> {
        let (image, mut found) = (self.view().image.clone(), Vec::new());
        for host in self.groups.all() {
            let mut last = None;
            while found.len() < GROUPS_MAX
                && let Some((id, signs)) = host.consult(|coordinator| coordinator.signs_after(last.as_ref(), &*image))
            {
                last = Some(id);
                found.extend(signs);
                runtime::yield_if_needed().await;
            }
        }
        found
    }

    pub(in crate::shard) fn group_history(&self, group: &str) -> Option<Vec<Happening>> {
        let group = keep(group);
        let of = |coordinator: &Coordinator| {
            let events = coordinator.history(&group);
            let happenings = events.map(|event| Happening { wall_ms: event.wall_ms, event: event.to_string() });
            coordinator.has_group(&group).then(|| happenings.collect())
        };
        self.groups.all().iter().find_map(|host| host.consult(of))
    }

    pub(in crate::shard) fn has_remedied(&self, eviction: &Eviction) -> bool {
        let remedied = |coordinator: &Coordinator| coordinator.has_remedied(eviction).then_some(());
        self.groups.all().iter().any(|host| host.consult(remedied).is_some())
    }
}
