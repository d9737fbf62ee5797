//! The string and collection types of the resolver.

pub(super) type Name = compact_str::CompactString;
pub(super) type Map<K, V> = indexmap::IndexMap<K, V, foldhash::fast::RandomState>;
pub(super) type Set<K> = indexmap::IndexSet<K, foldhash::fast::RandomState>;

/// About what a name takes in a set or a map.
pub(super) const NAME_BYTES: usize = 64;
