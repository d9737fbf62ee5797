//! An agent loop on tokio. The model's calls run in parallel, each result is durable by itself,
//! and a subscriber prints the events as they become durable.

use std::sync::Arc;
use std::time::Duration;

use futures_lite::StreamExt;
use keelog::{Async, Body, Event, Json, Log, Mode, Run, Tool, Tools};
use tokio::task::JoinSet;

/// Stands in for a model: it asks for the weather in three cities, then answers.
fn model(history: &[Event<'_>]) -> Vec<Body<'static>> {
    let results = history.iter().filter(|event| matches!(event.body, Body::ToolResponse { .. }));
    let results: Vec<_> = results.filter_map(|event| event.body.content()?.as_str()).collect();
    if !results.is_empty() {
        return vec![Body::AssistantMessage {
            content: Json::string(&results.join("; ")),
            is_final: true,
        }];
    }
    let call = |city: &'static str| Body::ToolCall {
        call_id: city.into(),
        tool: "weather".into(),
        args: Json::string(city),
    };
    ["Reykjavik", "Oslo", "Tallinn"].map(call).into()
}

async fn drive(run: Run<Async>, tools: Arc<Tools>) -> keelog::Result<()> {
    loop {
        let reply = model(&run.history().await?);
        // One batch, so that a crash never keeps half of a reply.
        let calls = run.append(reply.into_iter().map(|body| run.event(body))).await?;
        if calls.is_empty() {
            return run.finish().await.map(drop);
        }
        let mut running = JoinSet::new();
        for call in calls {
            let tools = tools.clone();
            running.spawn(async move { tools.execute_async(call).await.map(drop) });
        }
        running.join_all().await.into_iter().collect::<keelog::Result<()>>()?;
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let weather = Tool::new_async(Mode::ReplaySafe, |operation| async move {
        let city: String = operation.parse_args()?;
        tokio::time::sleep(Duration::from_millis(10 * city.len() as u64)).await;
        Ok(format!("snow in {city}"))
    });
    let tools = Arc::new(Tools::new().with("weather", weather));

    let dir = tempfile::tempdir()?;
    let (log, _) = Log::open_async(dir.path().join("agent.keelog")).await?;
    for resumed in log.recover_all(&tools, ()).await?.resumed {
        drive(resumed.run, tools.clone()).await?;
    }

    let events = log.follow("trip", 1).into_stream();
    let printer = tokio::spawn(events.filter_map(Result::ok).for_each(|(_, event)| {
        println!(
            "{:>2} {:<17} {}",
            event.seq,
            event.body.type_name(),
            event.body.call_id().unwrap_or("")
        );
    }));

    let run = log.session("trip").await?.start_run().await?;
    run.user_message("Where should I ski?").await?;
    drive(run, tools).await?;
    log.close().await?;
    Ok(printer.await?)
}
