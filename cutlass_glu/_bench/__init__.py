"""The float64 reference, the suites, the peers and the timing, for the command line and the tests."""
