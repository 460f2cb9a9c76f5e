//! An always-on profiler, flight recorder and watchdog for collective communication.
