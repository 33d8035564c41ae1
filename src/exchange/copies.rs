//! The calls that bring experts' weights to their copies, and the copies' gradients back.

use super::combine_args::ROW_TYPES;
use super::{Exchange, Sent};
use crate::backend::Work;
use crate::memory::{Hold, View, ViewMut};
use crate::model::abi::*;
use crate::model::header::{COPY_CALL, ROW_TYPE};
use crate::model::{DeadRanks, Dtype, MAX_BALANCED, Result, fingerprint, require};
use crate::system::range;

/// What a fetch calls the rows that it sends and receives. A sum has them the other way round.
const NAMES: [&str; 2] = ["the experts", "the spare slots"];
/// Mixed into [`Window::shape`]. These calls use the regions of both dispatch and combine, as the first
/// call in another shape may.
const SHAPE: u32 = 0x5bd1_e995;

impl Exchange {
    /// Fills this rank's spare slots from the experts that `copies` names, as
    /// [`balance`](Self::balance) wrote it. It never waits for the device.
    ///
    /// `experts` has a row for each of the rank's own, and `spare` one for each slot. Rows have any type,
    /// and any multiple of 16 bytes: they pass through the window in as many rounds as that takes. A slot
    /// whose entry is -1 is left alone.
    pub fn fetch_copies<'a>(
        &mut self,
        experts: impl Into<View<'a>>,
        spare: impl Into<ViewMut<'a>>,
        copies: impl Into<View<'a>>,
    ) -> Result<()> {
        let _range = range("fetch_copies");
        self.move_copies(experts.into(), spare.into(), copies.into(), false)
    }

    /// The backward pass of that: adds each spare slot's row to its expert's. Rows are BF16, F16 or F32. An
    /// expert's is summed in f32 with its copies', in order of rank and slot, and rounded once.
    pub fn sum_copies<'a>(
        &mut self,
        spare: impl Into<View<'a>>,
        experts: impl Into<ViewMut<'a>>,
        copies: impl Into<View<'a>>,
    ) -> Result<()> {
        let _range = range("sum_copies");
        self.move_copies(spare.into(), experts.into(), copies.into(), true)
    }

    /// The send half of [`fetch_copies`](Self::fetch_copies), for experts that take one round.
    pub fn send_fetch<'a>(
        &mut self,
        experts: impl Into<View<'a>>,
        copies: impl Into<View<'a>>,
    ) -> Result<()> {
        let (_range, device) = (range("send_fetch"), self.device().clone());
        let mut hold = self.hold(&device);
        let args = self.prepare(|| {
            let args = self.copies_args(experts.into(), copies.into(), false, &mut hold)?;
            require!(
                args.piece_bytes == args.row_bytes,
                "a fetch in halves needs a window that holds whole experts, and this one holds {} of \
                 their {} bytes.\nMake the call whole.",
                args.piece_bytes,
                args.row_bytes
            );
            Ok(args)
        })?;
        self.send_on_node(&args.call, Work::Copies(&args))?;
        self.sent = Some(Sent::Fetch(args));
        Ok(())
    }

    /// Its receive half, with the same `copies`. If an argument is refused, call it again or
    /// [`abandon`](Self::abandon) the call.
    pub fn receive_fetch<'a>(
        &mut self,
        spare: impl Into<ViewMut<'a>>,
        copies: impl Into<View<'a>>,
    ) -> Result<()> {
        let (_range, device) = (range("receive_fetch"), self.device().clone());
        let (mut hold, copies) = (self.hold(&device), copies.into());
        self.check_failure()?;
        let Some(Sent::Fetch(mut args)) = self.sent else {
            return Err(super::nothing_sent("send_fetch"));
        };
        let shape = [self.ranks(), args.spare_slots as usize];
        copies.grid.check("copies", &[Dtype::I32], shape)?;
        args.copies = hold.read("copies", copies, 1)?;
        self.add_target(&mut args, spare.into(), &mut hold)?;
        args.moves = Moves::Receive;
        let received = self.run_on_node(&args.call, Work::Copies(&args));
        self.end_call();
        received
    }

    /// Each round is a call to the steps.
    fn move_copies(&mut self, from: View, to: ViewMut, copies: View, sums: bool) -> Result<()> {
        let device = self.device().clone();
        let mut hold = self.hold(&device);
        let whole = self.prepare(|| {
            let mut args = self.copies_args(from, copies, sums, &mut hold)?;
            self.add_target(&mut args, to, &mut hold).map(|()| args)
        })?;
        let mut starts = (0..whole.row_bytes).step_by(whole.piece_bytes as usize);
        let moved = starts.try_for_each(|start| {
            let mut args = CopiesArgs {
                rows: Ptr::new(whole.rows.0 + start),
                out_rows: Ptr::new(whole.out_rows.0 + start),
                piece_bytes: whole.piece_bytes.min(whole.row_bytes - start),
                ..whole
            };
            self.send_on_node(&args.call, Work::Copies(&args))?;
            args.moves = Moves::Receive;
            self.run_on_node(&args.call, Work::Copies(&args))
        });
        self.end_call();
        moved
    }

    /// Those of the first round's send half.
    fn copies_args<'h>(
        &self,
        from: View<'h>,
        copies: View<'h>,
        sums: bool,
        hold: &mut Hold<'h>,
    ) -> Result<CopiesArgs> {
        let (name, ranks, spare) = (NAMES[usize::from(sums)], self.ranks(), copies.shape()[1]);
        require!(
            self.config.dead_ranks == DeadRanks::Fail,
            "copies of experts cannot be moved with Config::mask_dead_ranks."
        );
        copies.grid.check("copies", &[Dtype::I32], [ranks, spare])?;
        require!(
            spare <= MAX_BALANCED / ranks,
            "copies: there are {ranks} × {spare}, and the limit is {MAX_BALANCED}."
        );
        let (row_bytes, dtype) = (from.grid.row_bytes(), from.dtype());
        require!(
            row_bytes > 0 && row_bytes.is_multiple_of(16),
            "{name}: a row has {row_bytes} bytes, but must have a positive multiple of 16 bytes."
        );
        let rows = [self.own_experts(), spare][usize::from(sums)];
        let types = if sums { ROW_TYPES } else { &[dtype] };
        from.grid.check(name, types, [rows, from.shape()[1]])?;

        let most_experts = self.local_experts_range()[1] - self.config.spare_slots;
        let places = if sums {
            spare
        } else {
            most_experts.min(ranks * spare)
        };
        let room = self.endpoint.offsets.room.scratch_bytes(&self.window);
        require!(
            room >= 16 * places,
            "the window has {room} bytes for pieces of {places} experts, and needs 16 for each."
        );
        let options = COPY_CALL.of(1 + u32::from(sums)) | ROW_TYPE.of(dtype as u32);
        let mut call = self.call_on_node(self.to_fill(PlanParts::default(), 0), options, 0);
        call.window.shape ^= SHAPE;
        call.header.shape = fingerprint(&[row_bytes, spare]);
        Ok(CopiesArgs {
            call,
            copies: hold.read("copies", copies, 1)?,
            rows: hold.read(name, from, 16)?,
            row_bytes: row_bytes as u64,
            piece_bytes: row_bytes.min(room / places.max(1) / 16 * 16) as u64,
            experts: self.config.experts as u32,
            spare_slots: spare as u32,
            by_entry: (places < most_experts).into(),
            sums: sums.into(),
            row_type: dtype as u32,
            ..CopiesArgs::default()
        })
    }

    fn add_target<'h, 'a: 'h>(
        &self,
        args: &mut CopiesArgs,
        to: ViewMut<'a>,
        hold: &mut Hold<'h>,
    ) -> Result<()> {
        let (name, rows) = match args.sums {
            0 => (NAMES[1], args.spare_slots as usize),
            _ => (NAMES[0], self.own_experts()),
        };
        require!(
            to.grid.dtype as u32 == args.row_type,
            "{name}: the type is {:?}, but the rows that are sent have another.",
            to.grid.dtype
        );
        let columns = args.row_bytes as usize / to.grid.dtype.size();
        to.grid.check_shape(name, [rows, columns])?;
        args.out_rows = hold.write(name, to, 16)?;
        Ok(())
    }

    fn own_experts(&self) -> usize {
        self.local_experts() - self.config.spare_slots
    }
}
