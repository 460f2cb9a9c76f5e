//! Each kind of value.

use std::time::Duration;

use collscope_config::{Config, RankSet, Value, check_dump_template, parse_duration, parse_size};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[test]
fn durations_take_the_usual_spellings() {
    for text in ["90", "90s", " 90 S ", "1.5m", "1m30s", "1 min 30 sec", "90_000ms", "0.025h"] {
        assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
    }
    for text in ["", "s", "-1s", "1,5s", "1e3", "1m30", "1s1m", "1 2", "1.2.3s", "9999999d", "inf"]
    {
        assert!(parse_duration(text).is_err(), "{text}");
    }
}

#[test]
fn sizes_are_powers_of_1024() {
    for text in ["64M", "64m", " 64 MB", "64MiB", "65536k", "0.0625G", "67_108_864"] {
        assert_eq!(parse_size(text), Ok(64 << 20), "{text}");
    }
    for text in ["", "M", "-1", "1.5", "8,192", "64Q", "64M1", "99999999999T"] {
        assert!(parse_size(text).is_err(), "{text}");
    }
}

#[test]
fn booleans_and_choices_take_any_case() {
    let set = |name, value| Config::from_vars(&[(name, value)]);
    for yes in ["y", "YES", "T", " True ", "1", "On", "'true'"] {
        assert!(set("COLLSCOPE_CALL_LOG", yes).unwrap().call_log);
    }
    for no in ["N", "no", "f", "FALSE", "0", "off"] {
        assert!(!set("COLLSCOPE_ENABLE", no).unwrap().enable);
    }
    assert!(set("COLLSCOPE_ENABLE", "2").is_err());
    assert_eq!(
        set("COLLSCOPE_ON_TIMEOUT", "Abort-Process").unwrap().on_timeout.to_string(),
        "abort_process"
    );
}

#[test]
fn values_outside_their_range_are_refused() {
    let outside = [
        ("buffer_size", "0"),
        ("buffer_size", "16777217"),
        ("sample_capacity", "-1"),
        ("timeout", "0s"),
        ("max_record_size", "3M"),
        ("max_dumps", "0"),
    ];
    for (key, value) in outside {
        assert!(Config::default().set(key, value).unwrap_err().to_string().starts_with(key));
    }
}

#[test]
fn rank_lists_are_sorted_and_merged() {
    let shown = |text: &str| text.parse::<RankSet>().map(|set| set.to_string());
    assert_eq!(shown(" 8 - 15, 0 ,9,16, ").as_deref(), Ok("0,8-16"));
    assert_eq!(shown("[3 1]").as_deref(), Ok("1,3"));
    assert_eq!(shown("ALL").as_deref(), Ok("all"));
    assert_eq!(shown("0-4294967295,7").as_deref(), Ok("0-4294967295"));
    assert!(["5-2", "-1", "1-", "x", "4294967296"].iter().all(|text| shown(text).is_err()));
}

#[test]
fn a_dump_template_has_only_known_fields() {
    assert_eq!(check_dump_template("d/{host}/{rank}-{pid}-{time}.dump"), Ok(()));
    assert!(check_dump_template("d/{rnak}.dump").unwrap_err().contains("{rnak}"));
    assert!(["{rank", "rank}", "d/", ""].iter().all(|text| check_dump_template(text).is_err()));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..<_>::default()
    })]

    #[test]
    fn whatever_is_accepted_is_shown_in_a_form_that_reads_back(
        text in "[0-9]{1,12}(\\.[0-9]{1,3})? ?(ms|s|m|h|K|M|G|-[0-9]{1,3})?|[0-9a-z.,_ \u{b5}{}-]{0,9}",
    ) {
        for key in Config::default().entries().into_iter().map(|entry| entry.key) {
            let (mut config, mut again) = (Config::default(), Config::default());
            let value = |config: &Config| config.entries().into_iter().find(|e| e.key == key).unwrap().value;
            if config.set(&key, &text).is_ok() && value(&config) != Value::Unset {
                again.set(&key, &value(&config).to_string()).unwrap();
                prop_assert_eq!(value(&again), value(&config));
            }
        }
    }
}
