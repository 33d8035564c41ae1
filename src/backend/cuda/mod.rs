//! The CUDA back end: launches the kernels that a path has chosen, with as many blocks as have work.

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE;
use cudarc::driver::{CudaContext, CudaStream};
use strum::IntoEnumIterator;

use super::{RelayStep, SendHalf, Work};
use crate::device::Context as _;
use crate::device::kernels::{LoadedKernel, image};
use crate::model::Result;
use crate::model::abi::*;
use crate::path::{self, Copier, Gpu, Kernel, Path, Sms, Variants};

/// One rank's kernels.
pub struct Launcher {
    /// By [`Kernel`], and then by row type or by scales if it has such variants.
    kernels: Vec<Vec<LoadedKernel>>,
    pub gpu: Gpu,
}

impl Launcher {
    pub fn new(context: &CudaContext, sms: Sms, allows_tma: bool) -> Result<Self> {
        let generation = context.compute_capability();
        let cache_bytes = context.attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
        let mut gpu = Gpu {
            generation: generation.doing("asking for the GPU's generation")?.0 as u32,
            allows_tma,
            cache_bytes: cache_bytes.doing("asking for the size of L2")? as u32,
            shared_bytes: 0,
            sms,
        };
        let (module, _) = image::load(context)?;
        let load = |kernel: Kernel| {
            let suffixes: &[_] = match (kernel.variants(), path::copies(Some(gpu)).0) {
                (Variants::One, _) => &[""],
                (Variants::ByCopier, Copier::Tma) => &["_tma"],
                (Variants::ByCopier, _) => &["_plain"],
                (Variants::ByScales, _) => &["", "_bytes"],
                (Variants::ByRowType, _) => &["_bf16", "_f16", "_f32"],
            };
            // NCCL's kernels promise nothing about an early start.
            let may_follow_nccl = matches!(kernel, Kernel::RelayCollect | Kernel::RelayLand);
            let names = suffixes
                .iter()
                .map(|suffix| [kernel.into(), *suffix].concat());
            // SAFETY: loading the module made its context current.
            let load = |name: String| unsafe {
                LoadedKernel::load(context, module, &name, !may_follow_nccl)
            };
            names
                .map(load)
                .collect::<Result<Vec<_>, _>>()
                .doing("loading the kernels")
        };
        let kernels: Vec<_> = Kernel::iter().map(load).collect::<Result<_>>()?;
        let direct = kernels[Kernel::LatencyDispatch as usize].iter();
        gpu.shared_bytes = direct.map(|it| it.shared_bytes).min().unwrap_or(0);
        Ok(Self { kernels, gpu })
    }

    /// # Safety
    /// Every address in `work` must be valid for the sizes there until the kernel has run, and the
    /// steps must come in the order of the protocol, with the arguments that `path` implies.
    pub unsafe fn launch(&self, stream: &CudaStream, path: &Path, work: Work) -> Result<()> {
        use Kernel::*;
        let ((args, window, call), send, receive) = (work.parts(), path.send.0, path.receive.0);
        let (tokens, experts) = call.map_or((0, 0), |it| (it.header.tokens, it.plan.local_experts));
        let all_tokens = window.ranks * window.max_tokens;
        let chunks = window.all_chunks();
        let ranges = tokens.div_ceil(CHUNK).min(COUNT_RANGES);
        // A kernel has work for at most `useful` blocks.
        let launch_with = |kernel: Kernel, variant: u32, useful: u32, args| {
            let loaded = match &self.kernels[kernel as usize][..] {
                [only] => only,
                variants => &variants[variant as usize],
            };
            let sms = match kernel {
                RelayCollect | RelayPost | RelayLand => path.sms.1,
                _ => path.sms.0,
            };
            let to_count = || count_bytes(window.experts, window.ranks);
            let shared_bytes = match kernel {
                Count | RelayLand => to_count(),
                Balance => BALANCE_BYTES,
                Place => place_bytes(experts, window.ranks),
                CountAndPlace => to_count().max(place_bytes(experts, window.ranks)),
                LatencyDispatch => match work {
                    Work::Move(args) => latency_bytes(args, path),
                    _ => 0,
                },
                // TMA goes through shared memory. Loads want all they can get of it for L1.
                MoveCast | MoveBytes if matches!(work, Work::Move(args) if only_casts(args)) => 0,
                MoveCopy | MoveCast | MoveBytes | GiveBackCopy if path.copies.0 == Copier::Tma => {
                    loaded.shared_bytes
                }
                _ => 0,
            };
            let grid = [useful.min(sms).max(1), kernel.threads()];
            // SAFETY: the caller's promise, and the context is current.
            unsafe { loaded.launch(stream, grid, shared_bytes, args) }
        };
        let launch = |kernel, variant, useful| launch_with(kernel, variant, useful, args);
        let launched = stream.context().bind_to_thread().and_then(|()| match work {
            Work::Count(_) => launch(Count, 0, ranges),
            Work::Unpack(_) => launch(Unpack, 0, window.ranks),
            Work::Place(args) if args.call.plan.room == 0 => launch(Place, 0, 1),
            Work::Place(_) => launch(Place, 0, 2 * chunks),
            Work::CountAndPlace(args) if args.call.plan.room == 0 => {
                launch(CountAndPlace, 0, ranges)
            }
            Work::CountAndPlace(_) => launch(CountAndPlace, 0, 2 * chunks),
            Work::Move(args) if args.moves == Moves::Send => launch(
                send,
                args.has_byte_scales().into(),
                if send == LatencyDispatch {
                    args.portions
                } else {
                    tokens
                },
            ),
            // The latency gather's last block also records the plan's sizes.
            Work::Move(args) => launch(receive, args.has_byte_scales().into(), all_tokens + 1),
            Work::WholeCombine(args) => {
                launch(send, args.row_type, all_tokens.max(tokens << path.split))
            }
            Work::GiveBack(args) if send == GiveBackSignalled => {
                launch(send, 0, all_tokens.min(args.signals.sms))
            }
            Work::GiveBack(args) => launch(send, args.row_type, all_tokens),
            Work::Reduce(args) => {
                launch(receive, args.combine.row_type, tokens.max(1) << path.split)
            }
            Work::Control(_) => launch(Control, 0, 1),
            Work::SettleAbsent(_) => launch(SettleAbsent, 0, 1),
            Work::ZeroAbsent(_) => launch(ZeroAbsent, 0, window.max_tokens),
            Work::Round(rows, &relay) => {
                let useful = match relay.step {
                    RoundStep::Send | RoundStep::Receive => all_tokens,
                    RoundStep::Begin if matches!(rows, SendHalf::Dispatch(_)) => all_tokens,
                    RoundStep::Begin | RoundStep::End => 1,
                };
                match rows {
                    SendHalf::Dispatch(&dispatch) => {
                        let args = RoundArgs { dispatch, relay };
                        launch_with(send, 0, useful, (&raw const args).cast())
                    }
                    SendHalf::Combine(&combine) => {
                        let args = ReduceArgs { combine, relay };
                        launch_with(send, combine.row_type, useful, (&raw const args).cast())
                    }
                }
            }
            Work::Balance(_) => launch(Balance, 0, ranges.min(BALANCE_RANGES)),
            Work::Copies(args) => {
                launch(MoveCopies, 0, (args.piece_bytes >> 14).min(1 << 16) as u32)
            }
            Work::Relay(step, args) => {
                let relayed = args.relay.relayed_count;
                let (kernel, useful) = match step {
                    RelayStep::Open => (RelayOpen, 1),
                    RelayStep::Sort => (RelaySort, window.nodes - 1 + relayed),
                    RelayStep::Pack => (RelayPack, tokens),
                    RelayStep::Collect => (RelayCollect, relayed * window.max_tokens),
                    RelayStep::Post => (RelayPost, 1),
                    RelayStep::Land if args.has_round != 0 && args.call.kind() != CALL_COMBINE => {
                        (RelayLand, relayed * window.max_tokens)
                    }
                    RelayStep::Land => (RelayLand, relayed * args.has_routing),
                };
                launch(kernel, args.row_type, useful)
            }
        });
        launched.doing("launching a kernel")
    }
}

fn only_casts(args: &DispatchArgs) -> bool {
    args.moves == Moves::Send && args.cast != CAST_NONE
}

/// The shared memory of a direct rank's dispatch, for the halves that this launch has.
fn latency_bytes(args: &DispatchArgs, path: &Path) -> u32 {
    let (call, window) = (&args.call, &args.call.window);
    let to_send = args.staged_bytes + tally_bytes(window.experts, window.ranks, call.header.tokens);
    match path.receive.0 {
        Kernel::LatencyDispatch => {
            to_send.max(numbering_bytes(call.plan.local_experts, window.ranks))
        }
        _ => to_send,
    }
}
