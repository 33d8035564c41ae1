//! Which NVRTC wins, and which builtins go with it.

use ferry_locate::Nvrtc;

use crate::tree::{Entry, Tree, X86_64, assert_account, link, packages, script, shared};

fn nvrtc(dir: &str, soname: &str, release: &str) -> Entry {
    let builtins = shared(dir, &format!("libnvrtc-builtins.so.{release}"));
    Entry::Group(vec![
        shared(dir, &format!("libnvrtc.so.{soname}")),
        builtins,
    ])
}

fn show(nvrtc: &Nvrtc) -> String {
    assert_eq!(nvrtc.builtins.parent(), nvrtc.library.parent());
    format!(
        "{} {} {}",
        nvrtc.origin,
        nvrtc.library.display(),
        nvrtc.version
    )
}

#[test]
fn the_first_nvrtc_with_its_builtins_wins() {
    let tree = Tree::new(&[
        nvrtc("/cuda/lib64", "12", "12.4"),
        link("/cuda/lib64/libnvrtc.so.12.4.127", "libnvrtc.so.12"),
        script("/cuda/bin/nvcc", ""),
        nvrtc("/old", "11.2", "11.8"),
        nvrtc("/both", "12", "12.9"),
        nvrtc("/both", "13", "13.0"),
        nvrtc("/mixed", "13", "12.4"),
        nvrtc(&(packages("/v12") + "/nvidia/cuda_nvrtc/lib"), "12", "12.8"),
        nvrtc(&(packages("/v13") + "/nvidia/cu13/lib"), "13", "13.0"),
        shared(
            &(packages("/v13") + "/nvidia/cu13/lib"),
            "libnvrtc.alt.so.13",
        ),
        script("/wrapper/python3", &format!("echo {}", packages("/v13"))),
    ]);
    let cases: &[(&str, &[&str])] = &[
        (
            "",
            &["absent: no usable NVRTC*pip install*NVRTC_LIB_DIR*/usr/local/cuda*"],
        ),
        (
            "NVRTC_LIB_DIR=/old; CUDA_HOME=/cuda",
            &["explicit /old/libnvrtc.so.11.2 11.8.0"],
        ),
        (
            "NVRTC_LIB_DIR=/gone; CUDA_HOME=/cuda",
            &["error: NVRTC_LIB_DIR=/gone *", "rejected /gone: *"],
        ),
        (
            "NVCC=/cuda/bin/nvcc",
            &["explicit /cuda/lib64/libnvrtc.so.12 12.4.0"],
        ),
        (
            "NVCC=none; CUDA_PATH=/cuda",
            &["alias /cuda/lib64/libnvrtc.so.12 12.4.0"],
        ),
        (
            "PATH=/cuda/bin; VIRTUAL_ENV=/v13",
            &["path /cuda/lib64/libnvrtc.so.12 12.4.0"],
        ),
        (
            "VIRTUAL_ENV=/v12",
            &["wheel /v12/*/cuda_nvrtc/lib/libnvrtc.so.12 12.8.0"],
        ),
        (
            "VIRTUAL_ENV=/v13",
            &["wheel /v13/*/cu13/lib/libnvrtc.so.13 13.0.0"],
        ),
        (
            "CONDA_PREFIX=/cuda",
            &["conda /cuda/lib64/libnvrtc.so.12 12.4.0"],
        ),
        (
            "LD_LIBRARY_PATH=/mixed:/both",
            &[
                "ld-path /both/libnvrtc.so.13 13.0.0",
                "rejected /mixed/*no libnvrtc-builtins.so.13*",
            ],
        ),
        ("NIX_LDFLAGS=-L/old", &["nix /old/libnvrtc.so.11.2 11.8.0"]),
        (
            "PATH=/wrapper",
            &["fallback /v13/*/cu13/lib/libnvrtc.so.13 13.0.0"],
        ),
    ];
    for (variables, expected) in cases {
        assert_account(
            variables,
            &tree.site(variables, X86_64).nvrtc(),
            show,
            expected,
        );
    }
}
