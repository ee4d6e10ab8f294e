# shellcheck shell=bash
# Functions that the scripts share. Sourcing this file changes to the checkout's root directory.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PATH=$PATH:/usr/local/cuda/bin
# ccache hashes paths relative to the checkout, even with -g, so another clone reuses the objects.
export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1

mpirun() {
  command mpirun --allow-run-as-root --oversubscribe "$@"
}

run_as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Installs those of the named Debian packages that are missing.
install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu, so these are assumed to be installed: $*"
    return
  fi
  local package missing=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  echo "Installing ${missing[*]}"
  run_as_root apt-get update -qq
  if run_as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends --no-remove "${missing[@]}"; then return; fi
  echo "This script never removes a conflicting package, such as an older Boost. To resolve the" \
    "conflict, run: apt-get install ${missing[*]}" >&2
  return 1
}

is_debian_12() {
  grep -qs '^VERSION_CODENAME=bookworm' /etc/os-release
}

# require_version NAME MIN_VERSION FOUND_VERSION REMEDY
require_version() {
  if printf '%s\n' "$2" "$3" | sort --version-sort --check=quiet; then return; fi
  echo "gradshard requires $1 $2 or later, but found ${3:-none}. $4" >&2
  return 1
}

# Distributions package older versions of both, so these scripts install neither.
check_toolchain() {
  local gcc_version cmake_version status=0
  # Clang defines this macro too, as the version of the libstdc++ that it uses.
  gcc_version=$("${CXX:-c++}" -x c++ -dM -E -include cstddef /dev/null 2>/dev/null |
    sed -n 's/^#define _GLIBCXX_RELEASE //p') || true
  cmake_version=$(cmake --version 2>/dev/null | sed -n 's/^cmake version //p') || true
  require_version GCC 16 "$gcc_version" "Install it as c++ on PATH, or set CXX to its g++." || status=1
  require_version CMake 4.4 "$cmake_version" "Install it as cmake on PATH." || status=1
  return "$status"
}

# CUDA is used if present, and never installed.
install_build_packages() {
  check_toolchain
  local boost=(libboost-dev libboost-context-dev)
  if is_debian_12; then boost=(libboost1.81-dev libboost-context1.81-dev); fi
  install_packages ninja-build ccache openmpi-bin libopenmpi-dev "${boost[@]}" libcli11-dev \
    libfmt-dev libtbb-dev libutf8proc-dev libxxhash-dev nlohmann-json3-dev zlib1g-dev \
    libarchive-dev libcsv-dev libspdlog-dev libssl-dev openssl iproute2 libgtest-dev libgmock-dev \
    bzip2 xz-utils zip zstd
}

# Sets `corpus`. The package is only unpacked: installing it would start a dictionary server.
fetch_corpus() {
  corpus=/usr/share/dictd/gcide.dict.dz
  if [[ -f $corpus ]]; then return; fi
  corpus=$PWD/build/gcide$corpus
  if [[ -f $corpus ]]; then return; fi
  echo "Unpacking dict-gcide into build/gcide"
  apt-cache show dict-gcide &>/dev/null || run_as_root apt-get update -qq
  local download
  download=$(mktemp -d)
  (cd "$download" && apt-get download -qq -o APT::Sandbox::User=root dict-gcide)
  mkdir -p build
  dpkg-deb --extract "$download"/*.deb build/gcide
  rm -r "$download"
}

# configure_build DIRECTORY [CMAKE_OPTION...]
configure_build() {
  cmake -G Ninja -B "$@" --log-level=NOTICE
}

# Configures build-sanitize, which the tests under ASan and UBSan share with the fuzzer.
configure_sanitizer_build() {
  install_build_packages
  install_packages clang-22 libclang-rt-22-dev
  local gcc_directory
  gcc_directory=$(dirname "$(realpath "$("${CXX:-c++}" -print-libgcc-file-name)")")
  CXX=clang++-22 configure_build build-sanitize -DGRADSHARD_CUDA=OFF -DCMAKE_UNITY_BUILD=ON \
    -DGRADSHARD_SANITIZE=address,undefined,vptr,fuzzer-no-link -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_CXX_FLAGS="--gcc-install-dir=$gcc_directory -O1 -g1 -D_GLIBCXX_ASSERTIONS"
}

# create_python_environment DIRECTORY REQUIREMENTS
create_python_environment() {
  if cmp -s "$2" "$1/requirements.txt"; then return; fi
  install_packages python3-venv
  echo "Installing $2 into $1" >&2
  python3 -m venv --clear "$1"
  pip_install "$1" -r "$2"
  cp "$2" "$1/requirements.txt"
}

# pip_install ENVIRONMENT PIP_OPTION...
pip_install() {
  "$1/bin/pip" install --quiet --disable-pip-version-check "${@:2}"
}

# build_wheel PIP DIRECTORY [PIP_OPTION...]
build_wheel() {
  rm -rf "$2"
  "$1" wheel --quiet --disable-pip-version-check --no-deps --wheel-dir "$2" "${@:3}" .
}

# Creates the environment build/python, with PyTorch and this checkout's package.
install_python_package() {
  install_packages python3-dev
  create_python_environment build/python tests/python/requirements.txt
  build_wheel build/python/bin/pip build-python/wheel --no-build-isolation \
    --config-settings build-dir=build-python
  pip_install build/python --force-reinstall --no-deps build-python/wheel/*.whl
}
