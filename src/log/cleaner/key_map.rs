//! The last offset of each key in a log's dirty range, in bounded memory.
//!
//! - A key is known by 128 bits of SipHash under a secret that is new for each map, so no producer can make its key
//!   pass for another's.
//! - The map is many small tables that grow one at a time. So it takes what its keys need, and growing never holds two
//!   copies of more than a sliver of it.

use siphasher::sip128::SipHasher13;

use crate::types::Offset;

const TABLES_MAX: usize = 256;
/// Smaller tables would fill too unevenly, and the map is full as soon as one of them is.
const TABLE_MIN_BYTES: usize = 64 << 10;
const FIRST_SLOTS: usize = 16;
/// Linear probing needs some free slots, whatever the setting says.
const LOAD_FACTOR_MAX: f64 = 0.95;

type Digest = [u32; 4];

#[derive(Clone, Copy, Default)]
struct Slot {
    digest: Digest,
    /// The offset, counting the map's first as 1. Zero marks a free slot.
    place: u32,
}

#[derive(Default)]
struct Table {
    slots: Vec<Slot>,
    keys: usize,
}

pub(super) struct KeyMap {
    hasher: SipHasher13,
    tables: Vec<Table>,
    table_slots_max: usize,
    table_keys_max: usize,
    first_offset: Option<Offset>,
}

impl KeyMap {
    /// However small the limit, the map takes one key, so that every pass gets further.
    pub fn new(limit_bytes: usize, load_factor: f64, secret: &[u8; 16]) -> Self {
        let tables = (limit_bytes / TABLE_MIN_BYTES).clamp(1, TABLES_MAX);
        // One share is for the old copy of the table that is growing.
        let table_slots_max = (limit_bytes / (tables + 1) / size_of::<Slot>()).clamp(2, u32::MAX as usize);
        Self {
            hasher: SipHasher13::new_with_key(secret),
            tables: (0..tables).map(|_| Table::default()).collect(),
            table_slots_max,
            table_keys_max: ((table_slots_max as f64 * load_factor.min(LOAD_FACTOR_MAX)) as usize).max(1),
            first_offset: None,
        }
    }

    /// Notes the key's newest offset, or says that there is no room. Offsets must come in ascending order.
    #[must_use]
    pub fn insert(&mut self, key: &[u8], offset: Offset) -> bool {
        let Ok(place) = u32::try_from(offset - *self.first_offset.get_or_insert(offset) + 1) else { return false };
        let (table, digest) = self.locate(key);
        let table = &mut self.tables[table];
        if table.keys * 2 >= table.slots.len() && table.slots.len() < self.table_slots_max {
            table.grow((table.slots.len() * 2).max(FIRST_SLOTS).min(self.table_slots_max));
        }
        let slot = table.probe(digest);
        if table.slots[slot].place == 0 {
            if table.keys == self.table_keys_max {
                return false;
            }
            table.keys += 1;
        }
        table.slots[slot] = Slot { digest, place };
        true
    }

    pub fn last_offset(&self, key: &[u8]) -> Option<Offset> {
        let (table, digest) = self.locate(key);
        let table = Some(&self.tables[table]).filter(|table| table.keys > 0)?;
        let distance = table.slots[table.probe(digest)].place.checked_sub(1)?;
        Some(self.first_offset? + i64::from(distance))
    }

    fn locate(&self, key: &[u8]) -> (usize, Digest) {
        let hash = self.hasher.hash(key).as_u128();
        let digest: Digest = std::array::from_fn(|word| (hash >> (32 * word)) as u32);
        (scale(digest[0], self.tables.len()), digest)
    }
}

impl Table {
    /// The slot that holds `digest`, or the free one in which it belongs.
    fn probe(&self, digest: Digest) -> usize {
        let mut slot = scale(digest[1], self.slots.len());
        while self.slots[slot].place != 0 && self.slots[slot].digest != digest {
            slot = if slot + 1 == self.slots.len() { 0 } else { slot + 1 };
        }
        slot
    }

    fn grow(&mut self, slots: usize) {
        let old = std::mem::replace(&mut self.slots, vec![Slot::default(); slots]);
        for moved in old.into_iter().filter(|slot| slot.place != 0) {
            let slot = self.probe(moved.digest);
            self.slots[slot] = moved;
        }
    }
}

/// Spreads 32 random bits over `0..count`, without a division.
fn scale(bits: u32, count: usize) -> usize {
    ((u64::from(bits) * count as u64) >> 32) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory_bytes(map: &KeyMap) -> usize {
        map.tables.iter().map(|table| table.slots.capacity() * size_of::<Slot>()).sum()
    }

    #[test]
    fn a_full_map_is_within_its_limit_and_still_updates_the_keys_that_it_has() {
        for limit_bytes in [0, 1000, 512 << 10] {
            let mut map = KeyMap::new(limit_bytes, 0.9, &[7; 16]);
            let keys = (0_i64..).take_while(|key| map.insert(&key.to_be_bytes(), Offset(*key))).count() as i64;
            assert!(keys >= (limit_bytes as i64 / 48).max(1), "{keys} keys in {limit_bytes} bytes");
            assert!(memory_bytes(&map) <= limit_bytes.max(2 * size_of::<Slot>()));
            assert!((0..keys).all(|key| map.last_offset(&key.to_be_bytes()) == Some(Offset(key))));
            assert_eq!(map.last_offset(&keys.to_be_bytes()), None);
            assert!(map.insert(&0_i64.to_be_bytes(), Offset(keys)));
            assert_eq!(map.last_offset(&0_i64.to_be_bytes()), Some(Offset(keys)));
        }
    }

    #[test]
    fn few_keys_take_little_memory_however_often_they_repeat() {
        let mut map = KeyMap::new(128 << 20, 0.9, &[7; 16]);
        assert!((0..10_000).all(|offset| map.insert(&[offset as u8], Offset(offset))));
        assert!(memory_bytes(&map) < 100 << 10);
    }

    #[test]
    fn an_offset_too_far_from_the_first_is_left_for_the_next_pass() {
        let mut map = KeyMap::new(1000, 0.9, &[7; 16]);
        assert!(map.insert(b"a", Offset(1 << 40)));
        assert!(!map.insert(b"a", Offset((1 << 40) + i64::from(u32::MAX))));
        assert_eq!(map.last_offset(b"a"), Some(Offset(1 << 40)));
    }
}
