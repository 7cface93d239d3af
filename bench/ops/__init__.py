"""The records of what the benchmark times. `bench.case.Op` says what a record holds."""
