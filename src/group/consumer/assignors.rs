//! The assignors. Each gives every partition of a subscribed topic to exactly one of its subscribers.

use std::collections::{BTreeMap, BTreeSet};

use crate::config::Assignor;
use crate::group::topics::Partitions;
use crate::types::{PartitionId, TopicId};

/// One round balances members with equal subscriptions. With unequal ones a move can make another possible.
const BALANCING_ROUNDS_MAX: usize = 16;

pub struct Subscriber<'a> {
    pub topics: BTreeSet<TopicId>,
    pub previous: &'a Partitions,
}

/// Gives a target for each of `members`. `sizes` holds the partition count of every topic that they name.
pub fn assign(assignor: Assignor, sizes: &BTreeMap<TopicId, i32>, members: &[Subscriber]) -> Vec<Partitions> {
    match assignor {
        Assignor::Range => range(sizes, members),
        Assignor::Uniform => Uniform::new(members).assign(sizes, members),
    }
}

/// Cuts each topic into runs in the members' order, so that topics of one size can be joined by partition.
fn range(sizes: &BTreeMap<TopicId, i32>, members: &[Subscriber]) -> Vec<Partitions> {
    let mut subscribers: BTreeMap<TopicId, Vec<usize>> = BTreeMap::new();
    for (position, member) in members.iter().enumerate() {
        member.topics.iter().for_each(|topic| subscribers.entry(*topic).or_default().push(position));
    }
    let mut targets = vec![Partitions::new(); members.len()];
    for (topic, positions) in subscribers {
        let mut partitions = (0..sizes[&topic]).map(|index| PartitionId { topic, index });
        for (served, position) in positions.iter().enumerate() {
            let share = partitions.len().div_ceil(positions.len() - served);
            targets[*position].extend(partitions.by_ref().take(share));
        }
    }
    targets
}

/// A member's number of partitions, and its position.
type Load = (usize, usize);

/// Evens out the number of partitions per member, and moves as few as it can.
///
/// Members with equal subscriptions form a class, and there is usually just one. Finding the least
/// loaded subscriber of a topic looks at one member of each class, not at every member.
struct Uniform {
    targets: Vec<Partitions>,
    class_of: Vec<usize>,
    loads_by_class: Vec<BTreeSet<Load>>,
    classes_by_topic: BTreeMap<TopicId, Vec<usize>>,
    loads: BTreeSet<Load>,
}

impl Uniform {
    fn new(members: &[Subscriber]) -> Self {
        let mut classes = BTreeMap::new();
        let mut uniform = Self {
            targets: vec![Partitions::new(); members.len()],
            class_of: Vec::new(),
            loads_by_class: Vec::new(),
            classes_by_topic: BTreeMap::new(),
            loads: (0..members.len()).map(|position| (0, position)).collect(),
        };
        for (position, member) in members.iter().enumerate() {
            let class = *classes.entry(&member.topics).or_insert_with(|| {
                let class = uniform.loads_by_class.len();
                uniform.loads_by_class.push(BTreeSet::new());
                member.topics.iter().for_each(|topic| uniform.classes_by_topic.entry(*topic).or_default().push(class));
                class
            });
            uniform.class_of.push(class);
            uniform.loads_by_class[class].insert((0, position));
        }
        uniform
    }

    fn assign(mut self, sizes: &BTreeMap<TopicId, i32>, members: &[Subscriber]) -> Vec<Partitions> {
        let mut kept = Partitions::new();
        for (position, member) in members.iter().enumerate() {
            let is_valid = |one: &&PartitionId| member.topics.contains(&one.topic) && one.index < sizes[&one.topic];
            self.change(position, |target| {
                target.extend(member.previous.iter().filter(is_valid).filter(|one| kept.insert(**one)));
            });
        }
        // Topics with the least choice go first, so that the others can fill in around them.
        let mut topics: Vec<_> = self.classes_by_topic.keys().copied().collect();
        topics.sort_by_key(|topic| self.classes_by_topic[topic].len());
        for topic in topics {
            for partition in (0..sizes[&topic]).map(|index| PartitionId { topic, index }) {
                if !kept.contains(&partition) {
                    self.give(self.least_loaded(topic).1, partition);
                }
            }
        }
        for _ in 0..BALANCING_ROUNDS_MAX {
            if !self.balance() {
                break;
            }
        }
        self.targets
    }

    /// Takes from whoever has most until nobody can give. Tells whether anything moved.
    fn balance(&mut self) -> bool {
        let (mut givers, mut has_moved) = (self.loads.clone(), false);
        while let Some((load, giver)) = givers.pop_last() {
            let Some(((taker_load, taker), partition)) = self.best_move(giver) else { continue };
            self.change(giver, |target| _ = target.remove(&partition));
            self.give(taker, partition);
            givers.remove(&(taker_load, taker));
            givers.extend([(load - 1, giver), (taker_load + 1, taker)]);
            has_moved = true;
        }
        has_moved
    }

    /// The least loaded member that could take a partition from `giver`, if that would even them out.
    fn best_move(&self, giver: usize) -> Option<(Load, PartitionId)> {
        let (target, lowest) = (&self.targets[giver], self.loads.first()?.0);
        let mut best: Option<(Load, PartitionId)> = None;
        let mut next = target.last().filter(|_| lowest + 1 < target.len());
        while let Some(&partition) = next.filter(|_| best.is_none_or(|((load, _), _)| load > lowest)) {
            let taker = self.least_loaded(partition.topic);
            if best.is_none_or(|(best, _)| taker < best) {
                best = Some((taker, partition));
            }
            next = target.range(..PartitionId { index: i32::MIN, ..partition }).next_back();
        }
        best.filter(|((load, _), _)| load + 1 < target.len())
    }

    fn least_loaded(&self, topic: TopicId) -> Load {
        let classes = self.classes_by_topic[&topic].iter();
        *classes.filter_map(|class| self.loads_by_class[*class].first()).min().expect("a listed topic has a subscriber")
    }

    fn give(&mut self, position: usize, partition: PartitionId) {
        self.change(position, |target| _ = target.insert(partition));
    }

    fn change(&mut self, position: usize, change: impl FnOnce(&mut Partitions)) {
        let before = self.targets[position].len();
        change(&mut self.targets[position]);
        for loads in [&mut self.loads, &mut self.loads_by_class[self.class_of[position]]] {
            loads.remove(&(before, position));
            loads.insert((self.targets[position].len(), position));
        }
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;

    fn random_topics(random: &mut fastrand::Rng) -> BTreeMap<TopicId, i32> {
        (0..random.u128(1..6)).map(|id| (TopicId(Uuid::from_u128(id)), random.i32(1..20))).collect()
    }

    fn run(
        assignor: Assignor,
        sizes: &BTreeMap<TopicId, i32>,
        subscriptions: &[BTreeSet<TopicId>],
        previous: &[Partitions],
    ) -> Vec<Partitions> {
        let members = subscriptions.iter().zip(previous);
        let members: Vec<_> =
            members.map(|(topics, previous)| Subscriber { topics: topics.clone(), previous }).collect();
        assign(assignor, sizes, &members)
    }

    #[test]
    fn every_subscribed_partition_goes_to_one_subscriber_and_uniform_leaves_no_move_to_make() {
        let mut random = fastrand::Rng::with_seed(1);
        for assignor in [Assignor::Uniform, Assignor::Range].repeat(100) {
            let sizes = random_topics(&mut random);
            let mut targets = vec![Partitions::new(); random.usize(1..9)];
            for _ in 0..3 {
                let subscriptions: Vec<BTreeSet<_>> =
                    targets.iter().map(|_| sizes.keys().copied().filter(|_| random.bool()).collect()).collect();
                targets = run(assignor, &sizes, &subscriptions, &targets);
                for (&topic, &size) in &sizes {
                    let subscribers: Vec<_> =
                        (0..targets.len()).filter(|m| subscriptions[*m].contains(&topic)).collect();
                    for partition in (0..size).map(|index| PartitionId { topic, index }) {
                        let owners: Vec<_> = (0..targets.len()).filter(|m| targets[*m].contains(&partition)).collect();
                        assert_eq!(owners.len(), subscribers.len().min(1));
                        assert!(owners.iter().all(|owner| subscribers.contains(owner)));
                        let is_even = |other: &usize| targets[owners[0]].len() <= targets[*other].len() + 1;
                        assert!(assignor == Assignor::Range || subscribers.iter().all(is_even));
                    }
                }
            }
        }
    }

    #[test]
    fn uniform_moves_only_what_a_newcomer_needs_or_a_leaver_held() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..50 {
            let sizes = random_topics(&mut random);
            let subscriptions = vec![sizes.keys().copied().collect(); 12];
            let mut targets = Vec::new();
            for _ in 0..12 {
                let before = targets.clone();
                targets.push(Partitions::new());
                targets = run(Assignor::Uniform, &sizes, &subscriptions, &targets);
                assert!(before.iter().zip(&targets).all(|(before, after)| after.is_subset(before)));
            }
            while targets.len() > 1 {
                targets.remove(random.usize(..targets.len()));
                let after = run(Assignor::Uniform, &sizes, &subscriptions, &targets);
                assert!(targets.iter().zip(&after).all(|(before, after)| before.is_subset(after)));
                targets = after;
            }
        }
    }

    #[test]
    fn range_gives_a_member_the_same_run_of_each_topic() {
        let sizes: BTreeMap<_, _> = [1, 2].map(|id| (TopicId(Uuid::from_u128(id)), 5)).into();
        let subscriptions = vec![sizes.keys().copied().collect(); 2];
        let targets = run(Assignor::Range, &sizes, &subscriptions, &[Partitions::new(), Partitions::new()]);
        let indexes: Vec<Vec<_>> = targets.iter().map(|target| target.iter().map(|one| one.index).collect()).collect();
        assert_eq!(indexes, [vec![0, 1, 2, 0, 1, 2], vec![3, 4, 3, 4]]);
    }
}
