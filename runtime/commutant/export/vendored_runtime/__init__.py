"""The modules that run only inside an exported package, in place of the compiler and its libraries."""
