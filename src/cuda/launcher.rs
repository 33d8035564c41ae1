//! Which kernel runs each step, and with how many blocks.

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE;
use cudarc::driver::{CudaContext, CudaStream, DriverError};

use super::Context as _;
use super::kernel::Kernel;
use super::overlap::Overlap;
use super::sharing::Sms;
use crate::Result;
use crate::abi::*;

/// One rank's kernels. Arrays are by row type.
pub struct Launcher {
    publish_copy: Kernel,
    publish_cast: Kernel,
    plan_ranges: Kernel,
    plan_rows: Kernel,
    gather: Kernel,
    gather_and_copy: Kernel,
    gather_and_cast: Kernel,
    give_back_copy: Kernel,
    give_back_in_place: Kernel,
    give_back_sum: [Kernel; 3],
    reduce: [Kernel; 3],
    whole_combine: [Kernel; 3],
    latency_publish: Kernel,
    latency_gather: Kernel,
    latency_give_back: [Kernel; 3],
    latency_reduce: [Kernel; 3],
    reduce_apart: [Kernel; 3],
    relay_open: Kernel,
    relay_sort: Kernel,
    relay_pack: Kernel,
    relay_collect: [Kernel; 3],
    relay_land: Kernel,
    muster: Kernel,
    blank: Kernel,
    mask_or_read: Kernel,
    borrow: Kernel,
    excuse: Kernel,
    sms: Sms,
    overlap: Overlap,
}

impl Launcher {
    pub fn new(context: &CudaContext, sms: Sms, bulk_copies: bool) -> Result<Self> {
        let (major, _) = context
            .compute_capability()
            .doing("asking for the GPU's generation")?;
        let cache_bytes = context
            .attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)
            .doing("asking for the size of L2")?;
        let bulk = bulk_copies && major >= 9;
        let (module, _) = super::image::load(context)?;
        let kernel = |name: &str| {
            // SAFETY: loading the module made its context current.
            unsafe { Kernel::load(context, module, name) }.doing("loading the kernels")
        };
        let by_path = |name| kernel(&format!("{name}_{}", if bulk { "bulk" } else { "plain" }));
        let by_type = |name| -> Result<_> {
            let typed = |dtype| kernel(&format!("{name}_{dtype}"));
            Ok([typed("bf16")?, typed("f16")?, typed("f32")?])
        };
        Ok(Self {
            publish_copy: by_path("publish_copy")?,
            publish_cast: by_path("publish_cast")?,
            plan_ranges: kernel("plan_ranges")?,
            plan_rows: kernel("plan_rows")?,
            gather: by_path("gather")?,
            gather_and_copy: kernel("gather_and_copy")?,
            gather_and_cast: kernel("gather_and_cast")?,
            give_back_copy: by_path("give_back_copy")?,
            give_back_in_place: kernel("give_back_in_place")?,
            give_back_sum: by_type("give_back_sum")?,
            reduce: by_type("reduce")?,
            whole_combine: by_type("whole_combine")?,
            latency_publish: by_path("latency_publish")?,
            latency_gather: kernel("latency_gather")?,
            latency_give_back: by_type("latency_give_back")?,
            latency_reduce: by_type("latency_reduce")?,
            reduce_apart: by_type("reduce_apart")?,
            relay_open: kernel("relay_open")?,
            relay_sort: kernel("relay_sort")?,
            relay_pack: kernel("relay_pack")?,
            relay_collect: by_type("relay_collect")?.map(Kernel::starting_late),
            relay_land: kernel("relay_land")?.starting_late(),
            muster: kernel("muster")?,
            blank: kernel("blank")?,
            mask_or_read: kernel("mask_or_read")?,
            borrow: kernel("borrow")?,
            excuse: kernel("excuse")?,
            sms,
            overlap: Overlap {
                bulk_copies: bulk,
                generation: major as u32,
                cache_bytes: cache_bytes as u32 / sms.side_by_side,
            },
        })
    }

    /// # Safety
    /// Every address in `work` must be valid for the sizes there until the kernel has run, and the
    /// steps must come in the order of the protocol. The functions below ask for the same.
    pub unsafe fn launch(&self, stream: &CudaStream, work: Work) -> Result<()> {
        // SAFETY: the caller's promise, and the context is current.
        let launched = stream.context().bind_to_thread().and_then(|()| unsafe {
            match work {
                Work::Publish(args) => self.publish(stream, args),
                Work::Plan(args) => self.plan(stream, args),
                Work::Gather(args) => self.gather(stream, args),
                Work::GiveBack(args) => self.give_back(stream, args),
                Work::Reduce(args) => self.reduce(stream, args),
                Work::Borrow(window) => self.borrow.launch(stream, 1, 0, window),
                Work::Excuse(args) => self.excuse.launch(stream, 1, 0, args),
                Work::ReduceApart(args) => {
                    let CombineArgs { call, row_type, .. } = &args.combine;
                    let blocks = self.blocks(call, call.header.tokens);
                    self.reduce_apart[*row_type as usize].launch(stream, blocks, 0, args)
                }
                Work::Muster(call) => self.muster.launch(stream, 1, 0, call),
                Work::Blank(args) => {
                    let blocks = self.blocks(&args.call, args.call.window.max_tokens);
                    self.blank.launch(stream, blocks, 0, args)
                }
                Work::Mask(args) => self.mask_or_read.launch(stream, 1, 0, args),
                Work::Relay(step, args) => self.relay(stream, step, args),
            }
        });
        launched.doing("launching a kernel")
    }

    unsafe fn publish(&self, stream: &CudaStream, args: &DispatchArgs) -> Result<(), DriverError> {
        let (kernel, shared_bytes) = match args.cast {
            _ if args.call.window.in_latency_mode() => (&self.latency_publish, 0),
            CAST_NONE => self.copying(&self.publish_copy),
            _ => (&self.publish_cast, 0),
        };
        let blocks = self.blocks(&args.call, args.call.header.tokens);
        // SAFETY: the caller's promise.
        unsafe { kernel.launch(stream, blocks, shared_bytes, &self.with_lead(args)) }
    }

    unsafe fn plan(&self, stream: &CudaStream, args: &DispatchArgs) -> Result<(), DriverError> {
        let tallies = 4 * (TALLY_WORDS + args.call.plan.local_experts + 1);
        let blocks = self.blocks(&args.call, all_tokens(&args.call));
        // SAFETY: the caller's promise.
        unsafe {
            self.plan_ranges.launch(stream, blocks, tallies, args)?;
            self.plan_rows.launch(stream, blocks, tallies, args)
        }
    }

    unsafe fn gather(&self, stream: &CudaStream, args: &DispatchArgs) -> Result<(), DriverError> {
        let call = &args.call;
        // The last block keeps the counts.
        let blocks = self.blocks(call, all_tokens(call) + 1);
        // SAFETY: the caller's promise.
        unsafe {
            if args.plans != 0 && plans_while_gathering(args, blocks) {
                let tallies = 4 * (3 * (call.plan.local_experts + 1) + call.window.ranks);
                if tallies <= self.latency_gather.shared_bytes {
                    return self.latency_gather.launch(stream, blocks, tallies, args);
                }
            }
            if args.plans != 0 {
                self.plan(stream, args)?;
            }
            let args = self.with_lead(args);
            let (kernel, shared_bytes) = self.copying(match (args.lead, args.cast) {
                (0, _) => &self.gather,
                (_, CAST_NONE) => &self.gather_and_copy,
                _ => &self.gather_and_cast,
            });
            kernel.launch(stream, blocks, shared_bytes, &args)
        }
    }

    unsafe fn give_back(&self, stream: &CudaStream, args: &CombineArgs) -> Result<(), DriverError> {
        let (call, row_type) = (&args.call, args.row_type as usize);
        let args = &self.overlap.combine(args, self.sms(call).0);
        if args.lead != 0 {
            // The reduce follows at once, and does this step too.
            return Ok(());
        }
        let (kernel, shared_bytes) = if call.window.in_latency_mode() {
            (&self.latency_give_back[row_type], 0)
        } else if args.in_place != 0 {
            (&self.give_back_in_place, 0)
        } else if args.exact != 0 || !call.plan.grouped() {
            self.copying(&self.give_back_copy)
        } else {
            (&self.give_back_sum[row_type], 0)
        };
        // SAFETY: the caller's promise.
        unsafe {
            kernel.launch(
                stream,
                self.blocks(call, all_tokens(call)),
                shared_bytes,
                args,
            )
        }
    }

    unsafe fn reduce(&self, stream: &CudaStream, args: &CombineArgs) -> Result<(), DriverError> {
        let call = &args.call;
        let args = &self.overlap.combine(args, self.sms(call).0);
        let kernels = if args.lead != 0 {
            &self.whole_combine
        } else if call.window.in_latency_mode() {
            &self.latency_reduce
        } else {
            &self.reduce
        };
        let blocks = self.blocks(call, call.header.tokens);
        // SAFETY: the caller's promise.
        unsafe { kernels[args.row_type as usize].launch(stream, blocks, 0, args) }
    }

    unsafe fn relay(
        &self,
        stream: &CudaStream,
        step: RelayStep,
        args: &RelayArgs,
    ) -> Result<(), DriverError> {
        let (call, guests) = (&args.call, args.relay.guest_count);
        let on_lane = |useful: u32| useful.clamp(1, self.sms(call).1);
        let (kernel, blocks) = match step {
            RelayStep::Open => (&self.relay_open, 1),
            RelayStep::Sort => (
                &self.relay_sort,
                self.blocks(call, call.window.nodes - 1 + guests),
            ),
            RelayStep::Pack => (&self.relay_pack, self.blocks(call, call.header.tokens)),
            RelayStep::Collect => (
                &self.relay_collect[args.row_type as usize],
                on_lane(guests * call.window.max_tokens),
            ),
            RelayStep::Land => (&self.relay_land, on_lane(guests)),
        };
        // SAFETY: the caller's promise.
        unsafe { kernel.launch(stream, blocks, 0, args) }
    }

    fn with_lead(&self, args: &DispatchArgs) -> DispatchArgs {
        self.overlap.dispatch(args, self.sms(&args.call).0)
    }

    /// The blocks for a step that has work for at most `useful`.
    fn blocks(&self, call: &Call, useful: u32) -> u32 {
        useful.clamp(1, self.sms(call).0)
    }

    /// The SMs for the caller's stream, and for a relay's lane. In latency mode they take turns.
    fn sms(&self, call: &Call) -> (u32, u32) {
        let third = |sms: u32| (sms / 3).max(1);
        match (self.sms.latency, self.sms.throughput) {
            (sms, _) if call.window.in_latency_mode() => (sms, third(sms)),
            (_, sms) if call.window.nodes > 1 => ((sms - third(sms)).max(1), third(sms)),
            (_, sms) => (sms, 0),
        }
    }

    /// Bulk copies go through shared memory. Loads want as much of it as they can get for L1.
    fn copying<'a>(&self, kernel: &'a Kernel) -> (&'a Kernel, u32) {
        let bulk = self.overlap.bulk_copies;
        (kernel, if bulk { kernel.shared_bytes } else { 0 })
    }
}

fn all_tokens(call: &Call) -> u32 {
    call.window.ranks * call.window.max_tokens
}

/// Whether one pass of the latency gather is likely to do, going by this rank's tokens. It takes any
/// number of tokens, but counts the routing anew for each pass, and knows no offsets to zero by.
fn plans_while_gathering(args: &DispatchArgs, blocks: u32) -> bool {
    let Call {
        window,
        header,
        row_bytes,
        ..
    } = args.call;
    let in_one_pass =
        (blocks - 1) * (THREADS / 32 / row_bytes.div_ceil(SEGMENT_BYTES).next_power_of_two());
    window.in_latency_mode()
        && args.zero_padding == 0
        && window.ranks * header.tokens.max(1) <= in_one_pass
}
