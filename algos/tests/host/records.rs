//! What the profiler is told.

use collscope_algos::ReduceOp::{Max, Sum};
use collscope_algos::{Algo, Call, CallGroup, Comm, DType, InPlace, Label, OpKind, WorkResult};
use collscope_config::Config;
use collscope_model::Phase;
use collscope_model::job::{Job, JobBuilder, OpState};
use collscope_profiler::Profiler;
use collscope_record::reader::{self, LoadOptions};

use crate::support::{BRIEF, PATIENT, on_each};

/// Runs ranks as threads with these settings, and reads their record.
fn recorded(size: u32, settings: &[(&str, &str)], rank: impl Fn(&Comm) + Sync) -> Job {
    let dir = tempfile::tempdir().unwrap();
    let mut config = Config::default();
    (config.dir, config.timeout) = (Some(dir.path().into()), PATIENT);
    settings.iter().for_each(|(key, value)| config.set(key, value).unwrap());
    let profiler = Profiler::new(config);
    on_each(&Comm::builder().profiler(&profiler).connect_threads(size).unwrap(), rank);
    drop(profiler);

    let (mut job, files) = (JobBuilder::default(), reader::files_in(dir.path()).unwrap());
    reader::load(&files, &LoadOptions { samples: true, ..Default::default() }, &mut job, &|_| {});
    let job = job.finish();
    assert_eq!(job.ranks().len(), size as usize);
    job
}

#[test]
fn a_record_has_the_calls_arguments_and_the_users_line() {
    let line = line!();
    let job = recorded(2, &[], |comm| {
        comm.all_reduce(InPlace, &mut [0i64; 5], Max).unwrap();
        let call = |data| Call::all_gather(InPlace, data).algo(Algo::Bruck).tag(Label::new("kv"));
        comm.run(call(&mut [0u8; 6])).unwrap();
        comm.start([0f32; 4], |data| Call::broadcast(InPlace, data, 1)).wait().unwrap();
    });
    for rank in job.ranks() {
        let calls: Vec<_> = rank.ops.iter().map(|op| &*op.call).collect();
        let shapes: Vec<_> =
            calls.iter().map(|c| (c.kind, c.count.unwrap(), c.dtype.unwrap())).collect();
        let expected = [
            (OpKind::AllReduce, 5, DType::I64),
            (OpKind::AllGather, 3, DType::U8),
            (OpKind::Broadcast, 4, DType::F32),
        ];
        assert_eq!(shapes, expected);
        assert_eq!((calls[0].reduction, calls[2].peer), (Some(Max), Some(1)));
        assert_eq!(
            (calls[1].algo.as_deref(), calls[1].tag.as_deref()),
            (Some("bruck"), Some("kv"))
        );
        for call in calls {
            let site = &call.stack.as_ref().unwrap()[0];
            assert!(*site.file == *file!() && (line..line + 12).contains(&site.line), "{site:?}");
        }
        assert!(rank.ops.iter().all(|op| op.state.is_complete()));
    }
}

#[test]
fn every_algorithm_reports_its_phases() {
    let job = recorded(2, &[], |comm| {
        let mut shared = comm.alloc::<f32>(1 << 14).unwrap();
        for data in [&mut [0.0; 2][..], &mut vec![0.0; 1 << 14], shared.as_mut_slice().unwrap()] {
            for &algo in comm.algos(OpKind::AllReduce) {
                comm.run(Call::all_reduce(InPlace, &mut *data, Sum).algo(algo)).unwrap();
            }
            for &algo in comm.algos(OpKind::AllGather) {
                comm.run(Call::all_gather(InPlace, &mut *data).algo(algo)).unwrap();
            }
            comm.reduce_scatter(InPlace, &mut *data, Sum).unwrap();
            comm.scatter(InPlace, &mut *data, 0).unwrap();
            comm.all_to_all_v(&data[..2], &[1, 1], &mut [0f32; 2], &[1, 1]).unwrap();
            if comm.rank() == 0 { comm.send(data, 1) } else { comm.recv(data, 0) }.unwrap();
        }
    });
    for rank in job.ranks() {
        let samples = &rank.members[0].samples;
        assert_eq!(samples.len(), 30);
        for sample in samples {
            let (ctrl, data) =
                (sample.phase(Phase::Ctrl).unwrap(), sample.phase(Phase::Data).unwrap());
            // Each time is rounded on its own.
            assert!(ctrl.total_ns + data.total_ns <= sample.total_ns() + 10, "{sample:?}");
        }
        let registered = |sample: &&collscope_model::Sample| sample.phase(Phase::BufReg).is_some();
        assert!(samples.iter().filter(registered).count() >= 10);
    }
}

#[test]
fn the_settings_choose_an_algorithm_unless_the_call_does() {
    let job = recorded(1, &[("allreduce_algo", "ring")], |comm| {
        comm.all_reduce(InPlace, &mut [1u8], Sum).unwrap();
        comm.run(Call::all_reduce(InPlace, &mut [1u8], Sum).algo(Algo::Direct)).unwrap();
    });
    let algos: Vec<_> =
        job.ranks()[0].ops.iter().map(|op| op.call.algo.as_deref().unwrap()).collect();
    assert_eq!(algos, ["ring", "direct"]);
}

#[test]
fn an_op_that_ranks_disagree_on_is_in_every_record_with_its_own_arguments() {
    let job = recorded(3, &[], |comm| {
        comm.barrier().unwrap();
        // The last rank comes only when the others have already failed.
        while comm.rank() == 2 && comm.failure().is_none() {
            std::thread::sleep(BRIEF / 100);
        }
        comm.all_reduce(InPlace, &mut vec![0u8; 10 + comm.rank() as usize], Sum).unwrap_err();
    });
    for rank in job.ranks() {
        let states: Vec<_> = rank.ops.iter().map(|op| op.state).collect();
        assert_eq!(states, [WorkResult::Success, WorkResult::CommError].map(OpState::Ended));
        assert_eq!((rank.ops[1].seq, rank.ops[1].call.count), (1, Some(10 + u64::from(rank.rank))));
    }
}

#[test]
fn refused_calls_are_recorded_and_the_job_goes_on() {
    let job = recorded(2, &[], |comm| {
        comm.all_reduce(&[1u8; 3], &mut [0u8; 4], Sum).unwrap_err();
        comm.broadcast(InPlace, &mut [0u8; 4], u32::MAX).unwrap_err();
        comm.all_to_all_v(&[0u8; 1], &[usize::MAX, 2, 3], &mut [0u8; 1], &[]).unwrap_err();
        assert!(comm.recorder().failure().is_none());
        comm.barrier().unwrap();
    });
    for rank in job.ranks() {
        let states: Vec<_> = rank.ops.iter().map(|op| op.state).collect();
        assert_eq!(states[..3], [OpState::Refused; 3]);
        assert_eq!(states[3..], [OpState::Ended(WorkResult::Success)]);
    }
}

#[test]
fn a_timeout_names_the_absent_rank_although_the_watchdog_sees_it_too() {
    let job = recorded(3, &[], |comm| {
        if comm.rank() != 1 {
            let error = comm.run(Call::barrier().timeout(BRIEF)).unwrap_err();
            assert_eq!(error.ranks(), [1], "{error}");
        }
    });
    for rank in [0, 2] {
        let op = &job.rank(rank).unwrap().ops[0];
        assert_eq!((op.state, op.waiting_on), (OpState::Ended(WorkResult::Timeout), Some(1)));
    }
}

#[test]
fn groups_and_splits_are_recorded_as_such() {
    let job = recorded(4, &[], |comm| {
        let pair =
            comm.split("pair", Some(comm.rank() % 2), -i64::from(comm.rank())).unwrap().unwrap();
        let (peer, mut got) = (1 - pair.rank(), [0u8]);
        let group = CallGroup::new().with(&pair, Call::send(&[1u8], peer));
        group.with(&pair, Call::recv(&mut got, peer)).with(comm, Call::barrier()).run().unwrap();
    });
    let mut pairs: Vec<_> =
        job.comms().iter().filter(|c| c.parent.is_some()).map(|c| c.ranks.clone()).collect();
    pairs.sort();
    assert_eq!(pairs, [[Some(2), Some(0)], [Some(3), Some(1)]]);
    for rank in job.ranks() {
        assert_eq!(rank.ops.len(), 3);
        assert!(
            rank.ops.iter().all(|op| op.seq == 0 && op.group != 0 && op.group == rank.ops[0].group)
        );
    }
}
