use std::io::{self, Write};

use super::{Block, Document, Function};

impl Document {
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "---\nheader:\n  profile-version: 1")?;
        writeln!(out, "  binary-name: {}", quoted(&self.binary_name))?;
        writeln!(out, "  binary-build-id: {}", quoted(&self.build_id))?;
        writeln!(out, "  profile-flags: [ {} ]", if self.has_samples { "sample" } else { "lbr" })?;
        writeln!(out, "  profile-origin: hotfold")?;
        writeln!(out, "  profile-events: {}", if self.has_samples { "cpu-clock" } else { "''" })?;
        writeln!(out, "  dfs-order: {}\n  hash-func: xxh3", self.dfs_order)?;
        writeln!(out, "functions:{}", if self.functions.is_empty() { " []" } else { "" })?;
        self.functions.iter().try_for_each(|function| write_function(function, out))?;
        writeln!(out, "...")
    }
}

fn write_function(function: &Function, out: &mut impl Write) -> io::Result<()> {
    let Function { name, id, hash, executions, block_count, blocks } = function;
    writeln!(out, "  - name: {}\n    fid: {id}\n    hash: {hash:#X}", quoted(name))?;
    writeln!(out, "    exec: {executions}\n    nblocks: {block_count}")?;
    if !blocks.is_empty() {
        writeln!(out, "    blocks:")?;
    }
    blocks.iter().try_for_each(|block| write_block(block, out))
}

fn write_block(block: &Block, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "      - bid: {}\n        insns: {}\n        hash: {:#X}", block.id, block.instructions, block.hash)?;
    for (key, count) in [("exec", block.executions), ("events", block.events)] {
        if count > 0 {
            writeln!(out, "        {key}: {count}")?;
        }
    }
    let calls = block.calls.iter().map(|c| format!("{{ off: {:#X}, fid: {}, cnt: {} }}", c.offset, c.callee, c.count));
    let successors = block.successors.iter().map(|edge| format!("{{ bid: {}, cnt: {} }}", edge.block, edge.count));
    for (key, items) in [("calls", calls.collect::<Vec<_>>()), ("succ", successors.collect())] {
        if !items.is_empty() {
            writeln!(out, "        {key}: [ {} ]", items.join(", "))?;
        }
    }
    Ok(())
}

/// A scalar that stays text, whatever it holds.
fn quoted(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => quoted.extend(['\\', character]),
            ' '..='~' => quoted.push(character),
            _ => quoted += &format!("\\U{:08X}", u32::from(character)),
        }
    }
    quoted + "\""
}
