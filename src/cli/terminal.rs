//! Everything that the command prints. Results that a script may read go to standard output, the rest to standard error.

use std::io::{IsTerminal, Write};
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::builder::styling::AnsiColor;
use hotfold::Progress;
use indicatif::{ProgressBar, ProgressStyle};

use super::failures::{CannotRun, Usage};

pub struct Terminal {
    quiet: bool,
    timings: bool,
    started: Instant,
    /// Draws nothing unless standard error is a terminal.
    bar: ProgressBar,
    phases: Mutex<Vec<(&'static str, Instant)>>,
    /// Said last, if the command succeeds.
    closing: Mutex<Vec<String>>,
}

/// The phases of a rewrite, in order. Any other phase counts as the planning one.
const STAGES: [&str; 6] = ["analyze", "plan", "link", "verify", "describe", "write"];
/// The length of the progress bar.
const STEPS: usize = 100;

impl Terminal {
    pub fn new(quiet: bool, timings: bool) -> Self {
        let bar = if quiet { ProgressBar::hidden() } else { ProgressBar::new(STEPS as u64) };
        if let Ok(style) = ProgressStyle::with_template("{spinner} [{bar:20}] {msg} ({elapsed})") {
            bar.set_style(style.progress_chars("=> "));
        }
        Self { quiet, timings, started: Instant::now(), bar, phases: Mutex::default(), closing: Mutex::default() }
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// Says what was done, unless asked to be quiet.
    pub fn say(&self, text: &str) {
        if !self.quiet {
            self.note(text);
        }
    }

    /// Prints a command's result. A reader that has seen enough, such as `head`, is no error.
    pub fn print(&self, text: &str) -> Result<()> {
        match self.bar.suspend(|| writeln!(std::io::stdout(), "{text}")) {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
            result => result.context("cannot write to standard output"),
        }
    }

    fn note(&self, text: &str) {
        // With standard error gone there is nowhere left to complain.
        _ = self.bar.suspend(|| writeln!(std::io::stderr(), "{text}"));
    }

    fn complain(&self, severity: &str, colour: AnsiColor, message: &str) {
        let style = if wants_colour() { colour.on_default().bold() } else { Default::default() };
        self.note(&format!("hotfold: {style}{severity}:{style:#} {message}"));
    }

    pub fn finish(&self, result: Result<()>) -> ExitCode {
        self.bar.finish_and_clear();
        if let (Ok(()), Ok(closing)) = (&result, self.closing.lock()) {
            closing.iter().for_each(|sentence| self.say(&format!("  {sentence}")));
        }
        if self.timings {
            self.print_timings();
        }
        let Err(error) = result else { return ExitCode::SUCCESS };
        self.complain("error", AnsiColor::Red, &format!("{error:#}"));
        let status = error.downcast_ref().map(CannotRun::exit_status);
        ExitCode::from(status.unwrap_or(if error.is::<Usage>() { 2 } else { 1 }))
    }

    fn print_timings(&self) {
        let phases = self.phases.lock().map(|phases| phases.clone()).unwrap_or_default();
        let ends = phases.iter().skip(1).map(|phase| phase.1).chain([Instant::now()]);
        let spans = phases.iter().zip(ends).map(|(&(name, start), end)| (name, end - start));
        for (name, time) in spans.chain([("total", self.elapsed())]) {
            self.note(&format!("{:8.3} s  {name}", time.as_secs_f64()));
        }
    }
}

fn wants_colour() -> bool {
    let setting = |name| std::env::var_os(name).unwrap_or_default();
    std::io::stderr().is_terminal() && setting("NO_COLOR").is_empty() && setting("TERM") != "dumb"
}

impl Progress for Terminal {
    fn phase(&self, name: &'static str) {
        if let Ok(mut phases) = self.phases.lock() {
            phases.push((name, Instant::now()));
        }
        self.step(STAGES.iter().position(|&stage| stage == name).unwrap_or(1), STAGES.len());
        self.bar.set_message(name);
        if !self.bar.is_hidden() {
            self.bar.enable_steady_tick(Duration::from_millis(100));
        }
    }

    fn step(&self, done: usize, total: usize) {
        self.bar.set_position((done * STEPS / total.max(1)) as u64);
    }

    fn suspended(&self, work: &mut dyn FnMut()) {
        self.bar.suspend(work);
    }

    fn tell(&self, sentence: &str) {
        self.say(sentence);
    }

    fn summarize(&self, sentence: &str) {
        if let Ok(mut closing) = self.closing.lock() {
            closing.push(sentence.into());
        }
    }

    fn warn(&self, message: &str) {
        self.complain("warning", AnsiColor::Yellow, message);
    }
}
