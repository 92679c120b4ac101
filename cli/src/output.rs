//! A file for a report: checked before the command starts, and not touched until the command has ended.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub struct OutputFile {
    path: PathBuf,
    target: Target,
}

enum Target {
    /// A pipe, a device or one of our own streams.
    Stream(File),
    /// A plain file, by its real path. The file is opened again at the end, since the command may have replaced it.
    Plain(PathBuf),
}

impl OutputFile {
    pub fn check(path: &Path) -> Result<Self> {
        let target = probe(path).with_context(|| format!("cannot write the report to {}", path.display()))?;
        Ok(Self { path: path.to_owned(), target })
    }

    pub fn would_overwrite(&self, other: &Self) -> bool {
        matches!((&self.target, &other.target), (Target::Plain(own), Target::Plain(other)) if own == other)
    }

    pub fn write(self, text: &str) -> Result<()> {
        let written = match self.target {
            Target::Stream(mut stream) => stream.write_all(text.as_bytes()),
            Target::Plain(_) => fs::write(&self.path, text),
        };
        written.with_context(|| format!("cannot write the report to {}", self.path.display()))
    }
}

fn probe(path: &Path) -> io::Result<Target> {
    match fs::metadata(path) {
        Ok(found) => {
            // Opening `/dev/stdout` anew would truncate what the command has written to it.
            for own in [io::stdout().as_fd(), io::stderr().as_fd()] {
                let own = File::from(own.try_clone_to_owned()?);
                if own.metadata().is_ok_and(|own| (own.dev(), own.ino()) == (found.dev(), found.ino())) {
                    return Ok(Target::Stream(own));
                }
            }
            let file = File::options().write(true).open(path)?;
            Ok(if found.is_file() {
                Target::Plain(fs::canonicalize(path).unwrap_or_else(|_| path.into()))
            } else {
                Target::Stream(file)
            })
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {
            File::options().append(true).create(true).open(path)?;
            // Where the path is a dangling link, the new file is its target.
            let real = fs::canonicalize(path)?;
            fs::remove_file(&real)?;
            Ok(Target::Plain(real))
        }
        Err(error) => Err(error),
    }
}
