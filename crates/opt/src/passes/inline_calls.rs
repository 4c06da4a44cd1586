//! Partial inlining: runs the first blocks of a callee in its caller, and makes the call only if it leaves those.
//!
//! ```text
//! call get                      =>    test rdi, rdi          ; get's first block
//!                                     je   1f
//! get: test rdi, rdi                  mov  rax, [rdi]        ; a path that returns makes no call at all
//!      je   slow                  2:  ...
//!      mov  rax, [rdi]
//!      ret                        1:  call slow              ; a side exit calls into the middle of the callee
//! slow: ...                           jmp  2b
//! ```
//!
//! [`inlining`](crate::inlining) says which blocks qualify, and weighs the cost.

use hotfold_ir::Region;
use hotfold_isa::Flow;

use crate::context::Context;
use crate::inlining::replace_calls;

pub(super) fn run(region: &mut Region, context: &Context) {
    replace_calls(region, context, Flow::Call, |site, call, count| site.inline(call.insn.target, count));
}
