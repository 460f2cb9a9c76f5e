//! Every call gives the right result.

use collscope_algos::ReduceOp::{Avg, Max, Min, Prod, Sum};
use collscope_algos::{BF16, Call, CallGroup, Comm, DType, Element, F16, InPlace, Input};

use crate::{builder, on_ranks, world};

#[test]
fn collectives_match_a_plain_reference_in_and_out_of_place() {
    check_collectives(world);
}

#[test]
fn blocking_collectives_match_it_too() {
    check_collectives(|| builder().blocking_mpi(true).connect().unwrap());
}

fn check_collectives(connect: fn() -> Comm) {
    on_ranks(3, || {
        let comm = connect();
        let (rank, root) = (comm.rank() as usize, comm.rank() == 1);
        for n in [0, 1, 5, 20_000] {
            let of = |r: usize| (0..3 * n).map(|i| (7 * i + r) as i32).collect::<Vec<_>>();
            let sums: Vec<i32> = (0..3 * n).map(|i| (21 * i + 3) as i32).collect();
            let (mine, own) = (of(rank), rank * n..(rank + 1) * n);
            let firsts: Vec<i32> = (0..3).flat_map(|r| of(r)[..n].to_vec()).collect();
            let parts: Vec<i32> = (0..3).flat_map(|r| of(r)[own.clone()].to_vec()).collect();
            let (mut all, mut part) = (vec![-1; 3 * n], vec![-1; n]);

            comm.all_reduce(&mine, &mut all, Sum).unwrap();
            assert_eq!(all, sums);
            comm.all_gather(&mine[..n], &mut all).unwrap();
            assert_eq!(all, firsts);
            comm.reduce_scatter(&mine, &mut part, Sum).unwrap();
            assert_eq!(part, sums[own.clone()]);
            comm.broadcast(&mine, &mut all, 1).unwrap();
            assert_eq!(all, of(1));
            comm.reduce(&mine, &mut all, Sum, 1).unwrap();
            assert_eq!(all, if root { sums.clone() } else { of(1) });
            comm.gather(&mine[..n], &mut all, 1).unwrap();
            assert_eq!(all, if root { firsts } else { of(1) });
            comm.scatter(&mine, &mut part, 1).unwrap();
            assert_eq!(part, of(1)[own.clone()]);
            comm.all_to_all(&mine, &mut all).unwrap();
            assert_eq!(all, parts);
            comm.barrier().unwrap();

            // A buffer is shown to MPI itself, so in place its input and output would overlap.
            let mut buffer = comm.alloc::<i32>(3 * n).unwrap();
            let mut after = |call: fn(&Comm, &mut collscope_algos::Buffer<i32>)| {
                buffer.upload(0, &mine).unwrap();
                call(&comm, &mut buffer);
                buffer.to_vec().unwrap()
            };
            assert_eq!(after(|c, b| c.all_reduce(InPlace, b, Sum).unwrap()), sums);
            assert_eq!(after(|c, b| c.all_to_all(InPlace, b).unwrap()), parts);
            assert_eq!(after(|c, b| c.broadcast(InPlace, b, 2).unwrap()), of(2));
            let scattered = after(|c, b| c.reduce_scatter(InPlace, b, Sum).unwrap());
            assert_eq!(scattered[own.clone()], sums[own]);
            let diagonal: Vec<i32> = (0..3 * n).map(|i| (7 * i + i / n) as i32).collect();
            assert_eq!(after(|c, b| c.all_gather(InPlace, b).unwrap()), diagonal);
        }
    });
}

/// Integers wrap, and their whole range is used, since MPIs have got both wrong.
macro_rules! check_integers {
    ($comm:ident: $($type:ty),+) => {$({
        let value = |rank: u64, i: u64| {
            ((i * 3 + rank + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(i as u32)) as $type
        };
        let mine: Vec<$type> = (0..300).map(|i| value($comm.rank().into(), i)).collect();
        let folds: [(_, fn($type, $type) -> $type); 5] = [
            (Sum, <$type>::wrapping_add),
            (Prod, <$type>::wrapping_mul),
            (Max, Ord::max),
            (Min, Ord::min),
            (Avg, |a, b| a.wrapping_add(b) / 2),
        ];
        for (reduction, fold) in folds {
            let mut result = vec![0; 300];
            $comm.all_reduce(&mine, &mut result, reduction).unwrap();
            let expected: Vec<$type> = (0..300).map(|i| fold(value(0, i), value(1, i))).collect();
            assert!(result == expected, "{reduction} of {}", stringify!($type));
        }
    })+};
}

fn check_floats<T: Element + PartialEq>(comm: &Comm, from: fn(f32) -> T) {
    let mine = [from([-1.5, 4.0][comm.rank() as usize]); 70];
    for (reduction, expected) in [(Sum, 2.5), (Prod, -6.0), (Max, 4.0), (Min, -1.5), (Avg, 1.25)] {
        let mut result = [T::default(); 70];
        comm.all_reduce(&mine, &mut result, reduction).unwrap();
        assert!(result == [from(expected); 70], "{reduction} of {}", T::DTYPE);
    }
}

#[test]
fn every_type_has_every_reduction() {
    on_ranks(2, || {
        let comm = world();
        check_integers!(comm: i8, u8, i32, u32, i64, u64);
        check_floats(&comm, F16::from_f32);
        check_floats(&comm, BF16::from_f32);
        check_floats(&comm, f32::from);
        check_floats(&comm, f64::from);

        let mut unaligned = comm.alloc::<u8>(9).unwrap();
        let two = 2f64.to_le_bytes();
        let output = unaligned.output().slice(1..9).cast(DType::F64);
        comm.all_reduce(Input::from(&two).cast(DType::F64), output, Avg).unwrap();
        assert_eq!(unaligned.to_vec().unwrap()[1..], two);
    });
}

#[test]
fn uneven_exchanges_groups_and_asynchronous_calls() {
    on_ranks(3, || {
        let comm = world();
        let (rank, next, previous) = (comm.rank(), (comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
        // Every rank sends `r` elements to rank `r`.
        let mut received = vec![9; 3 * rank as usize];
        comm.all_to_all_v(&[rank; 3], &[0, 1, 2], &mut received, &[rank as usize; 3]).unwrap();
        assert_eq!(received, (0..3).flat_map(|r| vec![r; rank as usize]).collect::<Vec<u32>>());

        // Too large to be sent before its receive is posted.
        let (mine, mut theirs, mut sum) = (vec![rank; 1 << 18], vec![9u32; 1 << 18], [0u32]);
        let group = CallGroup::new().with(&comm, Call::send(&mine, next));
        let group = group.with(&comm, Call::all_reduce(&mine[..1], &mut sum, Sum));
        group.with(&comm, Call::recv(&mut theirs, previous)).run().unwrap();
        assert!(theirs.iter().all(|&value| value == previous) && sum == [3]);

        let send = comm.start(mine, |mine| Call::send(mine, previous));
        let total = comm.start(vec![rank; 4], |data| Call::all_reduce(InPlace, data, Sum));
        let recv = comm.start(theirs, |theirs| Call::recv(theirs, next));
        assert!(recv.wait().unwrap().iter().all(|&value| value == next));
        assert_eq!(total.wait().unwrap(), [3; 4]);
        comm.synchronize().unwrap();
        assert!(send.result().is_some());
    });
}

#[test]
fn a_split_orders_by_key_and_may_leave_a_rank_out() {
    on_ranks(4, || {
        let comm = world();
        let color = [Some(u32::MAX), Some(7), Some(u32::MAX), None][comm.rank() as usize];
        let part = comm.split("part", color, -(i64::from(comm.rank()) << 40)).unwrap();
        let members = part.as_ref().map(|part| {
            let mut members = vec![0u32; part.size() as usize];
            part.all_gather(&[comm.rank()], &mut members).unwrap();
            assert_eq!(members[part.rank() as usize], comm.rank());
            members
        });
        let expected = [Some(vec![2, 0]), Some(vec![1]), Some(vec![2, 0]), None];
        assert_eq!(members, expected[comm.rank() as usize]);

        let mut ids = [0u64; 4];
        comm.all_gather(&[part.map_or(comm.id(), |part| part.id())], &mut ids).unwrap();
        assert!(ids[0] == ids[2] && ids[0] != ids[1] && ids[0] != ids[3]);
    });
}
