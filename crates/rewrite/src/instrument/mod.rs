//! A copy of every function, with counters.

mod counters;
mod recorder;
mod runtime;
mod script;
mod startup;

use hotfold_base::{Addr, Malformed};
use hotfold_program::{FunctionId, Program};
use hotfold_records::counts::{Described, Description};
use rayon::prelude::*;

use self::counters::{Counted, Probes};
pub(crate) use self::runtime::{Hooks, Runtime};
use crate::emit::{OldFrame, Piece, assemble};
use crate::reach::Reach;
use crate::redirect::{PlannedEdit, Redirects};
use crate::{Error, Plan};

/// Counters, and the code with their increments, are at most this many times as large as the original code.
const MOST_GROWTH: u64 = 12;

#[derive(Clone, Debug)]
pub struct Instrumentation {
    /// The file or directory that counts go to, as the machine that runs the program names it.
    pub counts_path: Vec<u8>,
    /// Makes the counts of threads exact, at several times the cost.
    pub atomic: bool,
    /// For [`Description::name_suffixes`].
    pub name_suffixes: Vec<(Addr, String)>,
}

struct Instrumented {
    piece: Piece,
    edits: Vec<PlannedEdit>,
    description: Vec<u8>,
    counters: u32,
    indirect_calls: usize,
}

impl Plan {
    pub fn instrument(program: &Program, options: &Instrumentation) -> Result<Self, Error> {
        let movable = program.function_ids().filter(|&id| program.functions[id].pin.is_none());
        let functions: Vec<_> = movable.map(|id| instrument(program, id, options.atomic)).collect();
        let functions = functions.into_iter().collect::<Result<Vec<_>, _>>()?;
        let runtime = describe(program, &functions, options);

        let (mut pieces, mut edits, mut counters) = (Vec::with_capacity(functions.len()), Vec::new(), 0);
        for function in functions {
            pieces.push(Piece { first_counter: counters, ..function.piece });
            edits.extend(function.edits);
            counters += u64::from(function.counters);
        }
        let mut plan = Self { runtime: Some(runtime), ..Self::new(program, "instrumented", pieces, edits) };
        plan.stats.add("counters", counters);
        Ok(plan)
    }
}

fn instrument(program: &Program, id: FunctionId, atomic: bool) -> Result<Instrumented, Malformed> {
    let (body, frame) = (program.body(id), OldFrame::read(program, id)?);
    let is_copied: Vec<_> = body.blocks.iter().map(|block| block.is_certain).collect();
    let reach = Reach::new(program, program.code_size() * MOST_GROWTH);
    let (shape, redirects) = (program.shape(&body), Redirects::plan(program, &body, &is_copied, reach, true));
    let counted = Counted::new(&body, &shape, &redirects.fates, program, Probes::choose(program), atomic);
    Ok(Instrumented {
        piece: Piece { align: 16, ..assemble(program, &counted.draft, frame.as_ref(), &counted.order)? },
        edits: redirects.edits(),
        description: Described::encode(&shape, &counted.counters),
        counters: counted.counters.len() as u32,
        indirect_calls: shape.calls.iter().filter(|site| site.callee.is_none()).count(),
    })
}

fn describe(program: &Program, functions: &[Instrumented], options: &Instrumentation) -> Runtime {
    let pinned = program.functions.iter().filter(|function| function.pin.is_some());
    let names = pinned.map(|function| (function.span.start, function.name));
    let names = names.chain(program.imports.iter().map(|import| (import.stub, import.name)));
    let described =
        functions.iter().map(|function| Described { counters: function.counters, encoded: &function.description });
    let description = Description {
        build_id: &program.image.identity(),
        base: program.image.span().start,
        other_names: names
            .filter_map(|(addr, name)| Some((addr, str::from_utf8(name).ok().filter(|name| !name.is_empty())?)))
            .collect(),
        functions: described.collect(),
        name_suffixes: options.name_suffixes.iter().map(|(addr, suffix)| (*addr, suffix.as_str())).collect(),
    };
    Runtime::new(program.image, &description, functions.iter().map(|function| function.indirect_calls).sum(), options)
}
