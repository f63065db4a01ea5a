"""Benchmarks, run from the repository root: ``python -m benchmarks.<name> --help``.

``overhead``, ``memory``, ``endurance``, ``diagnosis`` and ``growth`` measure cost, with ``harness``.
``accuracy`` scores the programs in ``cases``, with ``scoring``.
"""
