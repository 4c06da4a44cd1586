//! The unwinder's table: sorted addresses, and beside each the state of the stack from there on.
//!
//! States are copied and compared, never interpreted, so their format does not matter.

mod rebuild;

use hotfold_base::{Addr, Span};
use hotfold_elf::{Encoding, Image};

use crate::Error;
use crate::loaded::Loaded;
use crate::symbols::Symbols;

type State = [u8; 6];
const ADDRESS_SIZE: u64 = 4;

#[derive(Clone, Copy)]
pub(crate) struct Row {
    from: Addr,
    state: State,
}

pub(crate) struct Orc {
    addresses: Span,
    states: Span,
    /// Of several for one address, the last holds.
    rows: Vec<Row>,
}

impl Orc {
    /// None if the kernel unwinds by frame pointers.
    pub fn read(image: &Image, symbols: &Symbols) -> Result<Option<Self>, Error> {
        let addresses = symbols.between("__start_orc_unwind_ip", "__stop_orc_unwind_ip");
        let Some(addresses) = addresses.filter(|span| !span.is_empty()) else { return Ok(None) };
        let read = || {
            let states = symbols.between("__start_orc_unwind", "__stop_orc_unwind")?;
            let (distances, []) = image.read(addresses)?.as_chunks::<4>() else { return None };
            let (all_states, []) = image.read(states)?.as_chunks() else { return None };
            let rows = distances.iter().zip(all_states).zip(0..).map(|((distance, &state), index)| {
                Some(Row { from: Encoding::RELATIVE.read(distance, addresses.start + index * ADDRESS_SIZE)?, state })
            });
            let rows: Vec<_> = rows.collect::<Option<_>>()?;
            let makes_sense = distances.len() == all_states.len() && rows.is_sorted_by_key(|row| row.from);
            makes_sense.then_some(Self { addresses, states, rows })
        };
        read().map(Some).ok_or(Error::UnknownLayout("ORC table"))
    }

    pub fn spans(&self) -> [Span; 2] {
        [self.addresses, self.states]
    }

    pub fn write(&self, rows: &[Row], out: &mut Loaded) {
        for (row, index) in rows.iter().zip(0..) {
            out.put_address(self.addresses.start + index * ADDRESS_SIZE, Encoding::RELATIVE, row.from);
            out.put(self.states.start + index * size_of::<State>() as u64, &row.state);
        }
    }
}
