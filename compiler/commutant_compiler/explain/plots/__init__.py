"""Pictures of bases and groups. Only this package imports matplotlib."""
