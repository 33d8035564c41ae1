//! A selftest's result, as JSON or as a table.

use std::collections::BTreeMap;

use ferry_ep::harness::{Links, ModeFlag, Schedule};
use serde::Serialize;

use crate::call_flags;

#[derive(Serialize)]
pub struct Report {
    pub backend: &'static str,
    pub ranks: usize,
    pub nodes: usize,
    #[serde(flatten)]
    pub links: Links,
    pub schedule: Schedule,
    pub verified: bool,
    pub passed: usize,
    pub failed: usize,
    /// Each check ran in one mode, with TMA, and the long ones with fewer calls.
    pub brief: bool,
    /// The checks that cannot run here.
    pub left_out: Vec<&'static str>,
    /// What each of those needs.
    pub needs: BTreeMap<&'static str, &'static str>,
    pub checks: Vec<Outcome>,
}

#[derive(Serialize)]
pub struct Outcome {
    pub name: &'static str,
    pub mode: ModeFlag,
    pub fixed_messages: bool,
    /// How a GPU moved the rows: `bulk`, which is TMA, or `plain`.
    pub copies: Option<&'static str>,
    pub seconds: f64,
    pub error: Option<String>,
}

impl Outcome {
    pub fn lines(&self) -> Vec<String> {
        let status = if self.error.is_some() { "FAILED" } else { "ok" };
        let mut how = vec![call_flags::name(self.mode)];
        how.extend(self.fixed_messages.then(|| "fixed messages".to_owned()));
        how.extend(
            self.copies
                .map(|kind| kind.replace("bulk", "TMA") + " copies"),
        );
        let (name, how) = (self.name.replace('_', " "), how.join(", "));
        let mut lines = vec![format!("{status:8} {:5.2} s  {name} ({how})", self.seconds)];
        let error = self.error.as_deref().unwrap_or_default();
        lines.extend(error.lines().map(|line| format!("    {line}")));
        lines
    }
}

impl Report {
    /// What follows the checks' own lines.
    pub fn summary(&self) -> String {
        let mut lines = Vec::new();
        let mut counts = BTreeMap::<&str, usize>::new();
        for (name, need) in &self.needs {
            let name = name.replace('_', " ");
            lines.push(format!("{:18}{name} (needs {need})", "left out"));
            *counts.entry(need).or_default() += 1;
        }
        lines.push(format!("{} passed, {} failed", self.passed, self.failed));
        for (need, count) in counts {
            let they = if count == 1 { "it needs" } else { "they need" };
            lines.push(format!("{count} left out because {they} {need}"));
        }
        if self.brief {
            lines.push(
                "This was brief: each check ran in one mode, on one copy path, and long ones with fewer \
                 cases. --full runs everything."
                    .to_owned(),
            );
        }
        lines.join("\n")
    }
}
