// The device's side of the op log, through which a GPU says what it ran and when. `log.rs` reads it.
//
// Every word in host memory carries the lap of its ring in its top bits, so the reader can tell a
// fresh word from a stale or overwritten one, and the writer needs no fence between words.
#pragma once
#include "device.cuh"

constexpr u64 LOG_ORDER_ENTRIES = 1 << 16;
constexpr u64 LOG_STAMP_ENTRIES = 1 << 12;
constexpr u32 LOG_SITE_BITS = 20;
constexpr u32 LOG_TIME_BITS = 48;

// PUSH is data that moves before the control phase.
enum Stamp { START, CTRL_START, CTRL_END, DATA_START, DATA_END, END, PUSH_START, PUSH_END, STAMP_WORDS };

// In host memory.
struct LogRings {
    u32 order[LOG_ORDER_ENTRIES];
    u64 stamps[LOG_STAMP_ENTRIES][STAMP_WORDS];
};

// Where one launch reports. Fixed at capture, so what differs between replays is on the device.
struct Report {
    LogRings* rings;  // Null: report nothing.
    u64* counter;     // Entries opened so far.
    u64* entry;       // The entry that this launch opened.
    u64 site;         // Which op this is, to the host.
};

DEVICE u64 stamp_word(u64 entry) {
    u64 lap = entry / LOG_STAMP_ENTRIES + 1;
    return lap << LOG_TIME_BITS | (gpu_clock_ns() & ((1ull << LOG_TIME_BITS) - 1));
}

DEVICE void log_stamp(const Report& report, u64 entry, Stamp stamp) {
    store_relaxed(&report.rings->stamps[entry % LOG_STAMP_ENTRIES][stamp], stamp_word(entry));
}

// One thread of a launch calls this first.
DEVICE u64 log_open(const Report& report) {
    u64 entry = fetch_add(report.counter, 1);
    *report.entry = entry;
    u64 lap = entry / LOG_ORDER_ENTRIES + 1;
    store_relaxed(&report.rings->order[entry % LOG_ORDER_ENTRIES], u32(lap << LOG_SITE_BITS | report.site));
    log_stamp(report, entry, START);
    return entry;
}

// One thread calls this last, ordered after the launch's other stamps, unless the op has failed.
DEVICE void log_close(const Report& report) {
    u64 entry = *report.entry;
    store_release(&report.rings->stamps[entry % LOG_STAMP_ENTRIES][END], stamp_word(entry));
}
