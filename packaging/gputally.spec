# Packs the tree that scripts/package.sh has staged, with no stripping or other change to its files.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
%global _binary_payload w6.gzdio
# Examples must not bring in their interpreters, nor the shim's 32-bit stand-in a 32-bit C library.
%global __requires_exclude_from ^/usr/(share|lib/gputally/preload)/

Name: gputally
Version: %{package_version}
Release: 1
Summary: Live CPU and GPU time accounting for compute nodes, by job
License: MIT OR Apache-2.0
# Nothing links against the shim.
AutoProv: no
Requires(post): systemd
Requires(preun): systemd
Requires(postun): systemd

%description
A daemon and a command that say where each job's CPU and GPU time goes.
They follow MPI, OpenMP, CUDA, HIP and OpenCL in programs that need no change.

%install
mkdir -p "%{buildroot}"
cp -a "%{staged}/." "%{buildroot}"

%post
systemd-sysusers gputally.conf
gputally slurm protect || :
if [ "$1" -eq 1 ]; then
    systemctl --no-reload preset gputally.socket gputally.service >/dev/null 2>&1 || :
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
fi

%preun
if [ "$1" -eq 0 ]; then
    systemctl --no-reload disable gputally.socket gputally.service >/dev/null 2>&1 || :
    if [ -d /run/systemd/system ]; then
        systemctl stop gputally.socket gputally.service || :
    fi
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    if [ "$1" -ge 1 ]; then
        systemctl try-restart gputally.service || :
    fi
fi

%files
%defattr(-,root,root,-)
%dir /etc/gputally
%config(noreplace) /etc/gputally/*
/usr/bin/gputally
/usr/include/gputally.h
/usr/lib/gputally
/usr/lib/systemd/system/gputally.*
/usr/lib/sysusers.d/gputally.conf
/usr/share/gputally
/usr/share/bash-completion/completions/gputally
/usr/share/fish/vendor_completions.d/gputally.fish
/usr/share/zsh/site-functions/_gputally
%doc /usr/share/doc/gputally
%doc /usr/share/man/man1/*
