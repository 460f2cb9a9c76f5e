//! `collscope dump` and `collscope set`.

/// Not built yet.
#[derive(clap::Args)]
pub struct DumpArgs {}

/// Not built yet.
#[derive(clap::Args)]
pub struct SetArgs {}

pub fn dump(_: DumpArgs) -> anyhow::Result<crate::output::Exit> {
    anyhow::bail!("`dump` is not built yet")
}

pub fn set(_: SetArgs) -> anyhow::Result<crate::output::Exit> {
    anyhow::bail!("`set` is not built yet")
}
