//! Tests of the importers, through `import::load`.

mod archives;
mod cases;
mod causes;
mod damage;
mod jsonl;
mod kineto;
mod layouts;
mod limits;
mod nccl;
mod outside;
mod rccl;
mod support;
mod torch;
mod watchdog;
