//! The cases in `testdata`, each of which comes in several forms.

use serde_json::Value;

use crate::support::*;

fn forms() -> Vec<Vec<std::path::PathBuf>> {
    let suites =
        ["torch-2.16-gloo", "torch-2.9-gloo", "logs-synthetic", "short-rings", "torch-behaviour"];
    let cases = suites.iter().flat_map(|suite| list(&data(suite)));
    let forms = cases.map(|case| {
        let expect = std::fs::read(case.join("expect.json")).unwrap();
        let expect: Value = serde_json::from_slice(&expect).unwrap();
        let inputs = expect["inputs"].as_array().unwrap().iter();
        inputs.map(|input| case.join(input.as_str().unwrap())).collect()
    });
    forms.collect()
}

#[test]
fn every_form_of_a_case_gives_the_same_ops() {
    let cases = forms();
    assert!(cases.len() >= 46);
    for forms in cases {
        let first = load(&forms[0]);
        assert!(first.records() > 0, "{forms:?}");
        for form in &forms {
            let job = load(form);
            assert_eq!(all_ops(&job), all_ops(&first), "{form:?}");
            assert!(job.warnings().iter().all(|warning| warning.contains("torch 2.9")), "{form:?}");
            assert!(job.ranks().iter().all(|rank| rank.identified), "{form:?}");
        }
    }
}

#[test]
fn all_forms_in_one_folder_count_once() {
    for forms in forms() {
        let (alone, together) = (load(&forms[0]), load(forms[0].parent().unwrap()));
        assert_eq!(all_ops(&together), all_ops(&alone), "{forms:?}");
        assert_eq!(together.warnings(), alone.warnings(), "{forms:?}");
    }
}

#[test]
fn gzip_windows_and_web_pages_change_nothing() {
    let utf16 = |text: &str| -> Vec<u8> {
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
    };
    for name in [
        "logs-synthetic/nccl_short_rank/crlf_progress.log",
        "logs-synthetic/watchdog_op_mismatch/ray.log",
        "dialects/rccl-recorder.txt",
        "dialects/torch-nccl-batches.json",
    ] {
        let plain = text(name);
        let expected = all_ops(&load_one(&plain));
        let halves = plain.as_bytes().split_at(plain.len() / 2);
        let forms = [
            gzip(plain.as_bytes()),
            [gzip(halves.0), gzip(halves.1)].concat(),
            format!("\u{feff}{}", plain.replace('\n', "\r\n")).into_bytes(),
            utf16(&plain),
            if name.ends_with("json") { plain.clone() } else { plain.replace(' ', "\u{a0}") }
                .into_bytes(),
        ];
        for (index, form) in forms.iter().enumerate() {
            let job = load_one(form);
            assert_eq!(
                (all_ops(&job), job.warnings()),
                (expected.clone(), &[][..]),
                "{name} {index}"
            );
        }
    }
    for name in [
        "dialects/cpython-protocol-5.pickle",
        "logs-synthetic/rccl_clean_exit/binary/run.7000.node0.bin",
    ] {
        assert_eq!(all_ops(&load_one(gzip(&read(name)))), all_ops(&load_one(read(name))));
    }
}
