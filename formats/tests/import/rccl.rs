//! RCCL's structured logs.

use collscope_model::job::Liveness;

use crate::support::*;

const ID: &str = "0xf9ccd8a1c5080001";

/// A binary record of this type, with 32-bit and 64-bit fields set by offset.
fn record(kind: i32, ints: &[(usize, i32)], longs: &[(usize, u64)]) -> Vec<u8> {
    let mut bytes = vec![0; 160];
    for (offset, int) in [(0, 77), (4, 77), (12, -1), (36, kind)].iter().chain(ints) {
        bytes[*offset..][..4].copy_from_slice(&int.to_le_bytes());
    }
    for (offset, long) in [(16, 1745623615674.5f64.to_bits())].iter().chain(longs) {
        bytes[*offset..][..8].copy_from_slice(&long.to_le_bytes());
    }
    bytes
}

fn init_dev(comm: u64, size: i32, rank: i32) -> Vec<u8> {
    record(17, &[(120, rank), (124, size), (148, rank)], &[(128, comm), (152, 0xb)])
}

fn collective(kind: i32, comm: u64, size: i32, rank: i32, count: u64) -> Vec<u8> {
    record(kind, &[(112, 7), (124, size), (148, rank)], &[(104, count), (128, comm)])
}

#[test]
fn the_recorders_text_is_read_with_all_its_quirks() {
    let job =
        Folder::new().file("run.41.gpu7.example.json", read("dialects/rccl-recorder.txt")).load();
    let expected = [
        "allreduce#0 16 bf16 max unknown",
        "send#0 4 bf16 @0 g1 unknown",
        "recv#0 4 bf16 @0 g1 unknown",
        "alltoallv#1 3 bf16 unknown",
        "broadcast#2 8 bf16 @1 unknown",
    ];
    assert_eq!(ops(&job, 1), expected.map(|op| format!("{ID} {op}")));
    let rank = job.rank(1).unwrap();
    assert_eq!(
        events(rank),
        [
            "0 Other { name: \"GetVersion\" }",
            "0 CommCreate { member: 0 }",
            "0 Register { member: 0, address: 16, bytes: 32 }",
            "1 GroupStart { group: 1 }",
            "3 GroupEnd { group: 1 }",
            "4 Other { name: \"captured AllGather\" }",
            "5 Deregister { member: 0, address: 16 }",
        ]
    );
    assert_eq!(rank.ops[3].call.peer_counts.as_ref().unwrap().recv, [3, 4]);
    assert_eq!(rank.ops[0].op_count, Some(26));
    assert_eq!(rank.ops[0].begin.unwrap().unix_ns(), 1_745_623_615_603_500_000);
    assert_eq!(
        (rank.host.as_deref(), rank.pid, rank.liveness),
        (Some("gpu7.example"), Some(41), Liveness::Unknown)
    );
    assert_eq!(job.warnings(), &[] as &[String]);
}

#[test]
fn the_converters_sanitised_text_is_read() {
    let job = load_one(read("dialects/rccl-converted.txt"));
    assert_eq!(ops(&job, 1), ["2-ranks#1 broadcast#0 8 bf16 @0 g1 unknown"]);
    let rank = job.rank(1).unwrap();
    assert_eq!((rank.ops[0].op_count, rank.ops[0].begin), (Some(26), None));
    assert_eq!(
        events(rank)[3],
        "1 CommSplit { parent: 0, color: Some(0), key: 5, member: Some(1) }"
    );
}

#[test]
fn the_converters_json_is_read() {
    let job = load_one(read("dialects/rccl.standard.json"));
    let expected =
        ["send#0 4 f32 @0 g1 unknown", "recv#0 4 f32 @0 g1 unknown", "alltoallv#0 3 f32 unknown"];
    assert_eq!(ops(&job, 1), expected.map(|op| format!("{ID} {op}")));
}

#[test]
fn binary_trailers_may_be_unaligned_or_late() {
    let sizes = [1u64, 2, 0, 1, 3, 4, 0, 3].map(u64::to_le_bytes).concat();
    let file = [
        record(19, &[(120, 3)], &[(48, 0x99)]),
        [0i32, 1, 2].map(i32::to_le_bytes).concat(),
        init_dev(0xa0, 2, 0),
        collective(9, 0xa0, 2, 0, 0),
        // Another thread's record has slipped in before the trailer.
        collective(12, 0xa0, 2, 0, 6),
        sizes,
        collective(0, 0xa0, 2, 0, 6),
        collective(0, 0xa0, 2, 0, 6),
    ];
    let job = load_one(file.concat());
    assert_eq!(
        ops(&job, 0),
        [
            "0xb alltoallv#0 3 f32 unknown",
            "0xb broadcast#1 6 f32 @0 unknown",
            "0xb broadcast#2 6 f32 @0 unknown"
        ]
    );
    assert_eq!((job.ranks()[0].ops[0].call.recv_count, job.warnings()), (Some(7), &[][..]));
}

#[test]
fn one_process_may_be_several_ranks() {
    let file = [init_dev(0xa0, 2, 0), init_dev(0xa8, 2, 1), collective(4, 0xa8, 2, 1, 5)];
    let job = load_one(file.concat());
    assert_eq!(all_ops(&job), [vec![], vec!["0xb allreduce#0 5 f32 sum unknown"]]);
    assert_eq!(job.ranks()[1].device, Some(1));
}

#[test]
fn records_of_another_size_are_refused() {
    let padded = [init_dev(0xa0, 2, 0), vec![0; 8]].concat().repeat(3);
    let folder = Folder::new();
    let job = folder.file("odd.1.h", padded).file("run.2.h", init_dev(0xa0, 2, 1)).load();
    assert_eq!(job.ranks().len(), 1);
    assert_warns(&job, &["odd.1.h", "160 bytes"]);
}

/// A 2 x 2 mesh, made by two splits whose children have no pointer yet. The second is used first.
#[test]
fn parts_without_a_pointer_are_found_by_size_rank_and_first_call() {
    let (binary, text) = (Folder::new(), Folder::new());
    for rank in 0..4 {
        let (row, column) = (rank / 2, rank % 2);
        let split = |color| record(21, &[(124, color), (148, rank)], &[(152, 0xa0)]);
        let file = [
            init_dev(0xa0, 4, rank),
            split(row),
            split(column),
            collective(4, 0xc0, 2, row, 9),
            collective(2, 0xb0, 2, column, 5),
        ];
        binary.file(&format!("run.77.h{rank}"), file.concat());

        let split = |color| {
            format!("CommSplit : [comm : 0xa0, color : 0, key : {color}, newcomm : {rank:#x}")
        };
        let call = |name, comm, place, count| {
            format!(
                "{name} : [opCount : 0, count : {count}, datatype : 7, op : 0, root : 0, comm : {comm}, nranks : 2, globalrank : {place}"
            )
        };
        let lines = [
            format!("CommInitDev : [comm : 0xa0, size : 4, uniqueID : 11, rank : {rank}, dev : 0"),
            split(row),
            split(column),
            call("AllReduce", "0xc0", row, 9),
            call("AllGather", "0xb0", column, 5),
        ];
        let lines = lines.map(|line| format!("\n  {line}, context : [thread : 7, graphID : 0 ]]"));
        text.file(
            &format!("run.77.h{rank}.json"),
            format!("{{\n  version : 1,{}", lines.join(",")),
        );
    }
    for job in [binary.load(), text.load()] {
        assert_eq!(
            ops(&job, 3),
            ["0xb/2.1 allreduce#0 9 f32 sum unknown", "0xb/1.1 allgather#0 5 f32 unknown"]
        );
        assert_eq!((members(&job, "0xb/1.1"), members(&job, "0xb/2.1")), (vec![2, 3], vec![1, 3]));
        assert!(job.comms().iter().all(|comm| !comm.unidentified));
    }
}

#[test]
fn a_destroy_that_may_not_have_returned_proves_nothing() {
    let folder = Folder::new();
    let destroy = record(23, &[], &[(128, 0xa0)]);
    folder.file(
        "run.77.a",
        [init_dev(0xa0, 2, 0), collective(4, 0xa0, 2, 0, 5), destroy.clone()].concat(),
    );
    let job = folder.file("run.77.b", [init_dev(0xa0, 2, 1), destroy].concat()).load();
    assert_eq!(ops(&job, 0), ["0xb allreduce#0 5 f32 sum unknown"]);
    assert_eq!(verdict(&job), "missing_rank []");
}
