//! Writes the records of a large hung job, for `scripts/measure-scale.py`.
//!
//!     cargo bench --bench large_job -- FOLDER RANKS [OPS_ON_EACH_COMMUNICATOR]
//!
//! Each rank has 8 communicators, and its own profiler writes its file. Rank 3/4 of the way up
//! leaves out the last allreduce of all. The files are dumps, since those have holes.

use std::fs::{self, File};
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::path::Path;

use collscope::{CommInfo, Config, DType, Op, Profiler};
use collscope_record::layout::Header;
use collscope_record::reader::unix_now_ns;

/// The stride and the size of each communicator but the world.
const GROUPS: [(u32, u32); 7] = [(1, 2), (1, 4), (1, 8), (8, 2), (8, 4), (8, 8), (1, 64)];

fn write_rank(folder: &Path, rank: u32, world: u32, ops: u32, end: u64) {
    let mut config = Config::default();
    config.set("dump_file", &folder.join(format!("rank{rank}.dump")).to_string_lossy()).unwrap();
    config.set("sampling_weight", "100").unwrap();
    let profiler = Profiler::new(config);
    let mut infos = vec![CommInfo::new("nccl", 1, rank, world).global_rank(rank)];
    for ((stride, size), nth) in GROUPS.into_iter().zip(1u64..) {
        let place = rank / stride % size;
        let first = rank - place * stride;
        let members: Vec<u32> = (0..size).map(|place| first + place * stride).collect();
        infos.push(
            CommInfo::new("nccl", nth << 32 | u64::from(first), place, size).members(&members),
        );
    }
    let comms: Vec<_> =
        infos.into_iter().map(|info| profiler.communicator(info).register()).collect();
    for op in 0..ops {
        let count = 1024 << (op % 4);
        comms.iter().for_each(|comm| _ = comm.begin(Op::all_reduce(count, DType::F32)).finish());
    }
    let last = (rank != world / 4 * 3).then(|| comms[0].begin(Op::all_reduce(1, DType::F32)));
    let file = File::options().write(true).open(profiler.dump().unwrap()).unwrap();
    last.map(|op| op.finish());
    // Each rank was a process of its own, and all dumped at one moment.
    for (at, value) in [
        (offset_of!(Header, pid), u64::from(rank) + 1),
        (offset_of!(Header, heartbeat), end),
        (offset_of!(Header, taken), end),
    ] {
        file.write_all_at(&value.to_le_bytes(), at as u64).unwrap();
    }
}

fn main() {
    let args: Vec<String> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    let [folder, ranks, rest @ ..] = &args[..] else {
        return eprintln!("usage: large_job FOLDER RANKS [OPS_ON_EACH_COMMUNICATOR]");
    };
    let (ranks, ops): (u32, u32) =
        (ranks.parse().unwrap(), rest.first().map_or(128, |n| n.parse().unwrap()));
    assert!(ranks.is_multiple_of(64), "the ranks must be a multiple of 64");
    fs::create_dir_all(folder).unwrap();
    let (folder, end) =
        (Path::new(folder).canonicalize().unwrap(), unix_now_ns() + 3_600_000_000_000);
    // The ranks mostly wait for the disk.
    std::thread::scope(|scope| {
        for first in 0..8 {
            let own = (first..ranks).step_by(8);
            scope.spawn(|| own.for_each(|rank| write_rank(&folder, rank, ranks, ops, end)));
        }
    });
}
