//! `gputally register`, `end` and `pick`.

use std::path::Path;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use gputally_proto::v1 as pb;

use crate::arguments::Form;
use crate::client::{Client, Service};
use crate::print;

#[derive(Subcommand)]
pub enum Command {
    /// Print the best free devices, for CUDA_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES; reserves nothing
    Pick(Pick),
    /// Tell the daemon of a scheduler's job and the devices that it holds; operators only
    Register(Register),
    /// Tell the daemon that a scheduler's job is over; operators only
    End {
        /// The job's ID
        job: String,
        #[command(flatten)]
        form: Form,
    },
}

#[derive(Args)]
pub struct Pick {
    /// How many devices
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// Only this vendor's
    #[arg(long, value_parser = ["nvidia", "amd"])]
    vendor: Option<String>,
    /// Only those with this much memory free, such as 40GiB
    #[arg(long, value_name = "SIZE")]
    min_memory: Option<bytesize::ByteSize>,
    /// Print a line for the shell that sets the vendor's variable
    #[arg(long, conflicts_with = "json")]
    export: bool,
    #[command(flatten)]
    form: Form,
}

#[derive(Args)]
pub struct Register {
    /// The scheduler, a colon and its name for the job, such as lsf:1234
    job: String,
    /// Its owner, by name or number
    #[arg(long, value_name = "USER", value_parser = user)]
    user: u32,
    /// A process that is in the job, with all that descend from it
    #[arg(long)]
    pid: Option<u32>,
    /// A cgroup whose processes are in the job, as /proc/PID/cgroup shows it
    #[arg(long, value_name = "PATH")]
    cgroup: Option<String>,
    /// The devices that it holds: UUIDs, PCI addresses or numbers, with commas between; "" for none
    #[arg(long, value_name = "LIST")]
    devices: Option<String>,
    /// The number of its nodes
    #[arg(long, value_name = "N")]
    nodes: Option<u32>,
    /// What lists show as its command
    #[arg(long, value_name = "TEXT")]
    command: Option<String>,
    /// Another ID that its cgroup may give it, such as slurm:SLUID
    #[arg(long, value_name = "ID")]
    alias: Option<String>,
    #[command(flatten)]
    form: Form,
}

fn user(text: &str) -> Result<u32, &'static str> {
    let named = || Some(nix::unistd::User::from_name(text).ok()??.uid.as_raw());
    text.parse().ok().or_else(named).ok_or("there is no such user; give a name or a number")
}

#[tokio::main(flavor = "current_thread")]
pub async fn start(command: Command, runtime_dir: &Path) -> Result<()> {
    let client = Client::connect(runtime_dir).await?;
    let (job, form) = match command {
        Command::Pick(options) => return print::answer(pick(&client, options).await?.as_bytes()),
        Command::Register(Register { job: id, user, pid, cgroup, devices, nodes, command, alias, form }) => {
            let devices = devices.map(|list| pb::DeviceNames {
                names: list.split(',').filter(|name| !name.trim().is_empty()).map(str::to_owned).collect(),
            });
            let (uid, total_nodes) = (Some(user), nodes);
            let request =
                pb::RegisterJobRequest { id, uid, pid, cgroup, devices, total_nodes, command, alias };
            (client.call(Service::register_job, request).await?.job, form)
        }
        Command::End { job: id, form } => {
            (client.call(Service::end_job, pb::EndJobRequest { id }).await?.job, form)
        }
    };
    if form.json {
        return print::answer(print::json(&job.context("the daemon's answer has no job")?)?.as_bytes());
    }
    job.and_then(|job| job.allocation?.unconfirmed_reason).inspect(|reason| print::warning(reason));
    Ok(())
}

async fn pick(client: &Client, Pick { count, vendor, min_memory, export, form }: Pick) -> Result<String> {
    let vendor =
        vendor.and_then(|name| pb::Vendor::from_str_name(&format!("VENDOR_{}", name.to_uppercase())));
    let min_free_memory_bytes = min_memory.map_or(0, |size| size.as_u64());
    let request =
        pb::PickDevicesRequest { count, vendor: vendor.map_or(0, i32::from), min_free_memory_bytes };
    let answer = client.call(Service::pick_devices, request).await?;
    Ok(match (form.json, export) {
        (true, _) => print::json(&answer)?,
        (_, true) => format!("export {}={}\n", answer.variable, shlex::try_quote(&answer.value)?),
        _ => answer.value + "\n",
    })
}
