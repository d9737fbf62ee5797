//! Entries as lines. The only escape sequences in them are this file's own colours.

use anstream::{AutoStream, ColorChoice};
use clap::builder::styling::{AnsiColor, Style};
use keelog::CallStatus;

use super::timeline::{Entry, Mark, Tone};
use crate::display::{format_time_of_day, truncate_text};
use crate::output::printable;

const DIM: Style = Style::new().dimmed();

pub struct Painter {
    has_colour: bool,
}

impl Painter {
    pub fn for_stdout() -> Painter {
        Painter { has_colour: AutoStream::choice(&std::io::stdout()) != ColorChoice::Never }
    }

    fn paint(&self, style: Style, text: &str) -> String {
        let text = printable(text);
        if self.has_colour { format!("{style}{text}{style:#}") } else { text }
    }

    fn label(&self, entry: &Entry) -> String {
        let style = match entry.tone {
            Tone::Run => Style::new().bold(),
            Tone::User => AnsiColor::Blue.on_default().bold(),
            Tone::Model => AnsiColor::Magenta.on_default(),
            Tone::Tool => AnsiColor::Cyan.on_default(),
            Tone::Trouble => AnsiColor::Red.on_default(),
            Tone::Aside => DIM,
        };
        self.paint(style, &format!("{:<9}", entry.label))
    }

    /// An entry of a session's timeline, with its line ends.
    pub(super) fn entry(&self, entry: &Entry, is_full: bool) -> String {
        let time = entry.ts.map(|ts| format!(" {}", format_time_of_day(ts))).unwrap_or_default();
        let margin = format!("{:>4}{time}", entry.seq);
        let mut line = format!("{}  {} ", self.paint(DIM, &margin), self.label(entry));
        // The tags come before the stored text, which can therefore not pose as one of them.
        if let Some(status) = entry.status {
            let colour = match status {
                CallStatus::Completed => AnsiColor::Green,
                CallStatus::DefinitelyNotDispatched | CallStatus::Paused => AnsiColor::Yellow,
                _ => AnsiColor::Red,
            };
            line += &self.paint(colour.on_default(), &format!("[{status}] "));
        }
        if let Some(mark) = entry.mark.filter(|mark| *mark != Mark::Anchor) {
            line += &self.paint(AnsiColor::Yellow.on_default(), &format!("[{}] ", mark.name()));
        }
        let text = entry.text.trim().replace("\r\n", "\n").replace('\t', "    ");
        let text = if is_full { text } else { truncate_text(&text, 4, 320) };
        let is_unseen = entry.mark.is_some_and(|mark| mark != Mark::Anchor);
        let indent = " ".repeat(margin.len() + 2);
        let text = text.replace('\n', &format!("\n{indent}{:10}", ""));
        line += &self.paint(if is_unseen { DIM } else { Style::new() }, &text);
        line.push('\n');

        let mut rule = |colour: AnsiColor, text: &str| {
            line +=
                &format!("{indent}{}\n", self.paint(colour.on_default(), &format!("── {text} ──")));
        };
        if entry.mark == Some(Mark::Anchor) {
            rule(AnsiColor::Green, "anchor: replayed up to here");
        }
        if entry.precedes_crash {
            rule(AnsiColor::Red, "cut off here");
        }
        line
    }

    /// An event of any session, on one line.
    pub fn tail_line(&self, session: &str, entry: &Entry) -> String {
        let time =
            self.paint(DIM, &format!("{:<12}", entry.ts.map_or("-".into(), format_time_of_day)));
        let text =
            truncate_text(entry.text.trim(), usize::MAX, 160).replace(['\n', '\r', '\t'], " ");
        let (session, seq) = (printable(session), entry.seq);
        format!("{time} {session} {seq:>4}  {} {}\n", self.label(entry), printable(&text))
    }
}
