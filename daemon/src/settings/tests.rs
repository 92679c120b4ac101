use std::path::Path;
use std::time::Duration;

use super::*;

fn read(bytes: impl AsRef<[u8]>) -> Result<Settings, String> {
    let file = File::parse(Path::new("/etc/g.toml"), bytes.as_ref());
    file.map(|file| file.settings)
        .map_err(|problems| problems.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))
}

const EVERY_KEY: &str = r#"
runtime_dir = "/r"
state_dir = "state" # beside the file
node_name = "n1"
operators_group = 500
trusted_containers = ["docker:0123456789ABcdef", "/monitoring.slice"]
[devices]
sysfs = "/host/sys"
nvml_library = "libnvidia-ml.so.2"
amd_backend = "sysfs"
[jobs]
end_grace = 1
survey_every = "100ms"
slurm_gpu_order = "PCI"
flux_user = 977
[verdicts]
window = 3
stall_after = 4
idle_after = 5
idle_below = "2%"
computing_from = 0.9
high_power = 0.5
spin_is_hang = true
active_cpu = 0.1
[stacks]
enabled = false
[slurm]
inject = false
cuda_hip_level = "full"
reports = false
report_dir = "/home/%u"
spool_dir = "/s"
[kubernetes]
pod_logs = "/p"
kubelet_socket = "/k.sock"
service_account = "/sa"
[metrics]
listen = 9
token_file = "/t"
public_jobs = true
[tcp]
listen = "127.0.0.1:8"
certificate = "node.pem"
key = "/k"
authority = "/a"
revoked = "/v"
operators = "/o"
[history]
enabled = false
keep_for = "6s"
max_size = "64KB"
checkpoint_every = 7
"#;

#[test]
fn each_key_sets_its_own_field() {
    let seconds = Duration::from_secs;
    let expected = Settings {
        runtime_dir: Some("/r".into()),
        state_dir: Some("/etc/state".into()),
        node_name: Some("n1".into()),
        operators_group: Some("500".into()),
        trusted_containers: vec!["docker:0123456789ab".into(), "/monitoring.slice".into()],
        devices: Devices {
            sysfs: "/host/sys".into(),
            nvml_library: Some("libnvidia-ml.so.2".into()),
            amd_backend: AmdBackend::Sysfs,
        },
        jobs: Jobs {
            end_grace: seconds(1),
            survey_every: seconds(1) / 10,
            slurm_gpu_order: SlurmGpuOrder::Pci,
            flux_user: Some("977".into()),
        },
        verdicts: Verdicts {
            window: seconds(3),
            stall_after: seconds(4),
            idle_after: seconds(5),
            idle_below: 0.02,
            computing_from: 0.9,
            high_power: 0.5,
            spin_is_hang: true,
            active_cpu: 0.1,
        },
        stacks: Stacks { enabled: false },
        slurm: Slurm {
            inject: false,
            cuda_hip_level: "full",
            reports: false,
            report_dir: "/home/%u".into(),
            spool_dir: Some("/s".into()),
        },
        kubernetes: Kubernetes {
            pod_logs: "/p".into(),
            kubelet_socket: "/k.sock".into(),
            service_account: Some("/sa".into()),
        },
        metrics: Metrics {
            listen: Some(([127, 0, 0, 1], 9).into()),
            token_file: Some("/t".into()),
            public_jobs: true,
        },
        tcp: Tcp {
            listen: Some(([127, 0, 0, 1], 8).into()),
            certificate: Some("/etc/node.pem".into()),
            key: Some("/k".into()),
            authority: Some("/a".into()),
            revoked: Some("/v".into()),
            operators: Some("/o".into()),
        },
        history: History {
            enabled: false,
            keep_for: seconds(6),
            max_size: 64_000,
            checkpoint_every: seconds(7),
        },
    };
    assert_eq!(read(EVERY_KEY).unwrap(), expected);
    assert_eq!(read(expected.to_toml()).unwrap(), expected);
    assert_eq!(read("").unwrap(), Settings::default());
}

#[test]
fn other_systems_editors_change_nothing() {
    let windows = format!("\u{feff}{}", EVERY_KEY.replace('\n', "\r\n"));
    let files: [Vec<u8>; 5] = [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        windows.into(),
        EVERY_KEY.replace('\n', "\r").into(),
        [b"# Jos\xe9's node", EVERY_KEY.as_bytes()].concat(),
    ];
    for file in files {
        assert_eq!(read(file).unwrap(), read(EVERY_KEY).unwrap());
    }
    assert!(read("\u{feff}\r\n\r\nx = 1\r\n").unwrap_err().contains("line 3:"));
    assert!(read(b"state_dir = '/Jos\xe9'").unwrap_err().contains("not UTF-8"));
}

#[test]
fn times_are_read_as_people_write_them() {
    for (seconds, forms) in [
        (0.5, &["0.5", "'500ms'", "'0.5 s'", "'500 milliseconds'"][..]),
        (90.0, &["90", "90.0", "'90'", "'90s'", "' 90 Seconds '", "'1m30s'", "'1.5 min'", "'0:01:30'"]),
        (300.0, &["'5m'", "'5 minutes'", "'5 MIN'", "'5\u{a0}mins'"]),
        (5400.0, &["5_400", "'1.5h'", "'1h 30m'", "'1 hour, 30 minutes'", "'01:30:00'", "01:30:00"]),
        (1800.0, &["'.5h'", "'PT30M'"]),
        (129_600.0, &["'P1DT12H'"]),
        (172_800.0, &["'2d'", "'2 days'", "'2-00:00:00'", "'2-00:00'", "'48:00:00'", "'48H'"]),
    ] {
        for form in forms {
            let settings = read(format!("verdicts.window = {form}")).unwrap();
            assert_eq!(settings.verdicts.window.as_secs_f64(), seconds, "{form}");
        }
    }
}

#[test]
fn sizes_are_decimal_unless_they_say_otherwise() {
    for (bytes, forms) in [
        (256_000_000, &["256_000_000", "'256MB'", "'256 mb'", "'256M'", "'256 megabytes'", "'0.256GB'"][..]),
        (3 << 29, &["'1.5GiB'", "'1536Mi'", "'1610612736 bytes'"]),
    ] {
        for form in forms {
            assert_eq!(read(format!("history.max_size = {form}")).unwrap().history.max_size, bytes, "{form}");
        }
    }
}

#[test]
fn a_mistake_is_refused_with_its_line_and_a_fix() {
    for (text, fix) in [
        (
            "[verdicts]\nstal_after = 1",
            "no key stal_after in [verdicts]; the nearest is stall_after in [verdicts]",
        ),
        ("[verdicts]\nIdle-After = 1", "the nearest is idle_after in"),
        ("[history]\nsize = 1", "the nearest is max_size in"),
        ("[jobs]\nwindow = 1", "the nearest is window in [verdicts]"),
        ("[history]\nstate_dir = 'x'", "the nearest is state_dir above the first section"),
        ("\nkeep_for = 1", "the nearest is keep_for in [history]"),
        ("\n[verdict]\nwindow = 1", "no section [verdict]; the nearest is [verdicts]"),
        ("\nhistory = false", "history is a section"),
        ("\n[[jobs]]", "jobs is a section"),
        ("[jobs]\nslurm_gpu_order = 'pcie'", "the nearest choice is \"pci\", of unknown, pci, minor"),
        ("[jobs]\nend_grace = 5m # why", "put the value in quotes: \"5m\""),
        ("[jobs]\nend_grace = “5m”", "straight quotes"),
        ("[jobs]\nend_grace = [1]", "takes one value"),
        ("[jobs]\nend_grace = ''", "leave the key out"),
        ("[jobs]\nend_grace = '5M'", "minutes or months"),
        ("[jobs]\nend_grace = '01:30'", "give all three"),
        ("[jobs]\nend_grace = '1 30m'", "write a time"),
        ("[jobs]\nend_grace = '1,5h'", "write a time"),
        ("[jobs]\nend_grace = '18446744073709551615s 1000ms'", "write a time"),
        ("[jobs]\nend_grace = '0:90:00'", "write a time"),
        ("[jobs]\nend_grace = nan", "write a time"),
        ("[jobs]\nend_grace = true", "write a time"),
        ("[jobs]\nend_grace = -1", "negative"),
        ("[jobs]\nend_grace = 0", "the shortest time is \"100ms\""),
        ("[jobs]\nend_grace = 1e18", "the longest time"),
        ("[history]\nkeep_for = 30", "write \"30s\" or \"30d\""),
        ("[history]\nmax_size = 256", "that is 256 bytes"),
        ("[history]\nmax_size = '1,5 GB'", "write a size"),
        ("[history]\nenabled = 'maybe'", "true or false"),
        ("[verdicts]\nidle_below = 1", "that is 100%"),
        ("[verdicts]\ncomputing_from = 70", "from 0 to 1"),
        ("trusted_containers = [\n'docker:grafana']", "write docker:ID"),
        ("\n```toml", "Markdown fence"),
        ("\ntrusted_containers = '/'", "a cgroup's path"),
        ("\ntrusted_containers = ['session:1']", "write docker:ID"),
        ("\nstate_dir = '~/state'", "not expanded"),
        ("state_dir = 'a'\nstate_dir = 'b'", "duplicate key"),
    ] {
        let error = read(text).expect_err(text);
        assert!(error.starts_with("/etc/g.toml, line 2: ") && error.contains(fix), "{text}\n{error}");
    }
}

#[test]
fn a_pasted_character_is_named_wherever_it_does_harm() {
    for (line, name) in [
        ("end_grace\u{a0}= 1", "column 10 holds a no-break space (U+00A0)"),
        ("\u{a0}\u{a0}end_grace = 1", "column 1 holds a no-break space"),
        ("end_grace =\u{a0}1", "a no-break space"),
        ("end_grace = 1\u{a0}# why", "a no-break space"),
        ("end_grace = '1s'\u{a0}", "a no-break space"),
        ("\u{a0}", "a no-break space"),
        ("[history]\u{a0}", "a no-break space"),
        ("'end_grace\u{a0}' = 1", "a no-break space"),
        ("end_grace = '1\u{202f}000'", "a narrow no-break space (U+202F)"),
        ("end_\u{200b}grace = 1", "a zero-width space (U+200B)"),
        ("slurm_gpu_order = 'pci\u{200e}'", "a mark of text direction"),
        ("\u{feff}end_grace = 1", "a byte order mark"),
        ("end_grace = '2–00:00:00'", "a typographic dash (U+2013)"),
        ("end_grace ＝ 1", "a full-width character"),
        ("end_grace = 1\u{2063}", "an invisible character (U+2063)"),
    ] {
        let error = read(format!("[jobs]\n{line}\n")).expect_err(line);
        assert!(error.starts_with("/etc/g.toml, line 2: ") && error.contains(name), "{line}\n{error}");
    }
    assert!(!read("jobs.end_grace = 5m # “why”\u{a0}").unwrap_err().contains("U+"));
    let file = File::parse(Path::new("g"), "operators_group = 'a\u{a0}b'".as_bytes()).unwrap();
    assert!(file.problem("operators_group", "no such group").to_string().contains("a no-break space"));
}

#[test]
fn every_mistake_is_listed_from_the_top_down() {
    let error = read("[verdicts]\nwindow = 'x'\n[history]\nkeep = 1\nenabled = 3").unwrap_err();
    let lines: Vec<_> = error.lines().map(|line| line.split([',', ':']).nth(1).unwrap()).collect();
    assert_eq!(lines, [" line 2", " line 4", " line 5"]);
}

/// The example as it is, then with every key's `#` taken away.
#[test]
fn the_example_shows_every_key_with_its_default() {
    let example = include_str!("../../../deploy/gputally.toml");
    assert_eq!(read(example).unwrap(), Settings::default());
    let is_key = |line: &&str| line.starts_with(char::is_alphabetic);
    let lines = example.lines().map(|line| line.strip_prefix('#').filter(is_key).unwrap_or(line));
    let mut shown = read(lines.collect::<Vec<_>>().join("\n")).unwrap();
    assert_eq!(
        example.lines().filter_map(|line| line.strip_prefix('#')).filter(is_key).count(),
        keys::names().len()
    );
    // These have no fixed default.
    (shown.runtime_dir, shown.state_dir, shown.operators_group) = (None, None, None);
    (shown.devices.nvml_library, shown.jobs.flux_user) = (None, None);
    (shown.node_name, shown.kubernetes.service_account) = (None, None);
    (shown.tcp, shown.metrics, shown.slurm.spool_dir) = (Tcp::default(), Metrics::default(), None);
    assert_eq!(shown, Settings::default());
}

#[test]
fn the_manual_lists_every_key_with_its_default() {
    let manual = include_str!("../../../docs/configuration.md");
    let section = manual.split("\n## ").find(|section| section.starts_with("Keys")).unwrap();
    let rows = section.lines().filter_map(|line| line.strip_prefix("| `")?.split_once("` | "));
    assert_eq!(rows.clone().map(|(key, _)| key).collect::<Vec<_>>(), keys::names());
    for (key, rest) in rows {
        if let Some((default, _)) = rest.strip_prefix('`').and_then(|rest| rest.split_once("` | ")) {
            assert_eq!(read(format!("{key} = {default}")).unwrap(), Settings::default(), "{key}");
        }
    }
}
