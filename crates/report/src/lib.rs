//! One web page that shows what hotfold does to a program. It needs no server and no network.
//!
//! The new layout is read from the output's claims and bytes, so the page shows what was written, whichever pass did it.
//!
//! The page is a fixed template and some JSON, deflated and in base64. No name from the binary is ever part of its
//! markup, and the script sets them only as text. The JSON is in parts: an overview, which the page unpacks at once, and
//! chunks of functions, each unpacked when one of its functions is opened.

mod chunks;
mod detail;
mod footprint;
mod layout;
mod names;
mod overview;

use hotfold_base::Addr;
use hotfold_elf::Image;
use hotfold_program::Program;
use hotfold_records::{Stats, Tallied};

use crate::chunks::{Chunks, pack};
use crate::layout::Layout;

/// A program, its profile, and what hotfold makes of them.
pub struct Subject<'a> {
    /// What the page calls the program.
    pub name: &'a str,
    pub program: &'a Program<'a>,
    /// With the shapes that `program` gives.
    pub profile: &'a [Tallied],
    pub output: &'a Image<'a>,
    pub stats: &'a Stats,
    /// The start of each function that uses the copy of an identical one, and the start of that one.
    pub sharers: &'a [(Addr, Addr)],
}

pub struct Page {
    pub html: String,
    /// How many functions ran.
    pub functions: usize,
    /// How many of them, from the hottest down, come with their disassembly.
    pub disassembled: usize,
}

const TEMPLATE: &str = concat!(
    include_str!("page/page.html"),
    "<style>\n",
    include_str!("page/page.css"),
    "</style>\n<script type=\"module\">\n",
    include_str!("page/kit.js"),
    include_str!("page/charts.js"),
    include_str!("page/function.js"),
    include_str!("page/table.js"),
    include_str!("page/main.js"),
    "</script>\n",
);

/// To stay within `max_size` bytes, the coldest functions lose their disassembly, and then their flow graphs.
pub fn render(subject: &Subject, max_size: usize) -> Result<Page, hotfold_records::Error> {
    let layout = Layout::read(subject)?;
    let part = |id: &str, packed: &str| format!("<script type=\"text/plain\" id=\"{id}\">{packed}</script>\n");
    let mut html = TEMPLATE.to_owned() + &part("overview", &pack(&overview::describe(subject, &layout)));
    let chunks = Chunks::fit(subject, &layout, max_size.saturating_sub(html.len()));
    chunks.packed.iter().for_each(|(first, packed)| html += &part(&format!("from-{first}"), packed));
    Ok(Page { html, functions: layout.functions.len(), disassembled: chunks.disassembled })
}
