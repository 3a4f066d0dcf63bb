"""Which inputs a model knows, and how it comes to know those of another laboratory."""
