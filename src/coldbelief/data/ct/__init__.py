"""CT scans in Hounsfield units and world coordinates, and patches cut from them. SimpleITK is imported on use."""

from coldbelief.data.ct.candidates import CandidatePatches, Candidates, is_candidate_table, read_candidates
from coldbelief.data.ct.patches import PatchCut
from coldbelief.data.ct.scan import Scan
from coldbelief.data.ct.scan_files import ScanFile, find_scans, is_scan

__all__ = [
    "CandidatePatches",
    "Candidates",
    "PatchCut",
    "Scan",
    "ScanFile",
    "find_scans",
    "is_candidate_table",
    "is_scan",
    "read_candidates",
]
