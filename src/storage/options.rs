//! The options that a back end is opened with. [`Options`](crate::Options) documents them.

use std::sync::Arc;
use std::time::Duration;

use crate::fs::{Disk, RealDisk};

#[derive(Clone, Debug)]
pub(crate) struct StorageOptions {
    pub disk: Arc<dyn Disk>,
    pub create: bool,
    pub direct_io: bool,
    pub segment_bytes: usize,
    pub checkpoint_bytes: usize,
    pub leader_timeout: Duration,
}

impl Default for StorageOptions {
    fn default() -> Self {
        StorageOptions {
            disk: Arc::new(RealDisk),
            create: true,
            direct_io: true,
            segment_bytes: 32 << 20,
            checkpoint_bytes: 2 << 20,
            leader_timeout: Duration::from_secs(30),
        }
    }
}
