"""Finding, measuring and matching nodules in whole CT scans, with a classifier of 2-D patches."""
