"""`python -m collscope` is the `collscope` command."""

from ._command import main

main()
