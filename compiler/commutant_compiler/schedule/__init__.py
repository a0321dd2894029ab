"""Loop structures, tiles and launches, from which the code generators print."""
