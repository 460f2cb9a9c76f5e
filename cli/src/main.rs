//! The `collscope` command.

mod analyze;
mod bench;
mod compare;
mod config;
mod control;
mod demo;
mod export;
mod follow;
mod input;
mod launch;
mod orphans;
mod output;
mod output_file;
mod paths;
mod replay;
mod report;
mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use output::Exit;

const EXAMPLES: &str = "\
Examples:
  collscope run -- mpirun -np 4 ./app             profile an unmodified job
  collscope demo                                  profile a small training loop
  collscope demo --fault skip --out hung          make it hang, keeping the records
  collscope analyze hung                          name the rank that hung it
  collscope report hung --html report.html        write a page to share

Exit codes: 0 done, 1 a fault was found, 2 unusable arguments, settings or input, 3 cannot tell.";

/// Profile, diagnose and replay collective communication.
#[derive(Parser)]
#[command(name = "collscope", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Args),
    Demo(demo::Args),
    Bench(bench::Args),
    Config(config::Args),
    Report(report::Args),
    Analyze(analyze::Args),
    Compare(compare::Args),
    Dump(control::DumpArgs),
    Set(control::SetArgs),
    Replay(replay::Args),
    Export(export::Args),
    Paths(paths::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    output::log_to_stderr();
    let result = match cli.command {
        Command::Run(args) => run::run(args),
        Command::Paths(args) => paths::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Config(args) => config::run(args),
        Command::Report(args) => report::run(args),
        Command::Analyze(args) => analyze::run(args),
        Command::Compare(args) => compare::run(args),
        Command::Dump(args) => control::dump(args),
        Command::Set(args) => control::set(args),
        Command::Replay(args) => replay::run(args),
        Command::Export(args) => export::run(args),
    };
    let exit = result.unwrap_or_else(|error| {
        log::error!("{error:#}");
        Exit::Unusable
    });
    ExitCode::from(exit as u8)
}
