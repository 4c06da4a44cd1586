//! Reads the document from a stream of parser events: a tree of a large profile would take gigabytes.

use std::borrow::Cow;
use std::cell::Cell;
use std::io::{self, BufRead};

use saphyr_parser::{Event, Input, Parser};

use super::{Block, Call, Document, Function, Successor};
use crate::ReadError;
use crate::text::{Lines, hex, unexpected};

type Result<T> = std::result::Result<T, ReadError>;

pub fn read(source: impl BufRead) -> Result<Document> {
    let failure = Cell::new(None);
    let mut events = Events { parser: Parser::new_from_iter(characters(source, &failure)), line: 1, peeked: None };
    let document = events.document();
    failure.take().map_or(document, |error| Err(error.into()))
}

/// The text, with clean line ends. The parser knows no read errors, so one ends the text and is left in `failure`.
fn characters(source: impl BufRead, failure: &Cell<Option<io::Error>>) -> impl Iterator<Item = char> {
    let mut lines = Lines::new(source);
    let (mut line, mut position) = (String::new(), 0);
    let next = move || {
        if position == line.len() {
            let bytes = lines.next_line().map_err(|error| failure.set(Some(error))).ok()??;
            line.clear();
            line.extend([&String::from_utf8_lossy(bytes), "\n"]);
            position = 0;
        }
        line[position..].chars().next().inspect(|character| position += character.len_utf8())
    };
    std::iter::from_fn(next).fuse()
}

struct Events<'a, I: Input> {
    parser: Parser<'a, I>,
    line: usize,
    peeked: Option<Event<'a>>,
}

impl<'a, I: Input> Events<'a, I> {
    fn document(&mut self) -> Result<Document> {
        while self.take_if(|event| matches!(event, Event::StreamStart | Event::DocumentStart(_)))? {}
        let mut document = Document { dfs_order: true, ..Document::default() };
        let mut has_functions = false;
        self.mapping(|events, key| match key {
            "header" => events.header(&mut document),
            "functions" => {
                has_functions = true;
                events.list(Self::function).map(|functions| document.functions = functions)
            }
            _ => events.skip(),
        })?;
        self.take_if(|event| matches!(event, Event::DocumentEnd))?;
        if !self.take_if(|event| matches!(event, Event::StreamEnd))? {
            return Err(self.error("a second profile starts here; give each a file of its own".into()));
        }
        if has_functions { Ok(document) } else { Err(self.error("this YAML has no `functions`".into())) }
    }

    fn header(&mut self, document: &mut Document) -> Result<()> {
        self.mapping(|events, key| {
            match key {
                "profile-version" if events.number()? != 1 => return Err(events.error("the version is not 1".into())),
                "profile-version" => {}
                "binary-name" => document.binary_name = events.scalar()?.into(),
                "binary-build-id" => document.build_id = events.scalar()?.into(),
                "profile-flags" => {
                    document.has_samples = events.list(Self::scalar)?.iter().any(|flag| flag == "sample")
                }
                "dfs-order" => document.dfs_order = events.scalar()?.eq_ignore_ascii_case("true"),
                _ => events.skip()?,
            }
            Ok(())
        })
    }

    fn function(&mut self) -> Result<Function> {
        let mut function = Function::default();
        self.mapping(|events, key| {
            match key {
                // BOLT writes `name(*2)` for a function that has two names.
                "name" => function.name = events.scalar()?.split("(*").next().unwrap_or_default().into(),
                "fid" => function.id = events.number()?,
                "hash" => function.hash = events.number()?,
                "exec" => function.executions = events.number()?,
                "nblocks" => function.block_count = events.number()?,
                "blocks" => function.blocks = events.list(Self::block)?,
                _ => events.skip()?,
            }
            Ok(())
        })?;
        if function.name.is_empty() {
            Err(self.error("the function that ends here has no `name`".into()))
        } else {
            Ok(function)
        }
    }

    fn block(&mut self) -> Result<Block> {
        let mut block = Block::default();
        let call = |[offset, callee, count]: [u64; 3]| Call { offset, callee, count };
        let successor = |[block, count]: [u64; 2]| Successor { block, count };
        self.mapping(|events, key| {
            match key {
                "bid" => block.id = events.number()?,
                "insns" => block.instructions = events.number()?,
                "hash" => block.hash = events.number()?,
                "exec" => block.executions = events.number()?,
                "events" => block.events = events.number()?,
                "calls" => block.calls = events.list(|events| events.numbers(["off", "fid", "cnt"]).map(call))?,
                "succ" => block.successors = events.list(|events| events.numbers(["bid", "cnt"]).map(successor))?,
                _ => events.skip()?,
            }
            Ok(())
        })?;
        Ok(block)
    }

    /// The values of the given keys in a mapping.
    fn numbers<const N: usize>(&mut self, keys: [&str; N]) -> Result<[u64; N]> {
        let mut values = [0; N];
        self.mapping(|events, key| match keys.iter().position(|&wanted| wanted == key) {
            Some(index) => events.number().map(|value| values[index] = value),
            None => events.skip(),
        })?;
        Ok(values)
    }

    /// Calls `value` after each key, to read what follows.
    fn mapping(&mut self, mut value: impl FnMut(&mut Self, &str) -> Result<()>) -> Result<()> {
        if !self.take_if(|event| matches!(event, Event::MappingStart(..)))? {
            return Err(self.error("expected `key: value` pairs".into()));
        }
        while !self.take_if(|event| matches!(event, Event::MappingEnd))? {
            let key = self.scalar()?;
            value(self, &key)?;
        }
        Ok(())
    }

    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        match self.next()? {
            Event::SequenceStart(..) => {}
            Event::Scalar(text, ..) if ["", "~", "null"].contains(&&*text) => return Ok(items),
            _ => return Err(self.error("expected a list".into())),
        }
        while !self.take_if(|event| matches!(event, Event::SequenceEnd))? {
            items.push(item(self)?);
        }
        items.shrink_to_fit();
        Ok(items)
    }

    fn number(&mut self) -> Result<u64> {
        let text = self.scalar()?;
        let number = if text.starts_with("0x") || text.starts_with("0X") { hex(&text) } else { text.parse().ok() };
        number.ok_or_else(|| self.error(unexpected("a number", text.as_bytes())))
    }

    fn scalar(&mut self) -> Result<Cow<'a, str>> {
        match self.next()? {
            Event::Scalar(text, ..) => Ok(text),
            _ => Err(self.error("expected a name or a number".into())),
        }
    }

    /// Skips one value, however deep.
    fn skip(&mut self) -> Result<()> {
        let mut depth = 0;
        loop {
            match self.next()? {
                Event::MappingStart(..) | Event::SequenceStart(..) => depth += 1,
                Event::MappingEnd | Event::SequenceEnd => depth -= 1,
                _ => {}
            }
            if depth <= 0 {
                return Ok(());
            }
        }
    }

    fn take_if(&mut self, wanted: impl FnOnce(&Event) -> bool) -> Result<bool> {
        self.peeked = Some(self.next()?).filter(|event| !wanted(event));
        Ok(self.peeked.is_none())
    }

    fn next(&mut self) -> Result<Event<'a>> {
        if let Some(event) = self.peeked.take() {
            return Ok(event);
        }
        match self.parser.next_event() {
            Some(Ok((event, span))) => {
                self.line = span.start.line();
                Ok(event)
            }
            Some(Err(error)) => Err(ReadError::Line { number: error.marker().line(), problem: error.info().into() }),
            None => Err(self.error("the profile ends early".into())),
        }
    }

    fn error(&self, problem: String) -> ReadError {
        ReadError::Line { number: self.line, problem }
    }
}
