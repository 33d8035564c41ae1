// The start of a call between nodes: what goes into each message, and where.
#pragma once

#include "dispatch/routing.cuh"
#include "network/relay_list.cuh"

KERNEL relay_open(ARGS RelayArgs args) {
  const Header& header = args.call.header;
  Link link(args.call.window, false);
  if (threadIdx.x != 0) return;
  args.relay.state->epoch = link.epoch();
  Status* status = args.call.window.status;
  store_relaxed(&status->refusals, link.epoch() << 32 | link.state().refusals);
  store_relaxed(&status->form, link.epoch() << 32 | header.form);
  store_relaxed(&status->shape, link.epoch() << 32 | header.shape);
  store_relaxed(&status->window_shape, link.epoch() << 32 | args.call.window.shape);
  store_relaxed(&status->begun, link.epoch());
}

// The bits of the late weight of the row that `route` names: the sum over the token's slots that
// name it and have not been dropped.
INLINE u32 late_weight(const RelayArgs& args, u32 token, Route route) {
  const PlanParts& plan = args.call.plan;
  f32 sum = -0.0f;
  bool counts = false;
#pragma unroll 1
  for (u32 entry = token * plan.top_k; entry < (token + 1) * plan.top_k; ++entry) {
    if (Route{plan.routes[entry]}.expert() != route.expert()) continue;
    if (args.id_signs && args.id_signs[entry * args.id_words] < 0) continue;
    sum += args.weights[entry], counts = true;
  }
  return counts ? min(__float_as_uint(sum), NO_WEIGHT - 1) : NO_WEIGHT;
}

// Sorts this rank's own tokens for one other node, and writes the routing message to the relay
// there.
INLINE void sort_own(const Link& link, const RelayArgs& args, u32 message, bool ok) {
  const Window& window = link.window;
  const PlanParts& plan = args.call.plan;
  bool fresh = is_fresh(args.call);
  Routing own = Routing::held(window, window.own);
  const u32* routes = fresh ? own.routes : plan.routes;
  RoutingMessage sent(args, message);
  u32 node = message + (message >= args.relay.node), tokens = ok ? args.call.header.tokens : 0;
  list_message(link, args, message, routes, tokens, node, [&](u32 token, u32 there) {
    for (u32 slot = 0, entry = token * plan.top_k; slot < plan.top_k; ++slot, ++entry) {
      if (fresh) {
        sent.routes[entry] = there >> slot & 1 ? routes[entry] : ROUTE_NONE;
        sent.weights[entry] = own.weights()[entry];
      } else if (args.weighs && there >> slot & 1) {
        sent.weights[entry] = __uint_as_float(late_weight(args, token, {routes[entry]}));
      }
    }
  });
  if (threadIdx.x != 0) return;
  Header header = link.own_header(args.call);
  header.tokens = tokens, header.plan = mixed_with_epoch(header.plan, link.epoch());
  *sent.head = {load_relaxed(link.own<u64>(window.shared.failure)), header};
}

// Lists the rows of a relayed rank, and keeps its routes where the side stream may read them.
INLINE void sort_relayed(const Link& link, const RelayArgs& args, u32 message, bool ok) {
  const PlanParts& plan = args.call.plan;
  u32 source = message - (link.window.nodes - 1);
  u32 tokens = ok ? plan.tokens[args.relay.relayed[source]] : 0;
  const u32* routes = plan.routes + (1 + source) * plan.stride;
  u32* kept = RoutingMessage(args, message).routes;
  list_message(link, args, message, routes, tokens, args.relay.node, [&](u32 token, u32 there) {
    for (u32 slot = 0; there && link.combining && slot < plan.top_k; ++slot)
      kept[token * plan.top_k + slot] = routes[token * plan.top_k + slot];
  });
}

KERNEL relay_sort(ARGS RelayArgs args) {
  Link link(args);
  // After a failure the routing may hold anything, and then the messages are empty.
  bool fresh = is_fresh(args.call), has_plan = fresh || args.call.plan.head->id != 0;
  bool ok = __syncthreads_and(healthy(link.window) && has_plan);
  // The relayed ranks of a new plan are listed as their routing lands.
  u32 others = link.window.nodes - 1, messages = others + (fresh ? 0 : args.relay.relayed_count);
  for (u32 message = blockIdx.x; message < messages; message += gridDim.x)
    message < others ? sort_own(link, args, message, ok) : sort_relayed(link, args, message, ok);
}
