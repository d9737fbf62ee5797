//! A session as one page, with no script and nothing to fetch.

use keelog::CallStatus;

use super::axis::Axis;
use super::timeline::{Entry, Mark, Span, Timeline, Tone};
use crate::activity::Activity;
use crate::display::{format_date_time, format_duration, format_time_of_day, truncate_text};
use crate::output::{count, printable};

const STYLE: &str = include_str!("page.css");

/// Stored text as the content of an element, or the value of a quoted attribute.
fn escaped(text: &str) -> String {
    let text = printable(&text.replace("\r\n", "\n").replace('\t', "    "));
    html_escape::encode_quoted_attribute(&text).into_owned()
}

pub fn page(timeline: &Timeline, activity: &Activity, is_full: bool) -> String {
    let Timeline { state, entries, spans, .. } = timeline;
    let name = escaped(&activity.plan.session);
    let crashes = entries.iter().filter(|entry| entry.precedes_crash).count();
    let mut facts = vec![count(entries.len(), "event"), count(spans.len(), "call")];
    facts.extend((crashes > 0).then(|| count(crashes, "interruption")));
    facts.extend(
        entries.first().and_then(|it| it.ts).map(|ts| format!("from {}", format_date_time(ts))),
    );
    let verdict = escaped(&activity.format_summary());
    let (facts, chart) = (facts.join(" · "), chart(timeline));
    let rows: String = entries.iter().map(|entry| row(entry, is_full)).collect();
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name} · keelog</title>
<style>{STYLE}</style>
<h1>{name} <span class="tag {state}">{state}</span></h1>
<p class="facts">{facts}</p>
<pre class="verdict">{verdict}</pre>
{chart}
<h2>Events</h2>
<table>{rows}</table>
</html>
"#
    )
}

fn chart(timeline: &Timeline) -> String {
    let axis = Axis::new(&timeline.entries);
    let mut over = String::new();
    for (before, ms) in &axis.pauses {
        let (left, width) = (axis.at[*before], axis.at[before + 1] - axis.at[*before]);
        let label = format_duration(*ms);
        over += &format!(
            r#"<div class="pause" style="left:{left:.2}%;width:{width:.2}%"><b>{label}</b></div>"#
        );
    }
    let line = |class: &str, x: f64, label: &str| {
        let side = if x > 85.0 { " end" } else { "" };
        format!(r#"<div class="line {class}{side}" style="left:{x:.2}%"><b>{label}</b></div>"#)
    };
    over.extend(axis.ticks.iter().map(|(x, label)| line("tick", *x, label)));
    for (entry, x) in timeline.entries.iter().zip(&axis.at) {
        over.extend(entry.precedes_crash.then(|| line("crash", *x, "cut off")));
    }
    for (index, run) in &timeline.continuations {
        over += &line("continuation", axis.at[*index], &format!("{} continues", escaped(run)));
    }

    let mut lanes = String::new();
    for (name, tone, class) in [("user", Tone::User, "user"), ("assistant", Tone::Model, "model")] {
        let said = timeline.entries.iter().zip(&axis.at).filter(|(entry, _)| entry.tone == tone);
        let dots = said.map(|(Entry { seq, .. }, x)| {
            format!(r##"<a class="dot {class}" href="#e{seq}" title="event {seq}" style="left:{x:.2}%"></a>"##)
        });
        lanes += &lane(name, &String::from_iter(dots), "");
    }
    lanes.extend(timeline.spans.iter().map(|span| call_lane(timeline, &axis, span)));
    let scale = if axis.is_time { "over time" } else { "in order (the events have no times)" };
    format!(
        r#"<h2>Calls {scale}</h2><div class="chart">{lanes}<div class="over">{over}</div></div>"#
    )
}

fn lane(name: &str, marks: &str, outcome: &str) -> String {
    format!(
        "<div class=\"lane\"><span>{name}</span><div>{marks}</div><span>{outcome}</span></div>\n"
    )
}

/// A thin line while the call waits, and a bar from its dispatch to its result.
fn call_lane(timeline: &Timeline, axis: &Axis, span: &Span) -> String {
    let call = &timeline.entries[span.call];
    let (class, outcome) = match call.status {
        Some(CallStatus::Completed) if span.is_settled => ("settled", "settled"),
        Some(CallStatus::Completed) if span.is_error => ("failed", "failed"),
        Some(CallStatus::DefinitelyNotDispatched) => ("definitely_not_dispatched", "never ran"),
        Some(status) => (status.as_str(), status.as_str()),
        None => ("definitely_not_dispatched", "dropped"),
    };
    let start = span.dispatch.unwrap_or(span.call);
    let never_ran = class == "definitely_not_dispatched";
    let end = span.response.unwrap_or(if never_ran { start } else { timeline.entries.len() - 1 });
    let stretch = |from: usize, to: usize| {
        format!("left:{:.2}%;width:{:.2}%", axis.at[from], (axis.at[to] - axis.at[from]).max(0.0))
    };
    let (seq, title) = (call.seq, escaped(&truncate_text(&call.text, 3, 200)));
    let mut marks = format!(
        r##"<i class="wait" style="{}"></i><a class="bar {class}" href="#e{seq}" title="{title}" style="{}"></a>"##,
        stretch(span.call, start),
        stretch(start, end),
    );
    for retry in &span.retries {
        marks += &format!(
            r#"<i class="retry" title="retried" style="left:{:.2}%"></i>"#,
            axis.at[*retry]
        );
    }
    let took = span
        .response
        .and_then(|it| timeline.entries[it].ts?.checked_sub(timeline.entries[start].ts?));
    let took = took.map(|ms| format!(", {}", format_duration(ms))).unwrap_or_default();
    let retried = if span.retries.is_empty() { "" } else { ", retried" };
    lane(&escaped(&span.name), &marks, &format!("{outcome}{retried}{took}"))
}

fn row(entry: &Entry, is_full: bool) -> String {
    let Entry { seq, label, .. } = entry;
    let tone = match entry.tone {
        Tone::Run => "run",
        Tone::User => "user",
        Tone::Model => "model",
        Tone::Tool => "tool",
        Tone::Trouble => "trouble",
        Tone::Aside => "aside",
    };
    let unseen = if entry.mark.is_some_and(|mark| mark != Mark::Anchor) { " unseen" } else { "" };
    let status = entry.status.map(|it| format!(r#"<span class="tag {it}">{it}</span>"#));
    let mark = entry.mark.map(|it| format!(r#"<span class="tag {0}">{0}</span>"#, it.name()));
    let tags: String = status.into_iter().chain(mark).collect();
    let time = entry.ts.map(format_time_of_day).unwrap_or_default();
    let text = entry.text.trim();
    let text = escaped(&if is_full { text.into() } else { truncate_text(text, 400, 20_000) });
    let mut row = format!(
        "<tr id=\"e{seq}\" class=\"{tone}{unseen}\"><td>{seq}<td>{time}<th>{label}<td><pre>{text}</pre><td>{tags}\n"
    );
    if entry.precedes_crash {
        row += "<tr class=\"cut\"><td colspan=\"5\">cut off here\n";
    }
    row
}
