"""Runs a layer: by our kernels, by torch's GEMMs and a gate kernel, or by plain ops."""
