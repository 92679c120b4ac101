//! What each kind of key accepts, and how settings are compared and written.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use gputally_model::report::PciAddress;

use super::units::{parse_address, parse_fraction, parse_size, parse_time};
use super::values::{AmdBackend, DAY, MINUTE, Settings, Slurm, SlurmGpuOrder};
use crate::hostlist;

const MIN_TIME: Duration = Duration::from_millis(100);
/// Sums of times stay far from overflow.
const MAX_YEARS: u32 = 100;
const MIN_SIZE: ByteSize = ByteSize::kb(64);

const SWITCH: &[(&str, bool)] =
    &[("true", true), ("false", false), ("yes", true), ("no", false), ("on", true), ("off", false)];
const LEVELS: &[(&str, &str)] = &[("states", "states"), ("full", "full")];
const AMD_BACKENDS: &[(&str, AmdBackend)] =
    &[("sysfs", AmdBackend::Sysfs), ("rocm-smi", AmdBackend::RocmSmi)];
const GPU_ORDERS: &[(&str, SlurmGpuOrder)] =
    &[("unknown", SlurmGpuOrder::Unknown), ("pci", SlurmGpuOrder::Pci), ("minor", SlurmGpuOrder::Minor)];

/// Where a key's value goes.
pub(super) enum Field<'a> {
    Directory(&'a mut PathBuf),
    OptionalPath(&'a mut Option<PathBuf>),
    Library(&'a mut Option<PathBuf>),
    Name(&'a mut Option<String>),
    Containers(&'a mut Vec<String>),
    Address(&'a mut Option<SocketAddr>),
    Switch(&'a mut bool),
    Time(&'a mut Duration),
    /// A time after which something is deleted.
    Retention(&'a mut Duration),
    Size(&'a mut u64),
    Fraction(&'a mut f64),
    /// A fraction below 1.
    SmallFraction(&'a mut f64),
    AmdBackend(&'a mut AmdBackend),
    GpuOrder(&'a mut SlurmGpuOrder),
    Level(&'a mut &'static str),
}

impl Settings {
    /// Copies from `wanted` the settings that can change without a restart. Returns the keys that changed.
    pub fn adopt(&mut self, wanted: &Self) -> Vec<&'static str> {
        let before = self.clone();
        self.verdicts = wanted.verdicts.clone();
        self.stacks = wanted.stacks.clone();
        self.jobs.end_grace = wanted.jobs.end_grace;
        self.history.checkpoint_every = wanted.history.checkpoint_every;
        self.slurm = Slurm { spool_dir: self.slurm.spool_dir.take(), ..wanted.slurm.clone() };
        self.differences(&before)
    }

    /// The keys that have another value in `other`.
    pub fn differences(&self, other: &Self) -> Vec<&'static str> {
        let (mut ours, mut theirs) = (self.clone(), other.clone());
        let pairs = ours.fields().into_iter().zip(theirs.fields());
        pairs.filter_map(|((key, one), (_, other))| (one.value() != other.value()).then_some(key)).collect()
    }

    /// Every key that has a value, as a configuration file.
    pub fn to_toml(&self) -> String {
        let mut settings = self.clone();
        let fields = settings.fields().into_iter();
        fields.filter_map(|(key, field)| Some(format!("{key} = {}\n", field.value()?))).collect()
    }
}

pub(super) fn names() -> Vec<&'static str> {
    Settings::default().fields().into_iter().map(|(name, _)| name).collect()
}

impl Field<'_> {
    /// Whether [`Self::set`] adds to the earlier values.
    pub fn is_list(&self) -> bool {
        matches!(self, Self::Containers(_) | Self::GpuOrder(_))
    }

    /// Parses and stores a value from a file in `dir`. The error says what to write instead.
    pub fn set(self, text: &str, dir: &Path) -> Result<(), String> {
        match self {
            Self::Directory(field) => *field = path(text, dir)?,
            Self::OptionalPath(field) => *field = Some(path(text, dir)?),
            // A bare name is for the loader to find.
            Self::Library(field) if !text.contains('/') => *field = Some(text.into()),
            Self::Library(field) => *field = Some(path(text, dir)?),
            Self::Name(field) => *field = Some(text.to_owned()),
            Self::Containers(field) => field.push(container(text)?),
            Self::Address(field) => *field = Some(parse_address(text)?),
            Self::Switch(field) => {
                *field = choose(text, SWITCH).map_err(|_| "write true or false".to_owned())?;
            }
            Self::Time(field) => *field = time(text)?,
            Self::Retention(field) => {
                let time = time(text)?;
                if text.parse::<f64>().is_ok() && time < 60 * MINUTE {
                    return Err(format!(r#"that could be seconds or days; write "{text}s" or "{text}d""#));
                }
                *field = time;
            }
            Self::Size(field) => match parse_size(text)? {
                size if size < MIN_SIZE.as_u64() => {
                    return Err(format!(r#"that is {size} bytes, and the least is "64KB""#));
                }
                size => *field = size,
            },
            Self::Fraction(field) => *field = parse_fraction(text)?,
            Self::SmallFraction(field) => match parse_fraction(text)? {
                1.0 => return Err(r#"that is 100%; for one percent write 0.01 or "1%""#.to_owned()),
                fraction => *field = fraction,
            },
            Self::AmdBackend(field) => *field = choose(text, AMD_BACKENDS)?,
            Self::GpuOrder(field) => add_gpu_order(field, text)?,
            Self::Level(field) => *field = choose(text, LEVELS)?,
        }
        Ok(())
    }

    fn value(self) -> Option<toml::Value> {
        Some(match self {
            Self::Directory(path) => path.display().to_string().into(),
            Self::OptionalPath(path) | Self::Library(path) => path.as_ref()?.display().to_string().into(),
            Self::Name(name) => name.clone()?.into(),
            Self::Containers(names) => names.clone().into(),
            Self::Address(address) => address.as_ref()?.to_string().into(),
            Self::Switch(on) => (*on).into(),
            Self::Time(time) | Self::Retention(time) => humantime::format_duration(*time).to_string().into(),
            Self::Size(bytes) => i64::try_from(*bytes).unwrap_or(i64::MAX).into(),
            Self::Fraction(fraction) | Self::SmallFraction(fraction) => (*fraction).into(),
            Self::AmdBackend(backend) => name_of(backend, AMD_BACKENDS)?.into(),
            Self::GpuOrder(SlurmGpuOrder::Listed(names)) => names.clone().into(),
            Self::GpuOrder(order) => name_of(order, GPU_ORDERS)?.into(),
            Self::Level(level) => (*level).into(),
        })
    }
}

fn path(text: &str, dir: &Path) -> Result<PathBuf, String> {
    if text.starts_with(['~', '$']) {
        return Err("~ and environment variables are not expanded; write the whole path".to_owned());
    }
    Ok(dir.join(text))
}

/// A cgroup's path, or the ID of a job that no user can name. A container's whole ID is cut as the job's is.
fn container(text: &str) -> Result<String, String> {
    let is_plain =
        |name: &str| !name.is_empty() && name.bytes().all(|it| it.is_ascii_graphic() && it != b'*');
    match text.split_once(':') {
        _ if text.starts_with('/') && is_plain(text.trim_matches('/')) => Ok(text.to_owned()),
        Some((engine @ ("docker" | "podman"), id))
            if id.len() >= 12 && id.bytes().all(|byte| byte.is_ascii_hexdigit()) =>
        {
            Ok(format!("{engine}:{}", id[..12].to_lowercase()))
        }
        Some(("k8s", uid))
            if uid.len() >= 32 && uid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-') =>
        {
            Ok(text.to_lowercase())
        }
        Some(("systemd", unit)) if is_plain(unit) && unit.ends_with(".service") => Ok(text.to_owned()),
        _ => {
            Err("write docker:ID, podman:ID, k8s:POD-UID, systemd:NAME.service, or a cgroup's path such as \
                  /monitoring.slice"
                .to_owned())
        }
    }
}

/// Takes one of the choices, or more of a list of GPUs.
fn add_gpu_order(order: &mut SlurmGpuOrder, text: &str) -> Result<(), String> {
    let is_list = text.contains(|it: char| it.is_ascii_digit());
    let mut names = match std::mem::replace(order, SlurmGpuOrder::Unknown) {
        SlurmGpuOrder::Unknown if !is_list => return choose(text, GPU_ORDERS).map(|choice| *order = choice),
        SlurmGpuOrder::Unknown => Vec::new(),
        SlurmGpuOrder::Listed(names) if is_list => names,
        _ => return Err("write one choice, or only GPUs".to_owned()),
    };
    for name in hostlist::expand(text).map_err(|error| error.root_cause().to_string())? {
        let name = name.strip_prefix("File=").unwrap_or(&name);
        // A number is a device file's.
        let name = if name.parse::<u32>().is_ok() { format!("/dev/nvidia{name}") } else { name.to_owned() };
        if !["/dev/nvidia", "/dev/dri/renderD", "GPU-", "MIG-"].iter().any(|start| name.starts_with(start))
            && PciAddress::parse(&name).is_none()
        {
            return Err(r#"write device files, as in "/dev/nvidia[1-3]", UUIDs or PCI addresses"#.to_owned());
        }
        if names.contains(&name) {
            return Err(format!("{name} is listed twice"));
        }
        names.push(name);
    }
    *order = SlurmGpuOrder::Listed(names);
    Ok(())
}

fn time(text: &str) -> Result<Duration, String> {
    match parse_time(text)? {
        time if time < MIN_TIME => Err(format!("the shortest time is \"{MIN_TIME:?}\"")),
        time if time > MAX_YEARS * 366 * DAY => Err(format!("the longest time is \"{MAX_YEARS} years\"")),
        time => Ok(time),
    }
}

fn choose<T: Clone>(text: &str, choices: &[(&'static str, T)]) -> Result<T, String> {
    let spelled = text.to_lowercase().replace('_', "-");
    choices.iter().find(|(name, _)| *name == spelled).map(|(_, choice)| choice.clone()).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        format!("the nearest choice is \"{}\", of {}", nearest(text, &names), names.join(", "))
    })
}

fn name_of<T: PartialEq>(value: &T, choices: &[(&'static str, T)]) -> Option<&'static str> {
    choices.iter().find(|(_, choice)| choice == value).map(|(name, _)| *name)
}

/// The name most like `written`. The right key in a wrong section is very like it.
pub(super) fn nearest<'a>(written: &str, names: &[&'a str]) -> &'a str {
    fn last(name: &str) -> &str {
        name.rsplit('.').next().unwrap_or(name)
    }
    let written = written.to_lowercase();
    let similarity = |name: &str| {
        let (one, other) = (last(&written), last(name));
        strsim::jaro_winkler(one, other)
            + strsim::sorensen_dice(one, other)
            + strsim::sorensen_dice(&written, name) / 2.0
    };
    names.iter().copied().max_by(|a, b| similarity(a).total_cmp(&similarity(b))).unwrap_or_default()
}
