use hotfold_base::{Addr, Machine};
use hotfold_isa::Isa;
use rustc_hash::{FxHashMap, FxHashSet};

/// The targets of an indirect call or jump, the likeliest first, each with its share of the whole.
pub type Targets = Vec<(Addr, f64)>;

/// What passes know of the program around a region.
#[derive(Clone, Debug)]
pub struct Facts {
    pub machine: Machine,
    /// Whether an address at link time is also the one at run time.
    pub is_loaded_as_linked: bool,
    /// Whether an indirect jump may be bound for a marker that does not admit a call.
    pub has_jump_only_targets: bool,
    /// Whether a flag or a veneer register may be live at an indirect call, or at an indirect jump to another function.
    pub flags_cross_pointers: bool,
    /// Whether an instruction may have more than one copy. A kernel's tables name each instruction once.
    pub may_duplicate: bool,
    /// By each import stub that does nothing else, the slot that it jumps through.
    pub import_slots: FxHashMap<Addr, Addr>,
    /// Whether those slots lead further than a branch predictor's usual reach of 4 GiB.
    pub has_distant_imports: bool,
    /// By the address of an indirect call or jump, the functions that it may be turned into a direct one to.
    pub call_targets: FxHashMap<Addr, Targets>,
    /// The functions whose pointers all lead to their copies.
    pub moved_pointers: FxHashSet<Addr>,
    /// How often the block at each address runs inlined, and so not in its own function's region.
    pub inlined_counts: FxHashMap<Addr, u64>,
}

impl Facts {
    /// Of a position-independent program about which nothing more is known.
    pub fn new(machine: Machine) -> Self {
        Self {
            machine,
            is_loaded_as_linked: false,
            has_jump_only_targets: false,
            flags_cross_pointers: false,
            may_duplicate: true,
            import_slots: FxHashMap::default(),
            has_distant_imports: false,
            call_targets: FxHashMap::default(),
            moved_pointers: FxHashSet::default(),
            inlined_counts: FxHashMap::default(),
        }
    }

    pub fn isa(&self) -> &'static dyn Isa {
        hotfold_isa::for_machine(self.machine)
    }
}
