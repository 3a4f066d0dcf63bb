"""The scikit-learn classes, and the file that they are saved in."""
