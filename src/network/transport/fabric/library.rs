//! Loads libfabric, and asks what it offers.

use std::error::Error as _;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{iter, mem, ptr};

use ferry_locate::Site;

use super::abi::*;
use super::cards;
use crate::model::{Error, Result};

/// Providers that reach no other machine.
const LOCAL: [&str; 2] = ["shm", "sm2"];
const OVER_SOCKETS: [&str; 4] = ["tcp", "net", "sockets", "udp"];

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const Info,
    *mut *mut Info,
) -> c_int;

/// libfabric, once loaded. It stays so.
pub struct Library {
    /// Its file.
    pub path: PathBuf,
    /// Its release, as major and minor.
    pub version: [u32; 2],
    getinfo: GetInfo,
    dupinfo: unsafe extern "C" fn(*const Info) -> *mut Info,
    freeinfo: unsafe extern "C" fn(*mut Info),
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    pub(super) fabric:
        unsafe extern "C" fn(*mut FabricAttr, *mut *mut Fid<Fabric>, *mut c_void) -> c_int,
}

impl Library {
    /// Finds and loads it on the first call.
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        let load = || {
            let found = Site::current()
                .fabric()
                .result
                .map_err(|error| error.to_string())?;
            // SAFETY: the file is a libfabric, whose functions have these types.
            keeping_signals(|| unsafe { Self::load(found.library.clone()) }).map_err(|error| {
                let reason = error.source().unwrap_or(&error);
                format!("{} does not load: {reason}", found.library.display())
            })
        };
        LIBRARY
            .get_or_init(load)
            .as_ref()
            .map_err(|reason| Error::Network(reason.clone()))
    }

    unsafe fn load(path: PathBuf) -> Result<Self, libloading::Error> {
        // SAFETY: the caller's promise.
        unsafe {
            let library = mem::ManuallyDrop::new(libloading::Library::new(&path)?);
            let version = library.get::<unsafe extern "C" fn() -> u32>(b"fi_version")?();
            Ok(Self {
                path,
                version: [version >> 16, version & 0xffff],
                getinfo: *library.get(b"fi_getinfo")?,
                dupinfo: *library.get(b"fi_dupinfo")?,
                freeinfo: *library.get(b"fi_freeinfo")?,
                strerror: *library.get(b"fi_strerror")?,
                fabric: *library.get(b"fi_fabric")?,
            })
        }
    }

    /// The names of the providers that could carry ferry's messages, the best first.
    pub fn providers(&'static self) -> Vec<String> {
        let mut names = Vec::new();
        for offer in self.offers(false).iter() {
            if !names.contains(&offer.provider()) {
                names.push(offer.provider());
            }
        }
        names
    }

    /// Reliable endpoints whose writes carry 32 bits to the receiver's queue, and that may reach a GPU's memory.
    pub(super) fn offers(&'static self, for_gpu: bool) -> Offers {
        let mut first = ptr::null_mut();
        // SAFETY: the library allocates the hints with all their parts, and gives a list or leaves the null.
        unsafe {
            if let Some(hints) = (self.dupinfo)(ptr::null()).as_mut() {
                (hints.caps, hints.mode) = (
                    FI_RMA | FI_WRITE | FI_REMOTE_WRITE | (FI_HMEM * u64::from(for_gpu)),
                    FI_CONTEXT | FI_CONTEXT2,
                );
                (*hints.ep_attr).kind = FI_EP_RDM;
                let domain = &mut *hints.domain_attr;
                (domain.threading, domain.cq_data_size) = (FI_THREAD_DOMAIN, 4);
                domain.mr_mode = FI_MR_LOCAL
                    | FI_MR_VIRT_ADDR
                    | FI_MR_ALLOCATED
                    | FI_MR_PROV_KEY
                    | FI_MR_ENDPOINT
                    | (FI_MR_HMEM * c_int::from(for_gpu));
                (self.getinfo)(
                    if for_gpu {
                        GPU_API_VERSION
                    } else {
                        API_VERSION
                    },
                    ptr::null(),
                    ptr::null(),
                    0,
                    hints,
                    &raw mut first,
                );
                (self.freeinfo)(hints);
            }
        }
        Offers {
            library: self,
            first,
        }
    }

    /// A function's result, which is an error's number if it is negative.
    pub(super) fn check(&self, doing: &str, result: impl TryInto<c_int>) -> Result<()> {
        let Some(number) = result.try_into().ok().filter(|&number| number < 0) else {
            return Ok(());
        };
        // SAFETY: it gives a static text for any number.
        let reason = unsafe { CStr::from_ptr((self.strerror)(-number)) }.to_string_lossy();
        Err(Error::Network(format!(
            "libfabric failed in {doing}: {reason}.\nRun with FI_LOG_LEVEL=warn for its account."
        )))
    }
}

/// The libraries of some providers take over these signals as they load, and would end the process at Ctrl-C.
fn keeping_signals<T>(load: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM, sigaction};
    let kept = [SIGINT, SIGTERM, SIGABRT, SIGBUS, SIGILL, SIGSEGV].map(|signal| {
        // SAFETY: zeros are an action, and this only reads the present one.
        unsafe {
            let mut action = mem::zeroed();
            sigaction(signal, ptr::null(), &raw mut action);
            (signal, action)
        }
    });
    let loaded = load();
    for (signal, action) in kept {
        // SAFETY: it is the action that the process had.
        unsafe { sigaction(signal, &raw const action, ptr::null_mut()) };
    }
    loaded
}

pub struct Offers {
    library: &'static Library,
    first: *mut Info,
}

/// One provider on one interface.
#[derive(Clone, Copy)]
pub struct Offer<'a>(pub &'a Info);

impl Offers {
    fn iter(&self) -> impl Iterator<Item = Offer<'_>> {
        // SAFETY: the list lives as long as this.
        let all = unsafe { iter::successors(self.first.as_ref(), |info| info.next.as_ref()) };
        all.map(Offer)
            .filter(|offer| !LOCAL.contains(&offer.core().as_str()))
    }

    /// A job on one machine keeps to loopback. Any other takes RDMA, or else the interface at which
    /// the other ranks reach this one. A GPU, given its PCI address and its rank's local number, takes
    /// the cards that are nearest to it.
    pub fn choose(&self, own: IpAddr, gpu: Option<(&str, usize)>) -> Result<Vec<Offer<'_>>> {
        let rdma = self
            .iter()
            .find(|offer| !own.is_loopback() && !offer.is_sockets());
        if let (Some(best), Some((gpu, local_rank))) = (rdma, gpu) {
            let cards = self
                .iter()
                .filter(|offer| offer.provider() == best.provider());
            let cards = cards.filter_map(|offer| Some((offer.pci_address()?, offer)));
            let nearest = cards::nearest(Path::new(cards::PCI_DEVICES), gpu, local_rank, cards);
            if !nearest.is_empty() {
                return Ok(nearest);
            }
        }
        rdma.or_else(|| self.iter().find(|offer| offer.address() == Some(own)))
            .map(|offer| vec![offer])
            .ok_or_else(|| {
                Error::Network(format!(
                    "no provider of {} has RDMA, or the address {own}.\n\
                 Run `ferry doctor` for a list, and see that FI_PROVIDER leaves one of them.",
                    self.library.path.display()
                ))
            })
    }
}

impl Drop for Offers {
    fn drop(&mut self) {
        // SAFETY: the list is this one's, or null.
        unsafe { (self.library.freeinfo)(self.first) }
    }
}

impl Offer<'_> {
    /// Such as `tcp;ofi_rxm`.
    pub fn provider(self) -> String {
        // SAFETY: every offer names its provider.
        unsafe { CStr::from_ptr((*self.0.fabric_attr).prov_name) }
            .to_string_lossy()
            .into_owned()
    }

    pub fn is_sockets(self) -> bool {
        OVER_SOCKETS.contains(&self.core().as_str())
    }

    /// Whether a write's bytes should go first, and its completion's data in an empty one behind them.
    /// Over sockets `ofi_rxm` crashes if a connection closes in the middle of a write that has both.
    pub fn needs_data_apart(self) -> bool {
        // SAFETY: an offer's parts live as long as it does.
        let keeps_order = unsafe { (*self.0.tx_attr).msg_order } & FI_ORDER_WAW != 0;
        self.is_sockets() && self.provider().ends_with(";ofi_rxm") && keeps_order
    }

    fn core(self) -> String {
        self.provider().split(';').take(1).collect()
    }

    fn pci_address(self) -> Option<String> {
        // SAFETY: an offer's parts live as long as it does.
        let bus = unsafe { self.0.nic.as_ref()?.bus_attr.as_ref() }?;
        (bus.kind == FI_BUS_PCI).then(|| {
            format!(
                "{:04x}:{:02x}:{:02x}.{:x}",
                bus.domain, bus.bus, bus.device, bus.function
            )
        })
    }

    fn address(self) -> Option<IpAddr> {
        if self.0.src_addr.is_null() {
            return None;
        }
        // SAFETY: an address has this length.
        let bytes = unsafe { std::slice::from_raw_parts(self.0.src_addr, self.0.src_addrlen) };
        match self.0.addr_format {
            FI_SOCKADDR_IN => Some((*bytes.get(4..)?.first_chunk::<4>()?).into()),
            FI_SOCKADDR_IN6 => Some((*bytes.get(8..)?.first_chunk::<16>()?).into()),
            _ => None,
        }
    }
}
