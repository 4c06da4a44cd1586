//! Adds an entry for each fragment to `.debug_frame`.

use hotfold_base::Span;
use hotfold_elf::unwind::{DebugFrameWriter, Fde, Frames, RowWriter};
use hotfold_records::{Fragment, RunKind};

use crate::error::Result;
use crate::moves::Moves;
use crate::splice::Splice;

/// A fragment whose function has no entry in `section` gets none.
pub(super) fn extend(section: &[u8], moves: &Moves) -> Result<Splice> {
    let (frames, mut writer) =
        (Frames::parse_debug(moves.original.machine, section)?, DebugFrameWriter::after(section));
    for fragment in &moves.fragments {
        let Some(old) = frames.covering(fragment.function) else { continue };
        match moves.frames.as_ref().and_then(|(_, new)| Some((new, new.covering(fragment.span.start)?))) {
            Some((proved, new)) => writer.add(&proved.cies[new.cie], fragment.span, new.instructions),
            None => writer.add(&frames.cies[old.cie], fragment.span, &translated(&frames, old, fragment)?),
        }
    }
    Ok(Splice::insert(section.len(), writer.bytes))
}

/// The instructions for a fragment that `.eh_frame` lacks. Without unwind rows, no pass has changed its frame.
fn translated(frames: &Frames, old: &Fde, fragment: &Fragment) -> Result<Vec<u8>> {
    let (rows, mut writer) = (frames.rows(old)?, RowWriter::new(frames, old.cie)?);
    for run in fragment.runs()? {
        let (offset, of) = ((run.span.start - fragment.span.start) as u32, run.inlined_at.unwrap_or(run.of));
        // A jump to another function has the row of the instruction before it.
        if old.span.contains(of) {
            writer.set(offset, rows.at(of));
        }
        if run.kind == RunKind::Copy && run.inlined_at.is_none() {
            let copied = Span::sized(of, run.span.len());
            for (addr, row) in rows.after(of).iter().take_while(|row| copied.contains(row.0)) {
                writer.set(offset + (*addr - of) as u32, row);
            }
        }
    }
    Ok(writer.finish())
}
