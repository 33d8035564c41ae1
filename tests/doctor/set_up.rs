//! Where set-up puts the windows, what it asks of NCCL, and what it warns about.

use std::fs;

use serde_json::{Value, json};

use crate::machine::{Machine, assert_says};

/// This check only sets up exchanges, so it passes with kernels that do nothing.
const SELFTEST: &str = "selftest --backend cuda --only ranks_that_disagree --full --json";

struct Run {
    report: Value,
    warnings: Vec<String>,
    stderr: String,
    /// What the mocks noted, sorted and without repeats.
    calls: Vec<String>,
}

fn run(machine: &Machine, line: &str) -> Run {
    fs::write(machine.path("calls"), "").unwrap();
    let line = format!("MOCK_GPUS=90,90,90 MOCK_CALLS=~/calls {SELFTEST} {line}");
    let output = machine.ferry(&line).output().unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    let stderr = String::from_utf8(output.stderr).unwrap();
    let calls = fs::read_to_string(machine.path("calls")).unwrap();
    let mut calls: Vec<_> = calls.lines().map(String::from).collect();
    calls.sort();
    calls.dedup();
    Run {
        report: serde_json::from_slice(&output.stdout).unwrap(),
        warnings: (stderr.split("ferry: warning: ").skip(1).map(String::from)).collect(),
        stderr,
        calls,
    }
}

impl Run {
    /// There is one warning with these words, or none if there are no words.
    #[track_caller]
    fn assert_warns(&self, words: &[&str]) {
        let warnings = json!(self.warnings);
        assert_eq!(self.warnings.len(), words.len().min(1), "{warnings}");
        assert_says(&warnings, words);
    }
}

fn machine() -> Machine {
    let machine = Machine::new();
    machine.install_whole_driver();
    machine
}

#[test]
fn host_windows_are_reported_and_a_job_warns_once_with_the_cause_and_its_cure() {
    let no_peer = ["rank 0 has no peer access to the GPU of rank 2", "topo"];
    let cases: [(&str, &str, &[&str]); 8] = [
        ("--launch processes", "device", &[]),
        ("--launch threads", "device", &[]),
        (
            "--launch processes MOCK_REFUSES=import",
            "host",
            &[
                "rank 0 may not map the GPU memory of rank 1",
                "host memory",
                "--gres-flags=allow-task-sharing",
                "--gpus-per-node",
            ],
        ),
        ("--launch processes MOCK_GPUS=90,90,80", "host", &no_peer),
        ("--launch threads MOCK_GPUS=90,90,80", "host", &no_peer),
        (
            "--launch processes MOCK_REFUSES=export",
            "host",
            &["cannot share memory"],
        ),
        (
            "--launch processes FERRY_HOST_WINDOWS=1",
            "host",
            &["Unset FERRY_HOST_WINDOWS"],
        ),
        (
            "--launch threads FERRY_HOST_WINDOWS=1",
            "host",
            &["Unset FERRY_HOST_WINDOWS"],
        ),
    ];
    let machine = machine();
    for (line, windows, words) in cases {
        let run = run(&machine, &format!("--ranks 3 {line}"));
        assert_eq!(run.report["windows"], windows, "{line}");
        run.assert_warns(words);
    }
}

#[test]
fn cpu_ranks_have_host_windows_and_no_warning() {
    let machine = Machine::new();
    for command in [
        "selftest --only ranks_that_disagree",
        "bench --tokens 1 --hidden 8 --iters 1",
    ] {
        let line = format!("FERRY_HOST_WINDOWS=1 {command} --backend cpu --ranks 3 --json");
        let output = machine.ferry(&line).output().unwrap();
        assert!(output.stderr.is_empty(), "{output:?}");
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(report["windows"], "host");
    }
}

/// A linked NCCL is already loaded, which beats every variable.
#[cfg(not(feature = "link-nccl"))]
mod nodes {
    use super::*;

    /// On nodes of one and two ranks, with the mock NCCL that `flags` build.
    fn run_on_nodes(machine: &Machine, flags: &[&str], line: &str) -> Run {
        let source = "../../../crates/nccl-sys/tests/mock/nccl.c";
        machine.build(source, "n/lib/libnccl.so.2", flags);
        let line = format!("NCCL_HOME=~/n --launch processes --nodes 1,2 {line}");
        // Nodes that are really one machine keep to loopback.
        let mut run = run(machine, &line);
        let sockets = |warning: &mut String| warning.contains("over TCP sockets");
        assert_eq!(run.warnings.extract_if(.., sockets).count(), 1);
        run
    }

    #[test]
    fn rank_0_reports_the_host_windows_of_another_node() {
        let run = run_on_nodes(&machine(), &["-DMINOR=32"], "MOCK_REFUSES=import");
        assert_eq!(run.report["windows"], "host");
        run.assert_warns(&["rank 1 may not map the GPU memory of rank 2"]);
    }

    #[test]
    fn the_report_names_the_transport() {
        let run = run_on_nodes(&machine(), &["-DMINOR=32"], "--network nccl");
        let transport = json!({"name": "nccl", "provider": "Socket", "staged": true});
        assert_eq!(run.report["transport"], transport);
    }

    fn machine_with_nvml() -> Machine {
        let machine = machine();
        machine.build("nvml.c", "driver/libnvidia-ml.so.1", &[]);
        machine
    }

    /// `--nodes` names the ranks' nodes, which otherwise keeps them apart.
    const IN_DOMAINS: &str = "MOCK_LINKED=3 FERRY_FABRIC_HANDLES=1";

    fn mapped(run: &Run) -> Vec<String> {
        let pairs = run.calls.iter().filter_map(|it| it.strip_prefix("GPU "));
        pairs.map(|it| it.replace(" maps GPU ", "")).collect()
    }

    #[test]
    fn the_hosts_of_one_nvlink_domain_are_one_node_with_packets_and_no_nccl() {
        let line = format!(
            "{IN_DOMAINS} MOCK_LINKED=0 MOCK_CLIQUES=777 FERRY_LOG=info --launch processes --nodes 1,2"
        );
        let run = run(&machine_with_nvml(), &line);
        let found = ["nodes", "windows", "transport"].map(|field| &run.report[field]);
        assert_eq!(json!(found), json!([1, "fabric", null]));
        assert_eq!(mapped(&run), ["01", "02", "10", "12", "20", "21"]);
        assert!(!run.stderr.contains("from using packets"), "{}", run.stderr);
        run.assert_warns(&[]);
    }

    #[test]
    fn each_clique_is_a_node() {
        let line = format!("{IN_DOMAINS} MOCK_CLIQUES=778");
        let run = run_on_nodes(&machine_with_nvml(), &["-DMINOR=32"], &line);
        assert_eq!(
            json!([&run.report["nodes"], &run.report["windows"]]),
            json!([2, "fabric"])
        );
        assert_eq!(mapped(&run), ["01", "10"]);
    }

    #[test]
    fn hosts_stay_nodes_outside_a_domain_or_if_asked_and_warn_if_one_rank_is_refused_a_handle() {
        let refused = ["fabric handle was refused", "rank 2", "nvidia-imex"];
        let cases: [(&str, &[&str]); 8] = [
            ("MOCK_CLIQUES=000", &[]),
            ("MOCK_CLIQUES=---", &[]),
            ("MOCK_CLIQUES=770", &[]),
            ("MOCK_CLIQUES=788", &[]),
            ("FERRY_FABRIC_HANDLES=0", &[]),
            ("FERRY_FABRIC_HANDLES=", &[]),
            ("MOCK_REFUSES=fabric", &refused),
            ("MOCK_REFUSES=fabric-import", &refused),
        ];
        let machine = machine_with_nvml();
        for (case, words) in cases {
            let line = format!("{IN_DOMAINS} MOCK_CLIQUES=777 {case}");
            let run = run_on_nodes(&machine, &["-DMINOR=32"], &line);
            assert_eq!(
                json!([&run.report["nodes"], &run.report["windows"]]),
                json!([2, "device"]),
                "{case}"
            );
            run.assert_warns(words);
        }
    }

    #[test]
    fn the_log_names_nccl_and_its_network() {
        let machine = machine();
        let run = run_on_nodes(&machine, &["-DMINOR=32"], "FERRY_LOG=info");
        let line = format!(
            "rank 2 reaches other nodes by NCCL 2.32.5 at {}, over Socket",
            machine.path("n/lib/libnccl.so.2").display()
        );
        assert_says(
            &json!(run.stderr),
            &[&line, "on node 1 of 2", "MB in device memory"],
        );
    }

    #[test]
    fn nccl_is_asked_for_channels_or_else_a_user_who_has_not_chosen_is() {
        let conf = r#"-DCONF="NCCL_NCHANNELS_PER_NET_PEER""#;
        let cases: [(&[&str], &str, bool, &[&str]); 5] = [
            (&["-DMINOR=28"], "", true, &[]),
            (&["-DMINOR=29"], "", false, &[]),
            (
                &["-DMINOR=27"],
                "",
                false,
                &["NCCL 2.27.5", "NCCL_NCHANNELS_PER_NET_PEER=4"],
            ),
            (&["-DMINOR=27"], "NCCL_NCHANNELS_PER_NET_PEER=1", false, &[]),
            (&["-DMINOR=27", conf], "", false, &[]),
        ];
        let machine = machine();
        for (flags, line, is_asked, words) in cases {
            let run = run_on_nodes(&machine, flags, line);
            let asked = run.calls.iter().filter(|call| call.starts_with("channels"));
            let expected = Vec::from_iter(is_asked.then_some("channels 4"));
            assert_eq!(Vec::from_iter(asked), expected, "{flags:?}");
            run.assert_warns(words);
        }
    }
}
