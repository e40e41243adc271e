"""The private modules of Ray that libraries import."""
