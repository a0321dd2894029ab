"""The built-in specs, one YAML file each."""
