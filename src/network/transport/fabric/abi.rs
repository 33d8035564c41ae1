//! What ferry uses of libfabric's C interface, which has only grown at the ends since 1.9. A struct that
//! the library allocates stops at the last field that is used.

use std::ffi::{c_char, c_int, c_void};

pub const API_VERSION: u32 = 1 << 16 | 9;
/// The first in which an endpoint can be kept from calling CUDA.
pub const GPU_API_VERSION: u32 = 1 << 16 | 18;

pub const FI_RMA: u64 = 1 << 2;
pub const FI_WRITE: u64 = 1 << 9;
pub const FI_RECV: u64 = 1 << 10;
pub const FI_TRANSMIT: u64 = 1 << 11;
pub const FI_REMOTE_WRITE: u64 = 1 << 13;
pub const FI_HMEM: u64 = 1 << 47;
pub const FI_CONTEXT2: u64 = 1 << 52;
pub const FI_CONTEXT: u64 = 1 << 59;

pub const FI_ORDER_WAW: u64 = 1 << 4;

pub const FI_MR_LOCAL: c_int = 1 << 2;
pub const FI_MR_VIRT_ADDR: c_int = 1 << 4;
pub const FI_MR_ALLOCATED: c_int = 1 << 5;
pub const FI_MR_PROV_KEY: c_int = 1 << 6;
pub const FI_MR_ENDPOINT: c_int = 1 << 9;
pub const FI_MR_HMEM: c_int = 1 << 10;

pub const FI_EP_RDM: c_int = 3;
pub const FI_THREAD_DOMAIN: c_int = 3;
pub const FI_CQ_FORMAT_DATA: c_int = 3;
pub const FI_ENABLE: c_int = 6;
pub const FI_HMEM_CUDA: c_int = 1;
pub const FI_BUS_PCI: c_int = 1;
pub const FI_OPT_ENDPOINT: c_int = 0;
pub const FI_OPT_CUDA_API_PERMITTED: c_int = 10;
pub const FI_SOCKADDR_IN: u32 = 2;
pub const FI_SOCKADDR_IN6: u32 = 3;
pub const FI_EAVAIL: isize = 259;

type Any = *mut c_void;
/// A table's size, and the functions after it that ferry does not call.
type Skipped<const N: usize> = [usize; N];

#[repr(C)]
pub struct Info {
    pub next: *mut Info,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    pub src_addrlen: usize,
    pub dest_addrlen: usize,
    pub src_addr: *const u8,
    _destination: [Any; 2],
    pub tx_attr: *const TransmitAttr,
    _rx_attr: Any,
    pub ep_attr: *mut EndpointAttr,
    pub domain_attr: *mut DomainAttr,
    pub fabric_attr: *mut FabricAttr,
    pub nic: *const Nic,
}

#[repr(C)]
pub struct TransmitAttr {
    _unused: [u64; 3],
    pub msg_order: u64,
}

#[repr(C)]
pub struct Nic {
    _unused: [Any; 4],
    pub bus_attr: *const BusAttr,
}

#[repr(C)]
pub struct BusAttr {
    pub kind: c_int,
    pub domain: u16,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

#[repr(C)]
pub struct EndpointAttr {
    pub kind: c_int,
}

#[repr(C)]
pub struct DomainAttr {
    _domain: Any,
    pub name: *const c_char,
    pub threading: c_int,
    _unused: [c_int; 4],
    pub mr_mode: c_int,
    pub mr_key_size: usize,
    pub cq_data_size: usize,
}

#[repr(C)]
pub struct FabricAttr {
    _unused: [Any; 2],
    pub prov_name: *const c_char,
}

/// Any object: its class, a context, the functions of all objects, and then its own.
#[repr(C)]
pub struct Fid<Own> {
    _unused: [usize; 2],
    pub ops: &'static Ops,
    pub own: Own,
}

#[repr(C)]
pub struct Ops {
    _size: usize,
    pub close: unsafe extern "C" fn(Any) -> c_int,
    pub bind: unsafe extern "C" fn(Any, Any, u64) -> c_int,
    pub control: unsafe extern "C" fn(Any, c_int, Any) -> c_int,
}

pub type Fabric = &'static FabricOps;
pub type Av = &'static AvOps;
pub type Cq = &'static CqOps;

#[repr(C)]
pub struct FabricOps {
    _size: usize,
    pub domain: unsafe extern "C" fn(Any, *mut Info, *mut *mut Fid<Domain>, Any) -> c_int,
}

#[repr(C)]
pub struct Domain {
    pub ops: &'static DomainOps,
    pub mr: &'static MrOps,
}

#[repr(C)]
pub struct DomainOps {
    _size: usize,
    pub av_open: unsafe extern "C" fn(Any, *mut AvAttr, *mut *mut Fid<Av>, Any) -> c_int,
    pub cq_open: unsafe extern "C" fn(Any, *mut CqAttr, *mut *mut Fid<Cq>, Any) -> c_int,
    pub endpoint: unsafe extern "C" fn(Any, *mut Info, *mut *mut Fid<Ep>, Any) -> c_int,
}

#[repr(C)]
pub struct MrOps {
    _unused: Skipped<3>,
    pub regattr: unsafe extern "C" fn(Any, *const MrAttr, u64, *mut *mut Fid<Mr>) -> c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct MrAttr {
    /// The address of an `iovec`, and how many there are.
    pub ranges: [usize; 2],
    pub access: u64,
    pub offset: u64,
    pub requested_key: u64,
    pub unused: [usize; 3],
    pub iface: c_int,
    pub device: u64,
    /// With room for what later releases add.
    pub rest: [usize; 8],
}

#[repr(C)]
pub struct Mr {
    pub desc: Any,
    pub key: u64,
}

/// Zeros leave every choice to the provider.
#[repr(C)]
#[derive(Default)]
pub struct AvAttr {
    _unused: [u64; 6],
}

#[repr(C)]
pub struct AvOps {
    _size: usize,
    pub insert: unsafe extern "C" fn(Any, *const u8, usize, *mut u64, u64, Any) -> c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct CqAttr {
    pub size: usize,
    pub flags: u64,
    pub format: c_int,
    pub waiting: [c_int; 3],
    pub wait_set: usize,
}

#[repr(C)]
pub struct CqOps {
    _size: usize,
    pub read: unsafe extern "C" fn(Any, *mut Completion, usize) -> isize,
    _read_from: usize,
    pub readerr: unsafe extern "C" fn(Any, *mut Failure, u64) -> isize,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Completion {
    pub context: usize,
    pub flags: u64,
    _unused: [usize; 2],
    pub data: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct Failure {
    pub completion: Completion,
    _lengths: [u64; 2],
    pub err: c_int,
    /// With room for what later releases add.
    _rest: [c_int; 15],
}

#[repr(C)]
pub struct Ep {
    pub ops: &'static EpOps,
    pub cm: &'static CmOps,
    _msg: Any,
    pub rma: &'static RmaOps,
}

#[repr(C)]
pub struct EpOps {
    _unused: Skipped<3>,
    pub setopt: unsafe extern "C" fn(Any, c_int, c_int, *const c_void, usize) -> c_int,
}

#[repr(C)]
pub struct CmOps {
    _unused: Skipped<2>,
    pub getname: unsafe extern "C" fn(Any, *mut u8, *mut usize) -> c_int,
}

#[repr(C)]
pub struct RmaOps {
    _reads: Skipped<4>,
    /// The endpoint, the bytes, their number and their descriptor, the peer, and the address and the key there.
    pub write: unsafe extern "C" fn(Any, Any, usize, Any, u64, u64, u64, Any) -> isize,
    _unused: Skipped<3>,
    /// The same, with the completion's data before the peer.
    pub writedata: unsafe extern "C" fn(Any, Any, usize, Any, u64, u64, u64, u64, Any) -> isize,
}
