//! Finds the entries of a table by a key that they already hold, at five bytes a bucket.

use hashbrown::{DefaultHashBuilder, HashTable};
use std::hash::{BuildHasher, Hash};

/// Each method takes `key_of`, which gives the key of an entry. That must never change.
#[derive(Default)]
pub struct Lookup {
    entries: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

impl Lookup {
    pub fn find<K: Hash + Eq>(&self, key: K, key_of: impl Fn(u32) -> K) -> Option<u32> {
        self.entries.find(self.hasher.hash_one(&key), |&entry| key_of(entry) == key).copied()
    }

    /// `entry` must be new.
    pub fn insert<K: Hash>(&mut self, entry: u32, key_of: impl Fn(u32) -> K) {
        let hash_of = |&entry: &u32| self.hasher.hash_one(key_of(entry));
        self.entries.insert_unique(hash_of(&entry), entry, hash_of);
    }
}
