//! Programs under test: compiling, rewriting and running them.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Cmd, Variant, require, scratch, test_file};

/// Compiles a C, C++, assembly or Rust source, at `-O2` unless the [variant](Variant::parse) says otherwise.
/// `source` is a name in `tests/programs/`, or an absolute path.
pub fn compile(source: impl AsRef<Path>, variant: &str) -> Program {
    Program::build(&[test_file("programs").join(source)], &Variant::parse(variant))
}

#[derive(Clone)]
pub struct Program {
    /// The file that hotfold works on.
    pub file: PathBuf,
    /// The original as it was linked. It has symbols even if `file` is stripped.
    pub linked: PathBuf,
    pub variant: Variant,
    /// For a shared library, which then holds `main`: an empty program that needs it.
    launcher: Option<PathBuf>,
}

impl Program {
    pub fn build(sources: &[PathBuf], variant: &Variant) -> Self {
        let stem = sources[0].file_stem().unwrap().to_str().unwrap();
        let name = if variant.has("shared") { format!("lib{stem}.so") } else { stem.to_owned() };
        let linked = fresh_path("linked", &name);
        let compiler = match sources[0].extension().and_then(OsStr::to_str) {
            Some("rs") => rust_compiler(variant),
            extension => c_compiler(variant, extension == Some("cc")).args(c_flags(variant, &name)),
        };
        compiler.args(sources).args(&variant.flags).args(args!["-o", linked]).succeeds();

        let launcher = variant.has("shared").then(|| {
            let launcher = linked.with_file_name("launcher");
            c_compiler(variant, false).args(args![linked, "-o", launcher]).succeeds();
            launcher
        });
        let program = Self { file: linked.clone(), linked, variant: variant.clone(), launcher };
        if variant.has("stripped") { program.stripped() } else { program }
    }

    /// An x86-64 program that was made some other way.
    pub fn existing(file: PathBuf) -> Self {
        Self { file: file.clone(), linked: file, variant: Variant::parse(""), launcher: None }
    }

    pub fn stripped(&self) -> Self {
        let stripped = self.sibling("stripped");
        cmd![self.variant.gnu_tool("strip"), self.file, "-o", stripped.file].succeeds();
        stripped
    }

    /// The same program, in a file of the same name that is yet to be written.
    pub fn sibling(&self, label: &str) -> Self {
        Self { file: fresh_path(label, self.file.file_name().unwrap()), ..self.clone() }
    }

    /// Runs `hotfold SUBCOMMAND FILE OPTIONS -o OUT`, and returns `OUT`.
    #[track_caller]
    pub fn rewrite(&self, subcommand: &str, options: &[&OsStr]) -> Self {
        let output = self.sibling(subcommand);
        hotfold![subcommand, self.file].args(options).args(args!["-o", output.file]).succeeds();
        output
    }

    /// Where an instrumented program counts by default.
    pub fn counts(&self) -> PathBuf {
        self.file.with_added_extension("counts")
    }

    /// Instruments the program, runs it once, and returns the counts file.
    #[track_caller]
    pub fn train(&self, args: &[&str]) -> PathBuf {
        let instrumented = self.rewrite("instrument", &[]);
        instrumented.command(args).succeeds();
        instrumented.counts()
    }

    /// Trains the program, and optimizes it with that profile.
    #[track_caller]
    pub fn tuned(&self, args: &[&str]) -> Self {
        self.rewrite("optimize", args!["-p", self.train(args)])
    }

    /// The same without one pass.
    #[track_caller]
    pub fn tuned_without(&self, pass: &str) -> Self {
        let (counts, output) = (self.train(&[]), self.sibling("optimize"));
        hotfold!["optimize", self.file, "-p", counts, "-o", output.file].without(pass).succeeds();
        output
    }

    pub fn command(&self, args: &[impl AsRef<OsStr>]) -> Cmd {
        let executable = self.launcher.as_ref().unwrap_or(&self.file);
        let command = match self.variant.has("aarch64") {
            true => cmd!["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", executable],
            false => cmd![executable],
        };
        match self.launcher {
            Some(_) => command.env("LD_LIBRARY_PATH", self.file.parent().unwrap()).args(args),
            None => command.args(args),
        }
    }

    /// Expects the original to succeed, and this program to print the same.
    #[track_caller]
    pub fn assert_runs_like(&self, original: &Self, args: &[&str]) {
        self.command(args).run().assert_same_as(&original.command(args).succeeds());
    }
}

/// Each file gets a folder of its own, so that a rewritten library keeps the name by which it is found.
fn fresh_path(label: &str, name: impl AsRef<Path>) -> PathBuf {
    static SERIAL: AtomicUsize = AtomicUsize::new(0);
    scratch(Path::new(&format!("{}-{label}", SERIAL.fetch_add(1, Ordering::Relaxed))).join(name))
}

fn c_compiler(variant: &Variant, cxx: bool) -> Cmd {
    if variant.has("musl") {
        cmd!["musl-gcc"]
    } else if variant.has("clang") {
        cmd![if cxx { "clang++" } else { "clang" }, format!("--target={}-linux-gnu", variant.words[0])]
    } else {
        cmd![variant.gnu_tool(if cxx { "g++" } else { "gcc" })].args(cross_linker_flag(variant))
    }
}

/// A cross gcc looks for lld and mold only among its own tools.
fn cross_linker_flag(variant: &Variant) -> Option<String> {
    let name = format!("ld.{}", variant.linker());
    (variant.has("aarch64") && (variant.has("lld") || variant.has("mold"))).then(|| {
        let link = fresh_path("linker", &name);
        std::os::unix::fs::symlink(require(&name), &link).unwrap();
        format!("-B{}", link.parent().unwrap().display())
    })
}

fn linker_flag(variant: &Variant) -> String {
    require(format!("ld.{}", variant.linker()));
    format!("-fuse-ld={}", variant.linker())
}

fn c_flags(variant: &Variant, name: &str) -> Vec<String> {
    let kind = match variant.words[3] {
        "pie" => "-fPIE -pie".to_owned(),
        "nopie" => "-fno-pie -no-pie".to_owned(),
        // musl-gcc names a dynamic linker even here, which only bfd ignores.
        "static" if variant.has("musl") && !variant.has("gold") => {
            "-fno-pie -static -Wl,--no-dynamic-linker".to_owned()
        }
        "static" => "-fno-pie -static".to_owned(),
        "static-pie" => "-fPIE -static-pie".to_owned(),
        _ => format!("-fPIC -shared -Wl,-soname,{name}"),
    };
    let mut flags: Vec<_> = format!("-O2 -pthread {kind}").split(' ').map(str::to_owned).collect();
    flags.extend([linker_flag(variant), format!("-I{}", test_file("fixtures").display())]);
    flags
}

fn rust_compiler(variant: &Variant) -> Cmd {
    let mut command = cmd!["rustc", "--edition=2024", "-Copt-level=2", "-Cstrip=debuginfo"];
    command = command.arg(format!("-Clink-arg={}", linker_flag(variant)));
    if variant.has("nopie") || variant.has("static") {
        command = command.arg("-Crelocation-model=static");
    }
    if variant.has("static") || variant.has("static-pie") {
        command = command.arg("-Ctarget-feature=+crt-static");
    }
    command
}
