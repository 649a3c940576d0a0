# shellcheck shell=bash
# How tools/dev gets what it needs. Sourced from the root of the checkout.

deps=$PWD/build/deps

say() { echo "dev: $*"; }

die() {
  echo "dev: $*" >&2
  exit 1
}

# Runs a command, and shows its output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) && return
  echo "$output" >&2
  return 1
}

has() { command -v "$1" >/dev/null; }

llvm_tool() { if has "$1-19"; then echo "$1-19"; else echo "$1"; fi; }

# Installs the missing ones of these Debian packages; elsewhere, lists them.
need_packages() {
  if ! has apt-get || ! has dpkg-query; then
    say "this needs your distribution's equivalents of these Debian packages: $*"
    return
  fi
  local missing=() package sudo=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  [[ ${#missing[@]} == 0 ]] && return
  if [[ $EUID != 0 ]]; then
    has sudo || die "as root, run: apt-get install ${missing[*]}"
    sudo=(sudo)
  fi
  say "installing with apt: ${missing[*]}"
  "${sudo[@]}" apt-get update -qq || say "apt-get update failed; trying with the lists that it has"
  quietly "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y --no-install-recommends "${missing[@]}"
}

# Makes build/deps/NAME from conda-forge, with these arguments to micromamba. Returns 1 if it cannot.
conda_environment() {
  local name=$1
  shift
  [[ -e $deps/$name/complete ]] && return
  has micromamba || return 1
  say "installing $1 from conda-forge in build/deps/$name"
  rm -rf "${deps:?}/$name"
  quietly micromamba create -y -p "$deps/$name" --override-channels -c conda-forge "$@" &&
    touch "$deps/$name/complete"
}

# The same for one package, and shows pkg-config only the named files of it.
conda_package() {
  local name=$1 spec=$2 files=$3 file
  shift 3
  [[ -e $deps/pkgconfig/$name.pc ]] && return
  conda_environment "$name" "$spec" "$@" || return 1
  mkdir -p "$deps/pkgconfig"
  for file in $files; do cp "$deps/$name"/*/pkgconfig/"$file.pc" "$deps/pkgconfig/"; done
}

# NAME from the system if it has VERSION or later, else from conda-forge, else from its wrap.
need_library() {
  local name=$1 version=$2 pinned=$3 files=$4
  pkg-config --atleast-version="$version" "$name" ||
    conda_package "$name" "$name=$pinned" "$files" --no-deps ||
    say "using $name $pinned from subprojects/$name.wrap, which Meson downloads"
}

# As need_library, for a header with no pkg-config file. Versions before 1.0 lack the macro.
need_dlpack() {
  local pinned=1.3
  defines_at_least DLPACK_MINOR_VERSION 1 {/usr/local,/usr}/include/dlpack/dlpack.h && return
  [[ -e $deps/pkgconfig/dlpack.pc ]] && return
  if conda_package dlpack "dlpack=$pinned" "" --no-deps; then
    printf '%s\n' "Name: dlpack" "Description: Tensor exchange" "Version: $pinned" \
      "Cflags: -I$deps/dlpack/include" >"$deps/pkgconfig/dlpack.pc"
  else
    say "using dlpack $pinned from subprojects/dlpack.wrap, which Meson downloads"
  fi
}

need_build_dependencies() {
  need_packages g++ meson ninja-build pkg-config cmake python3 ca-certificates libgloo-dev \
    libboost-context-dev liburing-dev libhwy-dev libfmt-dev libssl-dev libcli11-dev \
    nlohmann-json3-dev
  need_library asio 1.34 1.36.0 asio
  need_dlpack
  # conda-forge's later builds of Catch2 do not link with g++ 12.
  need_library catch2 3 3.6.0 "catch2 catch2-with-main"
}

pkg_config_path() {
  local path=${PKG_CONFIG_PATH:-}
  echo "$deps/pkgconfig${path:+,${path//:/,}}"
}

# From version 22 it skips system headers, which saves most of its time.
need_clang_tidy() {
  conda_environment clang-tools clang-tools=22.1 clang-22 || need_packages clang-tidy-19 clang-19
}

# The path of clang-tidy, or of the compiler that came with it.
tidy_tool() {
  if [[ -e $deps/clang-tools/complete ]]; then
    echo "$deps/clang-tools/bin/$1-22"
  else
    llvm_tool "$1"
  fi
}

pip_install() {
  if [[ ! -x $deps/python/bin/pip ]]; then
    need_packages python3-venv
    python3 -m venv "$deps/python"
  fi
  quietly "$deps/python/bin/pip" install "$@"
}

need_python_linters() {
  [[ -x $deps/python/bin/mypy ]] && return
  say "installing ruff and mypy from PyPI in build/deps/python"
  pip_install ruff==0.8.4 mypy==1.14.0
}

# Whether the first of the headers that defines MACRO makes it LEAST or more.
defines_at_least() {
  local macro=$1 least=$2 value
  shift 2
  value=$(grep -hsm1 "^#define $macro " "$@" | awk 'NR == 1 { print $3 }') || true
  [[ ${value:-0} -ge $least ]]
}

# Where CUDA and NCCL are, as Meson's option takes it; nothing if they are missing or too old.
cuda_prefixes() {
  local toolkit=${CUDA_HOME:-/usr/local/cuda}
  if defines_at_least CUDART_VERSION 12000 {"$toolkit",/usr}/include/cuda_runtime_api.h &&
    defines_at_least NCCL_VERSION_CODE 22700 {"$toolkit",/usr}/include/nccl.h; then
    echo "$toolkit,/usr"
  elif [[ -d $deps/cuda ]]; then
    echo "$deps/cuda/nvidia/cu13,$deps/cuda/nvidia/nccl"
  fi
}

need_cuda() {
  [[ -n $(cuda_prefixes) ]] && return
  say "installing NVIDIA's wheels of CUDA and NCCL from PyPI in build/deps/cuda"
  rm -rf "$deps/cuda.partial"
  pip_install --no-deps --only-binary :all: --target "$deps/cuda.partial" \
    nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88 nvidia-cuda-cccl==13.0.85 \
    nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 nvidia-nccl-cu13==2.28.9
  mv "$deps/cuda.partial" "$deps/cuda"
}

need_mpi_launchers() {
  need_packages pkg-config openmpi-bin
  if pkg-config --exists mpich; then
    :
  elif conda_package mpich mpich mpich; then
    # Its pkg-config file names libraries that the package does not bring.
    sed -i "s|^Libs:.*|Libs: -L\${libdir} -Wl,-rpath,\${libdir} -lmpi|" "$deps/pkgconfig/mpich.pc"
  else
    say "going on without MPICH"
  fi
}

# Writes NAME.pc for the MPI that is installed in build/deps/NAME.
describe_mpi() {
  mkdir -p "$deps/pkgconfig"
  printf '%s\n' "Name: $1" "Description: An MPI to compare with" "Version: 0" \
    "Cflags: -I$deps/$1/include" "Libs: -L$deps/$1/lib -Wl,-rpath,$deps/$1/lib -lmpi" \
    "" >"$deps/pkgconfig/$1.pc"
}

need_intel_mpi() {
  [[ -e $deps/pkgconfig/impi.pc ]] && return
  say "installing Intel MPI from PyPI in build/deps/impi"
  pip_install --only-binary :all: --prefix "$deps/impi" impi-{rt,devel}==2021.18.1 &&
    describe_mpi impi
}

need_mpi() {
  need_mpi_launchers
  need_packages libopenmpi-dev
  { conda_environment openmpi5 openmpi=5 && describe_mpi openmpi5; } ||
    say "going on without Open MPI 5"
  need_intel_mpi || say "going on without Intel MPI"
  # A build that was configured before they came has not seen them.
  local found
  found=$(echo "$deps"/pkgconfig/*mpi*.pc)
  if [[ $(cat build/release/has-mpi 2>/dev/null) != "$found" ]]; then
    mkdir -p build/release
    rm -f build/release/options
    echo "$found" >build/release/has-mpi
  fi
}

mpich_launcher() {
  if [[ -e $deps/pkgconfig/mpich.pc ]]; then echo "$deps/mpich/bin/mpiexec"; else echo mpiexec.mpich; fi
}

# Tells the tests where the latest fmt is. If it cannot be had, they use the system's.
need_latest_fmt() {
  conda_environment fmt-12.1 fmt=12.1 --no-deps || return 0
  export LATEST_FMT_PREFIX=$deps/fmt-12.1
}

# Tells the tests where the other launchers are. They skip those that cannot be had.
need_launchers() {
  need_mpi_launchers
  MPICH_LAUNCHER=$(mpich_launcher)
  export MPICH_LAUNCHER
  [[ -n ${TORCH_PYTHON:-} ]] && return
  if conda_environment torch pytorch-cpu; then
    export TORCH_PYTHON=$deps/torch/bin/python
  else
    say "going on with python3's own PyTorch, if it has one"
  fi
}
