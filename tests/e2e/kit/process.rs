//! Commands that cannot hang a test, and that explain themselves when they fail.

use std::ffi::OsStr;
use std::fmt;
use std::fs::File;
use std::io::{ErrorKind, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::{scratch, skip};

/// Only a hang takes this long, however loaded the machine is.
const PATIENCE: Duration = Duration::from_secs(180);

/// Makes hotfold copy every function that ran. Otherwise a small program's code might go untested.
const DISABLE: &str = "HOTFOLD_DISABLE";
const UNPROVED: &str = "HOTFOLD_UNPROVED";

/// Finds a tool on the `PATH`, or [skips](skip) the test.
pub fn require(tool: impl AsRef<Path>) -> PathBuf {
    let tool = tool.as_ref();
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut candidates = std::env::split_paths(&path).chain(["/usr/sbin".into()]).map(|folder| folder.join(tool));
    candidates.find(|file| file.is_file()).unwrap_or_else(|| skip(&format!("{} is not installed", tool.display())))
}

#[must_use]
pub struct Cmd(Command);

impl Cmd {
    pub fn new(program: impl AsRef<Path>) -> Self {
        let program = program.as_ref();
        if !program.is_absolute() {
            require(program);
        }
        let mut command = Command::new(program);
        command.current_dir(scratch("")).env_remove("HOTFOLD_COUNTS").env("LC_ALL", "C").stdin(Stdio::null());
        command.env(DISABLE, "spare-unprofitable");
        // A failed proof must fail the test, and not be mended by a plain copy.
        command.env(UNPROVED, scratch("unproved"));
        Self(command)
    }

    /// Lets hotfold leave alone the functions of a program that would not gain, as it does for its users.
    pub fn for_gain_only(mut self) -> Self {
        self.0.env_remove(DISABLE);
        self
    }

    /// Switches a pass off.
    pub fn without(self, pass: &str) -> Self {
        self.env(DISABLE, format!("spare-unprofitable,{pass}"))
    }

    /// Lets hotfold mend a failed proof, as it does for its users.
    pub fn with_fallback(mut self) -> Self {
        self.0.env_remove(UNPROVED);
        self
    }

    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.0.arg(arg);
        self
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.0.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn stdin(mut self, file: impl AsRef<Path>) -> Self {
        self.0.stdin(File::open(file).unwrap());
        self
    }

    pub fn spawn(mut self) -> Running {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        self.0.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        let command = format!("{:?}", self.0).replace('"', "");
        loop {
            match self.0.spawn() {
                Ok(child) => return Running { command, child, stdout, stderr },
                // Another test's child holds a just-written program open, between its fork and its exec.
                Err(error) if error.kind() == ErrorKind::ExecutableFileBusy => sleep(Duration::from_millis(5)),
                Err(error) => panic!("cannot start {command}: {error}"),
            }
        }
    }

    /// Runs the command, however it ends.
    pub fn run(self) -> Outcome {
        self.spawn().wait()
    }

    #[track_caller]
    pub fn succeeds(self) -> Outcome {
        let outcome = self.run();
        assert!(outcome.status.success(), "{outcome}");
        outcome
    }

    /// Expects exit status 1, and a message that holds `cause` in any letter case.
    #[track_caller]
    pub fn fails_with(self, cause: &str) -> Outcome {
        let outcome = self.run();
        let named = outcome.complains_of(cause);
        assert!(outcome.status.code() == Some(1) && named, "expected a failure that says {cause:?} from {outcome}");
        outcome
    }
}

/// A started command. It is killed if the test ends first.
pub struct Running {
    command: String,
    pub child: Child,
    stdout: File,
    stderr: File,
}

impl Running {
    pub fn wait(mut self) -> Outcome {
        let start = Instant::now();
        let status = loop {
            if let Some(status) = self.child.try_wait().unwrap() {
                break status;
            }
            assert!(start.elapsed() < PATIENCE, "{} hangs", self.command);
            sleep((start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)));
        };
        let [stdout, stderr] = [&self.stdout, &self.stderr].map(|mut file| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        });
        Outcome { command: self.command.clone(), status, stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Neither does anything to a child that has been waited for.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Outcome {
    command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Whether standard error holds `cause`, in any letter case. The test's directory does not count: it is named after
    /// the test, and so tends to hold the very word.
    pub fn complains_of(&self, cause: &str) -> bool {
        let directory = scratch("");
        let plain = |text: &str| text.replace(directory.to_str().unwrap().trim_end_matches('/'), "").to_lowercase();
        plain(&self.stderr).contains(&plain(cause))
    }

    /// Both streams, for messages that may go to either.
    pub fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    #[track_caller]
    pub fn assert_same_as(&self, original: &Self) {
        let (ours, theirs) = (self.text(), original.text());
        if let Some((line, expected)) = ours.lines().zip(theirs.lines()).find(|(line, expected)| line != expected) {
            panic!("{}\n  printed  {line}\n  original {expected}\n  {}", self.command, self.status);
        }
        assert!(self.status == original.status && ours == theirs, "{self}\ndiffers from {original}");
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n  {}", self.command, self.status)?;
        for stream in [&self.stdout, &self.stderr] {
            let lines: Vec<_> = stream.lines().collect();
            lines[lines.len().saturating_sub(20)..].iter().try_for_each(|line| writeln!(f, "  | {line}"))?;
        }
        Ok(())
    }
}
