/* Keeps the code that an idle daemon never runs apart from the rest. The kernel maps a program's code in blocks of
   64 KiB or more, so code that is mixed in takes memory although it is not used. */
SECTIONS {
  .text.rare : {
    /* Stacks and places in the code */
    *(.text.*py_spy* .text.*remoteprocess* .text.*regex_* .text.*aho_corasick* .text.*goblin* .text.*gimli*)
    *(.text.*addr2line* .text.*framehop* .text.*iced_x86* .text.*demangle* .text.*ruzstd* .text.*stacks*)
    *(.text.*6places* .text.*2os6sample* .text.*netlink_packet* .text.*perf_event* .text.*miniz_oxide*)
    /* TLS, and Kubernetes' API server */
    *(.text.*rustls* .text.*webpki* .text._ZN4ring* .text.*ureq* .text.*10pod_events*)
    *libring-*(.text .text.*)
    /* SQLite's extensions */
    *(.text.fts* .text.sqlite3Fts* .text.rtree* .text.json*)
    /* The other commands */
    *(.text.*ratatui* .text.*crossterm* .text.*clap_complete* .text.*clap_mangen*)
    *(.text.*8gputally3top* .text.*8gputally4html* .text.*8gputally4view* .text.*8gputally5merge*)
    *(.text.*8gputally6doctor* .text.*8gputally4load* .text.*8gputally3run* .text.*8gputally3nri*)
    *(.text.*8gputally5slurm* .text.*8gputally4talp* .text.*nvml_wrapper* .text.*gputally_api* .text.*gputally_proto*)
    *(.text.*8gputally6client* .text.*8gputally6report* .text.*8gputally10scheduling* .text.*8gputally7release*)
    *(.text.*8gputally5query* .text.*8gputally6events* .text.*8gputally8job_name* .text.*8gputally6health*)
    *(.text.*transport*channel* .text.*hyper*client* .text.*2h26client* .text.*clap_builder6output*)
    /* Jobs, their verdicts and their stored forms */
    *(.text.*9collector3job3Job* .text.*9collector7process* .text.*8segments3mpi*)
    *(.text.*verdict* .text.*evidence* .text.*gputally_model* .text.*serde* .text.*slice4sort* .text.*fmt..Debug*)
  }
} INSERT AFTER .text;
