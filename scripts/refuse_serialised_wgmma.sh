#!/bin/sh
# Runs a compiler, and fails if ptxas says that it serialised a kernel's wgmmas. To ptxas that is no
# warning, though it makes a GEMM up to twice as slow.
said=$("$@" 2>&1)
status=$?
[ -z "$said" ] || printf '%s\n' "$said" >&2
case $said in *"wgmma.mma_async instructions are serialized"*) exit 1 ;; esac
exit $status
