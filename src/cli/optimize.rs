use std::path::PathBuf;

use anyhow::Result;
use hotfold::{Layout, Optimize, OptimizeApplication, OptimizeBootImage, RenewBundle};

use super::shared::{KeepArgs, ProfileArgs, is_bundle};
use super::terminal::Terminal;
use super::{summary, table};

/// Write a program again, laid out for a profile; or all the files that a recording names
#[derive(clap::Args)]
#[command(mut_arg("profile", |profile| profile.required_unless_present("scramble")), after_help = "\
Examples:
  hotfold optimize ./app -p app.inst.counts -o app.fast
  hotfold optimize ./app -p perf.data profiles/ -o app.fast
  hotfold optimize -p service.perf -o fast
  hotfold optimize vmlinux -p perf.data --boot-image /boot/vmlinuz-VERSION -o vmlinuz.fast
  hotfold optimize ./app --scramble 1 --trap-old -o app.scrambled")]
pub struct Args {
    /// The program or shared library, as it is shipped, or a bundle [default: the files in which the recordings spend their time]
    #[arg(value_name = "BIN")]
    input: Option<PathBuf>,
    /// The file to write; without BIN or for a bundle, the directory of a bundle
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    profiles: ProfileArgs,
    /// For a kernel: its boot image. OUT is then a boot image too, and the new vmlinux goes to OUT.vmlinux
    #[arg(long, value_name = "VMLINUZ", requires = "input")]
    boot_image: Option<PathBuf>,
    /// Use no profile, and copy everything in a random order: a test of hotfold, not an optimization
    #[arg(long, value_name = "SEED", requires = "input", conflicts_with = "profile")]
    scramble: Option<u64>,
    /// With --scramble, fill the old code that should now be unreachable with traps
    #[arg(long, requires = "scramble", conflicts_with = "profile")]
    trap_old: bool,
    #[command(flatten)]
    keep: KeepArgs,
}

impl Args {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let Self { input, output, profiles, boot_image, scramble, trap_old, keep } = self;
        let Some(input) = input else {
            let optimize = OptimizeApplication { output, profiles: profiles.into(), keep: keep.into() };
            table::say(terminal, &optimize.output, &optimize.run(terminal)?);
            return Ok(());
        };
        if is_bundle(&input) && scramble.is_none() && boot_image.is_none() {
            let renew = RenewBundle { input, output, profiles: profiles.into(), keep: keep.into() };
            table::say(terminal, &renew.output, &renew.optimize(terminal)?);
            return Ok(());
        }
        let layout = scramble.map_or(Layout::Profiled(profiles.into()), |seed| Layout::Scrambled { seed, trap_old });
        let optimize = Optimize { input, output, layout, keep: keep.into() };
        let Some(boot_image) = boot_image else {
            summary::say(terminal, &optimize.output, &optimize.run(terminal)?);
            return Ok(());
        };
        let optimize = OptimizeBootImage { kernel: optimize, boot_image };
        summary::say(terminal, &optimize.kernel.output, &optimize.run(terminal)?);
        terminal.say(&format!("  Keep {} for debuggers and for the next round.", optimize.vmlinux().display()));
        Ok(())
    }
}
