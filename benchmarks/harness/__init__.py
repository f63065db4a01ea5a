"""What the cost benchmarks share: workloads, contenders, clocks and memory meters."""
