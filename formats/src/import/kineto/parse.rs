//! Streams through a trace, which may take gigabytes, and keeps the few events that matter.

use std::fmt;
use std::io::{BufReader, Read};

use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use crate::import::limits::MAX_ENTRIES;

/// What an event is to us.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// `ProfilerStep#7`, on the host.
    Step,
    /// `c10d::allreduce_`: the program's call.
    Call,
    /// `gloo:all_reduce`: the op itself, on a backend that runs on the host.
    HostOp,
    /// `record_param_comms`: the arguments of a call to NCCL.
    Arguments,
    /// The host's call that launches a kernel.
    Launch,
    /// One of NCCL's kernels.
    Kernel,
}

impl Role {
    fn of(category: &str, name: &str) -> Option<Self> {
        let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        match &*category.to_ascii_lowercase() {
            "kernel" => starts(&["nccl", "rccl", "void nccl", "void rccl"]).then_some(Self::Kernel),
            "cuda_runtime" | "cuda_driver" | "runtime" => {
                name.contains("Launch").then_some(Self::Launch)
            }
            "gpu_user_annotation" | "python_function" => None,
            _ if starts(&["ProfilerStep#"]) => Some(Self::Step),
            _ if starts(&["c10d::"]) => Some(Self::Call),
            _ if starts(&["gloo:", "mpi:"]) => Some(Self::HostOp),
            _ => (name == "record_param_comms").then_some(Self::Arguments),
        }
    }
}

pub struct Event {
    pub role: Role,
    pub name: String,
    /// Nanoseconds after the trace's base time.
    pub start: u64,
    pub end: u64,
    pub args: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Group {
    pub pg_name: String,
    pub pg_desc: Option<String>,
    pub backend_config: String,
    /// Empty, in some versions, for a group of all ranks.
    pub ranks: Vec<u32>,
}

#[derive(Deserialize)]
pub struct Distributed {
    pub rank: u32,
    pub world_size: u32,
    #[serde(default)]
    pub pg_config: Vec<Group>,
}

#[derive(Default)]
pub struct Trace {
    pub distributed: Option<Distributed>,
    pub host: Option<String>,
    pub base_ns: u64,
    pub events: Vec<Event>,
    /// When each kernel was launched, by its correlation id.
    pub launches: FxHashMap<u64, u64>,
}

/// The trace as far as it can be read, and why no further.
pub fn parse(bytes: impl Read) -> (Trace, Option<serde_json::Error>) {
    let mut trace = Trace::default();
    let mut json =
        serde_json::Deserializer::from_reader(BufReader::with_capacity(128 << 10, bytes));
    let error = json.deserialize_map(&mut trace).err();
    trace.events.sort_by_key(|event| event.start);
    (trace, error)
}

impl<'de> Visitor<'de> for &mut Trace {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a trace")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            match &*key {
                "distributedInfo" => self.distributed = map.next_value()?,
                "host_name" => self.host = map.next_value()?,
                "baseTimeNanoseconds" => self.base_ns = map.next_value()?,
                "traceEvents" => map.next_value_seed(Events(&mut *self))?,
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}

struct Events<'t>(&'t mut Trace);

impl<'de> DeserializeSeed<'de> for Events<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Events<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        while let Some(Kept(event)) = events.next_element()? {
            match event {
                Some(event) if event.role == Role::Launch => {
                    self.0
                        .launches
                        .extend(event.args["correlation"].as_u64().zip(Some(event.start)));
                }
                event => self.0.events.extend(event),
            }
            if self.0.events.len() > MAX_ENTRIES {
                let why = format!("it is beyond the limit of {MAX_ENTRIES} communication events");
                return Err(serde::de::Error::custom(why));
            }
        }
        Ok(())
    }
}

/// An event, if it has a [`Role`].
struct Kept(Option<Event>);

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "lowercase")]
enum Field {
    Cat,
    Name,
    Ts,
    Dur,
    Args,
    #[serde(other)]
    Other,
}

impl<'de> Deserialize<'de> for Kept {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(None))
    }
}

impl<'de> Visitor<'de> for Kept {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an event")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        let (mut category, mut name) = (None::<String>, None::<String>);
        let (mut start, mut duration, mut args) = (None, None, Value::Null);
        while let Some(field) = map.next_key()? {
            let known = || category.as_deref().zip(name.as_deref());
            match field {
                Field::Cat => category = map.next_value()?,
                Field::Name => name = map.next_value()?,
                Field::Ts => start = nanoseconds(&map.next_value()?),
                Field::Dur => duration = nanoseconds(&map.next_value()?),
                Field::Args if known().is_none_or(|(cat, name)| Role::of(cat, name).is_some()) => {
                    args = map.next_value()?;
                }
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        let event = || {
            let (name, start) = (name?, start?);
            let role = Role::of(&category?, &name)?;
            Some(Event { role, name, start, end: start.saturating_add(duration?), args })
        };
        Ok(Self(event()))
    }
}

/// From microseconds. Old versions count whole ones since 1970, which is too many for a float.
fn nanoseconds(micros: &Value) -> Option<u64> {
    let whole = micros.as_u64().map(|micros| micros.saturating_mul(1000));
    whole.or_else(|| Some((micros.as_f64()? * 1e3) as u64))
}
