"""The experiments of Ward and Bambos, and the ones that they could not run."""
