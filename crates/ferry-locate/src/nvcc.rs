//! The search for nvcc.

use std::path::{Path, PathBuf};

use crate::search::{Log, push_new};
use crate::{Error, Origin, Search, Site, Version};

const INSTALL: &str = "Install the CUDA toolkit, or `pip install 'nvidia-nvvm==13.0.*' \
    'nvidia-cuda-'{nvcc,crt,runtime,cccl}'==13.0.*'`, or set NVCC to where it is.";

/// What nvcc needs from other wheels than its own, and the wheel that has each.
const WHEEL_PARTS: [(&str, &str); 3] = [
    ("nvvm/bin/cicc", "nvidia-nvvm"),
    ("include/crt/host_config.h", "nvidia-cuda-crt"),
    ("include/cuda_runtime.h", "nvidia-cuda-runtime"),
];

/// A file from each part of the toolkit that has headers, where the parts are installed apart.
const HEADER_MARKS: [&str; 4] = [
    "cuda_runtime.h",
    "crt/host_config.h",
    "nv/target",
    "cuda/std",
];

/// An nvcc that runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Nvcc {
    /// The program to run.
    pub path: PathBuf,
    /// The version that it reports.
    pub version: Version,
    /// The directories to pass with `-I` because the toolkit has no single root. Usually none.
    pub include_dirs: Vec<PathBuf>,
    /// The step of the search that found it.
    pub origin: Origin,
}

impl Nvcc {
    /// The variables that [`Site::nvcc`] reads, for `cargo::rerun-if-env-changed`.
    pub const VARIABLES: &[&str] = &[
        "NVCC",
        "NVCC_INCLUDE_DIRS",
        "CUDA_HOME",
        "CUDA_PATH",
        "PATH",
        "VIRTUAL_ENV",
        "CONDA_PREFIX",
        "NIX_CFLAGS_COMPILE",
    ];
}

impl Site {
    /// Finds nvcc: by `NVCC`, `CUDA_HOME`, `CUDA_PATH` and `PATH`, then in the active Python
    /// environment and in `/usr/local/cuda`. `NVCC=none` finds none.
    pub fn nvcc(&self) -> Search<Nvcc> {
        let mut log = Log::default();
        let result = match self.explicit_nvcc() {
            Some(_) if self.text("NVCC") == "none" => Err(Error::NvccOff),
            Some(path) => self.try_nvcc(&path, Origin::Explicit).map_err(|reason| {
                log.reject(&path, &reason);
                let expected = "the nvcc program, or to `none` to build without it";
                Error::BadVariable {
                    variable: "NVCC",
                    value: path,
                    reason,
                    expected,
                }
            }),
            None => self
                .first_nvcc(&mut log)
                .ok_or_else(|| log.not_found("nvcc", INSTALL)),
        };
        log.finish(result)
    }

    /// The program that `NVCC` names, by its path or by its name on `PATH`.
    pub(crate) fn explicit_nvcc(&self) -> Option<PathBuf> {
        let value = self.variable("NVCC")?;
        let named = (!self.text("NVCC").contains('/')).then(|| self.on_path(value));
        named
            .into_iter()
            .flatten()
            .next()
            .or_else(|| self.path("NVCC"))
    }

    /// The toolkits that `CUDA_HOME` and `CUDA_PATH` name.
    pub(crate) fn cuda_homes(&self) -> impl Iterator<Item = PathBuf> {
        ["CUDA_HOME", "CUDA_PATH"]
            .into_iter()
            .filter_map(|name| self.path(name))
    }

    fn first_nvcc(&self, log: &mut Log) -> Option<Nvcc> {
        let in_bin = |origin| move |root: PathBuf| (origin, root.join("bin/nvcc"));
        let homes = self.cuda_homes();
        let packages = self.active_packages();
        let wheels = packages
            .iter()
            .flat_map(|dir| self.cuda_wheel_dirs(dir, "cuda_nvcc"));

        let mut candidates: Vec<_> = homes.map(in_bin(Origin::Alias)).collect();
        candidates.extend(
            self.on_path("nvcc")
                .into_iter()
                .map(|path| (Origin::Path, path)),
        );
        candidates.extend(wheels.map(in_bin(Origin::Wheel)));
        candidates.extend(self.conda_prefix().map(in_bin(Origin::Conda)));
        candidates.push(in_bin(Origin::Fallback)("/usr/local/cuda".into()));

        candidates.into_iter().find_map(|(origin, path)| {
            log.visit(path.parent()?);
            if origin != Origin::Alias && !self.has(&path) {
                return None;
            }
            self.try_nvcc(&path, origin)
                .map_err(|reason| log.reject(&path, reason))
                .ok()
        })
    }

    fn try_nvcc(&self, path: &Path, origin: Origin) -> Result<Nvcc, String> {
        if self.real(path).is_dir() {
            return Err("it is a directory".into());
        }
        // nvcc seeks its parts beside the name that it was run by, so a bare link to it fails.
        let links = self.link_chain(path);
        let at_home = links
            .iter()
            .find(|link| self.has(&link.with_file_name("nvcc.profile")));
        let path = at_home.map_or(path, PathBuf::as_path);

        let version = reported_version(&self.ask(path, &["--version"])?)
            .ok_or("its answer to --version is not nvcc's")?;
        let root = path.ancestors().nth(2).unwrap_or(path);
        if root
            .parent()
            .is_some_and(|dir| dir.ends_with("site-packages/nvidia"))
        {
            self.check_wheel_parts(root, version)?;
        }
        Ok(Nvcc {
            path: path.to_owned(),
            version,
            include_dirs: self.include_dirs(root),
            origin,
        })
    }

    fn check_wheel_parts(&self, root: &Path, version: Version) -> Result<(), String> {
        let missing = WHEEL_PARTS
            .iter()
            .filter(|(file, _)| !self.has(&root.join(file)));
        let Version { major, minor, .. } = version;
        let wheels: String = missing
            .map(|(_, name)| format!(" '{name}=={major}.{minor}.*'"))
            .collect();
        if wheels.is_empty() {
            return Ok(());
        }
        Err(format!(
            "it cannot compile without more wheels: pip install{wheels}"
        ))
    }

    fn include_dirs(&self, root: &Path) -> Vec<PathBuf> {
        let mut dirs = self.paths("NVCC_INCLUDE_DIRS");
        let mut own = self
            .target
            .toolkit_dirs()
            .into_iter()
            .chain([String::new()]);
        if own.any(|dir| self.has(&root.join(dir).join("include/cuda_runtime.h"))) {
            return dirs;
        }
        let homes = self.cuda_homes();
        let offered = self.nix_flags().include_dirs.into_iter();
        for dir in offered.chain(homes.map(|home| home.join("include"))) {
            for dir in [dir.clone(), dir.join("cccl")] {
                if HEADER_MARKS.iter().any(|mark| self.has(&dir.join(mark))) {
                    push_new(&mut dirs, dir);
                }
            }
        }
        dirs
    }
}

/// Reads `Cuda compilation tools, release 13.0, V13.0.88`.
fn reported_version(answer: &str) -> Option<Version> {
    let (_, rest) = answer.split_once("Cuda compilation tools")?;
    Version::parse(rest.split_once(", V")?.1.split_whitespace().next()?)
}
