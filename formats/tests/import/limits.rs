//! Input beyond the stated limits is refused, with the limit named.

use std::fs::File;
use std::io::Write;

use collscope_formats::import::Error;
use flate2::Compression;
use flate2::write::GzEncoder;

use crate::support::*;

/// A pickle that opens the value of `pg_config`.
const OPENING: &[u8] = b"\x80\x02}(X\x09\0\0\0pg_config";

#[track_caller]
fn assert_refused(folder: &Folder, words: &str) {
    let Err(Error::NothingUsable { warnings, .. }) = try_load(folder.path()) else {
        panic!("the input was used");
    };
    assert!(warnings.iter().any(|warning| warning.contains(words)), "{warnings:?}");
}

#[test]
fn pickles_that_would_run_code_are_refused() {
    let folder = Folder::new();
    let marker = folder.path().join("ran");
    let call = format!("cos\nsystem\n(S'touch {}'\ntRu.", marker.display());
    assert_refused(folder.file("trace_0", [OPENING, call.as_bytes()].concat()), "not plain data");
    assert!(!marker.exists());
}

#[test]
fn deep_nesting_is_refused() {
    let pickle = [OPENING, &b"](".repeat(100_000)].concat();
    assert_refused(Folder::new().file("trace_0", pickle), "64 levels");
    let json = format!("{{\"pg_config\": {}", "[".repeat(100_000));
    assert_refused(Folder::new().file("trace_0", json), "64 levels");
    let rccl = format!("{{\n  version : 1,\n{}", "{\n".repeat(100_000));
    assert_refused(Folder::new().file("run.1.h.json", rccl), "nest deeper");
}

#[test]
fn declared_sizes_reserve_nothing() {
    let string = [OPENING, b"\x8d\xff\xff\xff\xff\xff\xff\xff\x7f"].concat();
    assert_refused(Folder::new().file("trace_0", string), "cut short");
    let slot = [OPENING, b"r\xff\xff\xff\xff"].concat();
    assert_refused(Folder::new().file("trace_0", slot), "slot 4294967295");
}

#[test]
fn too_many_ranks_are_refused() {
    let mut dump = dump(&[entry(0, "all_reduce", (1, 0), "completed")]);
    dump["pg_config"]["0"]["ranks"] = "[0, 2000000]".into();
    assert_refused(Folder::new().file("trace_0", dump.to_string()), "1048576 ranks");
    assert_refused(
        Folder::new().file("job.log", op_line(1, "Reduce", 1, 2_000_000)),
        "could not be parsed",
    );
    let many = (0..40).map(|id| init_line(7, 0, 1 << 20, id)).collect::<String>();
    assert_refused(Folder::new().file("job.log", many), "ranks in all");
}

#[test]
fn a_huge_dump_is_refused_unread() {
    let folder = Folder::new();
    folder.file("trace_0", OPENING);
    File::options()
        .write(true)
        .open(folder.path().join("trace_0"))
        .unwrap()
        .set_len(1 << 30)
        .unwrap();
    assert_refused(&folder, "256 MiB");
}

#[test]
fn one_large_value_cannot_be_repeated_for_free() {
    let key = |text: &str| [&[0x8c, text.len() as u8], text.as_bytes()].concat();
    let entry = [
        &b"}("[..],
        &key("profiling_name"),
        &key("nccl:send"),
        &key("seq_id"),
        b"K\x01",
        &key("input_sizes"),
        b"](](",
        &b"K\x01".repeat(20_000),
        b"eeuq\x00",
    ];
    let pickle = [&b"\x80\x02]("[..], &entry.concat(), &b"h\x00".repeat(20_000), b"e."].concat();
    let job = load_one(pickle);
    assert!(job.records() < 100);
    assert_warns(&job, &["repeats far more data"]);
}

#[test]
fn the_end_of_an_overlong_line_is_still_read() {
    let job = load_one("#".repeat(3 << 20) + &op_line(7, "Reduce", 5, 1));
    assert_eq!(job.records(), 1);
    assert_warns(&job, &["longer than 1048576 bytes"]);
}

#[test]
fn too_many_values_are_refused() {
    let pickle = [OPENING, &vec![b'N'; 5_000_000]].concat();
    assert_refused(Folder::new().file("trace_0", pickle), "4000000 values");
}

#[test]
fn a_gzip_bomb_is_refused() {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(&vec![0; 1 << 20]).unwrap();
    let bomb = [gzip(OPENING), encoder.finish().unwrap().repeat(200)].concat();
    assert_refused(Folder::new().file("trace_0.gz", bomb), "500 times its size");
}
