#pragma once

#include <torch/version.h>

/// Whether the torch that is built against is 2.`minor` or later. Only this folder asks.
#define STEPGRAPH_TORCH_SINCE(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

static_assert(STEPGRAPH_TORCH_SINCE(11), "stepgraph needs torch 2.11 or later.");
