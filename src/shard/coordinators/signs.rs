//! What the doctor asks of a shard's group coordinators.

use std::rc::Rc;

use super::{Groups, Host};
use crate::doctor::Happening;
use crate::group::{Coordinator, Eviction, Signs, keep};
use crate::runtime;
use crate::shard::Shard;
use crate::shard::chart::GROUPS_MAX;

impl Host<Groups> {
    /// `None` while its coordinator is not running.
    fn consult<T>(&self, ask: impl FnOnce(&Coordinator) -> Option<T>) -> Option<T> {
        let mut answer = None;
        self.change(|groups| answer = ask(&groups.coordinator));
        answer
    }
}

impl Shard {
    fn group_hosts(&self) -> Vec<Rc<Host<Groups>>> {
        self.groups.by_partition.borrow().values().cloned().collect()
    }

    pub(in crate::shard) async fn group_signs(&self) -> Vec<Signs> {
        let (image, mut found) = (self.view().image.clone(), Vec::new());
        for host in self.group_hosts() {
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
        self.group_hosts().iter().find_map(|host| host.consult(of))
    }

    pub(in crate::shard) fn has_remedied(&self, eviction: &Eviction) -> bool {
        let remedied = |coordinator: &Coordinator| coordinator.has_remedied(eviction).then_some(());
        self.group_hosts().iter().any(|host| host.consult(remedied).is_some())
    }
}
