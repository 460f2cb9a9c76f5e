//! All-to-all-v. Its opening carries each rank's counts, so that all ranks check every pair.

use collscope_model::Phase;

use super::flow::{Cut, Flow, Ranks};
use super::shared::{Lend, Offer, Peers};
use super::steps::Steps;
use crate::host::SHARE_FROM;
use crate::host::simd::Stores;
use crate::{Error, ErrorKind};

pub async fn all_to_all_v(
    steps: &mut Steps<'_, '_>,
    counts: &[Vec<usize>; 2],
) -> Result<(), Error> {
    let (task, rank, size) = (steps.task, steps.end.rank, steps.end.size);
    let (args, element) = (&task.args, task.args.dtype.size());
    // Too long for the header's line, which leaves that to the offer.
    let table_bytes = 64 + 16 * size;
    let (slot, offer) = (steps.claim().await, Offer::of(task, Lend::Input, SHARE_FROM));
    for (index, &count) in counts.iter().flatten().enumerate() {
        slot.data(table_bytes).write_word(index, count as u64);
    }
    if let Some(offer) = offer {
        offer.write(slot);
    }
    let sharing = steps.open(offer.is_some()).await?;

    let opening = steps.next - 1;
    let count = |of, index| steps.slot(of, opening).data(table_bytes).word(index) as usize;
    let mut longest = 0;
    for (from, to) in (0..size).flat_map(|from| (0..size).map(move |to| (from, to))) {
        let (sent, expected, dtype) = (count(from, to), count(to, size + from), args.dtype);
        if sent != expected {
            let message = format!(
                "ranks disagree about {}: rank {from} sends {sent} {dtype} to rank {to}, \
                 which expects {expected}",
                task.title()
            );
            return Err(Error::naming(ErrorKind::Mismatch, vec![from as u32, to as u32], message));
        }
        longest = longest.max(sent * element);
    }

    let [sends, receives] = counts.each_ref().map(|counts| offsets(counts, element));
    let stores = Stores::for_output(args.output.len());
    if sharing.count_ones() as usize == size && longest * size >= SHARE_FROM {
        let peers = Peers::map(steps, sharing)?;
        for from in std::iter::once(rank).chain(steps.end.peers()) {
            let offset: usize = (0..rank).map(|to| count(from, to) * element).sum();
            let part = Cut::At(&receives).part(args.output, from);
            part.deliver(peers[from].input.part(offset, part.len()), stores);
        }
        stores.fence();
        return steps.close().await;
    }
    task.enter(Phase::Data);
    let flow = Flow {
        givers: Ranks::All,
        takers: Ranks::All,
        source: args.input,
        source_cut: Cut::At(&sends),
        target: args.output,
        target_cut: Cut::At(&receives),
        reducer: None,
        longest,
        stores,
        mirrors: (&[], 0),
    };
    flow.stage(steps).await;
    Ok(())
}

/// Where each part starts, and where the last ends, in bytes.
fn offsets(counts: &[usize], element: usize) -> Vec<usize> {
    let ends = counts.iter().scan(0, |end, count| {
        *end += count * element;
        Some(*end)
    });
    std::iter::once(0).chain(ends).collect()
}
