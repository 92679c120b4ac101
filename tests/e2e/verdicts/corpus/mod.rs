//! Jobs whose truth is known: the cases in `tests/corpus/cases`, each under each of its MPIs.

mod case;
mod outcome;
mod program;
mod table;
mod watch;

use libtest_mimic::Trial;

use self::case::{Case, MpiName};
use self::outcome::Outcome;
use crate::support::{Mpi, Need, trial};

/// One case under one MPI, or under none.
struct Run {
    name: String,
    case: Case,
    mpi: Option<Mpi>,
}

impl Run {
    fn all() -> Vec<Self> {
        let mut runs = Vec::new();
        for (name, case) in case::load() {
            let mpis = case.mpis.as_deref().unwrap_or(&[MpiName::OpenMpi, MpiName::Mpich]);
            if mpis.is_empty() {
                runs.push(Self { name: name.clone(), case: case.clone(), mpi: None });
            }
            for mpi in mpis {
                let (suffix, mpi) = match mpi {
                    MpiName::OpenMpi => ("openmpi", Mpi::Open),
                    MpiName::Mpich => ("mpich", Mpi::Mpich),
                };
                runs.push(Self { name: format!("{name}::{suffix}"), case: case.clone(), mpi: Some(mpi) });
            }
        }
        runs
    }

    fn needs(&self) -> Vec<Need> {
        program::needs(&self.case, self.mpi)
    }

    fn play(&self) -> Outcome {
        Outcome { case: self.case.clone(), record: watch::watch(&self.case, self.mpi) }
    }
}

pub fn cases() -> Vec<Trial> {
    // `make verdicts` sets this, to a part of the names of the cases to run.
    if let Ok(only) = std::env::var("VERDICTS_TABLE") {
        let runs: Vec<_> = Run::all().into_iter().filter(|run| run.name.contains(&only)).collect();
        let needs: Vec<_> = runs.iter().flat_map(Run::needs).collect();
        return vec![trial(concat!(module_path!(), "::table"), &needs, move || table::print(&runs))];
    }
    let test = |run: Run| {
        trial(&format!("{}::{}", module_path!(), run.name), &run.needs(), move || {
            let explanation = run.play().explanation();
            assert!(explanation.is_empty(), "{explanation}");
        })
    };
    Run::all().into_iter().map(test).collect()
}
