//! Where each kind of host keeps the driver, and which libraries go with it.

use ferry_locate::Driver;

use crate::elf;
use crate::tree::{Entry, Tree, X86_64, assert_account, file, link, shared};

const UBUNTU: &str = "/usr/lib/x86_64-linux-gnu";
const RELEASE: &str = "580.65.06";

/// `libcuda.so.1` as NVIDIA's installer leaves it.
fn cuda(dir: &str, machine: u16) -> Entry {
    let name = format!("libcuda.so.{RELEASE}");
    Entry::Group(vec![
        file(
            &format!("{dir}/{name}"),
            elf::library(machine, "libcuda.so.1", b""),
        ),
        link(&format!("{dir}/libcuda.so.1"), &name),
    ])
}

fn show(driver: &Driver) -> String {
    let mut text = format!("{} {}", driver.origin, driver.library.display());
    for companion in &driver.companions {
        assert_eq!(companion.parent(), driver.library.parent());
        text += &format!(" {}", companion.file_name().unwrap().display());
    }
    text
}

#[test]
fn the_driver_is_found_where_each_host_keeps_it() {
    let here = |dir| cuda(dir, elf::X86_64);
    let cases: &[(&str, &[Entry], &str, &[&str])] = &[
        (
            "no driver",
            &[],
            "",
            &["absent: no usable NVIDIA driver*pass the GPU in*/run/opengl-driver/lib*"],
        ),
        (
            "NixOS",
            &[here("/run/opengl-driver/lib"), here("/usr/lib")],
            "",
            &["nix /run/opengl-driver/lib/libcuda.so.1"],
        ),
        (
            "Ubuntu, whose ld.so.conf lists the 32-bit driver first",
            &[
                file("/etc/ld.so.conf", "/usr/lib/i386-linux-gnu"),
                cuda("/usr/lib/i386-linux-gnu", elf::I386),
                here(UBUNTU),
            ],
            "",
            &[
                "system /usr/lib/x86_64-linux-gnu/libcuda.so.1",
                "rejected /usr/lib/i386-linux-gnu/libcuda.so.1: it is a 32-bit*",
            ],
        ),
        (
            "RHEL",
            &[here("/usr/lib64"), cuda("/usr/lib", elf::I386)],
            "",
            &["system /usr/lib64/libcuda.so.1"],
        ),
        (
            "a site's own directory, after the toolkit's stubs",
            &[
                file("/etc/ld.so.conf", "include ld.so.conf.d/*.conf"),
                file("/etc/ld.so.conf.d/cuda.conf", "/cuda/stubs\n/opt/driver"),
                here("/cuda/stubs"),
                here("/opt/driver"),
            ],
            "",
            &["system /opt/driver/libcuda.so.1"],
        ),
        (
            "LD_LIBRARY_PATH comes first",
            &[here("/stubs"), here("/compat"), here(UBUNTU)],
            "LD_LIBRARY_PATH=/stubs:/compat",
            &["ld-path /compat/libcuda.so.1"],
        ),
        (
            "Apptainer",
            &[
                shared("/.singularity.d/libs", "libcuda.so.1"),
                shared("/.singularity.d/libs", "libnvidia-gpucomp.so.580.65.06"),
            ],
            "",
            &["fallback /.singularity.d/libs/libcuda.so.1 libnvidia-gpucomp.so.580.65.06"],
        ),
        (
            "a link that an upgrade left dangling",
            &[link("/usr/lib64/libcuda.so.1", "libcuda.so.550.54.15")],
            "",
            &[
                "absent: *",
                "rejected /usr/lib64/libcuda.so.1: its link to*",
            ],
        ),
    ];
    for (fact, entries, variables, expected) in cases {
        let search = Tree::new(entries).site(variables, X86_64).driver();
        assert_account(fact, &search, show, expected);
    }
}

#[test]
fn only_sound_libraries_of_the_same_driver_go_with_it() {
    let tree = Tree::new(&[
        cuda(UBUNTU, elf::X86_64),
        shared(UBUNTU, "libc.so.6"),
        shared(UBUNTU, "libnvidia-glcore.so.580.65.06"),
        shared(UBUNTU, "libnvidia-gpucomp.so.550.54.15"),
        shared(UBUNTU, "libnvidia-gpucomp.so.580.65.06"),
        shared(UBUNTU, "libnvidia-ml.so.1"),
        shared(UBUNTU, "libnvidia-ptxjitcompiler.so.1"),
        file(&format!("{UBUNTU}/libnvidia-nvvm.so.4"), ""),
        shared("/usr/lib64", "libnvidia-nvvm.so.4"),
    ]);
    assert_account(
        "companions",
        &tree.site("", X86_64).driver(),
        show,
        &[
            "system */libcuda.so.1 libnvidia-gpucomp.so.580.65.06 libnvidia-ptxjitcompiler.so.1 \
             libnvidia-ml.so.1",
            "rejected */libnvidia-nvvm.so.4: it is not an ELF file*",
        ],
    );
}

#[test]
fn a_musl_program_has_no_driver() {
    let tree = Tree::new(&[cuda("/usr/lib64", elf::X86_64)]);
    let search = tree.site("", "x86_64-unknown-linux-musl").driver();
    assert_account("musl", &search, show, &["absent: *needs Linux with glibc*"]);
}
