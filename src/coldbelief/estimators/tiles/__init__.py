"""The models that pool a case's tiles under a dense head: from pixels, or from features that were extracted before."""
