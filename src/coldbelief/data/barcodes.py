"""The barcodes of The Cancer Genome Atlas, which name a patient and the site that gave the tissue."""

import re

import pandas as pd

# R writes the hyphens of a name as full stops, and some pipelines write underscores.
_BARCODE = re.compile(r"(?<![a-z0-9])TCGA[-._]([0-9a-z]{2})[-._]([0-9a-z]{4})(?![0-9a-z])", re.IGNORECASE)


def barcode_patients(texts: pd.Series) -> pd.Series:
    """Return the patient in each text, such as ``TCGA-05-4250``, or NaN where the text has no barcode."""
    parts = texts.astype(str).str.extract(_BARCODE)
    return ("TCGA-" + parts[0] + "-" + parts[1]).str.upper()


def barcode_sites(texts: pd.Series) -> pd.Series:
    """Return the tissue source site in each text, such as ``05``, or NaN where the text has no barcode."""
    return texts.astype(str).str.extract(_BARCODE)[0].str.upper()
