//! A job as NCCL's lines and RCCL's structured logs.

use collscope_model::OpKind;

use crate::job::Job;

/// One call to the library.
struct Entry {
    name: &'static str,
    comm: usize,
    count: u64,
    peer: usize,
    op_count: u64,
}

fn entries(job: &Job, rank: usize) -> Vec<Entry> {
    let lifecycle = |name| {
        job.memberships(rank).map(move |(comm, _)| Entry {
            name,
            comm,
            count: 0,
            peer: 0,
            op_count: 0,
        })
    };
    let ops = job.calls[rank].iter().enumerate().map(|(at, call)| {
        let name = match call.kind {
            OpKind::Send => "Send",
            OpKind::Recv => "Recv",
            OpKind::AllGather => "AllGather",
            _ => "AllReduce",
        };
        let (collectives, transfers) = job.numbers(rank, at);
        let (comm, count, peer) = (call.comm, call.count, call.peer.unwrap_or(0));
        Entry { name, comm, count, peer, op_count: collectives + transfers - 1 }
    });
    let ends = lifecycle("CommDestroy").filter(|_| !job.hangs());
    lifecycle("CommInitDev").chain(ops).chain(ends).collect()
}

pub fn pid(job: &Job, rank: usize) -> u64 {
    1000 + job.id % 1000 * 16 + rank as u64
}

fn pointer(entry: &Entry) -> u64 {
    0x7f00_0000_0000 + 0x1000 * entry.comm as u64
}

pub fn lines(job: &Job, rank: usize) -> Vec<String> {
    let prefix = format!("node:{0}:{0} [{rank}] NCCL INFO", pid(job, rank));
    let line = |entry: Entry| {
        let Entry { name, comm, count, peer, op_count } = entry;
        let (pointer, size, id) = (pointer(&entry), job.comms[comm].len(), job.id + comm as u64);
        let place = job.place(rank, comm);
        let about =
            format!("comm {pointer:#x} rank {place} nranks {size} cudaDev {rank} busId {rank}000");
        match name {
            "CommInitDev" => format!("{prefix} {about} commId {id:#x} - Init COMPLETE"),
            "CommDestroy" => format!("{prefix} {about} - Destroy COMPLETE"),
            _ => format!(
                "{prefix} {name}: opCount {op_count:x} sendbuff 0x10 recvbuff 0x20 count {count} datatype 7 \
                 op 0 root {peer} comm {pointer:#x} [nranks={size}] stream 0x5500"
            ),
        }
    };
    let start = format!("{prefix} Bootstrap: Using eth0:10.0.0.1<0>");
    [start].into_iter().chain(entries(job, rank).into_iter().map(line)).collect()
}

fn time_ms(job: &Job, nth: usize) -> f64 {
    job.start as f64 * 1e3 + nth as f64
}

pub fn rccl_text(job: &Job, rank: usize) -> Vec<u8> {
    let mut text = "{\n  version : 1,\n".to_owned();
    for (nth, entry) in entries(job, rank).iter().enumerate() {
        let &Entry { name, comm, count, peer, op_count } = entry;
        let (pointer, size, place) = (pointer(entry), job.comms[comm].len(), job.place(rank, comm));
        let buffer = "[addr : 0x10, base : 0x10, size : 4096]";
        let fields = match name {
            "CommInitDev" => format!(
                "comm : {pointer:#x}, size : {size}, uniqueID : {}, rank : {place}, dev : {rank}",
                job.id + comm as u64
            ),
            "CommDestroy" => format!("comm : {pointer:#x}"),
            _ => format!(
                "opCount : {op_count}, sendbuff : {buffer}, recvbuff : {buffer}, acc : (nil), count : {count}, \
                 datatype : 7, op : 0, root : {peer}, comm : {pointer:#x}, nranks : {size}, stream : (nil), \
                 task : 0, globalrank : {place}"
            ),
        };
        text += &format!(
            "  {name} : [{fields}, context : [time : {:.6}, thread : 7, device : {rank}, captured : 0, graphID : 0 ]],\n",
            time_ms(job, nth)
        );
    }
    (text + if job.hangs() { "" } else { "}\n" }).into_bytes()
}

pub fn rccl_binary(job: &Job, rank: usize) -> Vec<u8> {
    let record = |(nth, entry): (usize, &Entry)| {
        let names =
            [(2, "AllGather"), (4, "AllReduce"), (6, "Send"), (7, "Recv"), (17, "CommInitDev")];
        let code = names.iter().find(|known| known.1 == entry.name).map_or(23, |known| known.0);
        let (size, place) = (job.comms[entry.comm].len(), job.place(rank, entry.comm));
        let root = if entry.name == "CommInitDev" { rank } else { entry.peer };
        let ints = [
            (0, pid(job, rank) as usize),
            (4, 7),
            (8, rank),
            (36, code),
            (112, 7),
            (120, root),
            (124, size),
            (148, place),
        ];
        let longs = [
            (16, time_ms(job, nth).to_bits()),
            (40, entry.op_count),
            (104, entry.count),
            (128, pointer(entry)),
            (152, job.id + entry.comm as u64),
        ];
        let mut bytes = [0; 160];
        ints.iter()
            .for_each(|&(at, int)| bytes[at..at + 4].copy_from_slice(&(int as u32).to_le_bytes()));
        longs.iter().for_each(|&(at, long)| bytes[at..at + 8].copy_from_slice(&long.to_le_bytes()));
        bytes
    };
    entries(job, rank).iter().enumerate().flat_map(record).collect()
}
