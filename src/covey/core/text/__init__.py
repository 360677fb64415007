"""Reading and checking what users type: numbers, durations, sizes, `name=value` pairs and TOML."""
