//! `keelog import` and `keelog export` on a large file, as whole processes.
//!
//! The conversations are generated. With `KEELOG_TRANSCRIPTS=DIR`, they are `DIR/FORMAT.jsonl`
//! for each format that has such a file.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use criterion::{BatchSize, Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use keelog::Json;
use keelog::formats::{Format, SessionFormat};
use serde_json::{Value, json};

const FILE_BYTES: usize = 128 << 20;

/// A coding agent's run: short text, short arguments, and results with escapes in them.
fn generate_conversation(rng: &mut fastrand::Rng) -> Value {
    let mut messages =
        vec![json!({"role": "user", "content": "Fix the failing test. ".repeat(20)})];
    for _ in 0..rng.usize(1..20) {
        let id = format!("call_{:024x}", rng.u64(..));
        let arguments = json!({"command": format!("grep -rn 'fn test_{}' src", rng.u32(..))});
        let call = json!({"id": id, "type": "function", "function": {"name": "bash", "arguments": arguments.to_string()}});
        let output = "src/lib.rs:17:    assert_eq!(parse(\"a line of source\"), Ok(expected));\n";
        messages.push(
            json!({"role": "assistant", "content": "I will look at that.", "tool_calls": [call]}),
        );
        messages.push(
            json!({"role": "tool", "tool_call_id": id, "content": output.repeat(rng.usize(1..50))}),
        );
    }
    messages.push(json!({"role": "assistant", "content": "The test passes now. ".repeat(10)}));
    messages.into()
}

fn build_sample(format: Format) -> String {
    let directory = std::env::var_os("KEELOG_TRANSCRIPTS");
    let path = directory.map(|it| Path::new(&it).join(format!("{format}.jsonl")));
    if let Some(path) = path.filter(|it| it.exists()) {
        return std::fs::read_to_string(path).unwrap();
    }
    let mut rng = fastrand::Rng::with_seed(1);
    let line = |_| {
        let chat = Json::encode(&generate_conversation(&mut rng)).unwrap();
        format!("{}\n", format.request(&Format::OpenaiChat.session("s", &chat).unwrap()).json)
    };
    (0..100).map(line).collect()
}

fn run_keelog(dir: &Path, args: &[&str], output: impl Into<Stdio>) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_keelog"));
    let status = command.args(args).current_dir(dir).stdout(output).stderr(Stdio::null()).status();
    // Real transcripts include some that are blocked.
    assert!(matches!(status.unwrap().code(), Some(0 | 3)), "keelog {args:?} failed");
}

fn formats(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("formats");
    group.sample_size(10).sampling_mode(SamplingMode::Flat).warm_up_time(Duration::from_millis(1));
    for format in Format::ALL.map(Some).into_iter().chain([None]) {
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let (dir, name) = (dir.path(), format.map_or("events", Format::as_str));
        let create = |name| std::fs::File::create(dir.join(name)).unwrap();
        let (sample, mut file) = (build_sample(format.unwrap_or(Format::OpenaiChat)), create("in"));
        (0..FILE_BYTES.div_ceil(sample.len()))
            .for_each(|_| file.write_all(sample.as_bytes()).unwrap());
        run_keelog(dir, &["import", "log", "in"], Stdio::null());
        run_keelog(dir, &["export", "log", "--as", name], create("out"));
        let bytes = |name| Throughput::BytesDecimal(dir.join(name).metadata().unwrap().len());

        let input = if format.is_some() { "in" } else { "out" };
        group.throughput(bytes(input)).bench_function(format!("import/{name}"), |bencher| {
            let clear = || drop(std::fs::remove_dir_all(dir.join("new")));
            let import = |()| run_keelog(dir, &["import", "new", input], Stdio::null());
            bencher.iter_batched(clear, import, BatchSize::PerIteration);
        });
        group.throughput(bytes("out")).bench_function(format!("export/{name}"), |bencher| {
            bencher.iter(|| run_keelog(dir, &["export", "log", "--as", name], Stdio::null()));
        });
    }
}

/// One session of `FILE_BYTES`, with a record for each message or item.
fn build_session_file(format: SessionFormat) -> String {
    let (mut rng, mut text, mut count) = (fastrand::Rng::with_seed(1), String::new(), 0);
    while text.len() < FILE_BYTES {
        let chat = Json::encode(&generate_conversation(&mut rng)).unwrap();
        for item in
            format.get_message_format().items(&Format::OpenaiChat.events(&chat, []).unwrap())
        {
            let (message, parent) = (item.json, (count > 0).then(|| format!("{:036}", count - 1)));
            let record = match format {
                SessionFormat::Codex => format!(r#""type":"response_item","payload":{message}"#),
                _ => format!(
                    r#""parentUuid":{},"uuid":"{count:036}","type":{},"message":{message}"#,
                    json!(parent),
                    message.get("role").unwrap()
                ),
            };
            text += &format!("{{\"timestamp\":\"2026-01-01T00:00:00.000Z\",{record}}}\n");
            count += 1;
        }
    }
    text
}

fn session_files(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("formats");
    group.sample_size(10).sampling_mode(SamplingMode::Flat).warm_up_time(Duration::from_millis(1));
    for format in SessionFormat::ALL {
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let (dir, text) = (dir.path(), build_session_file(format));
        std::fs::write(dir.join("in"), &text).unwrap();
        group.throughput(Throughput::BytesDecimal(text.len() as u64));
        group.bench_function(format!("import/{format}"), |bencher| {
            let clear = || drop(std::fs::remove_dir_all(dir.join("new")));
            let import = |()| run_keelog(dir, &["import", "new", "in"], Stdio::null());
            bencher.iter_batched(clear, import, BatchSize::PerIteration);
        });
    }
}

criterion_group!(benches, formats, session_files);
criterion_main!(benches);
