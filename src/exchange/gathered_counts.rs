//! Between nodes, every rank's counts reach every other as the rows of a small dispatch.

use super::plan::PlanLimits;
use super::{Exchange, Inbox, Plan, Routing, Sent};
use crate::backend::Work;
use crate::memory::Tensor;
use crate::model::abi::{BalanceArgs, DispatchArgs, Ptr};
use crate::model::{Dtype, Layout, Mode, Result, require};

/// With latency mode's own share, that dispatch could keep out the relay of another track.
const SMS: u32 = 8;

/// That dispatch's tensors.
pub struct GatheredCounts {
    experts: usize,
    rows: Tensor,
    targets: Tensor,
    received: Tensor,
    plan: Plan,
}

impl Exchange {
    /// Makes them for the present number of experts, unless there are some, and says where they are.
    pub(super) fn make_room_for_counts(&mut self) -> Result<usize> {
        let (experts, device, ranks) = (self.config.experts, &self.device, self.ranks());
        if let Some(index) = self.gathered.iter().position(|it| it.experts == experts) {
            return Ok(index);
        }
        require!(
            !self.device().is_capturing(),
            "between nodes, the first balancing of {experts} experts allocates, so no graph can hold it.\n\
             Make the same call once beforehand."
        );
        let config = self.config.for_counts(ranks);
        let (tokens, words) = (config.max_tokens, config.dispatch_bytes / 4);
        let limits = PlanLimits::new(&config, self.topology(), self.rank());
        let no_experts = vec![-1; tokens * config.top_k];
        let made = GatheredCounts {
            experts,
            rows: Tensor::zeros(device, Dtype::U32, [tokens, words])?,
            targets: Tensor::from_slice(device, &no_experts, [tokens, config.top_k])?,
            received: Tensor::zeros(device, Dtype::U32, [ranks, words])?,
            plan: Plan::new(device, None, limits, Layout::ByExpert { align: 1 })?,
        };
        device.synchronize()?;
        self.gathered.push(made);
        Ok(self.gathered.len() - 1)
    }

    /// Counts, and makes the send half.
    pub(super) fn dispatch_counts(&mut self, mut args: BalanceArgs) -> Result<DispatchArgs> {
        self.prepare(|| {
            require!(
                self.local_experts_range()[0] > 0,
                "between nodes, balancing needs an expert or a spare slot on every rank."
            );
            Ok(())
        })?;
        let mut has_begun = false;
        let sent = self.in_shape_of_counts(args, |exchange, it| {
            (args.rows, args.targets) =
                (Ptr::new(it.rows.address()), Ptr::new(it.targets.address()));
            args.row_words = it.rows.shape()[1] as u32;
            exchange.run_on_node(&args.call, Work::Balance(&args))?;
            has_begun = true;
            exchange.send_dispatch(&it.rows, Routing::new(&it.targets), &mut it.plan)?;
            exchange.sent_dispatch(&it.plan)
        });
        if sent.is_err() && !has_begun {
            self.refuse();
        }
        sent
    }

    /// Makes the receive half, and tells `balance` where the counts are.
    pub(super) fn receive_counts(
        &mut self,
        args: DispatchArgs,
        balance: &mut BalanceArgs,
    ) -> Result<()> {
        self.sent = None;
        self.in_shape_of_counts(*balance, |exchange, it| {
            balance.gathered = Ptr::new(it.received.address());
            balance.row_words = it.rows.shape()[1] as u32;
            let serial = it.plan.serial;
            exchange.sent = Some(Sent::Dispatch { args, serial });
            exchange.receive_dispatch(&it.plan, Inbox::new(&mut it.received))
        })
    }

    /// In latency mode no host waits. The label makes ranks that balance differently find that out.
    fn in_shape_of_counts<T>(
        &mut self,
        args: BalanceArgs,
        half: impl FnOnce(&mut Self, &mut GatheredCounts) -> Result<T>,
    ) -> Result<T> {
        let index = self.make_room_for_counts()?;
        let (config, window) = (self.config.clone(), self.window);
        let before = (self.limits, self.direct_below, self.label, self.sms);
        self.reshape(&config.for_counts(self.ranks()))?;
        self.window.mode = Mode::Latency;
        self.sms = Some(self.sms.map_or(SMS, |sms| sms.min(SMS)));
        self.label ^= args.call.header.shape;
        let mut counts = self.gathered.swap_remove(index);
        let result = half(self, &mut counts);
        self.gathered.push(counts);
        (self.config, self.window) = (config, window);
        (self.limits, self.direct_below, self.label, self.sms) = before;
        result
    }
}
