"""The vocabulary: the record of a layer, its check, the layouts and the plain formula."""
