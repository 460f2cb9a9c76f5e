//! Sends, receives, groups and splits.

use collscope_algos::{Call, CallGroup, Comm, DType, InPlace, ReduceOp::Sum};
use proptest::prelude::*;

use crate::collectives::Memory;
use crate::reference::data;
use crate::support::{on_each, seeded, world};

/// From, to, bytes, and whether the sender's buffer is shared.
fn messages() -> impl Strategy<Value = Vec<(u32, u32, usize, bool)>> {
    let bytes = prop_oneof![0..100usize, 0..400_000usize];
    prop::collection::vec((0..60u32, 0..60u32, bytes, any::<bool>()), 0..24)
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn messages_arrive_in_order(size in 2..=5u32, messages in messages()) {
        on_each(&world(size), |comm| {
            for (index, &(from, to, len, shared)) in messages.iter().enumerate() {
                let (from, to, sent) = (from % size, to % size, data(index as u64, len, DType::U8));
                if from == comm.rank() && to != from {
                    comm.send(Memory::new(comm, shared, 1, &sent).bytes(), to).unwrap();
                } else if to == comm.rank() && to != from {
                    let mut got = Memory::new(comm, false, 1, &vec![0; len]);
                    comm.recv(got.bytes(), from).unwrap();
                    assert!(got.bytes() == sent);
                }
            }
        });
    }

    #[test]
    fn a_group_finishes_whatever_the_order_of_its_calls(size in 1..=5u32, messages in messages()) {
        on_each(&world(size), |comm| {
            let (mut sends, mut receives) = (Vec::new(), Vec::new());
            for (index, &(from, to, len, shared)) in messages.iter().enumerate() {
                let sent = data(index as u64, len, DType::U8);
                if from % size == comm.rank() {
                    sends.push((Memory::new(comm, shared, 0, &sent), to % size));
                }
                if to % size == comm.rank() {
                    receives.push((vec![0u8; len], from % size, sent));
                }
            }
            let mut total = [comm.rank()];
            let mut calls: Vec<Call<'_>> = Vec::new();
            calls.extend(sends.iter_mut().map(|(memory, to)| Call::send(memory.bytes(), *to)));
            calls.extend(receives.iter_mut().map(|(got, from, _)| Call::recv(got, *from)));
            calls.insert(comm.rank() as usize % (calls.len() + 1), Call::all_reduce(InPlace, &mut total, Sum));
            calls.into_iter().fold(CallGroup::new(), |group, call| group.with(comm, call)).run().unwrap();
            assert!(receives.iter().all(|(got, _, sent)| got == sent));
            assert_eq!(total, [size * (size - 1) / 2]);
        });
    }

    #[test]
    fn a_split_orders_each_color_by_key_and_then_rank(
        wishes in prop::collection::vec((prop::option::of(0..3u32), -2..2i64), 1..=7),
    ) {
        let ids = on_each(&world(wishes.len() as u32), |comm| {
            let (color, key) = wishes[comm.rank() as usize];
            let part = comm.split("", color, key).unwrap();
            assert_eq!(part.is_some(), color.is_some());
            comm.barrier().unwrap();
            let part = part?;
            let mut expected: Vec<u32> = (0..comm.size()).filter(|&r| wishes[r as usize].0 == color).collect();
            expected.sort_by_key(|&rank| (wishes[rank as usize].1, rank));
            assert_eq!(gathered(&part, comm.rank()), expected);
            assert_ne!(part.id(), comm.id());
            Some(part.id())
        });
        for (a, b) in (0..ids.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
            prop_assert_eq!(ids[a] == ids[b], wishes[a].0 == wishes[b].0);
        }
    }
}

fn gathered(comm: &Comm, own: u32) -> Vec<u32> {
    let mut all = vec![0; comm.size() as usize];
    comm.all_gather(&[own], &mut all).unwrap();
    all
}

#[test]
fn a_group_spans_communicators_in_any_order() {
    let others = world(4);
    on_each(&world(4), |comm| {
        let (rank, other) = (comm.rank(), &others[comm.rank() as usize]);
        let pair = comm.split("pair", Some(rank / 2), 0).unwrap().unwrap();
        let mut data = [(); 4].map(|()| vec![rank; 50_000]);
        let [a, b, c, d] = &mut data;
        let mut calls = vec![(other, a), (&pair, b)];
        calls.insert(rank as usize % 3, (comm, c));
        calls.push((comm, d));
        let mut group = CallGroup::new();
        for (comm, data) in calls {
            group.push(comm, Call::all_reduce(InPlace, data, Sum));
        }
        group.run().unwrap();
        assert!(data == [6, rank / 2 * 4 + 1, 6, 6].map(|sum| vec![sum; 50_000]));
    });
}

#[test]
fn a_split_of_a_split_outlives_its_parents_and_shares_their_buffers() {
    let comms: Vec<_> =
        world(6).into_iter().map(|comm| std::sync::Mutex::new(Some(comm))).collect();
    on_each(&world(6), |guide| {
        let comm = comms[guide.rank() as usize].lock().unwrap().take().unwrap();
        let mut buffer = comm.alloc::<u32>(10_000).unwrap();
        buffer.as_mut_slice().unwrap().fill(comm.rank());
        let half = comm.split("half", Some(comm.rank() % 2), 0).unwrap().unwrap();
        let reversed = half.split("", Some(0), -i64::from(half.rank())).unwrap().unwrap();
        assert_eq!(reversed.rank(), 2 - half.rank());
        drop((comm, half));
        reversed.all_reduce(InPlace, &mut buffer, Sum).unwrap();
        drop(reversed);
        assert_eq!(buffer.to_vec().unwrap(), vec![6 + guide.rank() % 2 * 3; 10_000]);
    });
}

#[test]
fn a_reused_allocation_starts_as_zeros() {
    let comm = &world(1)[0];
    for len in [5000, 0, 100, 20_000, 5000] {
        let mut buffer = comm.alloc::<u64>(len).unwrap();
        assert_eq!(buffer.as_slice().unwrap(), vec![0; len]);
        buffer.as_mut_slice().unwrap().fill(7);
    }
}
