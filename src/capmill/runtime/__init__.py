"""Devices, precision, CPU kernels, concurrency, progress and errors."""
