//! The calls that choose which copy of an expert serves each row.

use super::dispatch_args::ID_TYPES;
use super::{Exchange, Sent};
use crate::backend::Work;
use crate::memory::{Hold, Tensor, View, ViewMut};
use crate::model::abi::*;
use crate::model::{Dtype, MAX_ROWS, MAX_TOP_K, Result, check_alignment, fingerprint, require};
use crate::system::range;

const CHOSEN: &str = "the balanced ids";

/// The router's choices for [`Exchange::balance`], and how to even them out. Ranks must agree on all
/// but the ids.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Balance<'a> {
    ids: View<'a>,
    align: usize,
    in_order: bool,
    spare_slots: Option<usize>,
}

impl<'a> Balance<'a> {
    /// Expert ids, as for [`Routing::new`](crate::Routing::new).
    pub fn new(ids: impl Into<View<'a>>) -> Self {
        Self {
            ids: ids.into(),
            align: 1,
            in_order: false,
            spare_slots: None,
        }
    }

    /// Counts each expert's load in blocks of so many rows. A copy takes whole blocks, so none is added.
    pub fn align(self, align: usize) -> Self {
        Self { align, ..self }
    }

    /// An expert's rows, in order of source rank and token, go to ascending ranks. By default a rank
    /// that holds the expert serves its own rows first.
    pub fn in_order(mut self) -> Self {
        self.in_order = true;
        self
    }

    /// For an exchange that has none, and a caller that numbers the slots for its dispatch by itself.
    pub fn spare_slots(mut self, spare_slots: usize) -> Self {
        self.spare_slots = Some(spare_slots);
        self
    }
}

impl<'a> From<&'a Tensor> for Balance<'a> {
    fn from(ids: &'a Tensor) -> Self {
        Self::new(ids)
    }
}

impl Exchange {
    /// Evens out one batch's rows among the ranks of each node, by giving busy experts copies in the
    /// [`spare_slots`](crate::Config::spare_slots) of others. It never waits for the device.
    ///
    /// `ids` has the shape of the router's, and gets those to dispatch: spare slot `q` of rank `r` is
    /// `experts + r × spare_slots + q`. `copies` is I32 `[ranks, spare_slots]`, and gets each slot's
    /// expert or -1, for [`fetch_copies`](Self::fetch_copies). It is the same on every rank.
    pub fn balance<'a>(
        &mut self,
        balance: impl Into<Balance<'a>>,
        ids: ViewMut,
        copies: ViewMut,
    ) -> Result<()> {
        let (_range, device) = (range("balance"), self.device().clone());
        let mut hold = self.hold(&device);
        let args = self.prepare(|| {
            self.take_bad_id()?;
            self.balance_args(balance.into(), Some((ids, copies)), &mut hold)
        })?;
        self.send_counts(args)?;
        self.assign(args)
    }

    /// The send half of [`balance`](Self::balance), which a window of any size takes.
    pub fn send_balance<'a>(&mut self, balance: impl Into<Balance<'a>>) -> Result<()> {
        let (_range, device) = (range("send_balance"), self.device().clone());
        let mut hold = self.hold(&device);
        let args = self.prepare(|| {
            self.take_bad_id()?;
            self.balance_args(balance.into(), None, &mut hold)
        })?;
        self.send_counts(args)
    }

    /// Its receive half, with the same `balance`. If an argument is refused, call it again or
    /// [`abandon`](Self::abandon) the call.
    pub fn receive_balance<'a>(
        &mut self,
        balance: impl Into<Balance<'a>>,
        ids: ViewMut,
        copies: ViewMut,
    ) -> Result<()> {
        let (_range, device) = (range("receive_balance"), self.device().clone());
        let mut hold = self.hold(&device);
        self.check_failure()?;
        let args = self.balance_args(balance.into(), Some((ids, copies)), &mut hold)?;
        self.assign(args)
    }

    /// Where there is room for fixed copies, a new plan is made from ids that name those.
    pub(super) fn spread_over_copies(&self, args: &mut DispatchArgs) -> Result<()> {
        if self.config.fixed_copies == 0 {
            return Ok(());
        }
        let after_table = 4 * self.endpoint.offsets.table_words as u64;
        let spread = BalanceArgs {
            call: args.call,
            ids: args.ids,
            copied_ids: std::mem::take(&mut args.copied_ids),
            out_ids: Ptr::new(self.window.local.placement.0 + after_table),
            id_type: args.id_type,
            out_id_type: TYPE_I32,
            experts: self.config.experts as u32,
            step: BalanceStep::Spread,
            ..BalanceArgs::default()
        };
        (args.ids, args.id_type) = (spread.out_ids, TYPE_I32);
        self.run_on_node(&spread.call, Work::Balance(&spread))
    }

    fn balance_args<'h, 'a: 'h, 'b: 'h, 'c: 'h>(
        &self,
        balance: Balance<'a>,
        results: Option<(ViewMut<'b>, ViewMut<'c>)>,
        hold: &mut Hold<'h>,
    ) -> Result<BalanceArgs> {
        let (config, ranks, Balance { align, ids, .. }) = (&self.config, self.ranks(), balance);
        let (spare, [tokens, top_k]) = (
            balance.spare_slots.unwrap_or(config.spare_slots),
            ids.shape(),
        );
        require!(
            [0, spare].contains(&config.spare_slots),
            "the call has {spare} spare slots, and Config::spare_slots is {}.",
            config.spare_slots
        );
        config.check_balancing(spare, ranks)?;
        check_alignment(align)?;
        ids.grid.check_type("ids", ID_TYPES)?;
        require!(
            (1..=MAX_TOP_K).contains(&top_k) && tokens <= MAX_ROWS / ranks / top_k,
            "ids: there are {tokens} × {top_k}, and ferry takes top-1 to top-{MAX_TOP_K} and \
             {MAX_ROWS} on all ranks together."
        );
        let parts = self.to_fill(PlanParts::default(), top_k);
        let mut args = BalanceArgs {
            call: self.call_on_node(parts, 0, tokens),
            ids: hold.read("ids", ids, 1)?,
            id_type: ids.dtype() as u32,
            experts: config.experts as u32,
            spare_slots: spare as u32,
            align: align as u32,
            cost: config.copy_cost.div_ceil(align).clamp(1, MAX_ROWS) as u32,
            in_order: balance.in_order.into(),
            ..BalanceArgs::default()
        };
        args.call.header.shape = fingerprint(&[args.spare_slots, args.align, args.in_order]);
        if let Some((chosen, copies)) = results {
            chosen.grid.check(CHOSEN, ID_TYPES, ids.shape())?;
            copies.grid.check("copies", &[Dtype::I32], [ranks, spare])?;
            let chosen_type = chosen.grid.dtype;
            args.out_id_type = chosen_type as u32;
            args.out_ids = hold.write(CHOSEN, chosen, 1)?;
            let bytes = |id_type: Dtype| id_type.bytes([tokens, top_k]) as u64;
            require!(
                args.ids.0 + bytes(ids.dtype()) <= args.out_ids.0
                    || args.out_ids.0 + bytes(chosen_type) <= args.ids.0,
                "{CHOSEN} overlap the ids. Give them a tensor of their own."
            );
            args.out_copies = hold.write("copies", copies, 1)?;
        }
        Ok(args)
    }

    fn send_counts(&mut self, mut args: BalanceArgs) -> Result<()> {
        args.out_ids = Ptr::default();
        let dispatch = match self.window.nodes {
            1 => self
                .send_on_node(&args.call, Work::Balance(&args))
                .map(|()| None)?,
            _ => Some(self.dispatch_counts(args)?),
        };
        let header = args.call.header;
        self.sent = Some(Sent::Balance { header, dispatch });
        Ok(())
    }

    fn assign(&mut self, mut args: BalanceArgs) -> Result<()> {
        let Some(Sent::Balance { header, dispatch }) = self.sent else {
            return Err(super::nothing_sent("send_balance"));
        };
        require!(
            header.words() == args.call.header.words(),
            "the ids have another shape, or the options differ from those of send_balance."
        );
        if let Some(dispatch) = dispatch {
            self.receive_counts(dispatch, &mut args)?;
        }
        args.step = BalanceStep::Assign;
        let assigned = self.run_on_node(&args.call, Work::Balance(&args));
        self.end_call();
        assigned
    }
}
