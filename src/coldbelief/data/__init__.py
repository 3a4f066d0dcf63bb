"""Files to labelled inputs, and their division into training, validation and test rows."""
