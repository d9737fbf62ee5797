//! `append`: one thread reads and queues, another waits for the disk and acknowledges.

use std::cell::RefCell;
use std::fmt::Write;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use anyhow::{Context, Result, anyhow};
use keelog::{Ack, Error, Event, Json, Log, Pending};

use crate::error::print_error;
use crate::exit::Exit;
use crate::input;
use crate::output::Output;

/// How many reads of input may wait for the disk.
const IN_FLIGHT: usize = 32;

/// Append events from standard input, and acknowledge each once it is durable
///
/// One JSON object a line; a line that holds an array is one batch. Stops at the first bad line.
#[derive(clap::Args)]
#[command(after_help = r#"Example:
  echo '{"session":"s","run":"r1","type":"user_message","content":"Hi"}' | keelog append agent.keelog"#)]
pub struct Append {
    /// The log; created if need be
    log: PathBuf,
}

/// The batches of one read of input.
#[derive(Default)]
struct Queued {
    batches: Vec<Pending<Vec<Ack>>>,
    /// The session of each event, as a JSON string a line.
    sessions: String,
}

/// Hands over what is queued before each read, which may wait for ever.
struct Handover<'a> {
    queued: &'a RefCell<Queued>,
    sender: &'a SyncSender<Queued>,
}

impl Read for Handover<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.sender.send(self.queued.take()).map_err(|_| io::Error::other("cannot acknowledge"))?;
        io::stdin().read(buffer)
    }
}

impl Append {
    pub fn run(self, is_json: bool) -> Result<Exit> {
        let (log, recovery) = Log::open(&self.log)?;
        if recovery.has_gap() {
            crate::output::warn(crate::advice::gap(&self.log));
        }
        // Each read of input costs a sync, and a pipe gives only 64 KiB at a time.
        keelog::fs::enlarge_stdin_pipe();
        let (sender, receiver) = sync_channel(IN_FLIGHT);
        let acknowledger = std::thread::spawn(move || {
            // The reader may be waiting for input from someone who waits for an acknowledgement.
            if let Err(error) = acknowledge(receiver) {
                print_error(&error, is_json);
                std::process::exit(Exit::Failed as i32);
            }
        });
        let queued = RefCell::default();
        let read = queue_all(&log, Handover { queued: &queued, sender: &sender });
        let _ = sender.send(queued.take());
        drop(sender);
        acknowledger.join().map_err(|_| anyhow!("cannot acknowledge"))?;
        read?;
        log.close()?;
        Ok(Exit::Fine)
    }
}

fn queue_all(log: &Log, stdin: Handover<'_>) -> Result<()> {
    let queued = stdin.queued;
    let (mut documents, mut feed) = (input::documents(stdin), log.feed());
    while let Some((line, text)) = documents.next_document()? {
        let mut batch = Event::parse_batch(text).with_context(|| format!("line {line}"))?;
        let pending = feed.queue(&mut batch).map_err(|error| {
            let place = match error {
                Error::Refused { index, .. } if batch.len() > 1 => {
                    format!("line {line}, event {}", index + 1)
                }
                _ => format!("line {line}"),
            };
            anyhow::Error::from(error).context(place)
        })?;
        let mut queued = queued.borrow_mut();
        queued.batches.push(pending);
        for event in &batch {
            queued.sessions.extend([Json::string(&event.session).text(), "\n"]);
        }
    }
    Ok(())
}

fn acknowledge(receiver: Receiver<Queued>) -> Result<()> {
    let (mut out, mut line) = (Output::new(true), String::new());
    for Queued { batches, sessions } in receiver {
        let mut sessions = sessions.lines();
        let printed = batches.into_iter().try_for_each(|batch| {
            for (ack, session) in batch.wait()?.into_iter().zip(&mut sessions) {
                line.clear();
                write!(line, "{{\"session\":{session},\"seq\":{}", ack.seq)?;
                if let Some(id) = ack.operation_id {
                    write!(line, ",\"operation_id\":{}", Json::string(&id))?;
                }
                line.push_str(if ack.duplicate { ",\"duplicate\":true}\n" } else { "}\n" });
                out.raw(line.as_bytes())?;
            }
            anyhow::Ok(())
        });
        out.flush().and(printed)?;
    }
    Ok(())
}
