//! W13: recorded conversations, interleaved, with a commit for each message.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::value::RawValue;

use super::compacted::{compact_all, measure_sizes, time_session_reads};
use crate::report::Report;
use crate::stores::{BULK_BYTES, Contender, Kind};
use crate::support::scratch;

/// Returns the messages of each conversation. A `system` prompt counts as one.
fn read_conversations(directory: &Path) -> Vec<Vec<Box<RawValue>>> {
    let mut conversations = Vec::new();
    for format in ["anthropic", "openai-chat", "openai-responses"] {
        for line in
            std::fs::read_to_string(directory.join(format!("{format}.jsonl"))).unwrap().lines()
        {
            let mut fields: BTreeMap<String, Box<RawValue>> = serde_json::from_str(line).unwrap();
            let list = fields.remove("messages").or_else(|| fields.remove("input")).unwrap();
            let messages: Vec<Box<RawValue>> = serde_json::from_str(list.get()).unwrap();
            conversations.push(fields.remove("system").into_iter().chain(messages).collect());
        }
    }
    conversations
}

pub fn run(contenders: &[Contender], directory: &Path, report: &mut Report) {
    let contenders = Vec::from_iter(contenders.iter().copied().filter(|it| it.kind != Kind::Log));
    let conversations = read_conversations(directory);
    let dirs = Vec::from_iter(contenders.iter().map(|_| scratch()));
    for (contender, dir) in contenders.iter().zip(&dirs) {
        // With this size, raft-engine fills no files ahead.
        let store = (contender.open)(dir.path(), BULK_BYTES);
        let mut appenders = Vec::from_iter((0..conversations.len()).map(|it| store.appender(it)));
        for index in 0..conversations.iter().map(Vec::len).max().unwrap() {
            for (append, messages) in appenders.iter_mut().zip(&conversations) {
                messages.get(index).into_iter().for_each(|message| append(message));
            }
        }
    }
    let count_bytes =
        |messages: &Vec<Box<RawValue>>| messages.iter().map(|it| it.get().len()).sum();
    let sessions: Vec<(usize, usize)> = conversations.iter().map(count_bytes).enumerate().collect();
    let input_bytes = sessions.iter().map(|it| it.1).sum::<usize>() as f64;
    report.row("W13 bytes on disk", &measure_sizes(&contenders, &dirs, 1.0), &[]);

    compact_all(&contenders, &dirs);
    let mut sizes = measure_sizes(&contenders, &dirs, 1.0);
    sizes.values.push(("the input", input_bytes));
    let mut add_size_row = |title, sizes: &crate::report::Figures| {
        let verdicts = [
            sizes.against(2.0, |it| it != "the input"),
            sizes.against(2.2, |it| it == "the input"),
        ];
        report.row(title, sizes, &verdicts);
    };
    add_size_row("W13 bytes after compaction", &sizes);
    sizes.values[0].1 -= dirs[0].path().join("reserve").metadata().unwrap().len() as f64;
    add_size_row("W13 the same, less the reserve", &sizes);
    let [warm, cold] = time_session_reads(&contenders, &dirs, &sessions);
    report.row("W13 read one conversation, warm", &warm, &[warm.against_peers(1.0)]);
    report.row("W13 read one conversation, cold", &cold, &[cold.against_peers(2.0)]);
}
