"""A package, so that the benchmarks find it before an `examples` that some framework installs."""
