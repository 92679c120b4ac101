//! Tells the kernels of collective operations, which spin while they wait, from those that compute.

use gputally_abi::codes::Work;

use crate::os::libc::variable;
use crate::text::Text;

/// How the kernels of NCCL, RCCL and MSCCL are named, and then those of vLLM, DeepEP and NVSHMEM.
const BUILT_IN: &str = "ncclDevKernel,ncclKernel,ncclSymk,ncclSymDevKernel,rcclDevKernel,rccl_main_kernel,mscclKernel,\
    cross_device_reduce,deep_ep,_on_stream_kernel,nvshmemi_";

const LENGTH: usize = 2048;

/// Parts of names, separated by commas.
pub struct Collectives(Text<LENGTH>);

impl Collectives {
    pub fn from_environment() -> Self {
        let more = variable(c"GPUTALLY_COLLECTIVE_KERNELS").unwrap_or_default();
        Self::with(more.to_bytes())
    }

    fn with(more: &[u8]) -> Self {
        // A part that was cut short would match other kernels too.
        let room = LENGTH - BUILT_IN.len() - 2;
        let whole = more.get(..=room).map_or(Some(more), |cut| cut.rsplitn(2, |&byte| byte == b',').nth(1));
        Self(Text::new().and(BUILT_IN).and(",").and(whole.unwrap_or_default()))
    }

    /// `name` may be mangled.
    pub fn classify(&self, name: &[u8]) -> Work {
        let mut parts = self.0.as_ref().split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
        if parts.any(|part| crate::text::contains(name, part)) { Work::Collective } else { Work::Kernel }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_is_collective_if_its_name_holds_a_listed_part() {
        let collectives = Collectives::with(b" halo_swap ,,");
        for name in [
            "_Z40ncclDevKernel_AllReduce_Sum_f32_RING_LL24ncclDevKernelArgsStorage",
            "_ZN4vllm26cross_device_reduce_2stageI6__halfLi8EEEvPNS_8RankDataE",
            "_ZN7deep_ep12internode_ll8dispatchILb1ELi7168EEEvPv",
            "_Z24barrier_on_stream_kernelIL13threadgroup_t1EEvii",
            "_Z30nvshmemi_proxy_quiet_entrypointv",
            "my_halo_swap_3d",
        ] {
            assert_eq!(collectives.classify(name.as_bytes()), Work::Collective);
        }
        for name in ["funcclamp", "halo", ""] {
            assert_eq!(collectives.classify(name.as_bytes()), Work::Kernel);
        }
    }

    #[test]
    fn a_list_that_is_too_long_loses_only_whole_parts() {
        for padding in LENGTH - BUILT_IN.len() - 30..LENGTH {
            let list = format!("first,{},halo_swap", "x".repeat(padding));
            let collectives = Collectives::with(list.as_bytes());
            assert_eq!(collectives.classify(b"first"), Work::Collective);
            assert_eq!(collectives.classify(b"halo_swa"), Work::Kernel);
        }
    }
}
