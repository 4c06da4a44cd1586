//! `.eh_frame`, its index, and the exception tables that it points to.
//!
//! Not gimli: the writer needs to know where each pointer of an entry lies, and AArch64 needs augmentations that gimli
//! refuses.

mod debug_frame;
mod frames;
mod lsda;
mod pointer;
mod row_writer;
mod rows;
mod table_writer;

pub use debug_frame::DebugFrameWriter;
pub use frames::{Cie, CieId, Fde, Frames};
pub use lsda::{CallSite, EncodedLsda, Lsda, NewCallSite};
pub use row_writer::RowWriter;
pub use rows::{Cfa, Row, Rows, Rule};
pub use table_writer::{NewFde, Tables, original_index, original_table, write_tables};

pub const TABLE_SECTION: &str = ".eh_frame";
pub const INDEX_SECTION: &str = ".eh_frame_hdr";
