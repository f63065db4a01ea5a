"""Reading, running and judging the programs in ``benchmarks/cases``."""
