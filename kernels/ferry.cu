// Every kernel, as one translation unit. None includes a toolkit header, so NVRTC can compile it.
// "abi.cuh" is made from src/abi.rs.

#include "control.cuh"
#include "gather.cuh"
#include "give_back.cuh"
#include "latency_combine.cuh"
#include "latency_gather.cuh"
#include "latency_publish.cuh"
#include "mask.cuh"
#include "plan.cuh"
#include "publish.cuh"
#include "reduce.cuh"
#include "reduce_apart.cuh"
#include "relay_move.cuh"
#include "relay_sort.cuh"
#include "whole_combine.cuh"
