//! `collscope report`.

/// Not built yet.
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<crate::output::Exit> {
    anyhow::bail!("`report` is not built yet")
}
