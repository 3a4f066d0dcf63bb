"""The parts of the survival model: Cox regression, clinical columns, ranks and cross-fitting."""
