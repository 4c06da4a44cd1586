//! The way LLVM parses flags: one dash or two, and `=VALUE` or a separate value.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use super::catalog::{Group, Treatment};
use crate::cli::Usage;

/// A parsed command line.
#[derive(Debug, Default)]
pub struct Flags {
    pub operands: Vec<OsString>,
    given: Vec<(&'static str, Option<OsString>)>,
}

impl Flags {
    pub fn parse(groups: &[Group], arguments: impl IntoIterator<Item = OsString>) -> Result<Self, Usage> {
        // Clang's build passes an empty argument in place of a flag that it does not want.
        let (mut flags, mut arguments) = (Self::default(), arguments.into_iter().filter(|word| !word.is_empty()));
        while let Some(word) = arguments.next() {
            let Some(flag) = word.as_bytes().strip_prefix(b"--").or(word.as_bytes().strip_prefix(b"-")) else {
                flags.operands.push(word);
                continue;
            };
            if word == "--" {
                flags.operands.extend(&mut arguments);
                break;
            }
            let mut parts = flag.splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let (spelled, mut value) = (parts.next().unwrap_or_default(), parts.next().map(OsString::from));
            let known = groups.iter().flat_map(Group::flags).find(|&(name, _)| name == spelled);
            let (name, needs_value) = known.ok_or_else(|| {
                Usage(format!("unknown flag {}; --help lists those that hotfold takes", word.display()))
            })?;
            if needs_value && value.is_none() {
                value = Some(arguments.next().ok_or_else(|| Usage(format!("-{name} needs a value")))?);
            }
            flags.given.push((name, value));
        }
        Ok(flags)
    }

    /// The values of every use of any of these flags, in order.
    pub fn values(&self, names: &[&str]) -> impl Iterator<Item = &OsStr> {
        self.given.iter().filter(|(name, _)| names.contains(name)).filter_map(|(_, value)| value.as_deref())
    }

    /// The last use of a flag counts.
    pub fn value(&self, name: &str) -> Option<&OsStr> {
        self.given.iter().rfind(|given| given.0 == name)?.1.as_deref()
    }

    pub fn is_on(&self, name: &str) -> bool {
        let is_off = |value: &OsStr| value == "0" || value.eq_ignore_ascii_case("false");
        self.given.iter().any(|given| given.0 == name) && !self.value(name).is_some_and(is_off)
    }

    /// Fails on the first flag that asks for something that hotfold does not do. One that is turned off asks for nothing.
    pub fn check(&self, groups: &[Group]) -> Result<(), Usage> {
        for group in groups {
            let asks =
                |&(name, needs_value): &_| if needs_value { self.value(name).is_some() } else { self.is_on(name) };
            if let (Treatment::Refused(reason), Some((name, _))) = (group.treatment, group.flags().find(asks)) {
                return Err(Usage(format!("-{name} is refused: {reason}")));
            }
        }
        Ok(())
    }

    /// A line for each group of the given flags that have no effect.
    pub fn notes(&self, groups: &[Group]) -> impl Iterator<Item = String> {
        groups.iter().filter_map(|group| {
            let Treatment::Ignored(reason) = group.treatment else { return None };
            let given = group.flags().filter(|flag| self.given.iter().any(|given| given.0 == flag.0));
            let names: Vec<_> = given.map(|(name, _)| format!("-{name}")).collect();
            (!names.is_empty()).then(|| format!("no effect here, since {reason}: {}", names.join(" ")))
        })
    }
}

pub fn comma_list(list: &OsStr) -> impl Iterator<Item = &OsStr> {
    list.as_bytes().split(|&byte| byte == b',').filter(|item| !item.is_empty()).map(OsStr::from_bytes)
}

#[cfg(test)]
mod tests {
    use super::super::catalog::LLVM_BOLT;
    use super::*;

    fn parse(line: &str) -> Result<Flags, Usage> {
        Flags::parse(LLVM_BOLT, line.split(' ').map(OsString::from))
    }

    #[test]
    fn flags_are_spelled_as_llvm_allows() {
        let flags = parse("-o a  --data=x=y -icf app -data z --o=b -instrument=0 -lite=1 -- -odd").unwrap();
        assert_eq!(flags.operands, ["app", "-odd"]);
        assert_eq!(flags.value("o").unwrap(), "b");
        assert_eq!(flags.values(&["data"]).collect::<Vec<_>>(), ["x=y", "z"]);
        assert!(flags.is_on("lite") && flags.is_on("icf") && !flags.is_on("instrument"));
    }

    #[test]
    fn mistakes_are_named() {
        assert!(parse("app -reorder-block=x").unwrap_err().0.contains("-reorder-block=x"));
        assert!(parse("app -o").unwrap_err().0.contains("-o needs"));
    }
}
