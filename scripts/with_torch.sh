#!/usr/bin/env bash
# Runs make against another torch, in a copy of the working tree with its own .venv and build.
#
#   scripts/with_torch.sh VERSION TARGET...
set -euo pipefail
cd "$(dirname "$0")/.."

version=$1
[[ $version =~ ^[0-9]+\.[0-9]+\.[0-9]+$ ]] || { echo "Give TORCH in full, as in TORCH=2.16.0." >&2 && exit 2; }
copy=.cache/torch-$version
mkdir -p "$copy"
# A changed file gets the present time, since the copy may have been built after the change.
rsync --recursive --links --perms --checksum --delete --exclude .git --exclude-from .gitignore ./ "$copy"
[[ ! -d data ]] || ln -sfn "$PWD/data" "$copy/data"
# pip then finds the torchvision and the CUDA headers that go with this torch.
sed -i -E "s/^torch==.*/torch==$version/; s/^torchvision==.*/torchvision\ntorch==$version/; s/^(nvidia-.*)==13.*/\1==13.*/" \
  "$copy"/requirements/*.txt
exec make -C "$copy" TORCH= "${@:2}"
