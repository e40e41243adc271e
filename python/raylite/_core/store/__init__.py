"""Where large objects live: the shared arena, its mappings, and spill files."""
