// The passes that turn ATen calls into few kernels, in the order in which they run. docs/fusion.md
// says what each is for. Where a pass takes `keep_scopes`, it then joins no work of two scopes.
#pragma once

#include "stepgraph/graphs/passes/pass.h"

namespace stepgraph {

/// Gives a convolution's bias, and each of its gradients, a call of its own.
Program split_convolutions(Program program);

/// Lays out the temporaries round 16-bit convolutions with their channels last. Without
/// `loops_follow`, group norm stays ATen's, and so keeps its layout.
Program put_channels_last(Program program, bool loops_follow = false);

/// Hands matmuls to cuBLASLt, with their bias and ReLU.
Program form_matmuls(Program program, bool keep_scopes);

/// Multiplies zero-padded copies of 16-bit matrices whose rows would not be aligned.
Program pad_matmuls(Program program);

/// Lets the calls that make a temporary write it where it would be copied to.
Program elide_copies(Program program);

/// Computes a value again in each loop that loads it, where that moves no more memory.
Program recompute_values(Program program, bool keep_scopes);

/// Hands 16-bit gradients to the clipping and the update as they are.
Program fold_gradient_casts(Program program);

/// Lets the update write the 16-bit weights of the next step. Their buffers become outside ones,
/// which the caller has to bind and fill.
Program keep_weight_casts(Program program);

/// Merges loops over the same elements.
Program fuse_loops(Program program, bool keep_scopes);

/// Updates the rows of embedding tables that a step does not look up beside that step's other work.
Program split_table_updates(Program program);

/// Lets a loop write its result over a large input that nothing else reads.
Program write_in_place(Program program);

/// Launches small loops of one kind that wait for the same calls together.
Program batch_loops(Program program, bool keep_scopes);

/// Splits an update that nothing can call off, and moves each part up to its gradients.
Program update_early(Program program);

}  // namespace stepgraph
