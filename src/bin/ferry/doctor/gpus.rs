//! The driver and the GPUs.

use std::fs;

use ferry_ep::cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
};
use ferry_ep::cudarc::driver::{CudaContext, DriverError, result::device, sys};
use ferry_ep::support::{self, Source};
use serde::Serialize;

use super::{Report, reason};

#[derive(Serialize)]
pub struct Driver {
    /// The newest release of CUDA that it supports.
    pub cuda: String,
    /// The kernel module's release, where the system tells.
    pub release: Option<String>,
}

#[derive(Serialize)]
pub struct Gpu {
    pub index: usize,
    pub name: String,
    pub target: String,
    pub sms: i32,
    pub memory_bytes: usize,
    /// The other GPUs whose memory this one can use.
    pub peers: Vec<usize>,
    /// `fatbin` or `nvrtc`.
    pub kernels: Option<&'static str>,
    pub kernels_error: Option<String>,
}

pub fn examine(report: &mut Report) {
    report.driver = support::driver().map(|cuda| Driver {
        cuda: format!("{}.{}", cuda.major, cuda.minor),
        release: fs::read_to_string("/sys/module/nvidia/version")
            .ok()
            .map(|text| text.trim().to_owned()),
    });
    let count = support::gpus().unwrap_or_else(|error| {
        report.gpu_error = Some(reason(error));
        0
    });
    for index in 0..count {
        match describe(index, count) {
            Ok(gpu) => report.gpus.push(gpu),
            Err(error) => report.warnings.push(format!(
                "GPU {index} does not answer: {error}.\nCheck nvidia-smi."
            )),
        }
    }
    if report.gpus.iter().any(|gpu| gpu.peers.len() + 1 < count) {
        report.warnings.push(
            "some pairs of GPUs have no peer access, so their ranks' windows are in host memory, \
             which is slow.\nChoose GPUs that have it with CUDA_VISIBLE_DEVICES."
                .to_owned(),
        );
    }
}

fn describe(index: usize, count: usize) -> Result<Gpu, DriverError> {
    let gpu = device::get(index as i32)?;
    // SAFETY: the driver has just named this device.
    let attribute = |attribute| unsafe { device::get_attribute(gpu, attribute) };
    let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let mut peers = Vec::new();
    for other in (0..count).filter(|&other| other != index) {
        let (peer, mut can) = (device::get(other as i32)?, 0);
        // SAFETY: the pointer is valid, and the driver has just named both devices.
        unsafe { sys::cuDeviceCanAccessPeer(&mut can, gpu, peer) }.result()?;
        peers.extend((can != 0).then_some(other));
    }
    let kernels = load_kernels(index);
    Ok(Gpu {
        index,
        name: device::get_name(gpu)?,
        target: format!("sm_{major}{minor}"),
        sms: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        // SAFETY: the driver has just named this device.
        memory_bytes: unsafe { device::total_mem(gpu) }?,
        peers,
        kernels: kernels.as_ref().ok().copied(),
        kernels_error: kernels.err(),
    })
}

fn load_kernels(index: usize) -> Result<&'static str, String> {
    let context = CudaContext::new(index).map_err(|error| {
        format!("it does not open: {error}.\nCheck with nvidia-smi whether it is full or held.")
    })?;
    Ok(match support::kernels(&context).map_err(reason)? {
        Source::Fatbin => "fatbin",
        Source::Nvrtc => "nvrtc",
    })
}
