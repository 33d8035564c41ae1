//! Writes to the terminal. Unlike `println!`, nothing here panics when the reader has gone.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use ferry_ep::workload::printable;
use serde::Serialize;

/// The library's settings that its errors can name here, and the flags that give them.
const FLAGS: [(&str, &str); 3] = [
    ("Config::timeout", "--timeout"),
    ("Config::sms", "--sms"),
    ("Config::max_tokens", "--tokens"),
];

/// Writes a report to standard output, as JSON or as `table`.
pub fn print(json: bool, report: &impl Serialize, table: impl Display) -> Result<()> {
    match json {
        true => print_line(serde_json::to_string(report)?),
        false => print_line(table),
    }
}

/// A reader that has seen enough, such as `head`, is no failure.
pub fn print_line(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Writes an error and its causes to standard error.
pub fn print_error(error: &anyhow::Error) {
    let spell = |text: String, (setting, flag)| text.replace(setting, flag);
    let message = FLAGS.into_iter().fold(format!("{error:#}"), spell);
    let lines: Vec<String> = message.lines().map(printable).collect();
    // In one piece, since other ranks write there too. A failure has nowhere left to be reported.
    let _ = io::stderr().write_all(format!("error: {}\n", lines.join("\n")).as_bytes());
}
