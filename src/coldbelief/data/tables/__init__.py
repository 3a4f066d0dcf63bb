"""Reading tables, and working out what their columns mean."""
