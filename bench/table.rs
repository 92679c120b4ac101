//! Prints each result beside its target, as it comes.

pub struct Table {
    has_peer: bool,
    misses: usize,
}

/// One measurement, with all its values in one unit.
pub struct Row<'a> {
    pub name: &'a str,
    pub unit: &'a str,
    pub result: f64,
    /// The highest acceptable result, and the reason for it.
    pub target: Option<(f64, &'a str)>,
    pub peer: Option<f64>,
}

pub fn row<'a>(name: &'a str, result: f64, unit: &'a str) -> Row<'a> {
    Row { name, unit, result, target: None, peer: None }
}

impl<'a> Row<'a> {
    pub fn at_most(self, limit: f64, why: &'a str) -> Self {
        Self { target: Some((limit, why)), ..self }
    }

    pub fn with_peer(self, peer: Option<f64>) -> Self {
        Self { peer, ..self }
    }

    /// Formats a value to three significant digits.
    fn show(&self, value: f64) -> String {
        let places =
            [100.0, 10.0, 1.0, 0.1].iter().filter(|&&size| value != 0.0 && value.abs() < size).count();
        format!("{value:.places$} {}", self.unit)
    }
}

impl Table {
    pub fn start(has_peer: bool) -> Self {
        let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let cores = std::thread::available_parallelism().map_or(0, Into::into);
        println!("{}, {cores} cores\n", model.map_or("An unknown processor", |(_, model)| model));
        let table = Self { has_peer, misses: 0 };
        table.line(["MEASURE", "GPUTALLY", "TALP", "AT MOST", "", ""]);
        table
    }

    fn line(&self, [name, result, peer, limit, outcome, why]: [&str; 6]) {
        let peer = if self.has_peer { format!("{peer:>11}") } else { String::new() };
        println!("{}", format!("{name:52}{result:>11}{peer}{limit:>11}  {outcome:6}  {why}").trim_end());
    }

    pub fn add(&mut self, row: Row) {
        let show = |value: Option<f64>| value.map(|value| row.show(value)).unwrap_or_default();
        let (limit, why) = row.target.unzip();
        let outcome = limit.map_or("", |limit| if row.result <= limit { "ok" } else { "MISSED" });
        self.misses += usize::from(outcome == "MISSED");
        self.line([
            row.name,
            &row.show(row.result),
            &show(row.peer),
            &show(limit),
            outcome,
            why.unwrap_or(""),
        ]);
    }

    pub fn finish(self) {
        println!("\nTargets missed: {}", self.misses);
    }
}

/// The value that `percent` percent of the values do not exceed.
pub fn percentile(mut values: Vec<f64>, percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) * percent / 100]
}
