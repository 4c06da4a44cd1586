/// Declares a 32-bit index into slices of one element type, so that indices of different things cannot mix.
/// The element type may borrow for `'a`.
#[macro_export]
macro_rules! id {
    ($(#[$attribute:meta])* $visibility:vis $name:ident indexes $element:ty) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        $visibility struct $name(pub u32);

        impl $name {
            #[inline]
            pub fn new(index: usize) -> Self {
                Self(index as u32)
            }

            #[inline]
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl<'a> std::ops::Index<$name> for Vec<$element> {
            type Output = $element;
            #[inline]
            fn index(&self, id: $name) -> &$element {
                &self[id.index()]
            }
        }

        impl<'a> std::ops::IndexMut<$name> for Vec<$element> {
            #[inline]
            fn index_mut(&mut self, id: $name) -> &mut $element {
                &mut self[id.index()]
            }
        }
    };
}
