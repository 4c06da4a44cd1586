//! The text form of a region.
//!
//! ```text
//! region 0x1000-0x1020
//!   frame 0x1000-0x1020 8
//! b0: 0x1000 entry count=100
//!   0x1000            copy 85ff                   ; test edi, edi
//!   0x1002            branch 740c b1:10 0x1004:90 ; je
//! b1: 0x2000@0x1010 count=10
//!   0x2000@0x1010     reserve-slot
//!   0x2000@0x1010+8   copy 53                     ; push rbx
//! ```
//!
//! A line of a block starts with its origin: an address, then `@` and the call that it is inlined at, then `+` and the
//! depth of the callee's frame, then `/` and the number of a `deferred` line. An edge is a block or an address, and its
//! count. A branch lists the taken edge first. Machine code is in hexadecimal. What follows `;` is a comment.

mod parse;
mod print;

pub use parse::{Error, Words, parse};
pub use print::print;

#[cfg(test)]
mod tests {
    use hotfold_base::Machine;

    use super::*;

    const EVERYTHING: &str = "\
region 0x1000-0x1040
  simple-rows
  frame 0x1000-0x1008 16
  catching 0x1008-0x100d
  lookup 0x1020 0x1028
  counter 0x1002 taken 1 sharded free 6
  counter 0x1002 next 2
  counter 0x1010 targets 16 3 tick
  deferred /0 stack=8 [0]=rbx rax=-1 rbx=rdi rbp=stack:8 r12=low:rsi
b0: 0x1000 entry count=100 align=32 live=carry,zero
  0x1000              count 0 keep-flags atomic
  0x1000              copy 53 sinks                       ; push rbx
  0x1000/0            rewritten 8b07                      ; mov eax, [rdi]
  0x1000/0            compensation 53                     ; push rbx
  0x1000              copy 85ff feeds-branch              ; test edi, edi
  0x1002              branch 740c b1:10 0x1004:90         ; je
b1: 0x1010 live=
  0x1010              record-target ffd0 16               ; call rax
  0x1010              copy ffd0 fixed unique              ; call rax
  0x1012              compare ffd3 copy-of 0x2000 before-call ; call rbx
  0x1012              compare ffd3 0x2000 absolute spare r9 ; call rbx
  0x1012              if-equal b2:7 b3:3
b2: 0x2000@0x1012
  0x2000@0x1012       reserve-slot
  0x2000@0x1012+8     release-slot
  0x2000@0x1012       nop
  0x2000@0x1012       call 0x2000
  0x2004@0x1012+24    call-into-frame 0x2004 16
  0x2008@0x1012       call-instead ffe0                   ; jmp rax
  0x3000@0x1012       call-through 0x4000
  0x1014              jump b3:7
b3: 0x1014
  0x1014              look-up 8b07                        ; mov eax, [rdi]
  0x1016              jump-to-looked-up
  0x1018              switch b0:1 b1:2
b4: 0x1030
  0x1030              jump-through 0x4000
  0x1030              leave
";

    #[test]
    fn every_construct_prints_as_it_was_parsed() {
        let regions = parse(Machine::X86_64, EVERYTHING).unwrap();
        assert_eq!(print(Machine::X86_64, &regions[0]), EVERYTHING);
    }

    #[test]
    fn an_error_names_its_line() {
        let error = |text| parse(Machine::X86_64, text).unwrap_err().to_string();
        assert_eq!(error("region 0x0-0x8\nb0: 0x0\n  0x0 copy 48\n"), "line 3: expected one whole instruction");
        assert_eq!(error("region 0x0-0x8\nb0: 0x0\n  0x0 jump b1:0\n"), "line 3: expected a block for each edge");
    }
}
