#!/usr/bin/env bash
# Usage: scripts/fuzz.sh [SECONDS] [TARGET...]
# Builds the targets of fuzz/ into build-fuzz/ and runs one after the other. With 0, only builds.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
  echo "$1" >&2
  exit 1
}

# The sources that are instrumented for each target.
declare -A sources=(
  [arrays]="trainer/formats/array.cpp trainer/formats/npy.cpp trainer/formats/safetensors.cpp
            trainer/formats/tokens.cpp"
  [csv]="trainer/data/csv/*.cpp trainer/data/text_file.cpp trainer/stepfile/syntax/encoding.cpp
         trainer/stepfile/names.cpp"
  [program]="graphs/program/*.cpp graphs/loops/call.cpp"
  [run_files]="trainer/checkpoint/manifest.cpp trainer/report/history.cpp
               trainer/report/metrics.cpp trainer/report/tensorboard.cpp support/checksum.cpp
               support/files.cpp"
  [step_file]="trainer/stepfile/*.cpp trainer/stepfile/syntax/*.cpp"
)
support=(support/error.cpp support/fmt.cpp support/text.cpp)

seconds=300
if [[ ${1:-} =~ ^[0-9]+$ ]]; then
  seconds=$1
  shift
fi
targets=("$@")
(($#)) || mapfile -t targets < <(printf '%s\n' "${!sources[@]}" | sort)
for target in "${targets[@]}"; do
  [[ -v sources[$target] ]] || fail "There is no target $target. Choose from: ${!sources[*]}."
done

clang=${FUZZ_CXX:-$(compgen -c clang++- | sort -V | tail -1 || true)}
clang=$(command -v "${clang:-clang++}") ||
  fail "Found no clang++. Install clang-19 and libclang-rt-19-dev, or set FUZZ_CXX."
torch=$(echo .venv/lib/python*/site-packages/torch)
[[ -d $torch && -d build/include ]] || fail "The headers are missing. Run \`make build\` first."

out=build-fuzz
flags=(-std=c++20 -O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS -Wno-deprecated-declarations
       -Ibuild/include -Iinclude -isystem "$torch/include")
sanitizers=("-fsanitize=fuzzer,address,undefined" -fno-sanitize-recover=all)
# Debian's runtime looks only for the symbolizer of its own version.
if symbolizer=$(command -v llvm-symbolizer); then
  export ASAN_SYMBOLIZER_PATH=${ASAN_SYMBOLIZER_PATH:-$symbolizer}
fi

is_current() {
  local object=$1 input
  [[ -f $object && $object -nt scripts/fuzz.sh ]] || return 1
  for input in $(sed 's/^.*://; s/\\$//' "$object.d"); do
    [[ -f $input && $object -nt $input ]] || return 1
  done
}

# compile SOURCE [FLAG...] adds to `objects`.
compile() {
  local object=$out/objects/$1.o
  objects+=("$object")
  is_current "$object" && return
  echo "Compiling $1"
  mkdir -p "$(dirname "$object")"
  "$clang" "${flags[@]}" -MMD -MF "$object.d" -o "$object" -c "$@"
}

build() {
  local target=$1 objects=() libraries=(-licuuc -licui18n -lisal) source
  for source in "fuzz/$target.cpp" ${sources[$target]}; do compile "$source" "${sanitizers[@]}"; done
  for source in "${support[@]}"; do compile "$source"; done
  if [[ $target == step_file ]]; then
    # The layers' keys come from the library, whose own parser the instrumented one overrides.
    # It is copied so that a build can go on meanwhile.
    cp build/libstepgraph.so "$out/" || fail "Run \`make build\` first."
    libraries+=("-L$out" -lstepgraph -lyaml-cpp "-Wl,-rpath,\$ORIGIN")
  fi
  "$clang" "${sanitizers[@]}" "${objects[@]}" "${libraries[@]}" -o "$out/$target"
}

run() {
  local target=$1 log=$out/$1.log corpus=$out/corpus/$1 options=()
  mkdir -p "$corpus" "$out/findings"
  if [[ $target == step_file ]]; then
    cp configs/*.yaml "$corpus"
    grep -o '"[a-z0-9_]\+"' configs/schema.json | sort -u >"$out/keys.dict"
    options=("-dict=$out/keys.dict")
  fi
  if ! "$out/$target" -max_total_time="$seconds" -max_len=4096 -timeout=10 "${options[@]}" \
    -artifact_prefix="$out/findings/$target-" "$corpus" "fuzz/seeds/$target" 2>"$log"; then
    grep -v '^#[0-9]' "$log" | tail -n 80 >&2
    fail "$target failed, and $log has the whole report. \`$out/$target FILE\` runs one input."
  fi
  echo "$target: $(grep '^Done' "$log")"
}

for target in "${targets[@]}"; do
  build "$target"
  ((seconds == 0)) || run "$target"
done
