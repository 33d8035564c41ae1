//! What dispatch takes and where it writes, and the checks on both.

use crate::abi::{CAST_NONE, Call, DispatchArgs, LAYOUT_PADDED, Ptr, Scales};
use crate::config::check_row_bytes;
use crate::error::require;
use crate::layout::MAX_ROWS;
use crate::memory::{Grid, Hold};
use crate::{Cast, Config, Dtype, Error, Result, Tensor, View, ViewMut};

const ID_TYPES: &[Dtype] = &[Dtype::I32, Dtype::U32, Dtype::I64];
const WORD_TYPES: &[Dtype] = &[Dtype::F32, Dtype::I32, Dtype::U32];
const COUNT_TYPES: &[Dtype] = &[Dtype::I32, Dtype::U32];

/// The rows that a dispatch moves, one for each token.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Payload<'a> {
    rows: View<'a>,
    scales: Option<View<'a>>,
    cast: Option<Cast>,
}

impl<'a> Payload<'a> {
    /// Rows of any type, moved as they are. Their address and length are multiples of 16 bytes.
    pub fn new(rows: impl Into<View<'a>>) -> Self {
        Self {
            rows: rows.into(),
            scales: None,
            cast: None,
        }
    }

    /// Words that travel with each row: `[tokens, words]` of any 4-byte type and any strides.
    pub fn scales(self, scales: impl Into<View<'a>>) -> Self {
        Self {
            scales: Some(scales.into()),
            ..self
        }
    }

    /// Casts BF16 rows on the way. They arrive as bytes, with scales.
    pub fn cast(self, cast: Cast) -> Self {
        Self {
            cast: Some(cast),
            ..self
        }
    }

    /// The tokens, the bytes of a row as it travels, and its scale words.
    pub(super) fn check(&self, config: &Config) -> Result<[usize; 3]> {
        let [tokens, values] = self.rows.shape();
        if tokens > config.max_tokens {
            return Err(Error::TooManyTokens {
                tokens,
                max_tokens: config.max_tokens,
            });
        }
        check_row_bytes("a row", self.rows.grid.row_bytes())?;
        let (row_bytes, words) = match (self.cast, self.scales) {
            (None, None) => (self.rows.grid.row_bytes(), 0),
            (None, Some(scales)) => {
                scales
                    .grid
                    .check("scales", WORD_TYPES, [tokens, scales.shape()[1]])?;
                (self.rows.grid.row_bytes(), scales.shape()[1])
            }
            (Some(cast), scales) => {
                require!(
                    scales.is_none(),
                    "a cast makes its own scales, so none may be given."
                );
                self.rows.grid.check_type("rows to cast", &[Dtype::BF16])?;
                check_row_bytes("a row after the cast", values)?;
                (values, cast.scale_words(values))
            }
        };
        let bytes = words.saturating_mul(4).saturating_add(row_bytes);
        require!(
            bytes <= config.dispatch_bytes,
            "a row and its scales have {bytes} bytes, more than the {} that this exchange was set \
             up for.\nRaise Config::dispatch_bytes on every rank.",
            config.dispatch_bytes
        );
        Ok([tokens, row_bytes, words])
    }

    pub(super) fn fill(&self, args: &mut DispatchArgs, hold: &mut Hold<'a>) -> Result<()> {
        args.rows = hold.read("rows", self.rows, 16)?;
        args.cast = self.cast.map_or(CAST_NONE, |cast| cast as u32);
        if let Some(scales) = self.scales {
            args.scales = strided(hold.read_strided("scales", scales, 4)?, &scales.grid);
        }
        Ok(())
    }

    /// The types in which the rows and the scales arrive.
    pub(super) fn received_types(&self) -> (Dtype, Option<Dtype>) {
        match self.cast {
            None => (self.rows.dtype(), self.scales.map(|scales| scales.dtype())),
            Some(Cast::Fp8Ue8m0) => (Dtype::U8, Some(Dtype::U32)),
            Some(_) => (Dtype::U8, Some(Dtype::F32)),
        }
    }
}

impl<'a> From<View<'a>> for Payload<'a> {
    fn from(rows: View<'a>) -> Self {
        Self::new(rows)
    }
}

impl<'a> From<&'a Tensor> for Payload<'a> {
    fn from(rows: &'a Tensor) -> Self {
        Self::new(rows)
    }
}

/// The router's choices for each token.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Routing<'a> {
    pub(super) ids: View<'a>,
    weights: Option<View<'a>>,
}

impl<'a> Routing<'a> {
    /// Expert ids `[tokens, top_k]` as I32, U32 or I64. All bits set (-1) means no expert.
    pub fn new(ids: impl Into<View<'a>>) -> Self {
        Self {
            ids: ids.into(),
            weights: None,
        }
    }

    /// F32 weights of the same shape. Without them every weight is 1.
    pub fn weights(self, weights: impl Into<View<'a>>) -> Self {
        Self {
            weights: Some(weights.into()),
            ..self
        }
    }

    /// The call's top-k.
    pub(super) fn check(&self, tokens: usize, config: &Config) -> Result<usize> {
        let top_k = self.ids.shape()[1];
        self.ids.grid.check("ids", ID_TYPES, [tokens, top_k])?;
        require!(
            (1..=config.top_k).contains(&top_k),
            "ids: top-k is {top_k}, but this exchange was set up for 1 to {}.",
            config.top_k
        );
        if let Some(weights) = self.weights {
            weights
                .grid
                .check("weights", &[Dtype::F32], [tokens, top_k])?;
        }
        Ok(top_k)
    }

    pub(super) fn fill(&self, args: &mut DispatchArgs, hold: &mut Hold<'a>) -> Result<()> {
        args.ids = hold.read("ids", self.ids, 1)?;
        args.id_type = self.ids.dtype() as u32;
        if let Some(weights) = self.weights {
            args.weights = hold.read("weights", weights, 1)?;
        }
        Ok(())
    }
}

/// Where a dispatch writes what it receives. All but the rows, and their scales if they have any,
/// is optional.
///
/// The tensors may have more rows than the plan. Those are left alone, but for their ids.
#[derive(Debug)]
#[must_use]
pub struct Inbox<'a> {
    rows: ViewMut<'a>,
    scales: Option<ViewMut<'a>>,
    ids: Option<ViewMut<'a>>,
    weights: Option<ViewMut<'a>>,
    counts: Option<ViewMut<'a>>,
    offsets: Option<ViewMut<'a>>,
    loads: Option<ViewMut<'a>>,
    waits: Option<ViewMut<'a>>,
    slab_scales: bool,
    zero_padding: bool,
}

impl<'a> Inbox<'a> {
    /// Rows as long as those that were sent.
    pub fn new(rows: impl Into<ViewMut<'a>>) -> Self {
        let (scales, ids, weights, counts, offsets, loads, waits) = Default::default();
        Self {
            rows: rows.into(),
            scales,
            ids,
            weights,
            counts,
            offsets,
            loads,
            waits,
            slab_scales: false,
            zero_padding: false,
        }
    }

    /// `[rows, words]` of any 4-byte type and any strides.
    pub fn scales(self, scales: impl Into<ViewMut<'a>>) -> Self {
        Self {
            scales: Some(scales.into()),
            slab_scales: false,
            ..self
        }
    }

    /// For [`Layout::Padded`](crate::Layout::Padded): scales that are column-major within each
    /// slab, as DeepGEMM reads them. The shape is `[local experts × words, rows in a slab]`.
    pub fn slab_scales(self, scales: impl Into<ViewMut<'a>>) -> Self {
        Self {
            scales: Some(scales.into()),
            slab_scales: true,
            ..self
        }
    }

    /// For [`Layout::ByRank`](crate::Layout::ByRank): local ids `[rows, top_k]` as I32, U32 or
    /// I64, with -1 in other ranks' slots and in the rows past the plan's.
    pub fn ids(self, ids: impl Into<ViewMut<'a>>) -> Self {
        Self {
            ids: Some(ids.into()),
            ..self
        }
    }

    /// F32 weights: `[rows, top_k]` by rank, with 0 in other ranks' slots, or else `[rows, 1]`.
    pub fn weights(self, weights: impl Into<ViewMut<'a>>) -> Self {
        Self {
            weights: Some(weights.into()),
            ..self
        }
    }

    /// [`Counts::per_expert`](crate::Counts::per_expert) as I32 or U32, in any shape.
    pub fn counts(self, counts: impl Into<ViewMut<'a>>) -> Self {
        Self {
            counts: Some(counts.into()),
            ..self
        }
    }

    /// For the grouped layouts: [`Counts::offsets`](crate::Counts::offsets), likewise.
    pub fn offsets(self, offsets: impl Into<ViewMut<'a>>) -> Self {
        Self {
            offsets: Some(offsets.into()),
            ..self
        }
    }

    /// Running totals to add the counts to, for a load balancer: I32 or U32, which wrap.
    pub fn loads(self, loads: impl Into<ViewMut<'a>>) -> Self {
        Self {
            loads: Some(loads.into()),
            ..self
        }
    }

    /// Running totals, one I64 for each rank, to add the call's longest wait for that rank to, in
    /// nanoseconds. A slow rank stands out in the others' totals.
    pub fn waits(self, waits: impl Into<ViewMut<'a>>) -> Self {
        Self {
            waits: Some(waits.into()),
            ..self
        }
    }

    /// Zeroes the rows, scales and weights that pad each expert.
    pub fn zero_padding(self) -> Self {
        Self {
            zero_padding: true,
            ..self
        }
    }

    pub(super) fn fill<'h>(self, args: &mut DispatchArgs, hold: &mut Hold<'h>) -> Result<()>
    where
        'a: 'h,
    {
        let (plan, rows) = (args.call.plan, self.rows.shape()[0]);
        let (top_k, experts) = (plan.top_k as usize, plan.local_experts as usize);
        let (row_bytes, words) = (self.rows.grid.row_bytes(), args.scale_words as usize);
        require!(
            row_bytes == args.call.row_bytes as usize,
            "received rows: a row has {row_bytes} bytes, but those sent have {}.",
            args.call.row_bytes
        );
        require!(
            rows <= MAX_ROWS,
            "received rows: there are {rows}, and the limit is {MAX_ROWS}."
        );
        args.call.capacity = rows as u32;
        args.out_rows = hold.write("received rows", self.rows, 16)?;
        args.zero_padding = self.zero_padding.into();

        require!(
            self.scales.is_some() || words == 0,
            "each row comes with {words} scale words, so the inbox needs scales."
        );
        if let Some(scales) = self.scales {
            let (name, grid) = ("received scales", scales.grid);
            grid.check_type(name, WORD_TYPES)?;
            args.out_scales = if self.slab_scales {
                require!(
                    plan.layout == LAYOUT_PADDED,
                    "slab scales: only Layout::Padded has slabs."
                );
                grid.check_shape(name, [experts * words, plan.align as usize])?;
                Scales {
                    words: hold.write(name, scales, 4)?,
                    row_stride: 1,
                    column_stride: plan.align.into(),
                    slab_gap: words.saturating_sub(1) as u64 * u64::from(plan.align),
                    slab_rows: plan.align,
                }
            } else {
                grid.check_shape(name, [rows, words])?;
                strided(hold.write_strided(name, scales, 4)?, &grid)
            };
        }
        if let Some(ids) = self.ids {
            require!(
                !plan.grouped(),
                "received ids: only Layout::ByRank has them."
            );
            ids.grid.check("received ids", ID_TYPES, [rows, top_k])?;
            args.out_id_type = ids.grid.dtype as u32;
            args.out_ids = hold.write("received ids", ids, 1)?;
        }
        if let Some(weights) = self.weights {
            let name = "received weights";
            weights.grid.check(
                name,
                &[Dtype::F32],
                [rows, if plan.grouped() { 1 } else { top_k }],
            )?;
            args.out_weights = hold.write(name, weights, 1)?;
        }
        if let Some(counts) = self.counts {
            counts.grid.check_list("counts", COUNT_TYPES, experts)?;
            args.out_counts = hold.write("counts", counts, 1)?;
        }
        if let Some(offsets) = self.offsets {
            require!(plan.grouped(), "offsets: Layout::ByRank has none.");
            offsets
                .grid
                .check_list("offsets", COUNT_TYPES, experts + 1)?;
            args.out_offsets = hold.write("offsets", offsets, 1)?;
        }
        if let Some(loads) = self.loads {
            loads.grid.check_list("loads", COUNT_TYPES, experts)?;
            args.out_loads = hold.write("loads", loads, 1)?;
        }
        fill_waits(self.waits, &mut args.call, hold)
    }
}

pub(super) fn fill_waits<'a: 'h, 'h>(
    waits: Option<ViewMut<'a>>,
    call: &mut Call,
    hold: &mut Hold<'h>,
) -> Result<()> {
    if let Some(waits) = waits {
        let ranks = call.window.ranks as usize;
        waits.grid.check_list("waits", &[Dtype::I64], ranks)?;
        call.waits = hold.write("waits", waits, 1)?;
    }
    Ok(())
}

fn strided(words: Ptr<u32>, grid: &Grid) -> Scales {
    Scales {
        words,
        row_stride: grid.strides[0] as u64,
        column_stride: grid.strides[1] as u64,
        ..Scales::default()
    }
}
