"""The bridge from the runtime to the compiler: operators whose code is generated on first use."""
