use std::sync::Arc;

use collscope_model::job::{Call, Frame, History, Member, MessageTag, OpRecord, Source, Time};
use collscope_model::{DType, Job, OpKind};

use super::*;

/// Rank 6 of 8, stuck in a receive on the last of its communicators.
fn job(comms: u32) -> Job {
    let time = |seconds: u64| Time::from_unix_ns(seconds * 1_000_000_000);
    let mut job = JobBuilder::default();
    let mut rank = Rank::new(6, Source::Collscope);
    (rank.host, rank.pid) = (Some("n 1".into()), Some(41));
    (rank.since, rank.as_of, rank.all_comms_listed) = (time(1000), time(2000), true);
    for number in 0..comms {
        let id = job.comm("my lib", &format!("{:#x}", u64::MAX - u64::from(number)));
        let comm = job.comm_mut(id);
        (comm.size, comm.name) = (Some(4), Some("d\"p\\ 100%=é\n".into()));
        comm.ranks = vec![Some(0), Some(2), Some(4), Some(6)];
        let mut member = Member::new(id, Some(3), History::Window);
        (member.all_unfinished_listed, member.p2p_seq_exact) = (true, true);
        (member.progress.enqueued, member.p2p_enqueued) = (Some(7), Some(vec![(1, 5, 6)]));
        rank.members.push(member);
    }
    let mut call = Call::new(OpKind::Recv);
    (call.count, call.dtype, call.peer) = (Some(9), Some(DType::F64), Some(1));
    call.message_tag = Some(MessageTag::Any);
    call.stack = Some([Frame { function: None, file: "a b.c".into(), line: 88 }].into());
    let mut op = OpRecord::new(Arc::new(call), comms - 1, 5, OpState::Ended(WorkResult::Timeout));
    (op.begin, op.wait) = (time(1400), Wait::Blocked);
    rank.ops.push(op);
    job.add_rank(rank);
    job.set_world_size(8);
    job.finish()
}

fn line_of(job: &Job) -> String {
    write::line(job, &job.ranks()[0], Occasion::Trouble)
}

#[test]
fn a_long_error_keeps_its_beginning() {
    let whole = line_of(&job(1));
    let message = "cuStreamQuery failed with CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access";
    let mut read = JobBuilder::default();
    let line = whole.replace(" op=", &format!(" error={} op=", message.replace(' ', "%20")));
    Position::parse(&line).unwrap().add_to(&mut read);
    let line = line_of(&read.finish());
    assert!(line.contains(&format!(" error={} ", message[..64].replace(' ', "%20"))), "{line}");
}

#[test]
fn a_line_gives_back_the_rank_whatever_surrounds_it() {
    let job = job(1);
    let line = line_of(&job);
    assert!(line.len() < 400 && line.is_ascii() && !line.contains(['"', '\\', '\n']), "{line}");
    for logged in [format!("[pod/w-6] 12: {line}\r"), format!(r#"{{"log":"{line}\n","a":"b=c"}}"#)]
    {
        let mut read = JobBuilder::default();
        Position::parse(&logged).unwrap().add_to(&mut read);
        let read = read.finish();
        assert_eq!((read.comms(), read.world_size()), (job.comms(), Some(8)));
        let expected =
            Rank { source: Source::PositionLine, may_be_stale: true, ..job.ranks()[0].clone() };
        assert_eq!(read.ranks(), [expected]);
    }
}

#[test]
fn a_line_that_is_cut_anywhere_is_not_believed() {
    let line = line_of(&job(2));
    assert!((0..line.len()).all(|length| Position::parse(&line[..length]).is_none()));
}

#[test]
fn with_too_many_communicators_the_one_that_it_waits_in_is_kept() {
    let line = line_of(&job(500));
    let read = Position::parse(&line).unwrap();
    assert!(line.len() < 4000 && read.rank.members.len() > 20);
    assert_eq!((read.rank.ops.len(), read.rank.all_comms_listed), (1, false));
}
