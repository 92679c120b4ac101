//! The SDK's agents: each GPU or partition that the process may open, whether or not HIP shows it.

use core::ffi::c_void;
use core::ptr;
use core::sync::atomic::AtomicU16;
use core::sync::atomic::Ordering::{AcqRel, Acquire};

use gputally_abi::codes::{Runtime, device_flag};
use gputally_abi::layout::{DEVICES, UNKNOWN_ORDINAL};

use super::api::{self, Hip, Major, Sdk};
use super::in_flight::{self, InFlight};
use super::{Failure, check};
use crate::device::{AMD, Device, Identity, Pci};
use crate::os::libc;
use crate::os::memory::field;
use crate::process::Process;
use crate::text::Text;

pub struct Agents {
    count: usize,
    all: [Agent; DEVICES],
}

pub struct Agent {
    id: u64,
    domain: u32,
    /// The PCI bus, device and function. A partition has its number in place of the function.
    location: u32,
    /// Zero if the card has none, or the SDK is too old to say.
    unique_id: u64,
    name: Text<128>,
    /// The agent's place in the device table plus one, 0 while it has none, or `u16::MAX` if there was no room.
    entry: AtomicU16,
    pub flight: InFlight,
}

impl Agents {
    pub fn list(&mut self, sdk: &Sdk, major: Major) -> Result<(), Failure> {
        unsafe extern "C" fn take(_: u32, list: *const *const u8, count: usize, context: *mut c_void) -> u32 {
            // SAFETY: the context given below, and that many agents in the layout that was asked for.
            unsafe {
                let (agents, major) = &mut *context.cast::<(&mut Agents, Major)>();
                let all = (0..count).map(|index| *list.add(index));
                let gpus = all.filter(|&agent| field::<u32>(agent, api::AGENT_TYPE) == api::GPU);
                for (agent, gpu) in agents.all.iter_mut().zip(gpus) {
                    agent.id = field(gpu, api::AGENT_ID);
                    agent.name = Text::new().and(libc::bytes(field(gpu, api::AGENT_NAME)));
                    agent.domain = field(gpu, api::AGENT_DOMAIN);
                    agent.location = field(gpu, api::AGENT_LOCATION);
                    if *major == Major::One {
                        agent.unique_id = field(gpu, major.pick(api::AGENT_UUID));
                    }
                    agents.count += 1;
                }
            }
            api::SUCCESS
        }

        let mut context = (self, major);
        let (size, context) = (major.pick(api::AGENT_SIZE), ptr::from_mut(&mut context).cast());
        // SAFETY: the context outlives the call.
        check("rocprofiler_query_available_agents", unsafe {
            (sdk.agents)(api::AGENT_VERSION, take, size, context)
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Agent> {
        self.all.iter().take(self.count)
    }

    #[inline]
    pub fn find(&self, id: u64) -> Option<&Agent> {
        self.iter().find(|agent| agent.id == id)
    }

    /// Enters the devices that HIP shows, under HIP's own ordinals. Its address for a partition need
    /// not tell which one is meant, so agents that share a card get no ordinal.
    pub fn number(&self, process: Process, hip: &Hip) {
        let mut count = 0;
        // SAFETY: it writes one number.
        unsafe { (hip.device_count)(&mut count) };
        for ordinal in (0..count).take(DEVICES) {
            let mut text = [0; 32];
            // SAFETY: it writes no more than that many bytes.
            let answered = unsafe { (hip.address)(text.as_mut_ptr(), 32, ordinal) } == api::SUCCESS;
            let card = parse_card(&text).filter(|_| answered);
            let mut there = self.iter().filter(|agent| Some((agent.domain, agent.location >> 3)) == card);
            if let (Some(agent), None) = (there.next(), there.next()) {
                agent.device(process).inspect(|device| device.entry.ordinal.set(ordinal.into()));
            }
        }
    }
}

impl Agent {
    /// The agent's entry, if it has one yet.
    #[inline]
    pub fn entered(&self, process: Process) -> Option<Device> {
        Device::at(process, self.entry.load(Acquire).checked_sub(1)?)
    }

    /// The agent's entry, made now if need be. Of those that threads make at once, only one is ever shown.
    #[inline]
    pub fn device(&self, process: Process) -> Option<Device> {
        if self.entry.load(Acquire) == 0 {
            self.enter(process);
        }
        self.entered(process)
    }

    #[cold]
    fn enter(&self, process: Process) {
        let identity = Identity {
            runtime: Runtime::Hip,
            ordinal: UNKNOWN_ORDINAL,
            uuid: (self.unique_id != 0).then(|| digits(self.unique_id)),
            pci: Some(Pci {
                domain: self.domain,
                bus: self.location >> 8,
                device: self.location >> 3,
                function: self.location,
            }),
            vendor: AMD,
            name: self.name.as_ref(),
            namesakes: 0,
        };
        process.note_use(Runtime::Hip);
        let flags =
            if process.traces(Runtime::Hip) { device_flag::TRACED | device_flag::PAIRS_WORK } else { 0 };
        let draft = Device::draft(process, &identity, flags);
        draft.inspect(|&draft| in_flight::publish(draft, process.clock().nanos()));
        let entry = draft.map_or(u16::MAX, |draft| draft.index().saturating_add(1));
        if self.entry.compare_exchange(0, entry, AcqRel, Acquire).is_ok() {
            draft.inspect(|draft| draft.entry.flags.flag(device_flag::READY));
        }
    }
}

/// A unique ID as AMD's runtimes put it in a UUID.
fn digits(unique_id: u64) -> [u8; 16] {
    core::array::from_fn(|index| b"0123456789abcdef"[(unique_id >> (60 - 4 * index) & 0xf) as usize])
}

/// The domain, and the bus and device together, from `0000:c8:00.0`.
fn parse_card(address: &[u8]) -> Option<(u32, u32)> {
    let mut fields = address.split(|&byte| byte == b':' || byte == b'.').map(|digits| {
        let digits = Some(digits).filter(|digits| (1..=8).contains(&digits.len()))?;
        digits.iter().try_fold(0, |value, &digit| Some(value << 4 | char::from(digit).to_digit(16)?))
    });
    Some((fields.next()??, fields.next()?? << 5 | fields.next()??))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_names_a_card_whatever_its_function() {
        assert_eq!(parse_card(b"0001:C8:1f.3\0\0"), Some((1, 0xc8fb >> 3)));
        for bad in [&b"\0\0"[..], b"c8:00", b"0000::00.0", b"0000:zz:00.0"] {
            assert_eq!(parse_card(bad), None);
        }
    }
}
