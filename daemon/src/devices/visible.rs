//! The fallback for a process whose runtime reported nothing: its `*_VISIBLE_DEVICES` variables.

use gputally_abi::codes::Runtime;
use gputally_model::report::{DeviceIdentity, IdentityEvidence, Vendor};

use super::{Card, Inventory, ReadingStatus};
use crate::os::Environment;

/// Variables of launchers that may hide devices, so that a job counts from its own first device.
const CONFINERS: [&str; 5] =
    ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID", "NVIDIA_VISIBLE_DEVICES"];

/// The devices that a runtime would show to a process.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Visible {
    /// By local ordinal, from 0.
    pub devices: Vec<DeviceIdentity>,
    /// Why the ordinals after those cannot be told. `None` if there are no more.
    pub doubt: Option<&'static str>,
}

impl Inventory {
    /// Works out the ordinals of `Runtime::Cuda` or `Runtime::Hip` from the bytes of `/proc/PID/environ`.
    /// `pid` is in the host's namespace. Where a variable is ambiguous it makes no guess.
    pub fn visible(&self, runtime: Runtime, pid: u32, environ: &[u8]) -> Visible {
        let environment = Environment(environ);
        let vendor = match runtime {
            Runtime::Cuda => Vendor::Nvidia,
            Runtime::Hip => Vendor::Amd,
            _ => return Visible::default(),
        };
        let all: Vec<_> = self.cards.iter().filter(|card| card.vendor == vendor).collect();
        if all.is_empty() {
            return Visible::default();
        }
        let mut whole: Vec<_> = all.iter().copied().filter(|card| card.index.is_some()).collect();
        whole.sort_by_key(|card| card.index);
        let every = (0..whole.len()).map(Pick::Index).collect();
        let (mask, disorder) = if vendor == Vendor::Nvidia {
            whole.sort_by_key(|card| card.pci);
            let mask = environment.get("CUDA_VISIBLE_DEVICES").map(|list| cuda(list, &all, whole.len()));
            let alike = whole.windows(2).all(|pair| pair[0].name == pair[1].name);
            let ordered = alike || environment.get("CUDA_DEVICE_ORDER") == Some("PCI_BUS_ID");
            let disorder =
                "CUDA orders unlike cards by speed; set CUDA_DEVICE_ORDER=PCI_BUS_ID, or use UUIDs";
            (mask.unwrap_or(Mask::of(every)), (!ordered).then_some(disorder))
        } else {
            let mask =
                environment.get("ROCR_VISIBLE_DEVICES").map_or(Mask::of(every), |list| rocr(list, &whole));
            let upper = environment.get("HIP_VISIBLE_DEVICES").or(environment.get("CUDA_VISIBLE_DEVICES"));
            (if let Some(list) = upper { hip(list, mask, &whole) } else { mask }, None)
        };

        let used: Vec<_> = whole.iter().copied().filter(|card| computes_on(card, pid)).collect();
        let renumbered = if vendor == Vendor::Nvidia && all.iter().any(|card| card.parent.is_some()) {
            Some("an index is ambiguous on a node with MIG instances; use UUIDs")
        } else if whole.iter().any(|card| card.utilization.status == ReadingStatus::Lost) {
            Some("an index is ambiguous since a card was lost; use UUIDs")
        } else if whole.iter().any(|card| card.index >= u32::try_from(whole.len()).ok()) {
            Some("an index is ambiguous, as the driver counts devices that are not listed; use UUIDs")
        } else {
            None
        };
        let confined = CONFINERS.iter().any(|name| environment.get(name).is_some_and(|value| value != "all"));
        let numbering = Numbering { whole, used, disorder, renumbered, confined };
        numbering.apply(mask)
    }
}

fn computes_on(card: &Card, pid: u32) -> bool {
    card.processes.fresh().is_some_and(|all| all.iter().any(|found| found.pid == pid && !found.graphics_only))
}

/// One entry of a variable.
#[derive(Clone, Copy, PartialEq)]
enum Pick<'a> {
    /// A place among the cards that the process may open.
    Index(usize),
    /// A card named by its UUID.
    Card(&'a Card),
}

/// The entries that a runtime accepts, and why those after them cannot be told.
struct Mask<'a> {
    picks: Vec<Pick<'a>>,
    doubt: Option<&'static str>,
}

impl<'a> Mask<'a> {
    fn of(picks: Vec<Pick<'a>>) -> Self {
        Self { picks, doubt: None }
    }
}

const UNKNOWN_UUID: &str = "a UUID in the visibility variable does not name exactly one known device";

fn only_match<'a>(cards: &[&'a Card], prefix: &str) -> Option<&'a Card> {
    let starts =
        |uuid: &str| uuid.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix));
    let mut found = cards.iter().filter(|card| card.uuid.as_deref().is_some_and(starts));
    found.next().copied().filter(|_| found.next().is_none())
}

/// The first entry sets the form, an invalid entry ends the list, and a duplicate empties it.
fn cuda<'a>(list: &str, cards: &[&'a Card], count: usize) -> Mask<'a> {
    let is_uuid = |entry: &str| entry.starts_with("GPU-") || entry.starts_with("MIG-");
    let by_uuid = is_uuid(list.trim_start());
    let mut picks = Vec::new();
    for entry in list.split(',').map(str::trim).take_while(|entry| is_uuid(entry) == by_uuid) {
        let pick = if by_uuid {
            let Some(card) = only_match(cards, entry) else {
                return Mask { picks, doubt: Some(UNKNOWN_UUID) };
            };
            Pick::Card(card)
        } else {
            let digits = entry.split(|letter: char| !letter.is_ascii_digit()).next().unwrap_or_default();
            let Some(index) = digits.parse().ok().filter(|&index| index < count) else { break };
            Pick::Index(index)
        };
        if picks.contains(&pick) {
            return Mask::of(Vec::new());
        }
        picks.push(pick);
    }
    Mask::of(picks)
}

/// Forms may be mixed, numbers are C's, and an invalid entry or a duplicate ends the list.
fn rocr<'a>(list: &str, cards: &[&'a Card]) -> Mask<'a> {
    let mut picks = Vec::new();
    for entry in list.split(',').take(cards.len()).map(|entry| entry.trim().to_ascii_lowercase()) {
        let pick = if entry.starts_with("gpu-") {
            let Some(card) = only_match(cards, &entry).filter(|_| entry != "gpu-") else {
                return Mask { picks, doubt: Some(UNKNOWN_UUID) };
            };
            Pick::Card(card)
        } else {
            let number = match entry.strip_prefix("0x") {
                Some(digits) => usize::from_str_radix(digits, 16),
                None => usize::from_str_radix(&entry, if entry.starts_with('0') { 8 } else { 10 }),
            };
            let Some(index) = number.ok().filter(|&index| index < cards.len()) else { break };
            Pick::Index(index)
        };
        if picks.iter().any(|earlier: &Pick| earlier.among(cards).id == pick.among(cards).id) {
            break;
        }
        picks.push(pick);
    }
    Mask::of(picks)
}

/// It chooses among what ROCR left. Numbers are plain decimals, and a duplicate is skipped.
fn hip<'a>(list: &str, lower: Mask<'a>, cards: &[&'a Card]) -> Mask<'a> {
    let mut picks = Vec::new();
    for entry in list.split(',') {
        let pick = if entry.starts_with("GPU-") {
            let mut left = lower.picks.iter().map(|pick| pick.among(cards));
            left.find(|card| card.uuid.as_deref().is_some_and(|uuid| uuid.starts_with(entry))).map(Pick::Card)
        } else {
            let index = entry.parse::<usize>().ok().filter(|index| index.to_string() == entry);
            index.and_then(|index| lower.picks.get(index).copied())
        };
        let Some(pick) = pick else { return Mask { picks, doubt: lower.doubt } };
        if !picks.iter().any(|earlier: &Pick| earlier.among(cards).id == pick.among(cards).id) {
            picks.push(pick);
        }
    }
    Mask::of(picks)
}

impl<'a> Pick<'a> {
    /// The card, for a process that may open all of `cards`.
    fn among(self, cards: &[&'a Card]) -> &'a Card {
        match self {
            Self::Index(index) => cards[index],
            Self::Card(card) => card,
        }
    }
}

/// What is known of how a process counts cards.
struct Numbering<'a> {
    /// The node's cards, in the runtime's order as far as it is known.
    whole: Vec<&'a Card>,
    /// Those of them on which the driver lists the process.
    used: Vec<&'a Card>,
    /// Why the runtime's order is unknown.
    disorder: Option<&'static str>,
    /// Why the runtime may count other devices than `whole`.
    renumbered: Option<&'static str>,
    /// Whether a launcher may have hidden some cards.
    confined: bool,
}

impl Numbering<'_> {
    fn apply(&self, mask: Mask) -> Visible {
        let mut devices = Vec::new();
        for &pick in &mask.picks {
            match self.place(pick, &mask.picks) {
                Ok(found) => devices.push(found),
                Err(doubt) => return Visible { devices, doubt: Some(doubt) },
            }
        }
        Visible { devices, doubt: mask.doubt }
    }

    fn place(&self, pick: Pick, picks: &[Pick]) -> Result<DeviceIdentity, &'static str> {
        let index = match pick {
            Pick::Card(card) => return Ok(card.identity(IdentityEvidence::VisibleUuid)),
            Pick::Index(index) => index,
        };
        if let ([_], [card], None) = (picks, &self.used[..], self.renumbered) {
            return Ok(card.identity(IdentityEvidence::DriverProcess));
        }
        if let Some(doubt) = self.renumbered.or(self.disorder) {
            return Err(doubt);
        }
        // Hiding cards keeps their order, so a process seen on as many cards as it picks has just those.
        if self.used.len() == picks.len() && picks.iter().all(|pick| matches!(pick, Pick::Index(_))) {
            let before = picks.iter().filter(|other| matches!(other, Pick::Index(other) if *other < index));
            return Ok(self.used[before.count()].identity(IdentityEvidence::DriverProcess));
        }
        if self.confined && self.whole.len() > 1 {
            return Err(
                "a scheduler or container may have renumbered the cards, and the driver does not show how",
            );
        }
        if !self.used.iter().all(|card| picks.iter().any(|pick| pick.among(&self.whole).id == card.id)) {
            return Err("the driver lists the process on a card that its variables do not name");
        }
        let card = self.whole[index];
        let seen = self.used.iter().any(|used| used.id == card.id);
        Ok(card.identity(if seen { IdentityEvidence::DriverProcess } else { IdentityEvidence::VisibleIndex }))
    }
}
