"""The parts of the image models: formats, networks, stains, encoders, tile features and familiarity."""
