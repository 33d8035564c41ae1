//! File trees as data, and the site that one makes.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use ferry_locate::{Search, Site, Target};
use tempfile::TempDir;

use crate::elf;

pub const X86_64: &str = "x86_64-unknown-linux-gnu";

pub enum Entry {
    File(String, Vec<u8>),
    Script(String, String),
    Link(String, String),
    Group(Vec<Entry>),
}

pub fn file(path: &str, contents: impl Into<Vec<u8>>) -> Entry {
    Entry::File(path.into(), contents.into())
}

pub fn script(path: &str, body: &str) -> Entry {
    Entry::Script(path.into(), format!("#!/bin/sh\n{body}\n"))
}

pub fn link(path: &str, to: &str) -> Entry {
    Entry::Link(path.into(), to.into())
}

/// An NCCL library for x86_64.
pub fn lib(path: &str, version: &str) -> Entry {
    file(path, elf::nccl(elf::X86_64, version))
}

/// Any other library for x86_64.
pub fn shared(dir: &str, soname: &str) -> Entry {
    file(
        &format!("{dir}/{soname}"),
        elf::library(elf::X86_64, soname, b""),
    )
}

pub fn packages(prefix: &str) -> String {
    format!("{prefix}/lib/python3.12/site-packages")
}

pub struct Tree(TempDir);

impl Tree {
    pub fn new(entries: &[Entry]) -> Self {
        let tree = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        entries.iter().for_each(|entry| tree.add(entry));
        tree
    }

    pub fn add(&self, entry: &Entry) {
        let place = |path: &str| {
            let path = self.0.path().join(&path[1..]);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        };
        match entry {
            Entry::File(path, contents) => fs::write(place(path), contents).unwrap(),
            Entry::Link(path, to) => symlink(to, place(path)).unwrap(),
            Entry::Group(entries) => entries.iter().for_each(|entry| self.add(entry)),
            // Another process writes it: a descriptor of ours could be inherited by another test's
            // child, and running the script would then fail with ETXTBSY.
            Entry::Script(path, text) => {
                let mut writer = Command::new("sh");
                writer.args(["-c", r#"printf %s "$0" > "$1" && chmod +x "$1""#, text]);
                assert!(writer.arg(place(path)).status().unwrap().success());
            }
        }
    }

    /// `variables` is `NAME=value` pairs with semicolons between them.
    pub fn site(&self, variables: &str, triple: &str) -> Site {
        let variables = variables
            .split(';')
            .filter_map(|pair| pair.trim().split_once('='));
        Site::new(variables, self.0.path(), Target::from_triple(triple))
    }
}

/// Checks a search's account of itself against `expected`, line by line; `*` stands for any text.
pub fn assert_account<T>(
    fact: &str,
    search: &Search<T>,
    show: fn(&T) -> String,
    expected: &[&str],
) {
    let mut lines = vec![match &search.result {
        Ok(found) => show(found),
        Err(error) if error.is_absence() => format!("absent: {error}"),
        Err(error) => format!("error: {error}"),
    }];
    lines.extend(
        search
            .rejected
            .iter()
            .map(|entry| format!("rejected {entry}")),
    );
    lines.extend(
        search
            .warnings
            .iter()
            .map(|warning| format!("warning: {warning}")),
    );
    let agree = lines.len() == expected.len()
        && lines
            .iter()
            .zip(expected)
            .all(|(line, pattern)| matches(line, pattern));
    assert!(agree, "{fact}\nexpected {expected:#?}\nfound {lines:#?}");
}

fn matches(text: &str, pattern: &str) -> bool {
    let Some((start, pattern)) = pattern.split_once('*') else {
        return text == pattern;
    };
    text.strip_prefix(start).is_some_and(|text| {
        (0..=text.len()).any(|at| text.get(at..).is_some_and(|rest| matches(rest, pattern)))
    })
}
