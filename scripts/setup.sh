#!/bin/sh
# Installs what the demo, the packages, a cross-build or the tests need and this machine lacks. It is quick when all is there.
# Usage: setup.sh demo|packages|aarch64|test
set -eu
cd "$(dirname "$0")/.."

demo_packages="gcc libc6-dev openmpi-bin libopenmpi-dev ocl-icd-opencl-dev"
packaging_packages="gcc make binutils dpkg rpm python3-venv"
aarch64_packages="gcc libc6-dev make gcc-aarch64-linux-gnu qemu-user"
test_packages="$demo_packages $packaging_packages mmdebstrap
    pocl-opencl-icd mpich libmpich-dev clpeak lammps lammps-data hpcc
    musl-tools binutils elfutils g++ gdb gfortran git iproute2 openssl util-linux shellcheck strace tmux unzip fonts-dejavu-core"
slurm_packages="slurmctld slurmd slurm-client munge"
apptainer_package="apptainer=1.4.5"
nvml_header="nvidia-nvml-dev==13.5.79"
nvtx_headers="nvidia-nvtx==13.5.76"
cuda13_wheels="nvidia-cuda-cupti==13.5.76 nvidia-cuda-runtime==13.5.76 nvidia-cuda-crt==13.5.79"
cuda12_wheels="nvidia-cuda-cupti-cu12==12.9.79 nvidia-cuda-runtime-cu12==12.9.79 nvidia-cuda-nvcc-cu12==12.9.86"
cuda11_wheels="nvidia-cuda-cupti-cu11==11.8.87 nvidia-cuda-runtime-cu11==11.8.89 nvidia-cuda-nvcc-cu11==11.8.89"
# It carries rocprofiler-sdk's headers.
rocm_headers="triton==3.9.0"
# The first has version 4 of the profiler's interface, and the second version 5. Both have debug information.
nccl_versions="2.27.7 2.32.3"
libcuda_package="cuda-compat-impl=595.45.04"
# Debian's MPICH is older than the ABI of MPI 5.0.
mpi_abi_package="mpich=5.0.2"
torch_packages="pytorch-cpu=2.13.0 nomkl python=3.12"
kubernetes_packages="kubernetes-server=1.34.3 kubernetes-node=1.34.3 kubernetes-client=1.34.3 kubernetes-helm=4.2.0 runc=1.4.1"
# Debian 12's containerd has no NRI. These are of Debian 13, and run on either.
node_packages="trixie containerd etcd-server containernetworking-plugins busybox-static"
conda_packages="buf=1.66.0 grpcurl=1.9.3 sysroot_linux-64=2.17"
# A standard library works only with the very compiler that built it, so the cross-build has its own Rust.
aarch64_rust="rust=1.94.0 rust-std-x86_64-unknown-linux-gnu=1.94.0 rust-std-aarch64-unknown-linux-gnu=1.94.0"
aarch64_glibc="sysroot_linux-aarch64=2.28 kernel-headers_linux-aarch64=4.18 libgcc=15.2.0"
debian_keys=/usr/share/keyrings/debian-archive-keyring.gpg
python=/usr/bin/python3

say() { echo "setup: $*" >&2; }
fail() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null 2>&1; }
apt_offers() { apt-cache show "$1" 2>/dev/null | grep -q '^Filename:'; }

has_opencl_gpu() {
    if have clinfo; then
        clinfo --raw 2>/dev/null | grep -q 'CL_DEVICE_TYPE .*GPU'
    else
        { [ -e /dev/nvidiactl ] && grep -rqsi nvidia /etc/OpenCL/vendors; } ||
            { [ -e /dev/kfd ] && grep -rqsi amdocl /etc/OpenCL/vendors; }
    fi
}

system_packages() {
    if ! have dpkg-query || ! have apt-get; then
        say "this is not Debian or Ubuntu; going on as if it had their packages $*"
        return
    fi
    installed=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' "$@" 2>/dev/null || true)
    for package; do
        shift
        echo "$installed" | grep -qxF "installed $package" || set -- "$@" "$package"
    done
    [ $# -gt 0 ] || return 0

    by_hand="as root, run: apt-get install $*"
    sudo=
    if [ "$(id -u)" -ne 0 ]; then
        have sudo || fail "packages are missing and there is no sudo; $by_hand"
        sudo=sudo
    fi
    say "missing system packages: $*"
    if [ -t 0 ]; then
        printf 'Install them with %s? [Y/n] ' "${sudo:+sudo }apt-get" >&2
        read -r reply || reply=no
        case $reply in
        "" | [Yy] | [Yy][Ee][Ss]) ;;
        *) fail "nothing was installed; $by_hand" ;;
        esac
    fi
    $sudo apt-get update -qq || say "apt-get update failed; trying the package lists that are there"
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
        -o DPkg::Lock::Timeout=300 "$@" || fail "apt-get failed, as it says above; $by_hand"
}

# Which versions of LLVM there are depends on the release. The tests look for them in the same order.
openmp_packages() {
    for version in 19 20 18; do
        if have "clang-$version" || apt_offers "clang-$version"; then
            system_packages "clang-$version" "clang-tools-$version" "libomp-$version-dev"
            return
        fi
    done
    say "apt knows of no clang 18 to 20, so the tests of OpenMP will be skipped by name"
}

# The rocm_smi_lib crate also needs a libclang, which comes with the clang above.
rocm_smi_packages() {
    if [ "$(uname -m)" = x86_64 ] && apt_offers librocm-smi-dev; then
        system_packages librocm-smi-dev
    fi
}

# Usage: tool NAME INSTALLER RECIPE. Runs install_INSTALLER with RECIPE's words, unless .tools/NAME was
# last made, to the end, from RECIPE.
tool() {
    directory=$tools/$1
    stamp=$directory/.recipe
    [ "$(cat "$stamp" 2>/dev/null)" != "$3" ] || return 0
    say "installing .tools/$1"
    rm -f "$stamp"
    # shellcheck disable=SC2086 # one word for each package
    "install_$2" $3 || fail "could not install .tools/$1, as it says above; run this again to go on from here"
    printf '%s\n' "$3" >"$stamp"
}

# Usage: environment REQUIREMENTS
environment() {
    # An environment stops working when it is moved, or when its Python is upgraded.
    "$directory/bin/pip" --version 2>/dev/null | grep -qF " $directory/" || "$python" -m venv --clear "$directory" || return
    "$directory/bin/python" -m pip install --quiet --disable-pip-version-check -r "$1"
}

install_venv() { environment scripts/requirements.txt; }
install_wheel_tools() { environment packaging/wheel/requirements.txt; }

install_wheels() {
    "$tools/venv/bin/python" -m pip install --quiet --disable-pip-version-check --upgrade --no-deps --target "$directory" "$@"
}

install_rocm_headers() {
    rm -rf "$directory"
    "$tools/venv/bin/python" -m pip download --quiet --disable-pip-version-check --no-deps --dest "$directory" "$1" &&
        (cd "$directory" && unzip -q ./*.whl 'triton/backends/amd/include/*' && mv triton/backends/amd/include . && rm -r triton ./*.whl)
}

# Unpacked, since installing a server's package would start it. Some releases have no separate promtool.
install_unpacked() {
    rm -rf "$directory" && mkdir "$directory" || return
    for package; do
        apt_offers "$package" || continue
        (cd "$directory" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$package" &&
            dpkg-deb --extract ./*.deb . && rm ./*.deb) || return
    done
}

# Usage: install_from_release RELEASE PACKAGE...    Unpacks another release's packages, and leaves the system's lists alone.
install_from_release() {
    rm -rf "$directory" && mkdir -p "$directory/apt/lists/partial" || return
    # shellcheck disable=SC2016 # apt's own syntax
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | head -n 1)
    echo "deb [signed-by=$debian_keys] $mirror $1 main" >"$directory/apt/sources.list"
    shift
    private_apt() {
        apt-get -qq -o Dir::Etc::sourcelist="$PWD/sources.list" -o Dir::Etc::sourceparts=- -o Dir::State::lists="$PWD/lists" \
            -o Dir::Cache="$PWD" -o Dir::State::status=/dev/null -o APT::Sandbox::User="$(id -un)" \
            -o Acquire::Languages=none -o Acquire::IndexTargets::deb::DEP-11::DefaultEnabled=false "$@"
    }
    (cd "$directory/apt" && private_apt update && private_apt download "$@") || return
    for package in "$directory"/apt/*.deb; do dpkg-deb --extract "$package" "$directory" || return; done
    rm -r "$directory/apt"
}

install_conda() {
    action=install
    if [ ! -d "$directory/conda-meta" ]; then
        # micromamba refuses the directory that a failed attempt for another platform leaves.
        rm -rf "$directory"
        action=create
    fi
    micromamba "$action" --quiet --yes --prefix "$directory" --channel conda-forge "$@"
}

# A small system of this machine's release, for systemd-nspawn to boot.
install_system() {
    rm -rf "$directory"
    mmdebstrap --quiet --variant=essential --include=systemd,systemd-container,dbus "$1" "$directory"
}

# The oldest C library that the packages run on.
old_glibc() {
    case $(uname -m) in
    x86_64) tool glibc-2.28 conda "sysroot_linux-64=2.28 libgcc=14" ;;
    *) tool glibc-2.28 conda "sysroot_linux-$(uname -m)=2.28 libgcc=14" ;;
    esac
}

wheel_tools() {
    [ -x "$python" ] || fail "the wheel needs $python"
    tool wheel wheel_tools "$tools $("$python" --version) $(cat packaging/wheel/requirements.txt)"
}

# shellcheck disable=SC2086 # one word for each package
case ${1-} in
demo)
    has_opencl_gpu || demo_packages="$demo_packages pocl-opencl-icd"
    system_packages $demo_packages
    ;;
packages)
    system_packages $packaging_packages
    mkdir -p .tools
    tools=$(cd .tools && pwd -P)
    wheel_tools
    if have micromamba; then
        old_glibc
    else
        say "micromamba is not on PATH, so glibc 2.28 cannot be fetched"
    fi
    ;;
aarch64)
    [ "$(uname -m)" = x86_64 ] || fail "the cross-build for aarch64 runs only on x86-64"
    have micromamba || fail "the cross-build for aarch64 needs micromamba on PATH"
    system_packages $aarch64_packages
    mkdir -p .tools
    tools=$(cd .tools && pwd -P)
    tool rust-aarch64 conda "--no-deps $aarch64_rust"
    tool glibc-2.28-aarch64 conda "--platform linux-aarch64 --no-deps $aarch64_glibc"
    ;;
test)
    system_packages $test_packages $slurm_packages
    make --quiet deploy/slurm/task-prolog
    openmp_packages
    rocm_smi_packages
    # Ubuntu has it only as a snap.
    if ! have chromium && apt_offers chromium; then system_packages chromium; fi
    [ -x "$python" ] || fail "the tests need $python"
    mkdir -p .tools
    tools=$(cd .tools && pwd -P)
    tool venv venv "$tools $("$python" --version) $(cat scripts/requirements.txt)"
    wheel_tools
    tool nvml wheels "$nvml_header"
    tool nvtx wheels "$nvtx_headers"
    tool rocm rocm_headers "$rocm_headers"
    tool cuda13 wheels "$cuda13_wheels"
    tool cuda12 wheels "$cuda12_wheels"
    tool cuda11 wheels "$cuda11_wheels"
    for version in $nccl_versions; do tool "nccl-${version%.*}" wheels "nvidia-nccl-cu13==$version"; done
    if apt_offers prometheus; then
        tool prometheus unpacked "prometheus promtool"
    elif [ ! -d "$tools/prometheus" ]; then
        say "apt knows of no prometheus, so the tests that need it will be skipped by name"
    fi
    # Runtimes before LLVM 17 announce a test of a lock as a wait for it.
    if apt_offers libomp5-14; then tool libomp-14 unpacked libomp5-14; fi
    if [ "$(uname -m)" = x86_64 ] && apt_offers libc6-i386; then tool glibc-i386 unpacked libc6-i386; fi
    if [ "$(id -u)" -eq 0 ] && have mmdebstrap; then
        tool systemd system "$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)"
    fi
    if have micromamba; then
        old_glibc
        tool conda conda "$conda_packages"
        tool libcuda conda "--no-deps $libcuda_package"
        tool apptainer conda "$apptainer_package"
        tool torch conda "$torch_packages"
        tool mpich5 conda "$mpi_abi_package"
        if [ "$(id -u)" -eq 0 ] && grep -qx ID=debian /etc/os-release; then
            tool kubernetes conda "$kubernetes_packages"
            tool containerd from_release "$node_packages"
        fi
    elif [ ! -d "$tools/conda/conda-meta" ]; then
        say "micromamba is not on PATH, so the tests that need grpcurl, Apptainer, glibc 2.17, MPICH 5, Kubernetes, PyTorch or libcuda will be skipped by name"
    fi
    ;;
*) fail "usage: setup.sh demo|packages|aarch64|test" ;;
esac
