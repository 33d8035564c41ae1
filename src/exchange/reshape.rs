//! Another shape in the same bytes.

use super::Exchange;
use super::plan::PlanLimits;
use crate::model::{Config, Result, Topology, invalid, require};

impl Exchange {
    /// Gives this track the maxima of `config`: its hidden size, experts, top-k, tokens, row sizes,
    /// [`exact`](Config::exact), late weights, lent bytes and fixed messages. It allocates nothing and
    /// waits for nobody, and every rank must make the same change before the same call.
    ///
    /// There may be fewer experts than at set-up. They then lie in contiguous runs, whatever the
    /// placement. Rows that no longer fit stream, as under [`Config::max_window_bytes`]. Graphs keep
    /// the shape that they were captured in, and a plan serves in any shape that is no smaller than
    /// its own.
    pub fn reshape(&mut self, config: &Config) -> Result<()> {
        self.check_idle()?;
        let shaped = (self.endpoint.config).reshaped(config, self.topology(), self.rank())?;
        if shaped == self.config {
            return Ok(());
        }
        self.window = self.endpoint.offsets.room.reshape(self.window, &shaped)?;
        self.limits = PlanLimits::new(&shaped, self.topology(), self.rank());
        self.direct_below = self.endpoint.direct_below(&self.window);
        (self.config, self.lent) = (shaped, None);
        Ok(())
    }
}

impl Config {
    /// How many tokens at a time a window with these settings would hold in the shape of `config`.
    /// That is 0 if [`Exchange::reshape`] would find no room.
    pub fn tokens_held(&self, config: &Self, topology: &Topology) -> Result<usize> {
        let (offsets, shaped) = (
            self.offsets(topology, 0)?.0,
            self.reshaped(config, topology, 0)?,
        );
        let window = offsets.room.reshape(offsets.tracks[0], &shaped);
        Ok(window.map_or(0, |window| window.ring_tokens as usize))
    }

    /// These settings of set-up, in the shape of `config`.
    fn reshaped(&self, config: &Self, topology: &Topology, rank: usize) -> Result<Self> {
        let shaped = self.with_shape_of(config);
        if shaped != *config {
            let mut fields = shaped.agreed().into_iter().zip(config.agreed());
            if let Some(((field, kept), (_, given))) = fields.find(|(kept, given)| kept != given) {
                return Err(invalid!(
                    "{field} is no part of a shape: it was {kept} at set-up, and is now {given}."
                ));
            }
        }
        shaped.check_on(topology, rank)?;
        require!(
            shaped.experts <= self.experts,
            "this shape has {} experts, and set-up made room for {}.",
            shaped.experts,
            self.experts
        );
        require!(
            shaped.experts == self.experts || self.all_experts(1) == self.experts,
            "with slots for copies, every shape has the {} experts of set-up.",
            self.experts
        );
        let slots = self.max_tokens * self.top_k;
        require!(
            self.fixed_copies == 0 || shaped.max_tokens * shaped.top_k <= slots,
            "with fixed copies, no shape has more tokens × top-k than the {slots} of set-up."
        );
        Ok(shaped)
    }
}
