"""The values of the ``status`` column. Only an input that is ``OK`` gets a diagnosis."""

OK = "ok"
UNFAMILIAR = "unfamiliar"
NO_TISSUE = "no_tissue"
UNREADABLE = "unreadable"
