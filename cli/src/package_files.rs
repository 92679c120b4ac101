//! The files of a package that come out of the binary: the shim, man pages and shell completions.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_complete::Shell;

use crate::command_line::CommandLine;
use crate::inject::unpack;

pub fn write(directory: &Path) -> Result<()> {
    let write = || {
        let [man, completions] = ["man", "completions"].map(|name| directory.join(name));
        fs::create_dir_all(&man)?;
        fs::create_dir_all(&completions)?;
        fs::create_dir_all(directory.join("lib"))?;
        unpack::write(&directory.join("lib"))?;
        clap_mangen::generate_to(public(), man)?;
        [Shell::Bash, Shell::Zsh, Shell::Fish].into_iter().try_for_each(|shell| {
            clap_complete::generate_to(shell, &mut public(), env!("CARGO_BIN_NAME"), &completions).map(drop)
        })
    };
    write().with_context(|| format!("cannot write in {}", directory.display()))
}

/// The command line without its hidden subcommands, which completions would offer.
fn public() -> Command {
    let whole = CommandLine::command();
    Command::new(env!("CARGO_BIN_NAME"))
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .after_help(
            "The manual is in /usr/share/doc/gputally, and the settings in /etc/gputally/gputally.toml.",
        )
        .subcommand_required(true)
        .args(whole.get_arguments())
        .subcommands(whole.get_subcommands().filter(|command| !command.is_hide_set()))
}
