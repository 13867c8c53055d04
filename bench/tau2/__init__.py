"""The retail domain of τ²-bench, run through Toolcell. See docs/benchmarks.md."""
