//! The checks, and the list of them.

mod balancing;
mod casts;
mod comparisons;
mod copies;
mod failures;
mod gradients;
mod graphs;
mod late_weights;
mod masking;
mod nodes;
mod options;
mod overlap;
mod packets;
mod paths;
mod placements;
mod planning;
mod plans;
mod refusals;
mod requirement;
mod reshaping;
mod rings;
mod routing;
mod setup;
mod shapes;
mod signals;
mod soak;
mod statistics;
mod timing;
mod turns;

use crate::suite::rig::Rig;
pub use requirement::Requirement;

pub type Run = fn(&Rig) -> anyhow::Result<()>;

pub struct Check {
    pub name: &'static str,
    pub needs: &'static [Requirement],
    pub run: Run,
}

/// Gives the macro `$then` every check, under what it needs and the places where it is a test.
#[doc(hidden)]
#[macro_export]
macro_rules! __list_checks {
    ($then:ident) => {
        $then! {
            [] [on_one_node on_nodes] {
                comparisons::another_rounds_results_do_not_pass,
                options::every_payload_arrives_in_every_layout,
                options::every_combine_option_gives_the_reference_bits,
                late_weights::late_weights_serve_repeated_and_dropped_slots_in_calls_of_any_length,
                options::the_placement_may_change_between_calls,
                options::calls_may_be_queued_back_to_back,
                shapes::odd_shapes_and_rank_counts_work,
                shapes::rows_may_have_from_16_bytes_to_128_kib,
                shapes::token_counts_may_straddle_chunks,
                routing::a_rank_with_no_tokens_and_null_pointers_still_receives,
                routing::nothing_is_dropped_when_all_tokens_pick_the_same_experts,
                routing::a_repeated_id_gives_one_row_with_the_weights_summed,
                routing::a_token_with_no_expert_gives_zeros_or_its_bias,
                routing::a_bad_id_is_reported_and_treated_as_no_expert,
                routing::nan_and_infinity_stay_in_their_own_token,
                routing::a_token_gives_the_same_bits_among_other_neighbours,
                plans::a_plan_sends_other_rows_the_same_way,
                plans::a_plan_serves_after_100_other_calls,
                plans::a_plan_may_be_filled_again,
                plans::a_dispatch_may_keep_a_copy_of_its_ids,
                plans::a_plan_says_where_each_row_came_from,
                planning::a_count_by_itself_agrees_with_the_placement,
                refusals::a_second_send_is_refused_until_the_first_is_received,
                setup::settings_past_a_limit_are_refused_with_the_limit,
                timing::rows_that_change_on_each_of_1000_calls_are_never_stale,
                timing::epochs_may_pass_32_bits,
                graphs::a_plan_of_one_mode_serves_the_other,
                statistics::each_experts_rows_add_up_over_calls,
                statistics::the_ends_of_ranks_and_experts_follow_the_counts,
                statistics::scales_may_be_column_major_within_each_slab,
            }
            [Requirement::OwnExchanges] [on_one_node on_nodes] {
                casts::block_scaled_casts_give_the_reference_bits_of_any_value,
                casts::scales_of_one_byte_may_lie_in_tiles,
                gradients::a_weighted_combines_gradients_have_the_reference_bits,
                gradients::a_wrong_reversal_is_refused_with_its_cause,
                signals::a_combine_waits_only_for_the_signals_of_real_rows,
                signals::wrong_signals_are_refused_with_their_cause,
                comparisons::a_flipped_bit_is_caught_and_located,
                shapes::one_rank_may_hold_8192_experts,
                shapes::ranks_may_use_different_numbers_of_sms,
                plans::a_plan_serves_a_later_and_larger_exchange,
                placements::a_placement_holds_on_tracks_taken_before_and_after,
                late_weights::late_weights_are_refused_without_room_or_notice,
                refusals::a_wrong_dispatch_is_refused_with_its_cause,
                refusals::a_wrong_combine_is_refused_with_its_cause,
                setup::ranks_that_disagree_are_all_told_the_field,
            }
            [Requirement::Together] [on_one_node on_nodes] {
                planning::a_plan_call_and_a_redispatch_give_what_a_dispatch_does,
                planning::a_plan_may_be_made_several_calls_early,
                planning::ranks_with_few_tokens_and_with_many_share_a_call,
                planning::a_plan_call_that_only_some_ranks_make_is_an_error_on_all,
                planning::too_small_a_plan_is_an_error_and_is_not_overrun,
                planning::a_dispatch_that_is_given_up_after_its_counts_takes_its_turn,
                timing::random_delays_change_no_bits,
                paths::ranks_with_different_tunings_give_the_same_bits,
                timing::a_rank_that_receives_nothing_cannot_run_ahead,
                timing::two_tracks_may_run_in_a_different_order_on_each_rank,
                timing::a_late_rank_is_waited_for,
                timing::the_timeout_may_change_between_calls,
                soak::a_soak_of_small_calls_spoils_no_value,
                graphs::a_graph_of_three_calls_replays_with_new_routing,
                graphs::graphs_of_different_token_counts_share_a_window,
                graphs::ranks_may_replay_different_graphs,
                graphs::calls_of_either_mode_may_come_between_replays,
                placements::a_graph_follows_a_new_placement_only_with_the_same_counts,
                turns::a_call_that_fails_on_one_rank_is_never_paired_with_its_next,
                turns::a_call_that_fails_on_every_rank_spoils_nothing,
                turns::failures_of_different_calls_do_not_make_up_for_each_other,
                failures::one_token_too_many_is_an_error_on_every_rank,
                failures::ranks_that_make_different_calls_are_all_told,
                failures::too_small_an_inbox_is_an_error_and_is_not_overrun,
                failures::a_rank_that_stops_is_named_after_one_timeout,
                failures::a_rank_that_has_left_is_named_at_once,
                failures::ranks_may_drop_their_exchange_at_any_time_or_never,
                reshaping::reserved_bytes_serve_a_shape_of_any_size_with_or_without_masking,
                reshaping::ranks_in_different_shapes_are_all_told,
                reshaping::a_shape_that_does_not_fit_is_refused_and_changes_nothing,
                rings::any_call_streams_between_ranks_of_any_tokens_and_speed,
                rings::all_tokens_may_stream_to_one_rank_or_to_none,
                rings::an_old_plan_streams_through_a_later_window,
                rings::a_rank_that_stops_in_mid_stream_is_named_by_all,
                reshaping::a_window_takes_one_shape_after_another,
                reshaping::a_graph_keeps_the_shape_that_it_was_captured_in,
            }
            [Requirement::Together, Requirement::Masking] [on_one_node] {
                masking::a_late_rank_is_masked_and_spoils_nothing_when_it_wakes,
                masking::a_rank_may_be_masked_by_hand_and_unmasked,
                masking::a_rank_that_has_left_is_masked_at_once,
                graphs::a_graph_replays_without_a_masked_rank_and_then_with_it,
            }
            [] [on_one_node on_nodes] {
                balancing::fixed_copies_share_their_experts_rows,
                balancing::a_balanced_round_gives_the_reference_bits,
            }
            [Requirement::Together, Requirement::OwnExchanges] [on_one_node on_nodes] {
                balancing::a_graph_follows_new_copies,
                balancing::blocks_and_the_order_of_rows_are_as_asked,
                balancing::a_bad_id_names_no_copy,
                balancing::what_cannot_be_balanced_is_refused_with_its_cause,
                copies::experts_of_any_size_reach_their_copies_and_their_gradients_return,
                copies::a_wrong_fetch_or_sum_is_refused_with_its_cause,
                copies::ranks_that_differ_over_copies_are_all_told,
            }
            [Requirement::SeveralNodes, Requirement::OwnExchanges] [on_nodes] {
                copies::a_node_that_skips_a_fetch_is_out_of_step,
            }
            [Requirement::OneNode] [on_one_node] {
                setup::a_window_too_large_for_memory_says_what_it_wanted,
            }
            [Requirement::Together, Requirement::OneNode] [on_one_node] {
                statistics::the_time_waited_points_at_the_slow_rank,
                paths::each_kind_of_call_takes_its_path,
                overlap::rows_published_while_gathering_reach_ranks_of_any_speed,
                overlap::rows_given_back_while_summing_reach_ranks_of_any_speed,
                overlap::a_rank_that_misses_a_long_combine_is_named,
                packets::ranks_on_either_side_of_the_limit_for_packets_share_a_call,
                packets::rows_of_any_bits_travel_unchanged,
                planning::a_plan_call_goes_without_a_masked_rank,
                rings::long_rows_stream_through_a_large_ring,
                rings::what_cannot_stream_is_refused_with_the_bytes_that_would_do,
                signals::a_signal_that_never_comes_is_named_on_every_rank,
                failures::too_few_rows_for_a_combine_are_an_error_on_every_rank,
                timing::a_lent_region_is_not_rewritten_under_a_slow_reader,
                masking::a_wrong_use_of_the_mask_is_refused_with_its_cause,
            }
            [Requirement::SeveralNodes] [on_nodes] {
                nodes::what_nodes_cannot_do_is_refused_with_its_cause,
                nodes::fixed_messages_take_their_size_from_the_shape,
                nodes::what_cannot_stream_between_nodes_is_refused_with_its_cause,
            }
        }
    };
}
pub use __list_checks as list_checks;

macro_rules! table {
    ($($needs:tt $places:tt { $($module:ident::$name:ident,)* })*) => {
        &[$($(Check { name: stringify!($name), needs: &$needs, run: $module::$name },)*)*]
    };
}

pub const CHECKS: &[Check] = list_checks!(table);
