#!/bin/bash
# A real Kubernetes of one node, in namespaces and cgroups of its own. It changes nothing on the host.
# Usage: cluster.sh start DIRECTORY            Prints "ready", and runs until its input closes. Imports DIRECTORY/*.tar.
#        cluster.sh enter DIRECTORY COMMAND... Runs a command on that node.
set -euo pipefail
script=$(realpath "$0")
tools=$(realpath "$(dirname "$script")/../../.tools")
directory=$2
runtime=${CONTAINERD_ROOT:-$tools/containerd}
export PATH=$tools/kubernetes/bin:$runtime/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin
export HOME=$directory KUBECONFIG=$directory/kubeconfig
unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY
node_address=10.250.0.1
# The API server has its Service's address itself, so there is no need for kube-proxy.
api_address=10.96.0.1

# Each line: a hierarchy's mount point, its type, and its controllers as /proc/PID/cgroup lists them.
hierarchies() { awk '$3 ~ /^cgroup2?$/ { sub(/^r[wo],(no[a-z]+,)*(relatime,?)?/, "", $4); print $2, $3, $4 }' /proc/mounts; }

start() {
    # Other tests' daemons take the whole cluster for one container.
    name=docker-$(printf '%064x' $$).scope cgroups=()
    trap stop EXIT
    while read -r mount type controllers; do
        [ "$type" = cgroup ] || controllers=
        parent=$mount$(awk -F: -v own="$controllers" '$2 == own { print $3 }' /proc/self/cgroup)
        mkdir "$parent/$name"
        cgroups+=("$parent/$name")
        for file in cpuset.cpus cpuset.mems; do
            if [ "$controllers" = cpuset ]; then cat "$parent/$file" >"$parent/$name/$file"; fi
        done
    done < <(hierarchies)
    (
        for cgroup in "${cgroups[@]}"; do echo "$BASHPID" >"$cgroup/cgroup.procs"; done
        echo "$BASHPID" >"$directory/pid"
        exec unshare --net --mount --pid --cgroup --uts --ipc --fork --kill-child --mount-proc "$script" boot "$directory"
    )
}

stop() {
    for cgroup in "${cgroups[@]}"; do
        until find "$cgroup" -depth -type d -exec rmdir {} + 2>/dev/null; do sleep 0.1; done
    done
}

isolate() {
    hostname host-name
    ip link set lo up
    ip address add $api_address/32 dev lo
    ip link add node type veth peer name node-peer
    ip address add $node_address/24 dev node
    ip link set node up && ip link set node-peer up

    hierarchies >"$directory/hierarchies"
    umount --recursive /sys
    mount -t sysfs -o ro sysfs /sys
    mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
    while read -r mount type controllers; do
        mkdir "$mount" && mount -t "$type" -o "rw,$controllers" "$type" "$mount"
    done <"$directory/hierarchies"
    mount -t tmpfs -o mode=755,noexec tmpfs /run
    for covered in /var/lib /var/log /opt; do
        mkdir -p "$directory/root$covered" && mount --bind "$directory/root$covered" $covered
    done
    mkdir "$directory"/etc{,-work}
    mount -t overlay -o "lowerdir=/etc,upperdir=$directory/etc,workdir=$directory/etc-work" overlay /etc

    # The kubelet would set these for the whole machine. It is shown what it wants instead.
    for part in vm kernel fs; do mount --bind -o ro /proc/sys/$part /proc/sys/$part; done
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        file=$(mktemp -p /run) && echo "${setting#*=}" >"$file" && mount --bind "$file" "/proc/sys/${setting%=*}"
    done
    mount --make-rshared /
}

# Usage: serve PROGRAM ARGUMENT...
serve() { "$@" >"$directory/$1.log" 2>&1 </dev/null & }

# Usage: await COMMAND...
await() {
    until "$@" >"$directory/await.log" 2>&1 </dev/null; do
        [ $SECONDS -lt 300 ] || { echo "gave up on: $*" && tail -n 15 "$directory"/*.log && exit 1; } >&2
        sleep 0.3
    done
}

boot() {
    isolate
    cd "$directory"
    cp "$(dirname "$script")"/node/* .
    mkdir -p /etc/cni/net.d /opt/cni && cp network.conflist /etc/cni/net.d && ln -s "$runtime/usr/lib/cni" /opt/cni/bin
    openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=authority -keyout ca.key -out ca.crt 2>/dev/null
    openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=api -keyout api.key -out api.crt -CA ca.crt -CAkey ca.key \
        -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:$api_address 2>/dev/null
    echo test,admin,admin,system:masters >tokens.csv

    serve etcd --unsafe-no-fsync --data-dir /run/etcd --log-level error
    serve containerd --config containerd.toml
    serve kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address $api_address --secure-port 443 \
        --advertise-address $node_address --tls-cert-file api.crt --tls-private-key-file api.key \
        --token-auth-file tokens.csv --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/24 \
        --service-account-key-file api.key --service-account-signing-key-file api.key --service-account-issuer test \
        --disable-admission-plugins ServiceAccount --allow-privileged --kubelet-preferred-address-types InternalIP
    await ctr version
    for image in *.tar; do ctr --namespace k8s.io images import "$image" >/dev/null; done
    await kubectl get --raw /readyz
    serve kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 --root-ca-file ca.crt \
        --service-account-private-key-file api.key --flex-volume-plugin-dir /opt/volumes --node-monitor-grace-period 1h
    serve kube-scheduler --kubeconfig kubeconfig --leader-elect=false --secure-port 0
    serve kubelet --kubeconfig kubeconfig --config kubelet.yaml --node-ip $node_address --hostname-override node-1
    await kubectl wait --for condition=Ready --timeout 1s node/node-1
    echo ready
    read -r _ || true
}

case $1 in
start) start ;;
boot) boot ;;
enter)
    read -r first _ <"/proc/$(cat "$directory/pid")/task/$(cat "$directory/pid")/children" || true
    exec nsenter --target "$first" --net --mount --pid --cgroup --uts --ipc --wdns="$directory" "${@:3}"
    ;;
esac
