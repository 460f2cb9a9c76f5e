#!/usr/bin/env python3
"""Rewrites record files, in place, in the form that src/main.rs expands."""

import struct
import sys
from pathlib import Path

for path in map(Path, sys.argv[1:]):
    words = memoryview(path.read_bytes()).cast("Q")
    used = words[3]
    kept = [(at, word) for at, word in enumerate(words[:used]) if word or at == used - 1]
    path.write_bytes(b"<SPARSE>" + b"".join(struct.pack("<IQ", *pair) for pair in kept))
