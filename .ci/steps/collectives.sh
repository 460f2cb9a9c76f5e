#!/bin/bash
# The longer tests of the host backend: more random collectives, and more kills.
set -euo pipefail
cargo test --test host -- --ignored
