#!/usr/bin/env bash
# Installs what is missing, and returns at once when nothing is.
#
#   scripts/setup.sh [build] [test] [lint]
#
# It always makes .venv. `build` adds the system packages, torch and the CUDA headers, `test` what the
# Python tests and samples need, and `lint` the linters.
set -euo pipefail
cd "$(dirname "$0")/.."

build_packages=(g++ cmake ninja-build ccache git rsync libyaml-cpp-dev libcli11-dev
  libicu-dev libisal-dev nlohmann-json3-dev libgtest-dev libgmock-dev librapidcheck-dev)

say() { echo "setup: $*" >&2; }

fail() {
  say "$@"
  exit 1
}

has_apt() { command -v apt-get >/dev/null && command -v dpkg-query >/dev/null; }

install_packages() {
  local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q)
  for package in "$@"; do
    if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) != installed* ]]; then
      missing+=("$package")
    fi
  done
  ((${#missing[@]} > 0)) || return 0

  local by_hand="As root, run: apt-get update && apt-get install ${missing[*]}"
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "packages are missing, and there is no sudo. $by_hand"
    apt=(sudo "${apt[@]}")
  fi
  say "installing ${missing[*]}"
  # One broken source fails the update, and the packages may still be there to install.
  "${apt[@]}" update || say "apt-get update failed; trying with the package lists as they are"
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" ||
    fail "could not install the packages. $by_hand"
}

set_up_system() {
  if has_apt; then
    install_packages "${build_packages[@]}"
    # Ubuntu 22.04's own g++ is version 11.
    scripts/compiler.sh &>/dev/null || install_packages g++-12
    return
  fi
  local needs="g++ 12, CMake 3.22, Ninja, yaml-cpp, ICU, ISA-L, CLI11, nlohmann/json, GoogleTest and RapidCheck"
  if ! { command -v cmake && command -v ninja && scripts/compiler.sh; } &>/dev/null; then
    fail "packages are installed only on Debian and Ubuntu. Install $needs, then run this again."
  fi
  [[ -f build/build.ninja ]] || say "this is not Debian or Ubuntu: assuming that you have $needs"
}

# Prints the first of the named Pythons that torch has a wheel for and that can make a venv. Each is
# run, because a pyenv shim exists even for a version that is not selected.
find_python() {
  local python probe='import ensurepip, ssl, sys; assert (3, 10) <= sys.version_info < (3, 15)'
  while read -r python; do
    if "$python" -c "$probe" &>/dev/null </dev/null; then
      echo "$python"
      return
    fi
  done < <(type -ap "$@")
  return 1
}

python_from_micromamba() {
  command -v micromamba >/dev/null || return 1
  say "getting Python 3.12 with micromamba"
  micromamba create -q -y -p "$PWD/.cache/python" -c conda-forge python=3.12 >&2 || return 1
  find_python "$PWD/.cache/python/bin/python3.12"
}

choose_python() {
  local others=(python3 python3.13 python3.11 python3.14 python3.10)
  if [[ -n ${PYTHON:-} ]]; then
    find_python "$PYTHON" || fail "PYTHON=$PYTHON is not a Python 3.10 to 3.14 with venv and pip."
    return
  fi
  find_python python3.12 || python_from_micromamba || find_python "${others[@]}" || {
    has_apt && install_packages python3-venv ca-certificates >&2 && find_python "${others[@]}"
  } || fail "found no Python 3.10 to 3.14 with venv and pip. Install one, or name it in PYTHON."
}

make_venv() {
  if [[ -e .venv/bin/pip ]]; then
    .venv/bin/python -c '' 2>/dev/null ||
      fail "the Python that .venv was made from is gone. Remove .venv, then run this again."
    return
  fi
  local python
  python=$(choose_python)
  say "making .venv with $("$python" --version)"
  "$python" -m venv .venv
}

# Keeps a copy of each list that was installed, so that pip runs only when a list has changed.
install_requirements() {
  local wanted=requirements/$1.txt installed=.venv/installed-$1.txt
  if cmp -s "$wanted" "$installed"; then return; fi
  say "installing $wanted"
  .venv/bin/python -m pip install --disable-pip-version-check -r "$wanted" ||
    fail "pip could not install $wanted. Check the network and the free disk space."
  cp "$wanted" "$installed"
}

venv_path() { .venv/bin/python -c "import sysconfig; print(sysconfig.get_paths()['$1'])"; }

# The native module needs Python's headers, and .venv imports the package from the checkout.
set_up_package() {
  if [[ ! -f $(venv_path include)/Python.h ]] && has_apt; then install_packages python3-dev; fi
  echo "$PWD/python" >"$(venv_path purelib)/stepgraph.pth"
}

# Looks where cmake/torch.cmake does.
has_cuda_toolkit() {
  local headers
  for headers in ${CUDA_HOME:+"$CUDA_HOME/include"} /usr/local/cuda/include; do
    if [[ -f $headers/crt/host_defines.h ]]; then
      grep -Eqs '^#define +CUDART_VERSION +13[0-9]{3}\b' "$headers/cuda_runtime_api.h"
      return
    fi
  done
  return 1
}

[[ $(uname -s) == Linux ]] || fail "stepgraph needs Linux. On Windows, use WSL 2."
make_venv
for part in "$@"; do
  case $part in
    build)
      set_up_system
      install_requirements build
      has_cuda_toolkit || install_requirements cuda-headers
      set_up_package
      ;;
    test | lint) install_requirements "$part" ;;
    *) fail "unknown part \"$part\". Choose from: build, test, lint." ;;
  esac
done
