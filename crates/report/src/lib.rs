//! One web page that shows what hotfold does to a program. It needs no server and no network. [`summary`] gives the
//! main figures as text.
//!
//! The new layout is read from the output's address map and bytes, so the page shows what was written, whichever pass
//! did it.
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
mod subject;
mod summary;

use crate::chunks::{Chunks, pack};
use crate::layout::PlacedCode;

pub use crate::subject::Subject;
pub use crate::summary::summary;

pub struct Page {
    pub html: String,
    /// How many functions ran.
    pub functions: usize,
    /// How many of them, from the hottest down, come with their disassembly.
    pub disassembled: usize,
    files: usize,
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

/// A line in the table of an application.
#[derive(serde::Serialize)]
pub struct Row {
    pub name: String,
    /// The share of the application's time.
    pub share: f64,
    pub result: String,
    /// What [`Page::add_file`] returned for it.
    pub file: Option<usize>,
}

impl Page {
    pub fn empty() -> Self {
        Self { html: TEMPLATE.into(), functions: 0, disassembled: 0, files: 0 }
    }

    /// Returns the number of the file; the page shows one at a time. To keep the page within `max_size` bytes, the
    /// coldest functions lose their disassembly, and then their flow graphs.
    pub fn add_file(&mut self, subject: &Subject, max_size: usize) -> Result<usize, hotfold_records::Error> {
        let (layout, number) = (PlacedCode::read(subject)?, self.files);
        let prefix = if number == 0 { String::new() } else { format!("file-{number}-") };
        self.add_part(&format!("{prefix}overview"), &pack(&overview::describe(subject, &layout)));
        let chunks = Chunks::fit(subject, &layout, max_size.saturating_sub(self.html.len()));
        chunks.packed.iter().for_each(|(first, packed)| self.add_part(&format!("{prefix}from-{first}"), packed));
        self.functions += layout.functions.len();
        self.disassembled += chunks.disassembled;
        self.files += 1;
        Ok(number)
    }

    /// Heads the page with a table that leads to each file.
    pub fn add_application(&mut self, rows: &[Row]) {
        self.add_part("application", &pack(&rows));
    }

    fn add_part(&mut self, id: &str, packed: &str) {
        self.html += &format!("<script type=\"text/plain\" id=\"{id}\">{packed}</script>\n");
    }
}
