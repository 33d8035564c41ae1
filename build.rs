//! Embeds the kernels' sources, compiles them if there is an nvcc, and passes on the rpath of a
//! linked NCCL.

#[allow(unused)]
#[path = "src/model/abi/mod.rs"]
mod abi;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

use ferry_locate::{Nvcc, Site, Version};

/// The one translation unit in `kernels/`.
const UNIT: &str = "ferry.cu";

/// For nvcc and NVRTC alike, so that both make the same code.
const OPTIONS: [&str; 2] = ["-std=c++17", "-lineinfo"];

/// Each target, and the first nvcc that knows it.
const TARGETS: [(u32, (u32, u32)); 4] =
    [(80, (12, 0)), (90, (12, 0)), (100, (12, 8)), (120, (12, 8))];

fn main() {
    if let Err(error) = build() {
        for line in error.to_string().lines() {
            println!("cargo::error={line}");
        }
    }
}

fn build() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=kernels");
    for variable in Nvcc::VARIABLES.iter().chain(&["FERRY_CUDA_ARCHS"]) {
        println!("cargo::rerun-if-env-changed={variable}");
    }
    if let Ok(directory) = env::var("DEP_NCCL_RPATH") {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{directory}");
    }

    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    fs::write(out.join("abi.cuh"), abi::HEADER)?;
    fs::write(out.join("kernels.fatbin"), [])?;
    let (targets, nvcc) = match Site::for_build_script().nvcc().result {
        Ok(nvcc) => (compile(&nvcc, &out)?, Some(nvcc.version)),
        Err(error) if error.is_absence() => (Vec::new(), None),
        Err(error) => return Err(error.into()),
    };
    let nvcc = nvcc.filter(|_| !targets.is_empty());
    fs::write(out.join("embedded.rs"), embedded(&targets, nvcc)?)?;
    Ok(())
}

/// The items of `src/device/kernels/embedded.rs`.
fn embedded(targets: &[u32], nvcc: Option<Version>) -> Result<String, Box<dyn Error>> {
    let source = |name: &str| {
        format!(
            r#"({name:?}, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", {name:?})))"#
        )
    };
    let mut headers = Vec::new();
    for header in glob::glob("kernels/*/[!.]*.cuh")? {
        headers.push(source(&header?.strip_prefix("kernels")?.to_string_lossy()));
    }
    let (unit, headers) = (source(UNIT), headers.join(", "));
    let nvcc = match nvcc {
        Some(Version { major, minor, .. }) => format!("Some(Version::new({major}, {minor}, 0))"),
        None => "None".to_owned(),
    };
    Ok(format!(
        r#"
        pub static UNIT: (&str, &str) = {unit};
        pub static HEADERS: &[(&str, &str)] = &[("abi.cuh", crate::model::abi::HEADER), {headers}];
        pub const OPTIONS: &[&str] = &{OPTIONS:?};
        pub const TARGETS: &[u32] = &{targets:?};
        pub const NVCC: Option<Version> = {nvcc};
        "#
    ))
}

/// `FERRY_CUDA_ARCHS`, such as `90`, `8.0;9.0` or `sm_90,sm_100`, or else all that nvcc knows.
fn targets(nvcc: &Nvcc) -> Result<Vec<u32>, String> {
    let list = env::var("FERRY_CUDA_ARCHS").unwrap_or_default();
    let parse = |name: &str| {
        let digits = name
            .trim_start_matches("sm_")
            .trim_end_matches("+PTX")
            .trim_end_matches(['a', 'f']);
        (digits
            .replace('.', "")
            .parse()
            .ok()
            .filter(|&target| target >= 80))
        .ok_or(format!(
            "FERRY_CUDA_ARCHS has {name:?}. List GPU targets from 80 on, such as 80,90,100."
        ))
    };
    let names = list.split([',', ';', ' ']).filter(|name| !name.is_empty());
    let mut targets = names.map(parse).collect::<Result<Vec<u32>, _>>()?;
    if targets.is_empty() {
        let version = (nvcc.version.major, nvcc.version.minor);
        targets.extend(
            TARGETS
                .iter()
                .filter(|(_, since)| *since <= version)
                .map(|(target, _)| target),
        );
    }
    targets.sort_unstable();
    targets.dedup();
    Ok(targets)
}

fn compile(nvcc: &Nvcc, out: &Path) -> Result<Vec<u32>, Box<dyn Error>> {
    let targets = targets(nvcc)?;
    let Some(newest) = targets.last() else {
        println!(
            "cargo::warning={} is older than CUDA 12, so it compiles no kernels",
            nvcc.path.display()
        );
        return Ok(targets);
    };
    // SAFETY: the build script has one thread. `cc` takes nvcc from this variable alone.
    unsafe { env::set_var("NVCC", &nvcc.path) };
    let mut build = cc::Build::new();
    // With debug information `cc` would pass -G, which turns optimisation off.
    build
        .cuda(true)
        .cudart("none")
        .debug(false)
        .opt_level(3)
        .warnings(false);
    let mut command = build.try_get_compiler()?.to_command();
    command
        .args(OPTIONS)
        .args(["-fatbin", "--threads=0", "-Xfatbin=-compress-all"]);
    let own = [out, Path::new("kernels")];
    for directory in nvcc.include_dirs.iter().map(PathBuf::as_path).chain(own) {
        command.arg("-I").arg(directory);
    }
    command.args(
        targets
            .iter()
            .map(|sm| format!("-gencode=arch=compute_{sm},code=sm_{sm}")),
    );
    command.arg(format!(
        "-gencode=arch=compute_{newest},code=compute_{newest}"
    ));
    let output = command
        .arg(Path::new("kernels").join(UNIT))
        .arg("-o")
        .arg(out.join("kernels.fatbin"))
        .output()?;
    if !output.status.success() {
        return Err(format!(
            "{} could not compile the kernels. To build without them, set NVCC=none.\n{}",
            nvcc.path.display(),
            String::from_utf8_lossy(&output.stderr)
        )
        .into());
    }
    Ok(targets)
}
