//! The ring of ops.

use collscope_model::WorkResult;
use collscope_record::layout::{Cursor, Ending, Slot};
use loom::sync::Arc;
use loom::sync::atomic::AtomicU64;
use loom::thread;

use crate::{Checked, model};

type Ring = Arc<Vec<Slot<Checked, 2>>>;

fn ring(capacity: usize) -> Ring {
    Arc::new((0..capacity).map(|_| Slot::new(|| Checked(AtomicU64::new(0)))).collect())
}

/// Begins an op whose arguments follow from its ticket.
fn begin(cursor: &mut Cursor, ring: &Ring) -> Option<u64> {
    let (slot, ticket) = cursor.next(ring)?;
    slot.fill(ticket, [ticket * 10, ticket * 100]);
    Some(ticket)
}

#[test]
fn a_reader_never_believes_a_torn_slot() {
    model(|| {
        let (ring, mut cursor) = (ring(1), Cursor::default());
        let first = begin(&mut cursor, &ring).unwrap();
        let reader = thread::spawn({
            let ring = ring.clone();
            move || ring[0].read()
        });
        assert!(ring[0].succeed(first, 1001));
        let second = begin(&mut cursor, &ring).unwrap();
        assert!(ring[0].succeed(second, 1002));
        if let Some(op) = reader.join().unwrap() {
            let ticket = op.state.ticket();
            assert_eq!(op.args, [ticket * 10, ticket * 100]);
            assert_eq!(op.end, if op.state.has(Ending::ENDED) { 1000 + ticket } else { 0 });
        }
    });
}

#[test]
fn the_result_is_set_once_when_the_watchdog_races_the_finish() {
    model(|| {
        let ring = ring(1);
        let ticket = begin(&mut Cursor::default(), &ring).unwrap();
        let watchdog = thread::spawn({
            let ring = ring.clone();
            move || ring[0].decide(ticket, WorkResult::Timeout).is_ok()
        });
        let in_time = ring[0].succeed(ticket, 7);
        if !in_time {
            assert_eq!(ring[0].decide(ticket, WorkResult::Success), Err(Some(WorkResult::Timeout)));
            ring[0].release(7, Ending::ENDED.and(Ending::COMPLETED));
        }
        assert_ne!(watchdog.join().unwrap(), in_time);
        let state = ring[0].state();
        assert_eq!(
            state.result(),
            Some(if in_time { WorkResult::Success } else { WorkResult::Timeout })
        );
        assert!(state.has(Ending::COMPLETED) && !state.is_held());
    });
}

#[test]
fn a_late_watchdog_leaves_a_reused_slot_alone() {
    model(|| {
        let (ring, mut cursor) = (ring(1), Cursor::default());
        let first = begin(&mut cursor, &ring).unwrap();
        let watchdog = thread::spawn({
            let ring = ring.clone();
            move || _ = ring[0].decide(first, WorkResult::Timeout)
        });
        if !ring[0].succeed(first, 7) {
            ring[0].release(7, Ending::ENDED);
        }
        let second = begin(&mut cursor, &ring).unwrap();
        watchdog.join().unwrap();
        assert_eq!((ring[0].state().ticket(), ring[0].state().result()), (second, None));
    });
}

#[test]
fn the_ring_steps_over_an_op_that_another_thread_is_finishing() {
    model(|| {
        let (ring, mut cursor) = (ring(2), Cursor::default());
        let slow = begin(&mut cursor, &ring).unwrap();
        let finisher = thread::spawn({
            let ring = ring.clone();
            move || assert!(ring[0].succeed(slow, 1001), "its slot was taken from it")
        });
        for _ in 0..2 {
            let ticket = begin(&mut cursor, &ring).unwrap();
            assert!(ring[(ticket - 1) as usize % 2].succeed(ticket, 1000 + ticket));
        }
        finisher.join().unwrap();
        for op in ring.iter().map(|slot| slot.read().unwrap()) {
            assert_eq!((op.args[0], op.end), (op.state.ticket() * 10, 1000 + op.state.ticket()));
        }
    });
}
