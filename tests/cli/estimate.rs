//! What `estimate` costs to run.

use serde_json::Value;

use crate::json;

use super::ferry_after;

/// The routing of these 2^18 tokens would take 16 MiB, twice what the process may have. The figures
/// are those of the first release, which held it all, and a few kilobytes for the heads of the rounds.
#[test]
fn estimate_counts_more_tokens_than_its_memory_could_hold() {
    let cases: [(&str, [u64; 2]); 2] = [
        ("", [714_506_240, 534_286_976]),
        (
            "--model deepseek-v3 --routing skewed --layout by-expert --exact",
            [5_063_790_592, 6_671_944_320],
        ),
    ];
    for (flags, figures) in cases {
        let line = format!("estimate --json --nodes 1,3,4 --tokens 32768 {flags}");
        let output = ferry_after("ulimit -d 8192", &line).output().unwrap();
        assert!(output.status.success(), "{flags}: {output:?}");
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let found = ["node_link_bytes", "network_bytes"].map(|field| report[field].as_u64());
        assert_eq!(found, figures.map(Some), "{flags}");
    }
}

#[test]
fn decode_keeps_within_its_bytes_a_rank() {
    let decode = "estimate --json --model deepseek-v3 --mode latency --payload fp8-cast --layout padded --late-weights";
    let cases = [
        ("--nodes 8", 0..=20_000_000),
        ("--nodes 8 --exact", 100_000_000..=u64::MAX),
        ("--nodes 8 --network fabric", 0..=14_500_000),
        ("--nodes 32 --network fabric", 0..=23_000_000),
    ];
    for (flags, due) in cases {
        let bytes = json(&format!("{decode} {flags}"))["network_bytes"]
            .as_u64()
            .unwrap();
        assert!(due.contains(&bytes), "{flags}: {bytes}");
    }
}
