//! The back ends that the engine suite runs on. No other engine module refers to storage.
//!
//! To add a back end, write a [`FixtureFactory`] and add a case to `all_backends`.

use std::any::Any;
use std::path::PathBuf;

use keelog::testkit::SimDisk;
use keelog::{Async, Log, Options, Reader, Recovery};
pub use rstest::rstest;
pub use rstest_reuse::apply;

use crate::support::small_segment_options;

/// `#[apply(all_backends)]` makes one test for each case.
#[rstest_reuse::template]
#[rstest]
#[case::file(create_file_fixture)]
#[case::small_segments(create_small_segments_fixture)]
#[case::sim_disk(create_sim_disk_fixture)]
#[case::client(create_client_fixture)]
#[ignore = "needs tests/postgres/with-server"]
#[case::postgres(create_postgres_fixture)]
pub fn all_backends(#[case] create_fixture: FixtureFactory) {}

/// Creates empty storage for one log. Each call returns an independent fixture.
pub type FixtureFactory = fn() -> Fixture;

pub fn create_file_fixture() -> Fixture {
    Fixture::in_temporary_directory(Options::new())
}

/// It also evicts each idle session at once.
pub fn create_small_segments_fixture() -> Fixture {
    Fixture::in_temporary_directory(small_segment_options().cache_bytes(0))
}

pub fn create_sim_disk_fixture() -> Fixture {
    let disk = SimDisk::new(1).with_threads(true);
    Fixture { options: disk.options(), location: "/log".into(), _storage: Box::new(disk) }
}

/// Each log that it opens is the client of a leader, as in a second process.
pub fn create_client_fixture() -> Fixture {
    let fixture = Fixture::in_temporary_directory(small_segment_options());
    let leader = fixture.open();
    Fixture { _storage: Box::new((leader, fixture._storage)), ..fixture }
}

/// A new schema, on a server that is thrown away after the tests.
pub fn create_postgres_fixture() -> Fixture {
    let url = std::env::var("KEELOG_TEST_POSTGRES").expect("tests/postgres/with-server sets it");
    let location = format!("{url}?schema=test_{}", fastrand::u64(..)).into();
    Fixture { options: Options::new(), location, _storage: Box::new(()) }
}

/// The storage of one log. It must outlive the handles that it opens.
pub struct Fixture {
    options: Options,
    /// The argument of [`Options::open`].
    location: PathBuf,
    /// Removes the storage when it is dropped.
    _storage: Box<dyn Any + Send + Sync>,
}

impl Fixture {
    fn in_temporary_directory(options: Options) -> Fixture {
        let directory = tempfile::tempdir().unwrap();
        Fixture { options, location: directory.path().join("log"), _storage: Box::new(directory) }
    }

    /// Opens a writer, and creates the log if it does not exist.
    pub fn open(&self) -> Log {
        self.open_with(|options| options)
    }

    /// Opens a writer with the back end's options, as modified by `configure`.
    pub fn open_with(&self, configure: impl FnOnce(Options) -> Options) -> Log {
        configure(self.options.clone()).open(&self.location).unwrap().0
    }

    /// Opens an async writer.
    pub async fn open_async(&self) -> (Log<Async>, Recovery) {
        self.options.open_async(&self.location).await.unwrap()
    }

    /// Opens a reader that shares no state with a writer, and so sees only stored events.
    pub fn open_reader(&self) -> Reader {
        self.options.open_reader(&self.location).unwrap()
    }

    /// Opens the existing log as a restarted process does. Earlier writers must be dropped first.
    pub fn reopen(&self) -> (Log, Recovery) {
        self.options.clone().create(false).open(&self.location).unwrap()
    }
}
