//! States a kernel's tables as constraints on the analysis of its code.

use hotfold_elf::Image;
use hotfold_program::{Constraints, Options, Program};

use crate::references::References;
use crate::room::Room;
use crate::sites::Sites;
use crate::{Error, Kernel, pins};

impl<'a> Kernel<'a> {
    /// The tables of `image`, and its functions as they behave once the kernel has patched them. With
    /// `may_expose_code`, copies may lie in the pages that page-table isolation leaves mapped in user space.
    pub fn analyze(
        image: &'a Image<'a>,
        options: &Options,
        may_expose_code: bool,
    ) -> Result<(Self, Program<'a>), Error> {
        let mut kernel = Self::read(image)?;
        let (References { xrefs, unexplained }, sites) = (References::find(&kernel), Sites::new(&kernel.tables));
        let functions = kernel.symbols.functions(image);
        let revise = Box::new(move |insns: &mut [_]| sites.revise(insns));
        let constraints = Constraints { functions, xrefs, revise, moves_whole: true, constants_are_addresses: true };
        let program =
            Program::constrained(image, constraints, options, |program| pins::find(&kernel, program, &unexplained))?;
        kernel.barred = kernel.symbols.entry_pages().filter(|_| !may_expose_code);
        kernel.room = Room::find(&program, &kernel.symbols, kernel.text, kernel.barred.unwrap_or_default());
        Ok((kernel, program))
    }
}
