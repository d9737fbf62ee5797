//! Events, plans and requests as JSON text, and streams of them.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use futures_lite::StreamExt;
use keelog::formats::Request;
use keelog::{Event, Json, Plan, Position, Unanswered};
use napi_derive::napi;
use serde::Serialize;

use crate::failure::Fallible;
use crate::task::Task;

/// A read returns once it has this much, so that converting it does not delay the event loop.
const CHUNK_BYTES: usize = 64 << 10;

pub fn encode_json(value: &impl Serialize) -> Fallible<String> {
    Ok(Json::encode(value)?.text().into())
}

pub fn encode_events(events: &[Event<'_>]) -> String {
    format!("[{}]", Vec::from_iter(events.iter().map(Event::to_string)).join(","))
}

pub fn encode_request(request: &Request) -> String {
    let changes = serde_json::json!(request.changes);
    format!(r#"{{"request":{},"changes":{changes}}}"#, request.json)
}

pub fn encode_entry(entry: keelog::Result<(Position, Event<'_>)>) -> Fallible<String> {
    let (position, event) = entry?;
    Ok(format!(r#"["{}",{event}]"#, u64::from(position)))
}

pub fn encode_plan(plan: &Plan) -> Fallible<String> {
    #[derive(Serialize)]
    struct Report<'a> {
        session: &'a str,
        blocked: Option<&'a str>,
        unanswered: &'a [Unanswered],
        description: String,
    }
    encode_json(&Report {
        session: &plan.session,
        blocked: plan.outcome.as_ref().err().map(|block| block.reason.as_str()),
        unanswered: &plan.unanswered,
        description: plan.to_string(),
    })
}

type Source = futures_lite::stream::Boxed<Fallible<String>>;

#[napi]
pub struct Stream(Rc<RefCell<Source>>);

impl Stream {
    pub fn from_source(
        source: impl futures_lite::Stream<Item = Fallible<String>> + Send + 'static,
    ) -> Self {
        Stream(Rc::new(RefCell::new(source.fuse().boxed())))
    }
}

#[napi]
impl Stream {
    /// Waits for one item, and yields it with those that are ready. Yields none at the end.
    #[napi]
    pub fn read(&self) -> Task {
        let source = self.0.clone();
        Task::from_future(poll_fn(move |context| {
            let (mut source, mut items, mut bytes) = (source.borrow_mut(), Vec::new(), 0);
            while bytes < CHUNK_BYTES {
                match source.as_mut().poll_next(context) {
                    Poll::Ready(Some(Ok(item))) => {
                        bytes += item.len();
                        items.push(item);
                    }
                    Poll::Ready(Some(Err(failure))) if items.is_empty() => {
                        return Poll::Ready(Err(failure));
                    }
                    // The items before an error are delivered first.
                    Poll::Ready(Some(failure)) => {
                        *source = futures_lite::stream::once(failure).boxed();
                        break;
                    }
                    Poll::Pending if items.is_empty() => return Poll::Pending,
                    Poll::Pending | Poll::Ready(None) => break,
                }
            }
            Poll::Ready(Ok(items))
        }))
    }

    #[napi]
    pub fn close(&self) {
        *self.0.borrow_mut() = futures_lite::stream::empty().boxed();
    }
}
