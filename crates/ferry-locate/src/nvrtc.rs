//! The search for NVRTC.

use std::path::{Path, PathBuf};

use crate::search::Log;
use crate::{Error, Origin, Search, Site, Version, elf};

const INSTALL: &str = "Install it (`pip install nvidia-cuda-nvrtc`, or nvidia-cuda-nvrtc-cu12 for \
    a driver before release 580; or the CUDA toolkit), or set NVRTC_LIB_DIR to where it is.";

/// A usable NVRTC.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Nvrtc {
    /// `libnvrtc.so.N`.
    pub library: PathBuf,
    /// The `libnvrtc-builtins.so.N.M` beside it. NVRTC opens that by its bare name when it first
    /// compiles, so load it by this path beforehand, and keep it open.
    pub builtins: PathBuf,
    /// The toolkit's release, from the name of the builtins.
    pub version: Version,
    /// The step of the search that found it.
    pub origin: Origin,
}

impl Site {
    /// Finds NVRTC: by `NVRTC_LIB_DIR`, in the toolkits that `NVCC`, `CUDA_HOME`, `CUDA_PATH` and
    /// `PATH` name, in the active Python environment, by `LD_LIBRARY_PATH` and `NIX_LDFLAGS`, in
    /// `/usr/local/cuda` and the system's directories, and among the wheels of `python3`.
    pub fn nvrtc(&self) -> Search<Nvrtc> {
        let mut log = Log::default();
        let result = if !self.target.glibc {
            Err(Error::NeedsGlibc { what: "NVRTC" })
        } else if let Some(dir) = self.path("NVRTC_LIB_DIR") {
            self.nvrtc_in(&dir, Origin::Explicit, &mut log)
                .ok_or_else(|| Error::BadVariable {
                    variable: "NVRTC_LIB_DIR",
                    reason: log.explain(&dir, &self.lacks(&dir, "libnvrtc.so.N")),
                    value: dir,
                    expected: "the directory that holds libnvrtc and libnvrtc-builtins",
                })
        } else {
            self.first_nvrtc(&mut log)
                .ok_or_else(|| log.not_found("NVRTC", INSTALL))
        };
        log.finish(result)
    }

    fn first_nvrtc(&self, log: &mut Log) -> Option<Nvrtc> {
        let toolkits_of = |programs: Vec<PathBuf>| -> Vec<PathBuf> {
            let links = programs.iter().flat_map(|nvcc| self.link_chain(nvcc));
            let links = links.filter(|link| self.has(link));
            links
                .filter_map(|link| Some(link.ancestors().nth(2)?.to_owned()))
                .collect()
        };
        let homes = self.cuda_homes();
        let packages = self.active_packages();
        let wheels = packages
            .iter()
            .flat_map(|dir| self.cuda_wheel_dirs(dir, "cuda_nvrtc"));
        let under = |origin, prefixes: Vec<PathBuf>, log: &mut Log| {
            prefixes.iter().find_map(|prefix| {
                log.visit(prefix);
                self.lib_dirs(prefix)
                    .iter()
                    .find_map(|dir| self.nvrtc_in(dir, origin, log))
            })
        };
        let among = |origin, dirs: Vec<PathBuf>, log: &mut Log| {
            dirs.iter().find_map(|dir| {
                log.visit(dir);
                self.nvrtc_in(dir, origin, log)
            })
        };

        under(
            Origin::Explicit,
            toolkits_of(Vec::from_iter(self.explicit_nvcc())),
            log,
        )
        .or_else(|| under(Origin::Alias, homes.collect(), log))
        .or_else(|| under(Origin::Path, toolkits_of(self.on_path("nvcc")), log))
        .or_else(|| under(Origin::Wheel, wheels.collect(), log))
        .or_else(|| under(Origin::Conda, Vec::from_iter(self.conda_prefix()), log))
        .or_else(|| among(Origin::LdPath, self.ld_path(), log))
        .or_else(|| among(Origin::Nix, self.nix_flags().lib_dirs, log))
        .or_else(|| under(Origin::Fallback, vec!["/usr/local/cuda".into()], log))
        .or_else(|| among(Origin::System, self.system_dirs(), log))
        .or_else(|| {
            self.in_path_python(log, |dir, log| {
                under(
                    Origin::Fallback,
                    self.cuda_wheel_dirs(dir, "cuda_nvrtc"),
                    log,
                )
            })
        })
    }

    fn nvrtc_in(&self, dir: &Path, origin: Origin, log: &mut Log) -> Option<Nvrtc> {
        let mut libraries = self.versioned(dir, "libnvrtc.so.");
        // The newest toolkit first, and its SONAME before the full name that it links to.
        libraries.sort_by_key(|(version, _)| (std::cmp::Reverse(version.major), *version));
        libraries
            .into_iter()
            .find_map(|(Version { major, .. }, library)| {
                let checked = elf::check(&self.real(&library), &self.target, "libnvrtc.so")
                    .and_then(|()| self.builtins_in(dir, major));
                let (version, builtins) = checked.map_err(|why| log.reject(&library, why)).ok()?;
                Some(Nvrtc {
                    library,
                    builtins,
                    version,
                    origin,
                })
            })
    }

    fn builtins_in(&self, dir: &Path, major: u32) -> Result<(Version, PathBuf), String> {
        let mut files = self.versioned(dir, "libnvrtc-builtins.so.").into_iter();
        let (version, builtins) = files
            .find(|(version, _)| version.major == major)
            .ok_or_else(|| {
                format!("there is no libnvrtc-builtins.so.{major}.* beside it; reinstall NVRTC")
            })?;
        elf::check(&self.real(&builtins), &self.target, "libnvrtc-builtins.so")
            .map_err(|reason| format!("it needs {}, but {reason}", builtins.display()))?;
        Ok((version, builtins))
    }
}
