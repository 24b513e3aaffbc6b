#!/usr/bin/env bash
# A few tests of each thing that only a GPU runs. Run it after `make build`, before a change lands.
set -euo pipefail
cd "$(dirname "$0")/.."

.venv/bin/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("There is no GPU.")'

cpp=(
  'Compile.*gpu' 'State.*gpu' 'Safety.*gpu' 'Check.*gpu' 'GpuMemsets.*' # recording, capture and replay
  'FusedPrograms.*/0_gpu' 'FusedPrograms.*/16_gpu'                      # generated loops and matmuls
  'GpuDraws.*' 'GpuLongRows.*' 'Sorts.*gpu'                             # draws, logits and sorts
  'RandomLayers.*gpu' 'RandomConvolutions.*gpu' 'MaxPools.*gpu'         # joined matmuls, and images
  'RecurrentLayers.*gpu'                                                # LSTM and GRU
  'StagedMatmuls.*gpu' 'GpuStagedKernels.*'                             # Hopper's matmul
  'ShortAttention.*gpu' 'StreamedAttention.*gpu'                        # generated attention
  'DirectLaunches.*gpu' 'HostCopies.*gpu'                               # chains, copies and maxima
  'Matmuls.*gpu' 'GpuMatmulAlgorithms.*' 'Fp8Matmuls.*gpu'              # cuBLASLt
  'Update.*gpu' 'GradientGuards.*gpu'                                   # the optimizers' kernels
  'Collectives.*gpu' 'DataParallel.Matches*gpu' 'Failures.*gpu'         # NCCL and the watchdog
  'ParameterShards.*gpu' 'RanksCommand.VerifiesShardedP*gpu'            # sharded parameters
  'Feeding.*gpu' 'Jobs.*gpu'                                            # step files and streaming
)
python=(
  tests/python/test_{capture,checkpoints,fp8,moved_tensors,numerics,optimizers}.py
  tests/python/following/test_{conditions,followed_ranks,gpu_launches,host_tensors,many_shapes,pure_steps,shared_arena,side_streams,skipped_stretches}.py
)

# cuDNN's convolutions and attention.
verify() { for name in resnet18 gpt-11m; do build/stepgraph verify "configs/$name.yaml" || return; done; }

jobs=$((($(scripts/jobs.sh) + 3) / 4))
pids=()
scripts/shards.sh $((2 * jobs)) "$(IFS=:; echo "${cpp[*]}")" &
pids+=($!)
OMP_NUM_THREADS=1 .venv/bin/python -m pytest --numprocesses $((2 * jobs)) -k cuda "${python[@]}" &
pids+=($!)
verify &
pids+=($!)

failed=0
for pid in "${pids[@]}"; do wait "$pid" || failed=1; done
if ((failed)); then echo "The GPU smoke suite failed, after $SECONDS s." >&2 && exit 1; fi
echo "The GPU smoke suite passed in $SECONDS s."
