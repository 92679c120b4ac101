//! Prerequisites. A case that lacks one is skipped by name, or fails when `CI` is set.

use libtest_mimic::Trial;

#[derive(Clone, Copy)]
pub enum Need {
    /// A program on `PATH`.
    Program(&'static str),
    /// A file under `.tools`.
    Tool(&'static str),
    /// A file of the system's.
    File(&'static str),
    /// The right to act as another user.
    Root,
    /// This version of Linux, or a later one.
    Kernel(u32, u32),
}

impl Need {
    fn missing(self) -> Option<String> {
        let (met, name) = match self {
            Need::Program(name) => {
                let path = std::env::var_os("PATH").unwrap_or_default();
                (std::env::split_paths(&path).any(|dir| dir.join(name).exists()), name.to_owned())
            }
            Need::Tool(path) => (super::tools(path).exists(), format!(".tools/{path}")),
            Need::File(path) => (std::path::Path::new(path).exists(), path.to_owned()),
            Need::Root => (rustix::process::geteuid().is_root(), "root".to_owned()),
            Need::Kernel(major, minor) => {
                let release = rustix::system::uname().release().to_string_lossy().into_owned();
                let numbers = release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok());
                (numbers.ge([major, minor]), format!("Linux {major}.{minor}"))
            }
        };
        (!met).then_some(name)
    }
}

pub fn trial(name: &str, needs: &[Need], body: impl FnOnce() + Send + 'static) -> Trial {
    let name = name.trim_start_matches("e2e::");
    let missing = needs.iter().filter_map(|need| need.missing()).collect::<Vec<_>>().join(", ");
    if missing.is_empty() {
        return Trial::test(name, move || {
            body();
            Ok(())
        });
    }
    let in_ci = std::env::var_os("CI").is_some_and(|value| !value.is_empty());
    Trial::test(format!("{name} (skipped: needs {missing})"), move || Err(format!("needs {missing}").into()))
        .with_ignored_flag(!in_ci)
}

/// `case!(function, needs...)`, or `case!(function(argument), needs...)` for one of several variants.
macro_rules! case {
    ($body:ident $(($($argument:expr),*))? $(, $need:expr)* $(,)?) => {
        $crate::support::trial(
            concat!(module_path!(), "::", stringify!($body) $(, "(", stringify!($($argument),*), ")")?),
            &[$($need),*],
            move || $body($($($argument),*)?),
        )
    };
}
pub(crate) use case;
