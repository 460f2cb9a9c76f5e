//! `collscope paths`: where the libraries and headers are.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Serialize;

use crate::output::{self, Exit};

const LIBRARY: &str = "libcollscope.so";
pub const MPI_PRELOAD: &str = "libcollscope_mpi.so";
const NCCL_PLUGIN: &str = "libnccl_profiler_collscope.so";

/// Where the library may be, seen from the command's folder. The other parts are beside it.
const FOLDERS: [&str; 5] = ["", "lib", "../lib/collscope", "../lib", "../lib64"];

const EXAMPLES: &str = "\
Examples:
  export PKG_CONFIG_PATH=$(collscope paths --json | jq -r .pkg_config)
  cc app.c $(pkg-config --cflags --libs collscope)";

/// Print where the libraries, the headers and their build files are.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// The installed parts, by absolute paths. One that is missing is `None`.
#[derive(Serialize)]
pub struct Parts {
    pub library: PathBuf,
    pub include: Option<PathBuf>,
    pub pkg_config: Option<PathBuf>,
    pub cmake: Option<PathBuf>,
    pub mpi_preload: Option<PathBuf>,
    pub nccl_plugin: PathBuf,
    /// The folder for PYTHONPATH, whose `sitecustomize` attaches to PyTorch.
    pub python_startup: Option<PathBuf>,
}

impl Parts {
    pub fn find() -> Result<Self> {
        let command = env::current_exe().context("cannot tell where this command is installed")?;
        let home = command.parent().unwrap_or(Path::new("/"));
        let mut folders = FOLDERS.iter().filter_map(|folder| home.join(folder).canonicalize().ok());
        let Some(folder) = folders.find(|folder| folder.join(LIBRARY).is_file()) else {
            bail!(
                "{LIBRARY} is neither in {0} nor in {0}/../lib; `cargo install` copies only the \
                 command.\nIn collscope's source folder, `pip install .` installs every part, and \
                 `cargo build --release` builds them in target/release.",
                home.display()
            );
        };
        let file = |name: &str| Some(folder.join(name)).filter(|path| path.is_file());
        let folder_of = |name: &str| Some(file(name)?.parent()?.to_owned());
        Ok(Self {
            library: folder.join(LIBRARY),
            include: folder_of("include/collscope.h"),
            pkg_config: folder_of("pkgconfig/collscope.pc"),
            cmake: folder_of("cmake/collscope/collscope-config.cmake"),
            mpi_preload: file(MPI_PRELOAD),
            // In a wheel, this folder is inside the Python package.
            python_startup: folder_of("python/collscope/_startup/sitecustomize.py")
                .or_else(|| Some(folder.parent()?.join("_startup")).filter(|path| path.is_dir())),
            // It is a symbolic link to the library, and a wheel cannot hold one.
            nccl_plugin: file(NCCL_PLUGIN).unwrap_or_else(|| folder.join(LIBRARY)),
        })
    }

    /// The folder that holds the libraries.
    pub fn folder(&self) -> &Path {
        self.library.parent().expect("the library was found in a folder")
    }
}

pub fn run(args: Args) -> Result<Exit> {
    let parts = Parts::find()?;
    if args.json {
        output::print_json(&parts)?;
        return Ok(Exit::Done);
    }
    let rows = [
        ("library", Some(&parts.library)),
        ("include", parts.include.as_ref()),
        ("pkg_config", parts.pkg_config.as_ref()),
        ("cmake", parts.cmake.as_ref()),
        ("mpi_preload", parts.mpi_preload.as_ref()),
        ("nccl_plugin", Some(&parts.nccl_plugin)),
        ("python_startup", parts.python_startup.as_ref()),
    ];
    let line = |(name, path): (&str, Option<&PathBuf>)| match path {
        Some(path) => format!("{name:<14} {}\n", path.display()),
        None => format!("{name:<14} not installed\n"),
    };
    output::print(&rows.map(line).concat())?;
    Ok(Exit::Done)
}
