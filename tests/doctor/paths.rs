//! The CUDA back end launches what a path says, and nothing else.

use std::fs;

use serde_json::Value;

use crate::machine::Machine;

#[test]
fn the_kernels_that_bench_reports_are_those_that_it_launches() {
    #[rustfmt::skip]
    let cases = [
        ("MOCK_GPUS=90", "count_and_place move_copy_tma", "whole_combine_bf16"),
        ("MOCK_GPUS=80 --payload fp8-cast --in-place",
            "count_and_place move_cast_plain", "give_back_in_place reduce_bf16"),
        ("MOCK_GPUS=100 --layout by-expert --schedule in-turn",
            "count move_copy_tma place move_copy_tma", "give_back_sum_bf16 reduce_bf16"),
        ("MOCK_GPUS=90 --mode latency --tokens 32", "latency_dispatch", "latency_combine_bf16"),
        ("MOCK_GPUS=90 FERRY_BULK_COPIES=0 --mode latency --tokens 513 --schedule in-turn",
            "count move_copy_plain unpack place move_copy_plain",
            "latency_combine_bf16 latency_combine_bf16"),
    ];
    let machine = Machine::new();
    machine.install_whole_driver();
    for (flags, dispatch, combine) in cases {
        fs::write(machine.path("launches"), "").unwrap();
        let tokens = if flags.contains("--tokens") {
            ""
        } else {
            "--tokens 1100"
        };
        let line = format!(
            "MOCK_LAUNCHES=~/launches bench --backend cuda --ranks 1 --hidden 16384 --experts 2 \
             --top-k 1 --iters 1 --no-verify --json {tokens} {flags}"
        );
        let output = machine.ferry(&line).output().unwrap();
        assert!(output.status.success(), "{flags}: {output:?}");
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let log = fs::read_to_string(machine.path("launches")).unwrap();
        let names = Vec::from_iter(log.lines().filter_map(|line| line.split(' ').next()));
        let mut rest = names.join(" ");
        for (call, launched) in [("dispatch", dispatch), ("combine", combine)] {
            let bare = ["_tma", "_plain", "_bf16"]
                .iter()
                .fold(launched.to_owned(), |names, end| names.replace(end, ""));
            assert_eq!(
                report["path"][call]["kernels"],
                Value::from_iter(bare.split(' '))
            );
            assert!(rest.contains(launched), "{flags}: {rest}");
            rest = rest.replace(launched, "");
        }
        // That one is no part of a call.
        let is_other = |name| name == "control";
        assert!(rest.split_whitespace().all(is_other), "{flags}: {rest}");
    }
}

#[test]
fn packets_need_one_gpu_or_nvlink_between_all_and_windows_on_the_gpus() {
    let machine = Machine::new();
    machine.install_whole_driver();
    machine.build("nvml.c", "driver/libnvidia-ml.so.1", &[]);
    for (setting, flags) in [
        ("MOCK_GPUS=90 MOCK_LINKED=0", "packet"),
        ("MOCK_GPUS=90,90,90 MOCK_LINKED=3", "packet"),
        ("MOCK_GPUS=90,90,90 MOCK_LINKED=2", "token"),
        ("MOCK_GPUS=90,90,80 MOCK_LINKED=3", "token"),
    ] {
        let line = format!(
            "{setting} bench --backend cuda --ranks 3 --mode latency --tokens 2 --iters 1 \
             --no-verify --json"
        );
        let output = machine.ferry(&line).output().unwrap();
        assert!(output.status.success(), "{setting}: {output:?}");
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        for call in ["dispatch", "combine"] {
            assert_eq!(report["path"][call]["flags"]["value"], flags, "{setting}");
        }
    }
}
