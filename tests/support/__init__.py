"""Real servers, agents and faults for the tests and the benchmarks."""
