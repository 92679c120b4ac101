//! Why OpenMP is not measured, where both the shim and a look from outside can find it out.

/// The program runs on GCC's runtime.
pub const LIBGOMP: &str = "GCC's libgomp has no tool interface, so its waits count as useful and its workers are in \
    no figure; to measure them, install LLVM's libomp and add libomp.so.5 to LD_PRELOAD";
/// The user has switched OpenMP's tools off.
pub const TOOLS_DISABLED: &str = "OMP_TOOL is disabled; unset it to measure OpenMP";
/// The program has taken the runtime's one place for a tool.
pub const OTHER_TOOL: &str = "the program has an OMPT tool of its own, and the runtime takes only one";
