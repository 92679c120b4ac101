//! The options of `gputally load`.

use std::time::Duration;

use clap::{Args, ValueEnum};
use gputally_daemon::settings;
use serde::{Deserialize, Serialize};

use crate::arguments::{self, Form};

#[derive(Args)]
#[group(id = "load")]
pub struct Arguments {
    /// List the devices, with the kinds of memory that each has, and exit
    #[arg(long)]
    pub list: bool,
    /// Which to load, with commas between: cuda:N, opencl:PLATFORM.N, or cuda, opencl:PLATFORM, opencl, all
    /// [default: the first GPU]
    #[arg(short, long, value_name = "LIST", value_delimiter = ',')]
    pub device: Vec<String>,
    /// The kind of memory to take
    #[arg(long, value_name = "KIND", default_value = "device")]
    pub memory: Memory,
    /// What the kernels do with it
    #[arg(long, value_name = "MODE", default_value = "continuous")]
    pub touch: Touch,
    /// How much for each device, such as 4GiB, or a share of its free memory, such as 80%
    #[arg(long, default_value = "256MiB", value_parser = Size::parse)]
    pub size: Size,
    /// The share of the time in which kernels run, such as 0.25 or 25%
    #[arg(long, value_name = "SHARE", default_value = "100%", value_parser = settings::parse_fraction)]
    pub duty: f64,
    /// For how long, once the memory is filled
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = arguments::window)]
    pub duration: Duration,
    #[command(flatten)]
    pub form: Form,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Memory {
    /// The device's own
    Device,
    /// Shared with the host, and moved by the driver
    Managed,
    /// The host's, locked in place
    Pinned,
    /// The host's ordinary memory
    Malloc,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Touch {
    /// Nothing touches it, and the kernels only compute
    None,
    /// The host fills it and the device goes over it once; then the kernels only compute
    Once,
    /// The host fills it, and the kernels read and write it round and round
    Continuous,
}

#[derive(Clone, Copy)]
pub enum Size {
    Bytes(u64),
    /// A share of the device's free memory.
    Share(f64),
}

impl Size {
    pub fn parse(text: &str) -> Result<Self, String> {
        let size = match text.ends_with('%') {
            true => Self::Share(settings::parse_fraction(text)?),
            false => Self::Bytes(settings::parse_size(text)?),
        };
        match size {
            Self::Bytes(0) | Self::Share(0.0) => Err("give a positive size, such as 4GiB or 80%".to_owned()),
            size => Ok(size),
        }
    }

    /// The size in bytes, rounded down to whole vectors, and at least one vector.
    pub fn bytes(self, free: u64, vector: u64) -> u64 {
        #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "a share is from 0 to 1")]
        let bytes = match self {
            Self::Bytes(bytes) => bytes,
            Self::Share(share) => (free as f64 * share) as u64,
        };
        (bytes / vector).max(1) * vector
    }
}
