//! The features that have an async form, in the working directory. Work on many sessions is
//! shared among 1,000 tasks.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::BufReader;

use futures_lite::future::Boxed;
use futures_lite::{FutureExt, StreamExt};
use keelog::formats::Documents;
use keelog::{Async, Event, Log, Position, Result, Tools};
use tokio::task::JoinSet;

use crate::features::SESSION;

const TASKS: usize = 1000;
const EXPORT: &str = "events.jsonl";

pub fn of(feature: &str) -> Option<Boxed<Result<()>>> {
    Some(match feature {
        "append" => async { append(open("work").await?.buffered(), EXPORT).await }.boxed(),
        "durable append" => async { append(open("work").await?, "first.jsonl").await }.boxed(),
        "import" => import().boxed(),
        "open" => async { open("log").await?.close().await }.boxed(),
        "plan" => plan().boxed(),
        "resume" => resume().boxed(),
        "recover_all" => {
            async { open("work").await?.recover_all(&Tools::new(), ()).await.map(drop) }.boxed()
        }
        "index rebuild" => async { open("work").await?.close().await }.boxed(),
        "vacuum" => async { open("work").await?.vacuum().await.map(drop) }.boxed(),
        "fork" => async { open("work").await?.fork(SESSION, "new", None).await.map(drop) }.boxed(),
        "follow" => follow().boxed(),
        "follow a writer" => follow_a_writer().boxed(),
        _ => return None,
    })
}

async fn open(name: &str) -> Result<Log<Async>> {
    Ok(Log::open_async(name).await?.0)
}

async fn join(
    tasks: impl Iterator<Item = impl Future<Output = Result<()>> + Send + 'static>,
) -> Result<()> {
    JoinSet::from_iter(tasks).join_all().await.into_iter().collect()
}

/// A file's events, with all of a session's in one share.
fn shares(file: &str) -> Result<impl Iterator<Item = Vec<Event<'static>>>> {
    let mut lines = Documents::new(BufReader::new(File::open(file).unwrap()));
    let (mut shares, hasher) = (vec![Vec::new(); TASKS], RandomState::new());
    while let Some((_, line)) = lines.next_document().unwrap() {
        let event = Event::parse(line)?.into_owned();
        shares[hasher.hash_one(&event.session) as usize % TASKS].push(event);
    }
    Ok(shares.into_iter().filter(|share| !share.is_empty()))
}

async fn append(log: Log<Async>, file: &str) -> Result<()> {
    let task = |log: Log<Async>, share: Vec<_>| async move {
        for event in share {
            log.append([event]).await?;
        }
        log.sync().await
    };
    join(shares(file)?.map(|share| task(log.clone(), share))).await
}

async fn import() -> Result<()> {
    let log = open("work").await?;
    let task = |log: Log<Async>, share| async move { log.import(share).await.map(drop) };
    join(shares(EXPORT)?.map(|share| task(log.clone(), share))).await
}

async fn plan() -> Result<()> {
    let log = open("log").await?;
    let sessions = log.reader().sessions()?;
    let task = |log: Log<Async>, share: Vec<keelog::SessionInfo>| async move {
        for session in share {
            log.plan(&session.name).await?;
        }
        Ok(())
    };
    let shares = sessions.chunks(sessions.len().div_ceil(TASKS));
    join(shares.map(|share| task(log.clone(), share.into()))).await
}

async fn resume() -> Result<()> {
    let log = open("work").await?;
    let recovering = log.recover(&log.plan(SESSION).await?.into(), ()).await?;
    recovering.drop_undispatched().resume().await.map(drop)
}

async fn follow() -> Result<()> {
    let log = open("log").await?;
    let mut events = log.follow_all(Position::START).into_stream();
    log.close().await?;
    events.try_for_each(|event| event.map(drop)).await
}

async fn follow_a_writer() -> Result<()> {
    let log = open("work").await?;
    let mut events = log.follow_all(Position::START).into_stream();
    let follower = tokio::spawn(async move { events.try_for_each(|event| event.map(drop)).await });
    append(log.buffered(), EXPORT).await?;
    log.close().await?;
    follower.await.unwrap()
}
