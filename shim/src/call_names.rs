//! Classes a CUDA or HIP call by its name, so that calls of later releases are classed too.

use gputally_abi::codes::State;

use crate::text::contains;

/// The first row with a part of the name decides.
const RULES: [(State, &str); 7] = [
    (State::GpuLaunch, "GraphLaunch"),
    // Building a graph and describing things move nothing, whatever they name.
    (State::GpuOther, "Graph Attribute GetInfo GetFlags SetFlags Properties"),
    (State::GpuLaunch, "Launch"),
    (State::GpuCompile, "ModuleLoad LibraryLoad LinkCreate LinkAdd LinkComplete FuncLoad"),
    (State::GpuSync, "Synchronize StreamQuery EventQuery"),
    (State::GpuCopy, "Memcpy Memset Prefetch"),
    (
        State::GpuMemory,
        "alloc Alloc Free Mem HostRegister HostUnregister ArrayCreate Array3DCreate ArrayDestroy",
    ),
];

pub fn state(name: &[u8]) -> State {
    let holds = |parts: &str| parts.as_bytes().split(|&byte| byte == b' ').any(|part| contains(name, part));
    RULES.iter().find(|(_, parts)| holds(parts)).map_or(State::GpuOther, |&(state, _)| state)
}

/// Whether a call of any GPU runtime returns only once a device has finished earlier work. A query does not.
pub fn is_blocking(state: State, name: &[u8]) -> bool {
    /// A copy within or between devices returns at once, and OpenCL's does if the caller says so.
    const NOT_AWAITED: [&str; 7] = ["Async", "DtoD", "DtoA", "AtoD", "AtoA", "Peer", "SVM"];
    let holds = |part: &str| contains(name, part.as_bytes());
    match state {
        State::GpuSync => holds("Synchronize") || holds("Finish") || holds("Wait"),
        State::GpuCopy => holds("Memcpy") && !NOT_AWAITED.into_iter().any(holds),
        _ => false,
    }
}

/// Whether a CUDA or HIP call is a copy or a memset whose third argument is its number of bytes.
pub fn has_size(name: &[u8]) -> bool {
    let plain = name.strip_suffix(b"Async").unwrap_or(name);
    let stem = [&b"cuda"[..], b"cu", b"hip"].into_iter().find_map(|prefix| plain.strip_prefix(prefix));
    matches!(
        stem.unwrap_or_default(),
        b"Memcpy"
            | b"MemcpyHtoD"
            | b"MemcpyDtoH"
            | b"MemcpyDtoD"
            | b"MemcpyWithStream"
            | b"Memset"
            | b"MemsetD8"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queries_and_asynchronous_copies_do_not_block() {
        let blocks = |name: &str| is_blocking(state(name.as_bytes()), name.as_bytes());
        assert!("cudaStreamSynchronize hipEventSynchronize cuMemcpyDtoH".split(' ').all(blocks));
        assert!(!"cudaEventQuery cudaMemcpyAsync cudaMemset cudaStreamWaitEvent".split(' ').any(blocks));
        assert!(!"cuMemcpyDtoD hipMemcpyDtoD cuMemcpyAtoA cudaMemcpyPeer".split(' ').any(blocks));
    }

    #[test]
    fn calls_are_classed_by_what_they_do() {
        let classes = [
            (State::GpuLaunch, "cudaLaunchKernelExC cuGraphLaunch hipModuleLaunchKernel"),
            (State::GpuCompile, "cuModuleLoadDataEx cuLibraryLoadData cuLinkAddData_v2 hipModuleLoad"),
            (State::GpuSync, "cudaDeviceSynchronize cuEventQuery hipStreamSynchronize"),
            (State::GpuCopy, "cudaMemcpyPeerAsync cuMemsetD8 cudaMemPrefetchAsync hipMemcpy"),
            (
                State::GpuMemory,
                "cudaMalloc cuMemHostAlloc cudaFreeHost cuMemMap cudaHostRegister hipHostMalloc",
            ),
            (
                State::GpuOther,
                "cudaGraphAddMemcpyNode cudaMemGetInfo cudaStreamWaitEvent cuInit cuModuleGetLoadingMode cuNotYetInvented",
            ),
        ];
        for (expected, names) in classes {
            names.split(' ').for_each(|name| assert_eq!(state(name.as_bytes()), expected, "{name}"));
        }
    }
}
