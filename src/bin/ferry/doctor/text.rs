//! The report, for people.

use ferry_ep::workload::printable;

use super::{Gpu, Report};

const LABEL_WIDTH: usize = 10;

/// Rows of text under labels. A row whose label is empty goes on from the one above.
#[derive(Default)]
struct Table(Vec<String>);

impl Table {
    fn row(&mut self, mut label: &str, text: impl AsRef<str>) {
        for line in text.as_ref().lines() {
            self.0
                .push(format!("{label:LABEL_WIDTH$}{}", printable(line)));
            label = "";
        }
    }

    fn row_if(&mut self, label: &str, text: &Option<String>) {
        self.row(label, text.as_deref().unwrap_or_default());
    }
}

pub fn render(report: &Report) -> String {
    let mut table = Table::default();
    table.row("ferry", report.version);
    hardware(report, &mut table);
    kernels(report, &mut table);
    nccl(report, &mut table);
    nccl_network(report, &mut table);
    fabric(report, &mut table);
    for entry in &report.rejected {
        table.row("rejected", format!("{}: {}", entry.path, entry.reason));
    }
    for warning in &report.warnings {
        table.row("warning", warning);
    }
    table.0.join("\n")
}

fn hardware(report: &Report, table: &mut Table) {
    match &report.driver {
        Some(driver) => {
            let release = driver.release.as_deref().unwrap_or("present");
            table.row("driver", format!("{release}, up to CUDA {}", driver.cuda));
        }
        None => table.row("driver", "none"),
    }
    if let Some(reason) = &report.gpu_error {
        table.row("GPUs", format!("none, so ferry runs on the CPU: {reason}"));
    }
    for gpu in &report.gpus {
        one_gpu(gpu, report.gpus.len() > 1, table);
    }
}

fn one_gpu(gpu: &Gpu, has_company: bool, table: &mut Table) {
    let (name, target, sms) = (&gpu.name, &gpu.target, gpu.sms);
    let gib = gpu.memory_bytes as f64 / f64::from(1 << 30);
    table.row(
        &format!("GPU {}", gpu.index),
        format!("{name}, {target}, {sms} SMs, {gib:.0} GiB"),
    );
    if has_company {
        let peers: Vec<_> = gpu.peers.iter().map(ToString::to_string).collect();
        match peers.as_slice() {
            [] => table.row("", "no peer access"),
            peers => table.row("", format!("peer access to {}", peers.join(", "))),
        }
    }
    table.row_if("", &gpu.kernels.map(|it| format!("kernels load ({it})")));
    table.row_if("", &gpu.kernels_error);
}

fn kernels(report: &Report, table: &mut Table) {
    match report.compiled_for.join(" ").as_str() {
        "" => table.row("kernels", "built without nvcc, so a GPU needs NVRTC"),
        targets => table.row("kernels", format!("built for {targets}")),
    }
    if let Some(nvrtc) = &report.nvrtc {
        let (version, library, origin) = (&nvrtc.version, &nvrtc.library, &nvrtc.origin);
        table.row("NVRTC", format!("{version} at {library} ({origin})"));
        table.row_if("", &nvrtc.load_error);
    }
    if !report.compiled_by_nvrtc.is_empty() {
        let targets = report.compiled_by_nvrtc.join(" ");
        table.row("", format!("compiled the kernels for {targets}"));
    }
    if let Some(error) = &report.nvrtc_error {
        table.row("NVRTC", error);
        table.row(
            "",
            "Only a GPU that the built kernels do not suit needs it.",
        );
    }
    table.row_if("cache", &report.cache);
    table.row_if("cache", &report.cache_error);
}

fn nccl(report: &Report, table: &mut Table) {
    if let Some(nccl) = &report.nccl {
        let (version, library, origin) = (&nccl.version, &nccl.library, &nccl.origin);
        table.row("NCCL", format!("{version} at {library} ({origin})"));
        match &nccl.include {
            Some(directory) => table.row("", format!("headers in {directory}")),
            None => table.row("", "no headers; a run needs none"),
        }
        table.row_if("", &nccl.load_error);
    }
    if let Some(error) = &report.nccl_error {
        table.row("NCCL", error);
        table.row("", "Only GPUs on several nodes need it.");
    }
}

fn nccl_network(report: &Report, table: &mut Table) {
    if let Some(verbs) = &report.verbs {
        table.row("verbs", &verbs.library);
        match verbs.devices.join(", ").as_str() {
            "" => table.row("", "no RDMA device that it has a provider for"),
            names => table.row("", format!("devices: {names}")),
        }
    }
    table.row_if("verbs", &report.verbs_error);
    if let Some(plugin) = &report.nccl_plugin {
        let (library, interface) = (&plugin.library, plugin.interface);
        table.row("plugin", format!("{library}, for NCCL (v{interface})"));
    }
    table.row_if("plugin", &report.nccl_plugin_error);
}

fn fabric(report: &Report, table: &mut Table) {
    if let Some(fabric) = &report.fabric {
        let (version, library, origin) = (&fabric.version, &fabric.library, &fabric.origin);
        table.row("libfabric", format!("{version} at {library} ({origin})"));
        match fabric.providers.join(", ").as_str() {
            "" => table.row("", "no provider that ferry can use"),
            names => table.row("", format!("providers: {names}")),
        }
    }
    if let Some(error) = &report.fabric_error {
        table.row("libfabric", error);
        table.row(
            "",
            "Only CPU ranks on several nodes, and FERRY_NETWORK=fabric, need it.",
        );
    }
}
