//! The flags of BOLT's tools, and the way LLVM parses them: one dash or two, and `=VALUE` or a separate value.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use crate::cli::Usage;

/// Flags that hotfold treats alike. A name that ends in `=` needs a value; any other may have one, after `=` only.
pub struct Group {
    /// Why they have no effect. `None` if they are honoured.
    pub excuse: Option<&'static str>,
    pub names: &'static str,
}

pub const LLVM_BOLT: &[Group] = &[
    Group {
        excuse: None,
        names: "o= data= b= p= perfdata= w= instrument instrumentation-file= instrumentation-file-append-pid \
                aggregate-only profile-format= skip-funcs= skip-funcs-file= thread-count= no-threads time-rewrite \
                time-opts help version",
    },
    Group {
        excuse: Some("hotfold always does that"),
        names: "update-debug-sections dyno-stats enable-bat infer-stale-profile lite instrument-calls",
    },
    Group {
        excuse: Some("hotfold chooses its own layout and optimizations"),
        names: "reorder-blocks= reorder-functions= reorder-functions-use-hot-size split-functions split-strategy= \
                split-all-cold split-eh split-threshold= icf jump-tables= inline-all inline-ap inline-small-functions \
                inline-small-functions-bytes= inline-limit= inline-memcpy no-inline indirect-call-promotion= icp= \
                indirect-call-promotion-topn= icp-eliminate-loads icp-inline frame-opt= frame-opt-rm-stores peepholes= \
                tail-duplication= plt= hugify no-huge-pages hot-text hot-data hot-functions-at-end align-text= \
                align-blocks align-functions= align-functions-max-bytes= align-macro-fusion= block-alignment= \
                preserve-blocks-alignment use-compact-aligner simplify-rodata-loads simplify-conditional-tail-calls \
                sctc-mode= eliminate-unreachable shorten-instructions strip-rep-ret reg-reassign \
                use-aggr-reg-reassign assume-abi jt-footprint-reduction cg-use-split-hot-size cg-from-perf-data \
                use-edge-counts min-branch-clusters lite-threshold-pct= lite-threshold-count= \
                execution-count-threshold= group-stubs compact-code-model",
    },
    Group {
        excuse: Some("hotfold keeps the old code in place, and needs no relocations or symbols"),
        names: "relocs use-gnu-stack use-old-text allow-stripped strict force-patch no-scan",
    },
    Group {
        excuse: Some("counts go straight to their file while the program runs"),
        names: "instrumentation-sleep-time= instrumentation-no-counters-clear instrumentation-wait-forks \
                instrumentation-binpath= instrumentation-max-size= conservative-instrumentation instrument-hot-only \
                runtime-instrumentation-lib= runtime-hugify-lib= runtime-lib-init-hook=",
    },
    Group {
        excuse: Some("hotfold tells profiles apart by their content, and fits them itself"),
        names: "nl ba basic-events pa ignore-build-id profile-ignore-hash profile-use-dfs infer-fall-throughs \
                match-profile-with-function-hash match-with-call-graph fix-block-counts fix-func-counts \
                equalize-bb-counts iterative-guess",
    },
    Group {
        excuse: Some("`hotfold report` and `hotfold inspect` show the details"),
        names: "v= dyno-stats-all print-cache-metrics print-profile-stats print-function-statistics= \
                print-large-functions report-stale report-bad-layout= time-build",
    },
];

pub const MERGE_FDATA: &[Group] = &[
    Group { excuse: None, names: "o= q help version" },
    Group { excuse: Some("`hotfold report` lists the functions"), names: "print=" },
];

impl Group {
    /// Each name, and whether it needs a value.
    pub fn flags(&self) -> impl Iterator<Item = (&'static str, bool)> {
        self.names.split(' ').map(|name| (name.trim_end_matches('='), name.ends_with('=')))
    }
}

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

    /// A line for each group of the given flags that have no effect.
    pub fn notes(&self, groups: &[Group]) -> impl Iterator<Item = String> {
        groups.iter().filter_map(|group| {
            let given = group.flags().filter(|flag| self.given.iter().any(|given| given.0 == flag.0));
            let (names, excuse): (Vec<_>, _) = (given.map(|(name, _)| format!("-{name}")).collect(), group.excuse?);
            (!names.is_empty()).then(|| format!("no effect here, since {excuse}: {}", names.join(" ")))
        })
    }
}

#[cfg(test)]
mod tests {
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
