//! A bounded queue whose items are named by serial number and reused in place.
//!
//! A queue that empties starts again at its first place, so most of its places stay untouched and
//! the few in use stay in the cache.

use crate::handle::SERIAL_MASK;

pub(crate) struct Queue<T> {
    /// Grows, without allocating, up to `mask + 1`, which is a power of two.
    places: Vec<T>,
    mask: usize,
    /// An item's place is its distance from this serial, masked.
    base: u64,
    len: usize,
    first_serial: u64,
}

impl<T: Default> Queue<T> {
    pub fn new(capacity: usize, first_serial: u64) -> Self {
        let capacity = capacity.next_power_of_two();
        let places = Vec::with_capacity(capacity);
        Self { places, mask: capacity - 1, base: first_serial, len: 0, first_serial }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.len > self.mask
    }

    #[inline(always)]
    pub fn next_serial(&self) -> u64 {
        self.first_serial + self.len as u64
    }

    /// Adds an item to a queue that is not full. It has whatever its place last held.
    #[inline(always)]
    pub fn push(&mut self) -> &mut T {
        let place = self.place(self.next_serial());
        if place == self.places.len() {
            self.grow();
        }
        self.len += 1;
        &mut self.places[place]
    }

    #[cold]
    fn grow(&mut self) {
        self.places.push(T::default());
    }

    /// The item with this number, if it is still there.
    #[inline(always)]
    pub fn get(&mut self, serial: u64) -> Option<&mut T> {
        let (place, index) = (self.place(serial), serial.wrapping_sub(self.first_serial));
        if index & SERIAL_MASK < self.len as u64 { self.places.get_mut(place) } else { None }
    }

    /// The item that has this many before it.
    #[inline(always)]
    pub fn nth(&mut self, index: usize) -> Option<&mut T> {
        let place = self.place(self.first_serial + index as u64);
        if index < self.len { self.places.get_mut(place) } else { None }
    }

    #[inline(always)]
    pub fn is_oldest(&self, serial: u64) -> bool {
        serial == self.first_serial & SERIAL_MASK
    }

    /// Removes the oldest item of a queue that is not empty.
    #[inline(always)]
    pub fn pop(&mut self) {
        self.first_serial += 1;
        self.len -= 1;
        if self.len == 0 {
            self.base = self.first_serial;
        }
    }

    #[inline(always)]
    fn place(&self, serial: u64) -> usize {
        serial.wrapping_sub(self.base) as usize & self.mask
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_serial_names_its_item_until_it_is_removed_even_as_numbers_wrap() {
        let first = SERIAL_MASK - 5;
        let mut queue = Queue::new(4, first);
        for serial in first..first + 20 {
            if queue.is_full() {
                queue.pop();
                assert_eq!(queue.get((serial - 4) & SERIAL_MASK), None);
            }
            assert_eq!((queue.next_serial(), queue.get(serial & SERIAL_MASK)), (serial, None));
            *queue.push() = serial;
            for held in serial.saturating_sub(3).max(first)..=serial {
                assert_eq!(queue.get(held & SERIAL_MASK).copied(), Some(held));
            }
        }
    }
}
