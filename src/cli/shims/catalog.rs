//! Every flag of llvm-bolt, perf2bolt and merge-fdata 22, and some of earlier versions, with what hotfold does about it.

/// A flag is ignored only if that changes no more than speed, size or what is printed.
#[derive(Clone, Copy)]
pub enum Treatment {
    Obeyed,
    /// With the reason.
    Ignored(&'static str),
    /// With the reason, and the way out.
    Refused(&'static str),
}

/// Flags that hotfold treats alike. A name that ends in `=` needs a value; any other may have one, after `=` only.
pub struct Group {
    pub treatment: Treatment,
    names: &'static str,
}

impl Group {
    /// Each name, and whether it needs a value.
    pub fn flags(&self) -> impl Iterator<Item = (&'static str, bool)> {
        self.names.split(' ').map(|name| (name.trim_end_matches('='), name.ends_with('=')))
    }
}

pub const HELP: [&str; 5] = ["h", "help", "help-hidden", "help-list", "help-list-hidden"];

pub const LLVM_BOLT: &[Group] = &[
    Group {
        treatment: Treatment::Obeyed,
        names: "o= data= b= p= perfdata= w= instrument instrumentation-file= instrumentation-file-append-pid \
                aggregate-only profile-format= skip-funcs= skip-funcs-file= thread-count= no-threads time-rewrite \
                time-opts help version h help-hidden help-list help-list-hidden ignore-build-id profiled-binary= \
                stale-threshold=",
    },
    Group {
        treatment: Treatment::Ignored("hotfold always does that"),
        names: "update-debug-sections dyno-stats enable-bat infer-stale-profile lite instrument-calls \
                update-branch-protection elim-link-veneers check-encoding verify-cfg",
    },
    Group {
        treatment: Treatment::Ignored("hotfold chooses its own layout and optimizations"),
        names: "reorder-blocks= reorder-functions= reorder-functions-use-hot-size split-functions split-strategy= \
                split-all-cold split-eh split-threshold= icf jump-tables= inline-all inline-ap \
                inline-small-functions inline-small-functions-bytes= inline-limit= inline-memcpy no-inline \
                indirect-call-promotion= icp= indirect-call-promotion-topn= icp-eliminate-loads icp-inline \
                frame-opt= frame-opt-rm-stores peepholes= tail-duplication= plt= hugify no-huge-pages hot-text \
                hot-data hot-functions-at-end align-text= align-blocks align-functions= align-functions-max-bytes= \
                align-macro-fusion= block-alignment= preserve-blocks-alignment use-compact-aligner \
                simplify-rodata-loads simplify-conditional-tail-calls sctc-mode= eliminate-unreachable \
                shorten-instructions strip-rep-ret reg-reassign use-aggr-reg-reassign assume-abi \
                jt-footprint-reduction cg-use-split-hot-size cg-from-perf-data use-edge-counts min-branch-clusters \
                lite-threshold-pct= lite-threshold-count= execution-count-threshold= group-stubs compact-code-model \
                hot-text-move-sections= reorder-skip-symbols= reorder-symbols= align-blocks-min-size= \
                align-blocks-threshold= bolt-seed= cg-ignore-recursive-calls cold-threshold= force-inline= \
                function-order= icp-calls-remaining-percent-threshold= icp-calls-topn= \
                icp-calls-total-percent-threshold= icp-funcs= icp-jt-remaining-percent-threshold= icp-jt-targets \
                icp-jt-topn= icp-jt-total-percent-threshold= icp-jump-tables-targets icp-mp-threshold= \
                icp-old-code-sequence icp-top-callsites= icp-topn= icp-use-mp indirect-call-promotion-calls-topn= \
                indirect-call-promotion-jump-tables-topn= indirect-call-promotion-mispredict-threshold= \
                indirect-call-promotion-use-mispredicts inline-max-iters= jt-footprint-optimize-for-icache \
                memcpy1-spec= reorder-data= reorder-data-algo= reorder-data-inplace reorder-data-max-bytes= \
                reorder-data-max-symbols= shrink-wrapping-threshold= skip-inline= split-align-threshold= \
                tsp-threshold= x86-align-branch-boundary-hot-only x86-strip-redundant-address-size",
    },
    Group {
        treatment: Treatment::Ignored("hotfold keeps the old code in place, and needs no relocations or symbols"),
        names: "relocs use-gnu-stack use-old-text allow-stripped strict force-patch no-scan clone-constant-island \
                fail-on-invalid-padding force-data-relocations max-data-relocations= terminal-trap terminal-x86-hlt",
    },
    Group {
        treatment: Treatment::Ignored("counts go straight to their file while the program runs"),
        names: "instrumentation-sleep-time= instrumentation-no-counters-clear instrumentation-wait-forks \
                instrumentation-binpath= instrumentation-max-size= conservative-instrumentation instrument-hot-only \
                runtime-instrumentation-lib= runtime-hugify-lib= runtime-lib-init-hook= no-lse-atomics",
    },
    Group {
        treatment: Treatment::Ignored("hotfold tells profiles apart by their content, and fits them itself"),
        names: "nl ba basic-events pa profile-ignore-hash profile-use-dfs infer-fall-throughs \
                match-profile-with-function-hash match-with-call-graph fix-block-counts fix-func-counts \
                equalize-bb-counts iterative-guess name-similarity-function-matching-threshold= \
                stale-matching-max-func-size= stale-matching-min-matched-block= profile-write-pseudo-probes \
                filter-mem-profile parse-mem-profile ignore-interrupt-lbr impute-trace-fall-through max-samples=",
    },
    Group {
        treatment: Treatment::Ignored(
            "hotfold keeps the indexes that the debug information has, and schedules its own work",
        ),
        names: "create-debug-names-section keep-aranges cu-processing-batch-size= debug-thread-count= \
                tasks-per-thread= sequential-disassembly",
    },
    Group {
        treatment: Treatment::Ignored("hotfold reads the form of a kernel's tables from the kernel"),
        names: "alt-inst-feature-size= alt-inst-has-padlen long-jump-labels",
    },
    Group {
        treatment: Treatment::Ignored("`hotfold report` and `hotfold inspect` show the details"),
        names: "v= dyno-stats-all print-cache-metrics print-profile-stats print-function-statistics= \
                print-large-functions report-stale report-bad-layout= time-build bolt-id= bolt-info \
                debug-skeleton-cu dot-tooltip-code dyno-stats-scale= keep-tmp top-called-limit= stoke \
                percentile-for-profile-quality-check= top-functions-for-profile-quality-check= show-density \
                time-aggr dump-alt-instructions dump-data dump-dot-all dump-dot-func= dump-linux-exceptions dump-orc \
                dump-para-sites dump-pci-fixups dump-smp-locks dump-static-calls dump-static-keys print-aliases \
                print-all print-cfg print-debug-info print-disasm print-dyno-opcode-stats= print-dyno-stats-only \
                print-exceptions print-globals print-jump-tables print-loops print-mem-data print-normalized \
                print-only= print-only-file= print-orc print-profile print-pseudo-probes= print-relocations \
                print-reordered-data print-retpoline-insertion print-sdt print-sections print-unknown \
                print-adr-ldr-relaxation print-after-branch-fixup print-after-jt-footprint-reduction \
                print-after-lowering print-clusters print-estimate-edge-counts print-finalized print-fix-relaxations \
                print-fix-riscv-calls print-fop print-icf print-icp print-inline print-longjmp \
                print-optimize-bodyless print-output-address-range print-peepholes print-plt \
                print-pointer-auth-cfi-analyzer print-pointer-auth-cfi-fixup print-regreassign print-reordered \
                print-reordered-functions print-sctc print-simplify-rodata-loads print-sorted-by= \
                print-sorted-by-order= print-split print-stoke print-uce print-veneer-elimination print-all-options \
                print-options",
    },
    Group {
        treatment: Treatment::Ignored("only -insert-retpolines uses that"),
        names: "r11-availability= retpoline-lfence",
    },
    Group {
        treatment: Treatment::Refused(
            "hotfold cannot limit itself to some functions; name those to leave alone with -skip-funcs",
        ),
        names: "funcs= funcs-file= funcs-no-regex= funcs-file-no-regex= max-funcs=",
    },
    Group {
        treatment: Treatment::Refused("hotfold adds no retpolines; build with -mretpoline or -mindirect-branch=thunk"),
        names: "insert-retpolines",
    },
    Group {
        treatment: Treatment::Refused("hotfold puts no traps into code that may run, and the old code does"),
        names: "trap-avx512 trap-old-code break-funcs=",
    },
    Group {
        treatment: Treatment::Refused(
            "hotfold chooses where copies go and how they are padded; keep a function as it is with -skip-funcs",
        ),
        names: "custom-allocation-vma= pad-funcs= pad-funcs-before= keep-nops",
    },
    Group {
        treatment: Treatment::Refused("hotfold keeps the symbols; run strip on the output"),
        names: "remove-symtab",
    },
    Group {
        treatment: Treatment::Refused(
            "hotfold does not write that file; `hotfold inspect --blocks --json` lists the layout",
        ),
        names: "asm-dump dump-cg= generate-function-order= generate-link-sections=",
    },
    Group {
        treatment: Treatment::Refused("hotfold writes its messages to standard error; redirect that"),
        names: "log-file=",
    },
    Group {
        treatment: Treatment::Refused(
            "hotfold reads split debug information from its recorded paths or BIN.dwp, and writes it beside the output",
        ),
        names: "dwp= dwarf-output-path= comp-dir-override=",
    },
    Group {
        treatment: Treatment::Refused("hotfold compares no profiles; `hotfold compare` times two programs"),
        names: "data2=",
    },
    Group {
        treatment: Treatment::Refused(
            "hotfold uses the samples of every process; record one with `hotfold record --pid`",
        ),
        names: "pid=",
    },
    Group {
        treatment: Treatment::Refused(
            "hotfold decodes no hardware traces; turn them into branch stacks with `perf inject --itrace`",
        ),
        names: "itrace= spe",
    },
];

pub const MERGE_FDATA: &[Group] = &[
    Group { treatment: Treatment::Obeyed, names: "o= q version h help help-hidden help-list help-list-hidden" },
    Group {
        treatment: Treatment::Ignored("`hotfold report` shows the details"),
        names: "print= print-options print-all-options",
    },
];
