//! Answers a client's read from a store.

use super::protocol::{ReadRequest, Response};
use crate::error::Result;
use crate::storage::events::Events;
use crate::storage::reader::{BackendReader, Selection};

/// A page ends with the record that takes it past this size.
const PAGE_BYTES: usize = 2 << 20;

impl ReadRequest {
    /// Whether it takes about as long as one lookup in the index.
    pub(super) fn is_quick(&self) -> bool {
        matches!(self, ReadRequest::Status | ReadRequest::Session(_))
    }

    pub(super) fn execute(self, reader: &dyn BackendReader) -> Result<Response> {
        Ok(match self {
            Self::Status => Response::Status(reader.get_status()?),
            Self::Session(name) => Response::Session(reader.get_session_including_deleted(&name)?),
            Self::Sessions(filter) => Response::Sessions(reader.list_sessions(filter)?),
            Self::Locate { name, session, seq } => {
                let (owner, run_count) = reader.locate_event(&name, &session, seq)?;
                Response::Located(owner, run_count)
            }
            Self::Events { name, session, seqs, range: (first, last), is_durable_only } => {
                let selection = Selection { seqs: &seqs, range: first..=last, is_durable_only };
                read_page(reader.read_events(&name, &session, selection)?)?
            }
            Self::Scan(from) => read_page(reader.scan_events(from)?)?,
        })
    }
}

fn read_page(mut events: Events) -> Result<Response> {
    let (mut records, mut bytes) = (Vec::new(), 0);
    let (has_more, end) = loop {
        let end = events.position();
        if bytes >= PAGE_BYTES {
            break (true, end);
        }
        match events.copy_next_record() {
            Ok(Some(record)) => {
                bytes += record.1.len();
                records.push(record);
            }
            Ok(None) => break (false, events.position()),
            // The good records come first, and the error with the next page.
            Err(_) if !records.is_empty() => break (true, end),
            Err(error) => return Err(error),
        }
    };
    Ok(Response::Page { records, has_more, end })
}
