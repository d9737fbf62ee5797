//! The keelog command line: it parses, calls the library, and prints.

mod activity;
mod advice;
mod append;
mod destination;
mod display;
mod doctor;
mod edit;
mod error;
mod exit;
mod export;
mod import;
mod input;
mod maintain;
mod output;
mod recover;
mod sessions;
mod show;
mod status;
mod tail;
mod transcript;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use error::{print_error, redact_arguments, with_code};
use exit::Exit;
use output::Output;

/// A crash-safe event log for agents.
#[derive(Parser)]
#[command(
    version,
    after_help = "\
Example:
  keelog append agent.keelog < events.jsonl && keelog status agent.keelog

A log is a directory, or a postgres:// URL.

Exit status:
  0 fine, 1 failed, 2 usage, 3 a session is blocked, 4 damage or a gap not yet accepted"
)]
struct Cli {
    /// Print JSON, for programs
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Append(append::Append),
    Status(status::Status),
    Plan(status::Plan),
    Sessions(sessions::Sessions),
    Show(show::Show),
    Tail(tail::Tail),
    Export(export::Export),
    Import(import::Import),
    Doctor(doctor::Doctor),
    Resume(recover::Resume),
    Settle(recover::Settle),
    Summarize(edit::Summarize),
    Rewind(edit::Rewind),
    Replace(edit::Replace),
    Fork(edit::Fork),
    Delete(edit::Delete),
    Vacuum(maintain::Vacuum),
    Backup(maintain::Backup),
    Verify(maintain::Verify),
    Repair(maintain::Repair),
    /// Print completions for a shell
    #[command(after_help = "Example:\n  source <(keelog completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn run(command: Command, out: &mut Output) -> anyhow::Result<Exit> {
    match command {
        Command::Append(it) => it.run(out.is_json),
        Command::Status(it) => it.run(out),
        Command::Plan(it) => it.run(out),
        Command::Sessions(it) => it.run(out),
        Command::Show(it) => it.run(out),
        Command::Tail(it) => it.run(out),
        Command::Export(it) => it.run(out),
        Command::Import(it) => it.run(out),
        Command::Doctor(it) => it.run(out),
        Command::Resume(it) => it.run(out),
        Command::Settle(it) => it.run(out),
        Command::Summarize(it) => it.run(out),
        Command::Rewind(it) => it.run(out),
        Command::Replace(it) => it.run(out),
        Command::Fork(it) => it.run(out),
        Command::Delete(it) => it.run(out),
        Command::Vacuum(it) => it.run(out),
        Command::Backup(it) => it.run(out),
        Command::Verify(it) => it.run(out),
        Command::Repair(it) => it.run(out),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "keelog", &mut script);
            out.raw(&script).map(|()| Exit::Fine)
        }
    }
}

fn main() -> ExitCode {
    let Cli { json, command } = Cli::try_parse().unwrap_or_else(|error| {
        let message = redact_arguments(error.to_string());
        let mut options = std::env::args_os().skip(1).take_while(|argument| argument != "--");
        let is_json = options.any(|option| option == "--json");
        if !error.use_stderr() || !is_json && message == error.to_string() {
            error.exit();
        }
        print_error(&with_code("usage", message.trim_start_matches("error: ").trim_end()), is_json);
        std::process::exit(Exit::Usage as i32)
    });
    let mut out = Output::new(json);
    let outcome = run(command, &mut out);
    let flushed = out.flush();
    let exit = outcome.and_then(|exit| flushed.map(|()| exit)).unwrap_or_else(|error| {
        if error.is::<output::ClosedPipe>() {
            return Exit::Fine;
        }
        print_error(&error, json);
        Exit::of_error(&error)
    });
    ExitCode::from(exit as u8)
}
