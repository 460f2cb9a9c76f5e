//! The profiler as an embedding library sees it.

mod call_log;
mod call_sites;
mod child;
mod churn;
mod cost;
mod crash;
mod damage;
mod disk;
mod dumps;
mod formats;
mod history;
mod identity;
mod phases;
mod reporters;
mod ring;
mod sampling;
mod stacks;
mod support;
mod tampering;
mod watchdog;
