//! What happens when an exception passes through a copied instruction.

use hotfold_base::{Addr, Span};
use hotfold_elf::unwind::Lsda;

use crate::frames::Entries;
use crate::{Error, Files, Rule, require};

pub(crate) struct Handlers<'a> {
    fragment: Span,
    old: Lsda<'a>,
    new: Lsda<'a>,
    /// The landing pads that were returned last, since many instructions in a row share them.
    last_pads: Option<(Addr, Addr)>,
}

impl<'a> Handlers<'a> {
    /// None if neither entry has an exception table.
    pub fn new(files: &Files<'a>, entries: Entries) -> Result<Option<Self>, Error> {
        let (fragment, rule) = (entries.new.span, Rule::Handler(entries.old.span.start));
        match (Lsda::parse(files.input, entries.old)?, Lsda::parse(files.output, entries.new)?) {
            (None, None) => Ok(None),
            (Some(old), Some(new)) => {
                // Each table is read as far as its call sites lead into it, and the copy may have fewer.
                let same = old.actions.starts_with(new.actions)
                    && old.types.starts_with(&new.types)
                    && old.specifications.starts_with(new.specifications);
                require(same, fragment.start, rule)?;
                Ok(Some(Self { fragment, old, new, last_pads: None }))
            }
            _ => Err(Error::Broken { at: fragment.start, rule }),
        }
    }

    /// For when the landing pads that were returned last have not been checked after all.
    pub fn forget_pads(&mut self) {
        self.last_pads = None;
    }

    pub fn has_landing_pad(&self, old: Span) -> bool {
        self.old.call_site(old.end.offset(-1)).is_some_and(|site| site.landing_pad.is_some())
    }

    pub fn copy_has_landing_pad(&self, new: Span) -> bool {
        self.new.call_site(new.end.offset(-1)).is_some_and(|site| site.landing_pad.is_some())
    }

    /// Compares the actions of an instruction and its copy. Returns the copy's landing pad and the original's, if it
    /// remains to be checked that one stands for the other.
    ///
    /// The last bytes decide, since an unwinder looks up the byte before a return address.
    pub fn instruction(&mut self, old: Span, new: Span) -> Result<Option<(Addr, Addr)>, Error> {
        let (old_site, new_site) = (self.old.call_site(old.end.offset(-1)), self.new.call_site(new.end.offset(-1)));
        let [old_kind, new_kind] =
            [old_site, new_site].map(|site| site.map(|site| (site.action, site.landing_pad.is_some())));
        let pads = new_site.and_then(|site| site.landing_pad).zip(old_site.and_then(|site| site.landing_pad));
        let inside = pads.is_none_or(|(pad, _)| self.fragment.contains(pad));
        require(old_kind == new_kind && inside, new.start, Rule::Handler(old.start))?;
        Ok(pads.filter(|&pads| self.last_pads.replace(pads) != Some(pads)))
    }
}
