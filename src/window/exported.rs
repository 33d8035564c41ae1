//! Device memory that other processes map through a descriptor or, on other hosts, a fabric handle.
//! It stays valid for them after its owner has died.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUmemAllocationHandleType, CUresult};
use cudarc::driver::{CudaContext, DriverError, result};

use crate::device::{Context as _, location};
use crate::model::{Error, Result};

const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
/// `CU_MEM_HANDLE_TYPE_FABRIC`, which the bindings have only from CUDA 12.3 on.
const FABRIC: CUmemAllocationHandleType = sys::CUmemAllocationHandleType_enum(8);

/// A `CUmemFabricHandle`.
pub type FabricHandle = [u64; 8];

/// One process's mapping of a window.
pub struct Exported {
    /// Zero until a range is reserved.
    pub address: u64,
    /// A whole number of the driver's pages.
    pub bytes: usize,
    handle: sys::CUmemGenericAllocationHandle,
    mapped: bool,
    context: Arc<CudaContext>,
}

impl Exported {
    pub fn create(context: &Arc<CudaContext>, wanted: usize) -> Result<(Self, OwnedFd)> {
        // SAFETY: this kind of handle is an int: a new descriptor that is the caller's to close.
        unsafe {
            let (memory, descriptor) = Self::export::<c_int>(context, wanted, DESCRIPTOR)?;
            Ok((memory, OwnedFd::from_raw_fd(descriptor)))
        }
    }

    pub fn create_for_fabric(
        context: &Arc<CudaContext>,
        wanted: usize,
    ) -> Result<(Self, FabricHandle)> {
        // SAFETY: that is the type of this kind of handle.
        unsafe { Self::export(context, wanted, FABRIC) }
    }

    /// # Safety
    /// The driver must write a handle of this `kind` as an `H`.
    unsafe fn export<H: Default>(
        context: &Arc<CudaContext>,
        wanted: usize,
        kind: CUmemAllocationHandleType,
    ) -> Result<(Self, H)> {
        let create = || {
            context.bind_to_thread()?;
            if wanted > result::mem_get_info()?.1 {
                return Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY));
            }
            let bytes = wanted.next_multiple_of(page_bytes(context, kind)?);
            let (mut handle, mut exported) = (0, H::default());
            // SAFETY: the pointers are valid, by the caller's promise.
            unsafe {
                sys::cuMemCreate(&mut handle, bytes, &properties(context, kind), 0).result()?;
                let memory = Self::map(context, handle, bytes, kind)?;
                let out = (&raw mut exported).cast();
                sys::cuMemExportToShareableHandle(out, handle, kind, 0).result()?;
                Ok((memory, exported))
            }
        };
        match create() {
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => Err(Error::OutOfMemory {
                bytes: wanted,
                what: "the window",
            }),
            other => other.doing("making a window that other processes can map"),
        }
    }

    /// Maps another process's memory, whose GPU need not be visible here. Gives `None` if this
    /// GPU cannot reach that one. The mapping outlives the descriptor.
    pub fn import(
        context: &Arc<CudaContext>,
        descriptor: &OwnedFd,
        bytes: usize,
    ) -> Result<Option<Self>> {
        // The descriptor itself takes the place of a pointer.
        let descriptor = std::ptr::without_provenance_mut(descriptor.as_raw_fd() as usize);
        // SAFETY: the descriptor is open.
        match unsafe { Self::open(context, descriptor, bytes, DESCRIPTOR) } {
            Err(DriverError(
                CUresult::CUDA_ERROR_INVALID_DEVICE
                | CUresult::CUDA_ERROR_NOT_SUPPORTED
                | CUresult::CUDA_ERROR_NOT_PERMITTED
                | CUresult::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED
                | CUresult::CUDA_ERROR_TOO_MANY_PEERS,
            )) => Ok(None),
            other => other.map(Some).doing("mapping a neighbour's window"),
        }
    }

    pub fn import_from_fabric(
        context: &Arc<CudaContext>,
        mut handle: FabricHandle,
        bytes: usize,
    ) -> Result<Self> {
        // SAFETY: the pointer is to a whole handle.
        unsafe { Self::open(context, (&raw mut handle).cast(), bytes, FABRIC) }
            .doing("mapping a window by its fabric handle")
    }

    /// # Safety
    /// `shared` must have the form of this `kind`. The driver checks what it names.
    unsafe fn open(
        context: &Arc<CudaContext>,
        shared: *mut c_void,
        bytes: usize,
        kind: CUmemAllocationHandleType,
    ) -> Result<Self, DriverError> {
        context.bind_to_thread()?;
        let mut handle = 0;
        // SAFETY: the caller's promise.
        unsafe { sys::cuMemImportFromShareableHandle(&mut handle, shared, kind) }.result()?;
        Self::map(context, handle, bytes, kind)
    }

    /// Takes over `handle`, and lets the context's GPU read and write all of it.
    fn map(
        context: &Arc<CudaContext>,
        handle: sys::CUmemGenericAllocationHandle,
        bytes: usize,
        kind: CUmemAllocationHandleType,
    ) -> Result<Self, DriverError> {
        let mut memory = Self {
            address: 0,
            bytes,
            handle,
            mapped: false,
            context: context.clone(),
        };
        let access = sys::CUmemAccessDesc {
            location: location(context),
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let page = page_bytes(context, kind)?;
        // SAFETY: the pointers are valid, and the range is newly reserved.
        unsafe {
            sys::cuMemAddressReserve(&mut memory.address, bytes, page, 0, 0).result()?;
            sys::cuMemMap(memory.address, bytes, 0, handle, 0).result()?;
            memory.mapped = true;
            sys::cuMemSetAccess(memory.address, bytes, &access, 1).result()?;
        }
        Ok(memory)
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        let _ = self.context.bind_to_thread();
        // SAFETY: this undoes as much as `map` did, and the owner has waited for its kernels. A
        // driver error here means that the context, and the mapping, are gone.
        unsafe {
            if self.mapped {
                sys::cuMemUnmap(self.address, self.bytes);
            }
            if self.address != 0 {
                sys::cuMemAddressFree(self.address, self.bytes);
            }
            sys::cuMemRelease(self.handle);
        }
    }
}

fn page_bytes(
    context: &CudaContext,
    kind: CUmemAllocationHandleType,
) -> Result<usize, DriverError> {
    let recommended = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
    let mut bytes = 0;
    // SAFETY: the pointers are valid.
    unsafe {
        sys::cuMemGetAllocationGranularity(&mut bytes, &properties(context, kind), recommended)
    }
    .result()?;
    Ok(bytes.max(1))
}

fn properties(context: &CudaContext, kind: CUmemAllocationHandleType) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: kind,
        location: location(context),
        win32HandleMetaData: std::ptr::null_mut(),
        // SAFETY: these are integers, and zero asks for nothing special.
        allocFlags: unsafe { std::mem::zeroed() },
    }
}
