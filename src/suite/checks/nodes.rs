//! What is different when the ranks are on several nodes.

use anyhow::{Result, ensure};
use ferry_ep::{Combine, Exchange};

use crate::suite::rig::{Calls, Rig, RoundTrip, refused, run_rounds, set_up, smallest_cap};

pub fn what_nodes_cannot_do_is_refused_with_its_cause(rig: &Rig) -> Result<()> {
    let rounds = rig.build([rig.round(0)])?;
    let (config, spec) = (rig.config(&rounds), &rounds[0].spec);
    rig.launch(|rank| {
        if !rig.can_mask() {
            refused(
                set_up(rank, &config.clone().mask_dead_ranks(true)),
                &["mask", "node"],
            )?;
        }
        let mut exchange = set_up(rank, &config)?;
        let mut trip = RoundTrip::new(rank, &exchange, &rounds[0], Calls::Whole)?;
        trip.dispatch(&mut exchange)?;
        refused(exchange.lend(spec.dtype, [0, spec.shape.hidden]), &["node"])?;
        refused(exchange.combine(Combine::in_place(), &trip.plan), &["lend"])?;
        refused(
            exchange.combine(trip.outputs.combine().exact(), &trip.plan),
            &["Config::exact"],
        )?;
        rank.barrier()?;
        trip.combine(&mut exchange)?;
        trip.check(&mut exchange)?;
        rank.barrier()
    })
}

pub fn fixed_messages_take_their_size_from_the_shape(rig: &Rig) -> Result<()> {
    let rounds = rig.build([rig.round(0)])?;
    let small = rig.config(&rounds).fixed_messages(true);
    rig.launch(|rank| {
        let sent = |exchange: &mut Exchange| -> Result<u64> {
            let before = exchange.network_bytes();
            run_rounds(rank, exchange, &rounds)?;
            Ok(exchange.network_bytes() - before)
        };
        let mut large = set_up(rank, &rig.config_for_any_round(500, true))?;
        large.reshape(&small)?;
        let bytes = [sent(&mut large)?, sent(&mut set_up(rank, &small)?)?];
        ensure!(bytes[0] == bytes[1], "{bytes:?} bytes");
        rank.barrier()
    })
}

pub fn what_cannot_stream_between_nodes_is_refused_with_its_cause(rig: &Rig) -> Result<()> {
    let rounds = rig.build([rig.round(0).with(|spec| spec.max_tokens = 100)])?;
    let whole = rig.config(&rounds);
    rig.launch(|rank| {
        let least = smallest_cap(&whole, rank.group.topology());
        let capped = |bytes| set_up(rank, &whole.clone().max_window_bytes(bytes));
        refused(capped(least - 1), &["max_window_bytes", &least.to_string()])?;
        let (mut streaming, mut holding) = (capped(least)?, set_up(rank, &whole)?);
        let mut trip = RoundTrip::new(rank, &streaming, &rounds[0], Calls::Whole)?;
        trip.dispatch(&mut streaming)?;
        refused(
            streaming.send_combine(trip.outputs.combine(), &trip.plan),
            &["halves"],
        )?;
        for exchange in [&mut holding, &mut streaming] {
            trip.combine(exchange)?;
            trip.check(exchange)?;
        }
        rank.barrier()
    })
}
