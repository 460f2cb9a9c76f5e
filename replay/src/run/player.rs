//! Makes a program's calls, times them, and verifies their results.

use std::time::{Duration, Instant};
use std::{hint, thread};

use anyhow::Result;
use collscope_algos::{Algo, Call, CallGroup, Comm, Label, OpKind, Output};
use collscope_profiler::Profiler;
use indicatif::ProgressBar;

use super::data::{Data, Expected, Patterns};
use super::{Options, Tally, fit};
use crate::deviations::Deviations;
use crate::memory::Memory;
use crate::program::{Action, Demand, LINE, Pause, Program, Shape, Split, Step, Timed};

const REDRAW_NS: u64 = 50_000_000;
/// A sleep may overshoot by this much, so the end of a pause is spun.
const SLEEP_SLACK_NS: u64 = 150_000;

/// A call with everything worked out, so that making it costs little more than the call.
struct Ready<'a> {
    shape: &'a Shape,
    /// Chosen at the first call, since its communicator may not be there before.
    algo: Option<Algo>,
    tag: Option<Label>,
    counts: [Vec<usize>; 2],
    /// In bytes.
    input_start: usize,
    input: usize,
    output: usize,
    expected: Expected,
    replayed: Timed,
    wrong: u64,
}

impl Ready<'_> {
    #[inline(always)]
    fn call<'a>(&'a self, inputs: &'a Memory, turn: u8, output: Output<'a>) -> Call<'a> {
        let &Shape { kind, dtype, reduction, peer, .. } = self.shape;
        let start = self.input_start + usize::from(turn) * LINE as usize;
        let input = inputs.input(start..start + self.input).cast(dtype);
        let output = output.cast(dtype);
        let call = match kind {
            OpKind::AllReduce => Call::all_reduce(input, output, reduction),
            OpKind::AllGather => Call::all_gather(input, output),
            OpKind::ReduceScatter => Call::reduce_scatter(input, output, reduction),
            OpKind::Broadcast => Call::broadcast(input, output, peer),
            OpKind::Reduce => Call::reduce(input, output, reduction, peer),
            OpKind::Gather => Call::gather(input, output, peer),
            OpKind::Scatter => Call::scatter(input, output, peer),
            OpKind::AllToAll => Call::all_to_all(input, output),
            OpKind::AllToAllV => {
                Call::all_to_all_v(input, &self.counts[0], output, &self.counts[1])
            }
            OpKind::Send => Call::send(input, peer),
            OpKind::Recv => Call::recv(output, peer),
            OpKind::Barrier => Call::barrier(),
            _ => unreachable!("a {kind} is never planned"),
        };
        let call = call.algo(self.algo);
        if let Some(tag) = self.tag { call.tag(tag) } else { call }
    }

    #[inline]
    fn comm<'c>(&self, comms: &'c [Option<Comm>]) -> &'c Comm {
        comms[self.shape.comm].as_ref().expect("the plan was rehearsed")
    }

    /// Chooses the algorithm if it has none yet, and returns the communicator.
    #[inline]
    fn settle<'c>(&mut self, comms: &'c [Option<Comm>], asked: Option<Algo>) -> &'c Comm {
        let comm = self.comm(comms);
        self.algo.get_or_insert_with(|| fit::algo(self.shape, comm, asked));
        comm
    }

    /// What it takes of the output, in a group.
    fn room(&self) -> usize {
        self.output.next_multiple_of(LINE as usize)
    }
}

pub struct Player<'a> {
    program: &'a Program,
    options: Options,
    /// By action; `None` for all but the calls that the backend has.
    calls: Vec<Option<Ready<'a>>>,
    comms: Vec<Option<Comm>>,
    data: Data,
    patterns: Patterns,
    clock: Profiler,
    /// Calls return before they have finished.
    on_stream: bool,
    /// When the last batch began and ended.
    last: (u64, u64),
}

impl<'a> Player<'a> {
    /// Allocates and fills the buffers.
    pub fn new(
        program: &'a mut Program,
        world: Comm,
        options: Options,
        deviations: &mut Deviations,
    ) -> Result<Self> {
        let stays = fit::fit(program, &world, deviations);
        let (program, demand) = (&*program, Demand::of(program));
        let data = Data::new(&world, options.buffers(&world), &demand)?;
        let mut patterns = Patterns::new(world.size());
        let ready = |(action, stays): (&'a Action, bool)| {
            let (Action::Call(shape), true) = (action, stays) else { return None };
            let comm = &program.comms[shape.comm];
            let (input, output) = shape.buffers(comm);
            let sizes = |counts: &[u64]| counts.iter().map(|&count| count as usize).collect();
            Some(Ready {
                shape,
                algo: None,
                tag: shape.tag.as_deref().map(Label::new),
                counts: shape
                    .parts
                    .as_ref()
                    .map(|p| [sizes(&p.send), sizes(&p.recv)])
                    .unwrap_or_default(),
                input_start: data.start(shape),
                input: input as usize,
                output: output as usize,
                expected: patterns.expect(shape, comm),
                replayed: Timed::default(),
                wrong: 0,
            })
        };
        let calls = program.actions.iter().zip(stays).map(ready).collect();
        let (clock, on_stream) = (world.profiler().clone(), world.device().is_some());
        let mut comms: Vec<Option<Comm>> = program.comms.iter().map(|_| None).collect();
        comms[0] = Some(world);
        Ok(Self { program, options, calls, comms, data, patterns, clock, on_stream, last: (0, 0) })
    }

    /// Makes the communicators that the program starts with.
    pub fn open(&mut self) -> Result<()> {
        self.program.opening.iter().try_for_each(|&split| self.split(split))
    }

    pub fn play(&mut self, bar: &ProgressBar) -> Result<()> {
        let program = self.program;
        let (mut pauses, mut done, start) = (program.pauses.iter(), 0, self.clock.now_ns());
        let mut redraw = if bar.is_hidden() { u64::MAX } else { start };
        self.last = (start, start);
        for batch in program.steps.split_inclusive(|step| step.2) {
            if self.last.1 >= redraw {
                bar.set_position(done);
                redraw = self.last.1 + REDRAW_NS;
            }
            if let Some(&pause) = pauses.next() {
                self.pause(pause);
            }
            match &program.actions[batch[0].0 as usize] {
                Action::Call(shape) => {
                    if shape.grouped { self.run_group(batch) } else { self.run_alone(batch[0]) }?;
                    done += batch.len() as u64;
                }
                Action::Split(split) => self.split(*split)?,
                Action::Destroy(comm) => self.comms[*comm] = None,
            }
        }
        Ok(())
    }

    #[inline]
    fn run_alone(&mut self, Step(action, turn, _): Step) -> Result<()> {
        let Some(ready) = &mut self.calls[action as usize] else { return Ok(()) };
        let comm = ready.settle(&self.comms, self.options.algo);
        let call = ready.call(&self.data.inputs, turn, self.data.output.output(0..ready.output));
        let begin = self.clock.now_ns();
        comm.run(call)?;
        if self.on_stream {
            comm.synchronize()?;
        }
        self.last = (begin, self.clock.now_ns());
        self.count(action, turn, 0).map(drop)
    }

    fn run_group(&mut self, batch: &[Step]) -> Result<()> {
        let Self { calls, comms, data, .. } = self;
        let mut room = 0;
        for step in batch {
            if let Some(ready) = &mut calls[step.0 as usize] {
                ready.settle(comms, self.options.algo);
                room += ready.room();
            }
        }
        let made = batch.iter().filter_map(|step| Some((calls[step.0 as usize].as_ref()?, step.1)));
        let (mut group, mut output) = (CallGroup::new(), data.output.output(0..room));
        for (ready, turn) in made.clone() {
            let own;
            (own, output) = output.split_at(ready.room());
            group.push(
                ready.comm(comms),
                ready.call(&data.inputs, turn, own.slice(0..ready.output)),
            );
        }
        let begin = self.clock.now_ns();
        group.run()?;
        for (ready, _) in made.filter(|_| self.on_stream) {
            ready.comm(comms).synchronize()?;
        }
        self.last = (begin, self.clock.now_ns());
        batch.iter().try_fold(0, |start, step| self.count(step.0, step.1, start)).map(drop)
    }

    /// Verifies the result at `start` and clears it, so that the next call must write its own.
    /// Returns where the next result of its group starts.
    #[inline(always)]
    fn count(&mut self, action: u32, turn: u8, start: usize) -> Result<usize> {
        let Some(ready) = &mut self.calls[action as usize] else { return Ok(start) };
        ready.replayed.add(1, self.last.1.saturating_sub(self.last.0));
        if self.options.verify && ready.output > 0 {
            let (output, range) = (&mut self.data.output, start..start + ready.output);
            let right = self.patterns.is_right(&output.read(range.clone())?, &ready.expected, turn);
            ready.wrong += u64::from(!right);
            output.write(range, |bytes| bytes.fill(0))?;
        }
        Ok(start + ready.room())
    }

    fn split(&mut self, Split { parent, color, key, child }: Split) -> Result<()> {
        let parent = self.comms[parent].as_ref().expect("the plan was rehearsed");
        let made =
            parent.split(child.map_or("", |child| &self.program.comms[child].name), color, key)?;
        match child {
            Some(child) => self.comms[child] = made,
            // Its ranks may still be joining it.
            None => self.comms.push(made),
        }
        Ok(())
    }

    fn pause(&self, pause: Pause) {
        let until = match pause {
            Pause::AfterBegin(ns) => self.last.0.saturating_add(ns),
            Pause::AfterEnd(ns) => self.last.1.saturating_add(ns),
        };
        let (left, start) = (until.saturating_sub(self.clock.now_ns()), Instant::now());
        if left > SLEEP_SLACK_NS {
            thread::sleep(Duration::from_nanos(left - SLEEP_SLACK_NS));
        }
        while start.elapsed() < Duration::from_nanos(left) {
            hint::spin_loop();
        }
    }

    /// Ends the waits of the ranks that this one will no longer meet.
    pub fn abort(&self) {
        let sound = self.comms.iter().flatten().filter(|comm| comm.failure().is_none());
        sound.for_each(|comm| comm.abort("its replay failed"));
    }

    /// The calls made so far.
    pub fn tallies(&self) -> impl Iterator<Item = Tally> {
        let made = self.calls.iter().flatten().filter(|ready| ready.replayed.calls > 0);
        made.map(|Ready { shape, algo, replayed, wrong, .. }| Tally {
            kind: shape.kind,
            ranks: self.program.comms[shape.comm].members.len() as u32,
            grouped: shape.grouped,
            algo: algo.map_or("", Algo::name).to_owned(),
            bytes: shape.bytes,
            replayed: *replayed,
            recorded: shape.recorded,
            wrong: *wrong,
        })
    }
}
