//! One endpoint of libfabric, which writes into its peers' registered memory.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::ops::{Deref, Range};
use std::ptr;

use serde::{Deserialize, Serialize};

use super::abi::*;
use super::credits::{Event, REGIONS, Wire, Write};
use super::library::{Library, Offer};
use crate::group::secret;
use crate::model::{Error, Result};

/// What a peer needs in order to write here. It travels only over the group.
#[derive(Clone, Serialize, Deserialize)]
pub struct Address {
    name: Vec<u8>,
    /// By region: what its first byte is called, and its key.
    regions: Vec<(u64, u64)>,
}

/// Closes an object when dropped.
struct Owned<T>(*mut Fid<T>);

impl<T> Owned<T> {
    fn open(
        library: &Library,
        doing: &str,
        open: impl FnOnce(*mut *mut Fid<T>) -> c_int,
    ) -> Result<Self> {
        let mut object = ptr::null_mut();
        library.check(doing, open(&raw mut object))?;
        Ok(Self(object))
    }

    fn fid(&self) -> *mut c_void {
        self.0.cast()
    }
}

impl<T> Deref for Owned<T> {
    type Target = Fid<T>;

    fn deref(&self) -> &Fid<T> {
        // SAFETY: the object is open, and the library does not change these fields.
        unsafe { &*self.0 }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: it is open, and what is bound to it has been closed.
        unsafe { (self.ops.close)(self.fid()) };
    }
}

/// The fields close in their order, so no write lands once the first has.
pub struct Endpoint {
    endpoint: Owned<Ep>,
    /// With their first bytes.
    regions: Vec<(u64, Owned<Mr>)>,
    queue: Owned<Cq>,
    vector: Owned<Av>,
    domain: Owned<Domain>,
    _fabric: Owned<Fabric>,
    /// By its address, the peer of each write that is under way, and the provider's room for it.
    contexts: HashMap<usize, (usize, Box<[usize; 8]>)>,
    peers: HashMap<usize, (u64, Address)>,
    library: &'static Library,
    needs_data_apart: bool,
}

// SAFETY: a domain may be used by one thread at a time, and this has all the objects of its own.
unsafe impl Send for Endpoint {}

impl Endpoint {
    /// # Safety
    /// The `regions` must outlive the endpoint, and be host memory. Only the last may be that of the `gpu`
    /// with this ordinal.
    pub unsafe fn open(
        library: &'static Library,
        offer: Offer,
        regions: &[Range<u64>; REGIONS],
        gpu: Option<usize>,
    ) -> Result<(Self, Address)> {
        let (info, none) = (ptr::from_ref(offer.0).cast_mut(), ptr::null_mut());
        // SAFETY: each call gets open objects and attributes that outlive it.
        unsafe {
            let open = |it| (library.fabric)(offer.0.fabric_attr, it, none);
            let fabric = Owned::open(library, "opening the fabric", open)?;
            let open = |it| (fabric.own.domain)(fabric.fid(), info, it, none);
            let domain = Owned::open(library, "opening the domain", open)?;
            let open =
                |it| (domain.own.ops.av_open)(domain.fid(), &mut AvAttr::default(), it, none);
            let vector = Owned::open(library, "making a table of addresses", open)?;
            let mut attributes = CqAttr {
                format: FI_CQ_FORMAT_DATA,
                ..CqAttr::default()
            };
            let open = |it| (domain.own.ops.cq_open)(domain.fid(), &raw mut attributes, it, none);
            let queue = Owned::open(library, "making a completion queue", open)?;
            let open = |it| (domain.own.ops.endpoint)(domain.fid(), info, it, none);
            let mut own = Self {
                endpoint: Owned::open(library, "making an endpoint", open)?,
                regions: Vec::new(),
                queue,
                vector,
                domain,
                _fabric: fabric,
                contexts: HashMap::new(),
                peers: HashMap::new(),
                library,
                needs_data_apart: offer.needs_data_apart(),
            };
            if gpu.is_some() {
                // A copy that the provider queued could wait for the kernel that waits for it.
                let (endpoint, no) = (&own.endpoint, ptr::from_ref(&false).cast());
                let set = (endpoint.own.ops.setopt)(
                    endpoint.fid(),
                    FI_OPT_ENDPOINT,
                    FI_OPT_CUDA_API_PERMITTED,
                    no,
                    1,
                );
                library.check("keeping an endpoint from calling CUDA", set)?;
            }
            own.enable(
                &own.endpoint,
                &[
                    (own.vector.fid(), 0),
                    (own.queue.fid(), FI_TRANSMIT | FI_RECV),
                ],
            )?;
            let register = |(region, gpu)| own.register(&*offer.0.domain_attr, region, gpu);
            let regions = regions
                .iter()
                .zip([None, gpu])
                .map(register)
                .collect::<Result<_>>()?;

            let (mut name, mut length) = (vec![0; 256], 256);
            let named = (own.endpoint.own.cm.getname)(
                own.endpoint.fid(),
                name.as_mut_ptr(),
                &raw mut length,
            );
            library.check("asking for the endpoint's address", named)?;
            name.truncate(length);
            Ok((own, Address { name, regions }))
        }
    }

    pub fn introduce(&mut self, peer: usize, address: &Address) -> Result<()> {
        // The provider reads as many bytes as its own addresses have.
        let (mut name, mut number) = (address.name.clone(), 0);
        name.resize(256, 0);
        // SAFETY: there is one address, and room for its number.
        let added = unsafe {
            (self.vector.own.insert)(
                self.vector.fid(),
                name.as_ptr(),
                1,
                &raw mut number,
                0,
                ptr::null_mut(),
            )
        };
        self.library.check("adding a peer's address", added)?;
        if added != 1 || address.regions.len() != REGIONS {
            return Err(Error::Network(format!(
                "libfabric does not take rank {peer}'s address."
            )));
        }
        self.peers.insert(peer, (number, address.clone()));
        Ok(())
    }

    unsafe fn enable<T>(&self, object: &Owned<T>, bound: &[(*mut c_void, u64)]) -> Result<()> {
        // SAFETY: the caller gives open objects.
        unsafe {
            for &(other, flags) in bound {
                self.library.check(
                    "binding an endpoint",
                    (object.ops.bind)(object.fid(), other, flags),
                )?;
            }
            let enabled = (object.ops.control)(object.fid(), FI_ENABLE, ptr::null_mut());
            self.library.check("enabling an endpoint", enabled)
        }
    }

    unsafe fn register(
        &mut self,
        attributes: &DomainAttr,
        region: &Range<u64>,
        gpu: Option<usize>,
    ) -> Result<(u64, u64)> {
        let (domain, start, bytes) = (
            &self.domain,
            region.start,
            (region.end - region.start) as usize,
        );
        // Where the provider does not choose the key, a stranger must not be able to guess it.
        let key = u64::from_ne_bytes(secret()?) >> (64 - 8 * attributes.mr_key_size.clamp(1, 8));
        let range = [start as usize, bytes];
        // The provider maps a GPU's memory by dma-buf where it can.
        let wanted = MrAttr {
            ranges: [range.as_ptr().expose_provenance(), 1],
            access: FI_WRITE | FI_REMOTE_WRITE,
            requested_key: key,
            iface: gpu.map_or(0, |_| FI_HMEM_CUDA),
            device: gpu.unwrap_or(0) as u64,
            ..MrAttr::default()
        };
        // SAFETY: the caller's promise of the region.
        let open = |it| unsafe { (domain.own.mr.regattr)(domain.fid(), &raw const wanted, 0, it) };
        let memory = Owned::open(self.library, "registering memory", open)?;
        if attributes.mr_mode & FI_MR_ENDPOINT != 0 {
            // SAFETY: both are open.
            unsafe { self.enable(&memory, &[(self.endpoint.fid(), 0)]) }?;
        }
        let named = (
            start * u64::from(attributes.mr_mode & FI_MR_VIRT_ADDR != 0),
            memory.own.key,
        );
        self.regions.push((start, memory));
        Ok(named)
    }
}

impl Drop for Endpoint {
    /// `verbs;ofi_rxm` crashes if it finds the completion of a peer's write while it closes their connection.
    /// Reading them first leaves only those that land during the close.
    fn drop(&mut self) {
        // One with no peers may never have been enabled.
        while !self.peers.is_empty() && matches!(self.poll(), Ok(Some(_))) {}
    }
}

impl Wire for Endpoint {
    fn needs_data_apart(&self) -> bool {
        self.needs_data_apart
    }

    unsafe fn write(&mut self, write: &Write) -> Result<bool> {
        let ((start, memory), (peer, address)) =
            (&self.regions[write.from.region], &self.peers[&write.peer]);
        let (first, key) = address.regions[write.to.region];
        let (from, to) = (
            (start + write.from.offset) as *mut _,
            first + write.to.offset,
        );
        let mut room = Box::new([0; 8]);
        let context = room.as_mut_ptr();
        // SAFETY: the caller's promise, and the context is kept until the write has ended.
        let posted = unsafe {
            let (own, rma, room) = (self.endpoint.fid(), self.endpoint.own.rma, context.cast());
            let (bytes, desc) = (write.bytes, memory.own.desc);
            match write.data.map(u64::from) {
                Some(data) => (rma.writedata)(own, from, bytes, desc, data, *peer, to, key, room),
                None => (rma.write)(own, from, bytes, desc, *peer, to, key, room),
            }
        };
        if posted == -(libc::EAGAIN as isize) {
            return Ok(false);
        }
        self.library.check("a write", posted)?;
        self.contexts.insert(context as usize, (write.peer, room));
        Ok(true)
    }

    fn poll(&mut self) -> Result<Option<Event>> {
        let (queue, mut completion) = (&self.queue, Completion::default());
        // SAFETY: the queue is open, and there is room for one entry.
        let read = unsafe { (queue.own.read)(queue.fid(), &raw mut completion, 1) };
        if read == -FI_EAVAIL {
            let mut failure = Failure::default();
            // SAFETY: the same.
            unsafe { (queue.own.readerr)(queue.fid(), &raw mut failure, 0) };
            // Whoever finds the endpoint can cause the others.
            let own = self.contexts.remove(&failure.completion.context);
            let error = own.and_then(|_| self.library.check("a write", -failure.err.max(1)).err());
            return Ok(error.map(Event::Lost));
        }
        if read == 0 || read == -(libc::EAGAIN as isize) {
            return Ok(None);
        }
        self.library.check("reading completions", read)?;
        Ok(match completion.flags & FI_REMOTE_WRITE {
            0 => self
                .contexts
                .remove(&completion.context)
                .map(|(peer, _)| Event::Written(peer)),
            _ => Some(Event::Landed(completion.data as u32)),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::time::{Duration, Instant};

    use super::super::credits::Credits;
    use super::*;
    use crate::network::transport::Transfer;

    /// More than the sockets hold.
    const BYTES: usize = 64 << 20;

    /// Rank 0 sends rank 1 all of its memory.
    fn begin(memory: &mut [Vec<u8>; 2]) -> [(Endpoint, Credits); 2] {
        let library = Library::get().unwrap();
        let offers = library.offers(false);
        let offer = offers.choose(Ipv4Addr::LOCALHOST.into(), None).unwrap()[0];
        let [(mut sender, first), (mut receiver, second)] = [0, 1].map(|rank| {
            let address = memory[rank].as_mut_ptr().expose_provenance() as u64;
            let mut credits = Credits::new(rank, 2, address..address + BYTES as u64, true);
            let transfer = Transfer {
                sends: rank == 0,
                peer: 1 - rank,
                address,
                bytes: BYTES,
                filled: BYTES,
            };
            credits.begin(&[transfer]).unwrap();
            // SAFETY: the test's memory outlives the endpoints.
            let opened = unsafe { Endpoint::open(library, offer, credits.regions(), None) };
            let (endpoint, address) = opened.unwrap();
            ((endpoint, credits), address)
        });
        sender.0.introduce(1, &second).unwrap();
        receiver.0.introduce(0, &first).unwrap();
        [sender, receiver]
    }

    fn advance((endpoint, credits): &mut (Endpoint, Credits)) {
        // SAFETY: the memory is the test's.
        unsafe { credits.advance(endpoint) }.unwrap();
    }

    #[test]
    #[ignore = "needs libfabric"]
    fn over_libfabric_either_end_may_close_in_the_middle_of_a_write() {
        for closes in 0..2 {
            let mut memory = [vec![1; BYTES], vec![0; BYTES]];
            let (mut ends, start) = (Vec::from(begin(&mut memory)), Instant::now());
            let has_landed = |byte: usize| memory[1][byte] == 1;
            while !has_landed(0) {
                assert!(start.elapsed() < Duration::from_secs(60), "nothing landed");
                ends.iter_mut().for_each(advance);
            }
            ends.remove(closes);
            (0..100_000).for_each(|_| advance(&mut ends[0]));
            assert!(!ends[0].1.is_idle());
            assert!(!has_landed(BYTES - 1));
        }
    }
}
