"""Speed and memory, as ratios to the peers in one interleaved run."""
