//! Matches communicators across processes, and gives each rank its global number.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::handles::{Handle, Local, Origin};

/// The longest id that spells out a communicator's ancestry.
const LONGEST_ID: usize = 120;

/// What all of a communicator's ranks call it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub id: Arc<str>,
    /// It rests on a logged id, and not only on the communicator's size and order.
    pub logged: bool,
}

/// For each handle, which of its process's ranks holds it. Most processes are one rank.
fn slots(local: &Local, processes: usize) -> Vec<u32> {
    let mut first: FxHashMap<(Option<u64>, u32), &Handle> = FxHashMap::default();
    let mut by_device = None;
    for handle in local.handles.iter().filter(|handle| handle.same_as.is_none()) {
        let (Some(size), Some(_)) = (handle.size, handle.rank) else { continue };
        let id = match handle.origin {
            Origin::Init(Some(id)) => Some(id),
            // Without ids, two places in communicators of one size mean two ranks only if the
            // processes are too few to fill one.
            Origin::Init(None) | Origin::Unknown if processes < size as usize => None,
            _ => continue,
        };
        let other = *first.entry((id, size)).or_insert(handle);
        if other.rank != handle.rank {
            by_device
                .get_or_insert(other.device != handle.device && handle.origin != Origin::Unknown);
        }
    }
    let mut slots: Vec<u32> = Vec::with_capacity(local.handles.len());
    for handle in &local.handles {
        let inherited = match (handle.same_as, handle.origin) {
            (Some(earlier), _) | (None, Origin::Split { parent: earlier, .. }) => {
                Some(slots[earlier])
            }
            _ => None,
        };
        let own =
            by_device.and_then(|by_device| if by_device { handle.device } else { handle.rank });
        slots.push(inherited.or(own).unwrap_or(0));
    }
    slots
}

/// The key of each handle that rests on a logged id.
pub fn keys(local: &Local) -> Vec<Option<Key>> {
    name(local, None)
}

/// Names the handles. With `slots`, those without an id are named by size and order.
fn name(local: &Local, slots: Option<&[u32]>) -> Vec<Option<Key>> {
    let mut keys: Vec<Option<Key>> = Vec::with_capacity(local.handles.len());
    let mut seen: FxHashMap<_, u32> = FxHashMap::default();
    let mut count = |key| *seen.entry(key).and_modify(|count| *count += 1).or_insert(1);
    for (index, handle) in local.handles.iter().enumerate() {
        let named = match (handle.origin, slots) {
            _ if handle.same_as.is_some() => None,
            (Origin::Init(Some(id)), _) => match count((Some(id), None, handle.rank)) {
                1 => Some((format!("{id:#x}"), true)),
                nth => Some((format!("{id:#x}#{nth}"), true)),
            },
            (Origin::Split { parent, nth, color, .. }, _) => {
                let parent = keys[local.resolve(parent)].as_ref();
                parent
                    .map(|parent| (format!("{}/{nth}.{color}", shorten(&parent.id)), parent.logged))
            }
            (_, Some(slots)) => {
                let nth = count((None, handle.size, Some(slots[index])));
                let size = handle.size.map_or("?".into(), |size| size.to_string());
                Some((format!("{size}-ranks#{nth}"), false))
            }
            (_, None) => None,
        };
        keys.push(named.map(|(id, logged)| Key { id: id.into(), logged }));
    }
    keys
}

fn shorten(id: &str) -> String {
    use std::hash::BuildHasher;
    match id.len() {
        ..=LONGEST_ID => id.to_owned(),
        _ => format!("{:#x}", rustc_hash::FxBuildHasher.hash_one(id)),
    }
}

/// One rank of the job.
pub struct PlannedRank {
    pub process: usize,
    pub rank: Option<u32>,
}

/// Where a handle goes in the job.
pub struct Place {
    pub rank_index: usize,
    pub id: Arc<str>,
    /// Its ops can be matched with those of the others that have this id.
    pub certain: bool,
}

/// The job's ranks and communicators.
pub struct Plan {
    pub ranks: Vec<PlannedRank>,
    /// By process and handle; `None` for a handle that turned out to be another.
    pub places: Vec<Vec<Option<Place>>>,
    pub world_size: Option<u32>,
}

/// The handles that have one key, as (process, handle).
type Claims = Vec<(usize, usize)>;

/// Decides who is who.
pub fn plan(locals: &[Local]) -> Plan {
    let mut plan = Plan { ranks: Vec::new(), places: Vec::new(), world_size: None };
    let mut order: FxHashMap<Key, usize> = FxHashMap::default();
    let mut comms: Vec<(Key, Claims)> = Vec::new();
    for (process, local) in locals.iter().enumerate() {
        let slots = slots(local, locals.len());
        let mut by_slot: FxHashMap<u32, usize> = FxHashMap::default();
        let mut places = Vec::new();
        for (index, key) in name(local, Some(&slots)).into_iter().enumerate() {
            places.push(key.map(|key| {
                let rank_index = *by_slot.entry(slots[index]).or_insert_with(|| {
                    plan.ranks.push(PlannedRank { process, rank: None });
                    plan.ranks.len() - 1
                });
                let comm = *order.entry(key.clone()).or_insert_with(|| {
                    comms.push((key.clone(), Vec::new()));
                    comms.len() - 1
                });
                comms[comm].1.push((process, index));
                Place { rank_index, id: key.id, certain: true }
            }));
        }
        plan.places.push(places);
    }

    let handle = |&(process, index): &(usize, usize)| &locals[process].handles[index];
    let mut world: Option<(u32, &Claims)> = None;
    for (key, claims) in &comms {
        let size = claims.iter().find_map(|claim| handle(claim).size);
        let mut ranks = FxHashSet::default();
        let fits = claims.iter().map(handle).all(|handle| {
            let in_range = |rank| size.is_none_or(|size| rank < size) && ranks.insert(rank);
            handle.size.is_none_or(|own| Some(own) == size) && handle.rank.is_none_or(in_range)
        }) && size.is_none_or(|size| claims.len() <= size as usize);
        let holds_everyone = size.is_some_and(|size| size as usize >= plan.ranks.len());
        let ranked = key.logged || ranks.len() == claims.len();
        let aligned =
            claims.iter().map(handle).all(|handle| !handle.guessed && !handle.head_missing);
        let certain = fits && aligned && (key.logged || ranked && holds_everyone);
        for (&(process, index), nth) in claims.iter().zip(1..) {
            let Some(place) = &mut plan.places[process][index] else { continue };
            place.certain = certain;
            if !fits {
                place.id = format!("{}@{nth}", key.id).into();
            }
        }
        let is_larger =
            |size| world.is_none_or(|(most, them)| (size, claims.len()) > (most, them.len()));
        if let Some(size) = size.filter(|&size| fits && ranked && holds_everyone && is_larger(size))
        {
            world = Some((size, claims));
        }
    }

    plan.world_size = world.map(|(size, _)| size);
    for claim in world.map_or(&[][..], |(_, claims)| claims) {
        if let Some(place) = &plan.places[claim.0][claim.1] {
            plan.ranks[place.rank_index].rank = handle(claim).rank;
        }
    }
    use_labels(&mut plan.ranks, locals);
    plan
}

/// Takes the launcher's numbers for the ranks that have none, if they can be global ranks.
fn use_labels(ranks: &mut [PlannedRank], locals: &[Local]) {
    let label = |planned: &PlannedRank| locals[planned.process].process.label;
    let mut taken = FxHashSet::default();
    let usable = ranks.iter().all(|planned| {
        let agrees = planned.rank.zip(label(planned)).is_none_or(|(rank, label)| rank == label);
        agrees && planned.rank.or(label(planned)).is_none_or(|rank| taken.insert(rank))
    });
    for planned in ranks.iter_mut().filter(|_| usable) {
        planned.rank = planned.rank.or(label(planned));
    }
}
