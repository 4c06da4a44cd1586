//! Takes the calling convention off the paths that do not need it.
//!
//! ```text
//!     push rbx                  =>        mov  eax, [rdi]    ; reads rdi, which still holds what rbx would
//!     mov  rbx, rdi                       test eax, eax
//!     mov  eax, [rbx]                     je   1f
//!     test eax, eax                       ret                ; a version of the last block, with nothing to restore
//!     jne  2f                         1:  push rbx           ; compensation
//!     call slow                           mov  rbx, rdi
//!     mov  [rbx], eax                     call slow
//! 2:  pop  rbx                            mov  [rbx], eax
//!     ret                                 pop  rbx
//!                                         ret
//! ```
//!
//! [`sinking`](crate::sinking) has the method.

use hotfold_ir::{Instruction, Region};
use hotfold_isa::Role;

use crate::context::Context;

pub(super) fn run(region: &mut Region, context: &Context) {
    // A late save may undo a reservation.
    let forbids = |it: &Instruction| it.insn().is_some_and(|insn| insn.role == Role::Reserves);
    if region.has_simple_rows && !region.blocks.iter().flat_map(|block| &block.instructions).any(forbids) {
        crate::sinking::sink(region, context);
    }
}
